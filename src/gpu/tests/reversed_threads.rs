//! Runs every kernel that has a barrier with its threads in reverse order.
//!
//! Between two barriers lavapipe runs a workgroup's subgroups one after another, first to last. That
//! hides a missing barrier wherever an earlier thread writes and a later one reads. The other tests
//! run that order, and these the opposite.

use super::samples::samples;
use super::trials::posing;
use crate::DType::{self, BF16, F16, F32};
use crate::gpu::Gpu;
use crate::gpu::shader::Shader;
use crate::{
    Attention, Backend, CacheConfig, Expected, Inputs, Mask, Measure, Reference, Stats, Stream,
    Tensor,
};
use ndarray::ArrayD;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::Write;
use wgpu::Features;

const BARRIER: &str = "workgroupBarrier();";

thread_local! {
    static IS_REVERSED: Cell<bool> = const { Cell::new(false) };
    /// Shaders that have this text lose the last barrier before it.
    static AFTER_LOST_BARRIER: Cell<Option<&'static str>> = const { Cell::new(None) };
    /// The `variant` of each shader that was reversed.
    static REVERSED: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
}

/// The shader as the test on this thread wants it.
pub fn rewrite(shader: &Shader, mut wgsl: String) -> String {
    if let Some(end) = AFTER_LOST_BARRIER.get().and_then(|text| wgsl.find(text)) {
        let start = wgsl[..end].rfind(BARRIER).unwrap();
        wgsl.replace_range(start..start + BARRIER.len(), "");
    }
    if IS_REVERSED.get() && has_barrier(&wgsl) {
        let name = variant(shader.source.name(), wgsl.contains("subgroupShuffle"));
        REVERSED.with_borrow_mut(|names| names.insert(name));
        wgsl = reversed(&wgsl);
    }
    wgsl
}

fn has_barrier(wgsl: &str) -> bool {
    wgsl.contains("Barrier(") || wgsl.contains("workgroupUniformLoad(")
}

fn variant(kernel: &str, shuffles: bool) -> String {
    if shuffles { format!("{kernel} with subgroups") } else { kernel.into() }
}

/// Has `main` count its threads and subgroups from the last. Places within a subgroup stay, since its
/// threads run in step, and a shuffle by XOR pairs the same threads either way.
fn reversed(wgsl: &str) -> String {
    let (pieces, main) = wgsl.split_once("fn main(").unwrap();
    let (arguments, body) = main.split_once('{').unwrap();
    let other_numbers = ["(local_invocation_id)", "(global_invocation_id)"];
    assert!(!pieces.contains("@builtin") && !other_numbers.iter().any(|id| arguments.contains(id)));
    let name_of = |builtin: &str| {
        let (_, rest) = arguments.split_once(&format!("@builtin({builtin}) "))?;
        Some(rest.split_once(':')?.0)
    };
    let mut counts = vec![(name_of("local_invocation_index").unwrap(), "THREADS")];
    counts.extend(name_of("subgroup_id").map(|name| (name, name_of("num_subgroups").unwrap())));

    let (mut arguments, mut renumbering) = (arguments.to_owned(), String::new());
    for (name, count) in counts {
        arguments = arguments.replace(&format!(" {name}:"), &format!(" true_{name}:"));
        renumbering += &format!("let {name} = {count} - 1u - true_{name};");
    }
    format!("{pieces}fn main({arguments}{{{renumbering}{body}")
}

/// Every kernel has a sample, so a new one counts at once.
fn variants_with_barriers() -> BTreeSet<String> {
    let mut variants = BTreeSet::new();
    for source in samples().into_iter().map(|(_, shader)| shader.source) {
        if source.with_pieces().iter().any(|file| has_barrier(file.text)) {
            let may_shuffle = source.text.contains("#if SUBGROUPS");
            variants.extend([false, may_shuffle].map(|shuffles| variant(source.name(), shuffles)));
        }
    }
    variants
}

