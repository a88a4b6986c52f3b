//! The streaming cache, for host tensors and for device tensors.

use crate::assert_near;
use attnscope::ndarray::{Array2, Array4, array};
use attnscope::{
    Attention, CacheConfig, CacheStep, Cpu, DType, Gpu, Inputs, KvCache, Result, Rope, Stats,
    Stream,
};
use pollster::block_on;

#[test]
fn a_window_and_the_first_token() -> Result<()> {
    let config = CacheConfig::new(DType::F32, 1, 2).value_dim(1).window(2).keep_first(1);
    let mut stream = Stream::new(&Cpu, &config)?;
    let (x, v) = (Array2::<f32>::zeros((2, 2)), array![[3.0f32], [9.0]]);
    let (attention, inputs) = (Attention::new(), Inputs::new(&x, &x, &v));

    assert_near(stream.push(&attention, &inputs)?.out::<f32>()?, &[3.0, 6.0]);
    // The cache holds 3, 9, 3, and then 3, 3, 9.
    assert_near(block_on(stream.push_async(&attention, &inputs))?.out::<f32>()?, &[5.0, 5.0]);
    stream.reset(0)?;
    assert_near(stream.push(&attention, &inputs)?.out::<f32>()?, &[3.0, 6.0]);
    Ok(())
}

#[test]
fn rotary_embedding() -> Result<()> {
    let (q, k) =
        (Array2::<f32>::ones((2, 4)), array![[1.0f32, 2.0, 4.0, 8.0], [0.0, 0.0, 0.0, 0.0]]);
    // A pair (a, b) of the first key, one slot back, scores (a + b) cos f + (b - a) sin f.
    let score = |a: f32, b: f32, f: f32| (a + b) * f.cos() + (b - a) * f.sin();
    for (rope, logit) in [
        (Rope::new(4.0), score(1.0, 4.0, 1.0) + score(2.0, 8.0, 0.5)),
        (Rope::new(4.0).adjacent_pairs(), score(1.0, 2.0, 1.0) + score(4.0, 8.0, 0.5)),
        (Rope::new(4.0).rotated(2), score(1.0, 2.0, 1.0) + 12.0),
        (Rope::from_frequencies(vec![0.25]), score(1.0, 2.0, 0.25) + 12.0),
    ] {
        let mut stream = Stream::new(&Cpu, &CacheConfig::new(DType::F32, 1, 4).rope(rope))?;
        let attention = Attention::new().scale(1.0).stats(Stats::MAX_LOGIT);
        let result = stream.push(&attention, &Inputs::new(&q, &k, &k))?;
        assert_near(result.max_logit()?, &[15.0, logit]);
    }
    Ok(())
}

#[test]
fn on_a_device() -> Result<()> {
    let gpu = Gpu::new()?;
    let config = CacheConfig::new(DType::F32, 1, 4).batch(2).window(3).tokens_at_once(1);
    let mut cache = KvCache::new(&gpu, &config)?;
    // Keys and values, of two sequences, in three slots of 16 bytes.
    assert!(cache.bytes() >= 2 * 2 * 3 * 16);

    let token = gpu.upload(Array4::<f32>::ones((2, 1, 1, 4)))?;
    let attention = Attention::new().stats(Stats::VISIBLE_KEYS);
    let inputs = Inputs::new(&token, &token, &token);
    let outputs = cache.allocate_outputs(&attention, &inputs)?;
    let mut step: CacheStep = cache.bind(&attention, &inputs, &outputs)?;
    assert!(!step.kernel().is_empty() && step.extra_bytes() < 1 << 27);

    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    for _ in 0..4 {
        cache.record(&mut step, &mut encoder)?;
    }
    cache.reset(1, &mut encoder)?;
    gpu.queue().submit([encoder.finish()]);
    assert_near(step.read()?.visible_keys()?, &[3.0, 3.0]);
    cache.submit(&mut step)?;
    assert_near(block_on(step.read_async())?.visible_keys()?, &[3.0, 1.0]);
    Ok(())
}
