//! Jobs that would outlast a GPU watchdog go in several submissions.

use crate::device::{prepare, upload};
use crate::support::backends::{adapter, gpu};
use crate::support::inputs::{FEATURES, Shape, normal, plain};
use crate::support::runs::assert_close;
use attnscope::{Attention, Cpu, DType, Gpu, Inputs, Layout, Mask, Stats};

/// The fewest multiply-adds of an attention call's products.
fn products(shape: Shape) -> u64 {
    (shape.heads * shape.queries * shape.keys * 2 * FEATURES) as u64
}

/// What a software driver, or the fastest of GPUs, may be given at once.
fn most_work() -> u64 {
    if gpu().is_software() { 1 << 34 } else { 1 << 43 }
}

#[test]
fn submissions_grow_with_the_work_and_cover_every_step_in_order() {
    // Once a long job has had it timed, a slow device cuts short jobs too.
    let gpu = Gpu::from_adapter(&adapter()).unwrap();
    let submissions = |attn: &Attention, shape: Shape, with_gradients: bool| {
        let zeros =
            |rows| gpu.zeros(Layout::new(DType::F32, &[1, shape.heads, rows, FEATURES])).unwrap();
        let mut inputs = Inputs::new(zeros(shape.queries), zeros(shape.keys), zeros(shape.keys));
        inputs.d_out = with_gradients.then(|| zeros(shape.queries));
        let (.., bound) = prepare(&gpu, attn, &inputs);
        let runs = bound.submissions();
        assert!(runs.iter().cloned().flatten().eq(0..bound.steps()), "{runs:?}");
        runs.len() as u64
    };
    assert_eq!(submissions(&plain(), Shape::new(1024, 1024).heads(8, 8), false), 1);
    let windowed = plain().mask(Mask::causal().window(64));
    assert_eq!(submissions(&windowed, Shape::new(1 << 17, 1 << 17), false), 1);
    for shape in [
        Shape::new(1 << 17, 1 << 17),
        Shape::new(1 << 13, 1 << 21),
        Shape::new(1 << 15, 1 << 15).heads(16, 16),
    ] {
        assert!(submissions(&plain(), shape, false) >= products(shape) / most_work(), "{shape:?}");
        assert!(
            submissions(&plain(), shape, true) >= 4 * products(shape) / most_work(),
            "{shape:?}"
        );
    }
}

/// It is too long for the reference, so the CPU backend stands in.
#[test]
fn a_job_of_several_submissions_gives_the_right_results() {
    let (shape, attn) =
        (Shape::new(12_000, 12_000), plain().mask(Mask::causal()).stats(Stats::all().per_row()));
    let inputs = shape.qkv().d_out(normal(1, &[1, 1, shape.queries, FEATURES]));
    let (plan, outputs, bound) = prepare(gpu(), &attn, &upload(gpu(), &inputs));
    assert!(bound.submissions().len() > 1 || !gpu().is_software());
    gpu().submit(&bound).unwrap();

    let (found, expected) = (plan.read(&outputs).unwrap(), attn.run(&Cpu, &inputs).unwrap());
    for name in ["out", "entropy", "d_q", "d_k", "d_v"] {
        let expected = expected.get(name).unwrap().to_f32().mapv(f64::from);
        assert_close(name, &found.get(name).unwrap(), &expected, 3e-5);
    }
}