/// It runs no trial, which would replace a wrong kernel.
fn hardware_with(features: Features) -> Gpu {
    posing(|hardware| hardware.is_software = false).on_trial(features)
}

fn forcing(kernel: &str, gpu: &Gpu) -> Gpu {
    gpu.with_kernel(kernel.parse().unwrap())
}

/// These tests rest on lavapipe's order and on its matrices. CI requires that driver.
fn is_on_lavapipe() -> bool {
    let gpu = Gpu::new().unwrap();
    let is_lavapipe =
        gpu.is_software() && gpu.kernels().iter().any(|kernel| kernel.uses_matrices());
    if !is_lavapipe {
        writeln!(std::io::stderr(), "SKIPPED: reversing threads needs lavapipe 26").unwrap();
    }
    is_lavapipe
}

fn random(seed: u64, shape: &[usize]) -> ArrayD<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn(shape, || 4.0 * rng.f32() - 2.0)
}

const KEYS: usize = 250;

/// The logits rise from tile to tile, so that sums are rescaled.
fn qkv(dtype: DType, queries: usize) -> Inputs<Tensor<'static>> {
    let (mut q, mut k) = (random(0, &[2, queries, 16]), random(1, &[1, KEYS, 16]));
    q.slice_mut(ndarray::s![.., .., 0]).fill(4.0);
    (0..KEYS).for_each(|key| k[[0, key, 0]] = (key as f32 - KEYS as f32) / 8.0);
    let [q, k, v] = [q, k, random(2, &[1, KEYS, 16])].map(|x| Tensor::from(x).cast(dtype));
    Inputs::new(q, k, v)
}

/// With a mask that hides whole tiles, which threads must agree to skip.
fn masked(dtype: DType, queries: usize) -> Inputs<Tensor<'static>> {
    let is_seen = |at: ndarray::IxDyn| !(64..128).contains(&at[1]);
    qkv(dtype, queries).mask(ArrayD::from_shape_fn(vec![queries, KEYS], is_seen))
}

fn training(dtype: DType) -> Inputs<Tensor<'static>> {
    let d_out = Tensor::from(random(3, &[2, 150, 16])).cast(dtype);
    masked(dtype, 150).sink(random(4, &[2])).d_out(d_out)
}

/// The rows are long enough for many subgroups each.
fn scores(keys: usize) -> Inputs<Tensor<'static>> {
    Inputs::from_scores(random(5, &[2, 3, keys]))
}

/// Each row's gradients have another mean, so that a stale one shows.
fn softmax_training() -> Inputs<Tensor<'static>> {
    scores(4099).d_weights(random(7, &[2, 3, 4099]) + random(8, &[2, 3, 1]))
}

fn run(gpu: &Gpu, stats: Stats, inputs: &Inputs<Tensor<'_>>) -> Result<(), String> {
    let attention = Attention::new().stats(stats);
    let output = attention.run(gpu, inputs).unwrap();
    let validation = Expected::strict(&attention, inputs).unwrap().check(output.iter()).unwrap();
    if validation.passed() { Ok(()) } else { Err(format!("{}: {validation}", output.kernel())) }
}

/// It has enough sequences, pages and candidates to reach every subgroup.
fn forked_with_heavy_keys(backend: &dyn Backend) -> ArrayD<f32> {
    let config = CacheConfig::new(F32, 1, 4).batch(20).page_size(2).window(3).keep_heavy(30);
    let mut stream = Stream::new(backend, &config).unwrap();
    let push = |stream: &mut Stream, seed: u64, tokens| {
        let [q, k, v] = [0, 1, 2].map(|which| random(3 * seed + which, &[20, 1, tokens, 4]));
        stream.push(&Attention::new(), &Inputs::new(q, k, v)).unwrap().into_out().unwrap()
    };
    push(&mut stream, 0, 50);
    stream.fork(19, 0).unwrap();
    push(&mut stream, 1, 40);
    push(&mut stream, 2, 3)
}

