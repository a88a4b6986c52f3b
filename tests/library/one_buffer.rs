//! Inputs and outputs as ranges of one buffer, as a framework's memory pool hands them out.

use crate::device::{buffer, engine_gpu, submit};
use crate::support::Owned;
use crate::support::backends::kernels;
use crate::support::inputs::{Shape, every_option, weights};
use crate::support::runs::assert_passes;
use attnscope::half::{bf16, f16};
use attnscope::{
    Attention, DType, DeviceTensor, Expected, Gpu, Inputs, Layout, Outputs, Tensor, wgpu,
};
use std::ops::Range;

const POOL_BYTES: usize = 1 << 20;
/// A NaN in every float type, so that reading a neighbour shows as well as writing one.
pub const FILLER: u8 = 0xff;

pub fn bytes_of(tensor: &Tensor<'_>) -> Vec<u8> {
    let encode = |x: f32| match tensor.dtype() {
        DType::F32 => x.to_le_bytes().to_vec(),
        DType::F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        DType::I32 => (x as i32).to_le_bytes().to_vec(),
        DType::Bool => vec![x as u8],
        other => panic!("no encoding for {other}"),
    };
    tensor.to_f32().iter().copied().flat_map(encode).collect()
}

/// The next range after `end`, on an odd element: as unaligned as its type allows.
pub fn place(end: &mut usize, layout: &Layout) -> Range<usize> {
    let size = layout.dtype().size();
    let start = (end.div_ceil(size) | 1) * size;
    *end = start + layout.bytes() as usize;
    start..*end
}

/// Where `pool` first differs from `before`, outside the ranges that were to be `written`.
pub fn first_stray_byte(
    gpu: &Gpu,
    pool: &wgpu::Buffer,
    before: &[u8],
    written: &[Range<usize>],
) -> Option<usize> {
    let whole = DeviceTensor::new(pool.clone(), 0, Layout::new(DType::I32, &[before.len() / 4]));
    let words = gpu.download(&whole.unwrap()).unwrap();
    let after = words.into_array::<i32>().unwrap().into_iter().flat_map(i32::to_le_bytes);
    let mut changed = after.enumerate().filter(|&(at, byte)| byte != before[at]).map(|(at, _)| at);
    changed.find(|at| !written.iter().any(|range| range.contains(at)))
}

fn assert_runs_in_one_buffer(attn: &Attention, host: &Owned) {
    let expected = Expected::strict(attn, host).unwrap();
    for (name, gpu) in kernels(engine_gpu(), attn, host) {
        let (pool, mut before, mut end) =
            (buffer(&gpu, POOL_BYTES as u64), vec![FILLER; POOL_BYTES], 0);
        let at =
            |start: usize, layout| DeviceTensor::new(pool.clone(), start as u64, layout).unwrap();
        let inputs = host.map(|tensor| {
            let range = place(&mut end, &tensor.layout());
            before[range.clone()].copy_from_slice(&bytes_of(tensor));
            at(range.start, tensor.layout())
        });
        let plan = gpu.plan(attn, &inputs).unwrap();
        let (layouts, mut written) = (plan.output_layouts(), Vec::new());
        let mut outputs = Outputs::default();
        [outputs.out, outputs.stats, outputs.weights] =
            [layouts.out, layouts.stats, layouts.weights].map(|layout| {
                let range = place(&mut end, layout.as_ref()?);
                written.push(range.clone());
                Some(at(range.start, layout?))
            });

        gpu.queue().write_buffer(&pool, 0, &before);
        let bound = plan.bind(&inputs, &outputs).unwrap();
        submit(&gpu, |encoder| bound.record(encoder));
        assert_passes(&name, &plan.read(&outputs).unwrap(), &expected);

        let stray = first_stray_byte(&gpu, &pool, &before, &written);
        assert_eq!(stray, None, "{name} wrote outside {written:?}");
    }
}

#[test]
fn f32_at_unaligned_offsets() {
    for (queries, keys) in [(37, 71), (1, 601)] {
        assert_runs_in_one_buffer(
            &every_option(),
            &Shape::new(queries, keys).batch(2).heads(3, 1).every_tensor(),
        );
    }
}

/// The first and last elements of `out` each share a word with a neighbour.
#[test]
fn f16_at_odd_offsets_leaves_its_neighbours_untouched() {
    for (queries, keys) in [(37, 71), (1, 601)] {
        let shape = Shape::new(queries, keys).batch(2).heads(3, 1).features(8, 5).dtype(DType::F16);
        assert_runs_in_one_buffer(&every_option(), &shape.every_tensor());
    }
}

#[test]
fn softmax_and_row_entropy_at_unaligned_offsets() {
    let shape = Shape::new(5, 71).heads(3, 3);
    assert_runs_in_one_buffer(&every_option(), &shape.with_every_tensor(shape.scores()));
    assert_runs_in_one_buffer(&Attention::new(), &Inputs::from_weights(weights(1, &[5, 71], 1.0)));
}
