//! Each operation against the reference. `scripts/web` runs these in Chromium too, so they do not
//! block, and report a failure as an error.

use super::calls::tiled;
use crate::Owned;
use crate::inputs::{FEATURES, Shape, every_option, normal, plain, shard};
use crate::variants::{every_variant, with_tables};
use attnscope::ndarray::ArrayD;
use attnscope::{
    Attention, Backend, CacheConfig, DType, Expected, Gpu, Gradients, Mask, Measure, Output,
    Reference, Rope, Stats, Stream, Tensor, finish_async, merge_async,
};

pub type Verdict = Result<(), Box<dyn std::error::Error>>;

pub const OPERATIONS: [&str; 6] =
    ["batch", "measures", "temperature search", "shards", "cache", "saved caches"];

pub async fn operation(name: &str, backend: &dyn Backend) -> Verdict {
    match name {
        "batch" => batch(backend).await,
        "measures" => measures(backend).await,
        "temperature search" => temperature_search(backend).await,
        "shards" => shards(backend).await,
        "cache" => cache(backend).await,
        "saved caches" => saved_caches(backend).await,
        _ => Err(format!("no operation is named {name:?}").into()),
    }
}

pub async fn on_every_kernel(gpu: &Gpu, attn: &Attention, inputs: &Owned) -> Verdict {
    let expected = Expected::strict(attn, inputs)?;
    let mut failures = Vec::new();
    for kernel in gpu.kernels_for(attn, &inputs.map(Tensor::layout))? {
        let output = attn.run_async(&gpu.with_kernel(kernel), inputs).await;
        let verdict = output.map_err(Into::into).and_then(|output| passes(&output, &expected));
        failures.extend(verdict.err().map(|error| format!("{kernel}: {error}")));
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

/// Only a plan finds a mask function's tiles on the device.
pub async fn mask_tiles_of_a_plan(gpu: &Gpu) -> Verdict {
    let shape = Shape::new(70, 130).heads(2, 1);
    let attn = every_variant(Attention::new(), Stats::ENTROPY).gradients(Gradients::empty());
    let host = with_tables(shape, 40, shape.qkv());
    let inputs = host.try_map(|_, tensor| gpu.upload(tensor))?;
    let plan = gpu.plan(&attn, &inputs)?;
    let outputs = plan.allocate_outputs()?;
    gpu.submit(&plan.bind(&inputs, &outputs)?)?;
    passes(&plan.read_async(&outputs).await?, &Expected::strict(&attn, &host)?)
}

pub fn passes(output: &Output, expected: &Expected<'_>) -> Verdict {
    let validation = expected.check(output.iter())?;
    if validation.passed() { Ok(()) } else { Err(validation.to_string().into()) }
}

/// As in the accuracy table, `bound` grows with a magnitude above 1.
fn is_close(name: &str, found: &ArrayD<f32>, exact: &ArrayD<f32>, bound: f32) -> Verdict {
    let is_near = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= bound * b.abs().max(1.0);
    if found.shape() == exact.shape() && found.iter().zip(exact).all(is_near) {
        return Ok(());
    }
    Err(format!("{name}: found {found}, expected {exact}").into())
}

async fn batch(backend: &dyn Backend) -> Verdict {
    let shapes = [(40, 9), (1, 130), (19, 66), (2, 3)];
    let batch = shapes.map(|(queries, keys)| Shape::new(queries, keys).heads(2, 1).every_tensor());
    let outputs = every_option().run_batch_async(backend, &batch).await?;
    for (index, inputs) in batch.iter().enumerate() {
        passes(&outputs[index], &Expected::strict(&every_option(), inputs)?)?;
    }
    Ok(())
}

async fn measures(backend: &dyn Backend) -> Verdict {
    let (attn, inputs) = (every_option(), tiled().every_tensor());
    for measure in [
        Measure::Weights { heads: 1..2, queries: 5..30 },
        Measure::PooledWeights { rows: 6, columns: 9 },
        Measure::TotalVariation(every_option().mask(Mask::causal().window(8))),
    ] {
        let found = attn.measure_async(backend, &inputs, &measure).await?;
        let exact = attn.measure_async(&Reference, &inputs, &measure).await?;
        is_close(&format!("{measure:?}"), &found, &exact, 1e-5)?;
    }
    Ok(())
}

async fn temperature_search(backend: &dyn Backend) -> Verdict {
    let (attn, mut inputs) = (every_option(), Shape::new(19, 70).heads(2, 1).every_tensor());
    // The target is the entropy of the keys alone.
    (inputs.temperature, inputs.sink) = (None, None);
    let solved = attn.solve_temperature_async(backend, &inputs, 1.5).await?;
    let exact = attn.run_async(&Reference, &inputs.temperature(solved.temperature)).await?;
    let entropy = exact.entropy()?.to_owned();
    is_close("entropy", &entropy, &entropy.mapv(|_| 1.5), 1e-4)
}

async fn shards(backend: &dyn Backend) -> Verdict {
    let (attn, inputs) = (every_option().stats(Stats::all().per_row()), tiled().every_tensor());
    let mut parts = Vec::new();
    for keys in [0..9, 41..70, 9..41] {
        parts.push(
            attn.partial_async(backend, &shard(&inputs, keys.clone()), keys.start, 70).await?,
        );
    }
    let ends = merge_async(backend, &parts[..2]).await?;
    let output = finish_async(backend, &[parts.remove(2), ends]).await?;
    passes(&output, &Expected::strict(&attn, &inputs)?)
}

/// A prompt that overflows the window, and then single tokens.
async fn cache(backend: &dyn Backend) -> Verdict {
    let config = CacheConfig::new(DType::F32, 1, FEATURES).window(9).keep_first(2);
    let config = config.rope(Rope::new(100.0)).tokens_at_once(24);
    let (mut stream, mut exact) =
        (Stream::new(backend, &config)?, Stream::new(&Reference, &config)?);
    let attn = plain().softcap(4.0).prefix(3);
    for (seed, tokens) in [(1, 40), (2, 1), (3, 1)] {
        let chunk = Shape::new(tokens, tokens).heads(2, 1).seed(seed).qkv();
        let chunk = chunk.sink(normal(1, &[2])).alibi(vec![0.1f32, 0.02]).temperature(vec![1.5f32]);
        push_to_both(&mut stream, &mut exact, &attn, &chunk).await?;
    }
    Ok(())
}

/// One that grows and one that keeps heavy keys, each saved and resumed after every chunk.
async fn saved_caches(backend: &dyn Backend) -> Verdict {
    let growing = CacheConfig::new(DType::F32, 1, FEATURES);
    let attn = Attention::new().stats(Stats::KEY_MASS);
    for config in [growing.clone(), growing.window(9).keep_heavy(4)] {
        let (mut stream, mut exact) =
            (Stream::new(backend, &config)?, Stream::new(&Reference, &config)?);
        for seed in [1, 2] {
            let chunk = Shape::new(40, 40).heads(2, 1).seed(seed).qkv();
            push_to_both(&mut stream, &mut exact, &attn, &chunk).await?;
            let saved = stream.save_async(0).await?;
            stream.reset(0)?;
            stream.resume(0, &saved)?;
        }
    }
    Ok(())
}

async fn push_to_both(
    stream: &mut Stream,
    exact: &mut Stream,
    attn: &Attention,
    chunk: &Owned,
) -> Verdict {
    let found = stream.push_async(attn, chunk).await?;
    for (name, exact) in exact.push_async(attn, chunk).await?.iter() {
        let found = found.get(name).ok_or(name)?.to_f32();
        is_close(name, &found, &exact.to_f32(), if name == "out" { 1e-5 } else { 3e-5 })?;
    }
    Ok(())
}