#[test]
fn every_kernel_with_a_barrier_is_right_in_reverse() {
    if !is_on_lavapipe() {
        return;
    }
    IS_REVERSED.set(true);
    let per_row = Stats::all().per_row() | Stats::TOP_KEYS;
    let [hardware, software] =
        [hardware_with(Features::SHADER_F16), Gpu::new().unwrap().on_trial(Features::SHADER_F16)];
    let per_key = per_row | Stats::KEY_MASS;
    for (gpu, stats, inputs) in [
        (forcing("prefill", &hardware), per_key | Stats::HEAD_SUMMARY, training(F32)),
        (forcing("matrix-8", &hardware), per_key, training(F16)),
        // There it has AMD's shaders, whose operands wait in workgroup memory.
        (forcing("matrix-16", &software), per_key, training(BF16)),
        // There its splits are long enough for a workgroup to loop over several tiles.
        (forcing("decode", &software), per_row, masked(F16, 2)),
    ] {
        run(&gpu, stats, &inputs).unwrap();
    }

    let weights = random(6, &[3, 9001]).mapv(|x| x.abs() / 9001.0);
    let [with_subgroups, without] = [Features::SUBGROUP, Features::empty()].map(hardware_with);
    for gpu in [&with_subgroups, &without] {
        // The second is split, and its many records are merged by several subgroups.
        for keys in [4099, 400_001] {
            run(gpu, per_row | Stats::WEIGHTS, &scores(keys)).unwrap();
        }
        run(gpu, Stats::ENTROPY, &Inputs::from_weights(weights.clone())).unwrap();
    }
    run(&without, Stats::empty(), &softmax_training()).unwrap();
    let inputs = scores(4099);
    for measure in [
        Measure::PooledWeights { rows: 1, columns: 3 },
        Measure::TotalVariation(Attention::new().mask(Mask::causal().window(2000))),
    ] {
        let found = Attention::new().measure(&without, &inputs, &measure).unwrap();
        let exact = Attention::new().measure(&Reference, &inputs, &measure).unwrap();
        assert!((found - exact).iter().all(|error| error.abs() <= 1e-5), "{measure:?}");
    }
    let pool = random(9, &[70, 1, 2, 4]);
    let table = ArrayD::from_shape_fn(vec![70, 2], |at| (at[0] + 9 * at[1]) as i32 % 70);
    let paged = Inputs::new(random(10, &[1, 70, 4]), &pool, &pool).page_table(table);
    run(&software, per_row, &paged.query_starts(Vec::from_iter(0..71)).key_lengths(vec![3; 70]))
        .unwrap();
    let [found, exact] = [&software as &dyn Backend, &Reference].map(forked_with_heavy_keys);
    assert!((found - exact).iter().all(|error| error.abs() <= 1e-5));
    assert_eq!(REVERSED.take(), variants_with_barriers(), "a kernel needs a call here");
}

#[test]
fn a_lost_barrier_that_the_usual_order_hides_gives_a_wrong_result_in_reverse() {
    if !is_on_lavapipe() {
        return;
    }
    // In `backward_softmax`, a row's first thread has just stored the mean that the others read.
    AFTER_LOST_BARRIER.set(Some("let whole = whole_row_of"));
    let gradients = || run(&hardware_with(Features::empty()), Stats::empty(), &softmax_training());
    gradients().unwrap();
    IS_REVERSED.set(true);
    gradients().unwrap_err();
}

#[test]
fn a_lost_barrier_among_subgroups_or_matrices_gives_a_wrong_result_in_reverse() {
    if !is_on_lavapipe() {
        return;
    }
    IS_REVERSED.set(true);
    AFTER_LOST_BARRIER.set(Some("state = lane_states[first]"));
    run(&hardware_with(Features::SUBGROUP), Stats::WEIGHTS, &scores(4099)).unwrap_err();
    AFTER_LOST_BARRIER.set(Some("fn multiply_strip"));
    let matrices = forcing("matrix-8", &hardware_with(Features::SHADER_F16));
    run(&matrices, Stats::ENTROPY, &qkv(F16, 150)).unwrap_err();
}
