//! Runs one kernel on its own, with no call around it.

use crate::gpu::Gpu;
use crate::gpu::device::Workspace;
use crate::gpu::dispatch::{Block, Dispatch, Operand};
use crate::gpu::kernels::measures::variation;
use crate::gpu::plan::Buffers;
use crate::gpu::schedule::{Schedule, Step};
use ndarray::{Array4, array};

/// Gives `dispatch` these tensors on a device, and returns what they hold once it has run.
fn run_alone<const N: usize>(
    tensors: [Array4<f32>; N],
    dispatch: impl FnOnce([Operand; N]) -> Dispatch,
) -> [Vec<f32>; N] {
    let (gpu, mut buffers) = (Gpu::new().unwrap(), Buffers::default());
    let tensors = tensors.map(|tensor| gpu.upload(tensor).unwrap());
    let operands = tensors.each_ref().map(|tensor| {
        buffers.place(tensor).operand(&[], tensor.layout().shape().try_into().unwrap())
    });
    let steps = vec![Step::new(dispatch(operands), &gpu.shared.hardware, false)];
    let schedule = Schedule { steps, spares: Vec::new() };
    gpu.submit(&gpu.bind(&schedule, &buffers, &Workspace::default()).unwrap()).unwrap();
    tensors.map(|tensor| gpu.download(&tensor).unwrap().to_f32().into_iter().collect())
}

#[test]
fn variation_counts_what_the_keys_lose_to_the_sink() {
    let first = array![[[[1.0, 0.0], [0.5, 0.5], [0.5, 0.5]]]];
    let second = array![[[[0.0, 1.0], [0.5, 0.5], [0.25, 0.25]]]];
    let [.., distances] = run_alone([first, second, Array4::zeros((1, 1, 3, 1))], |[a, b, to]| {
        variation::dispatch(&Block::of_rows(a.shape), [a, b], to)
    });
    assert_eq!(distances, [1.0, 0.0, 0.5]);
}
