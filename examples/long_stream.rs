//! Streams 20 million tokens through a small cache, past where f32 can count positions, and shows
//! that accuracy, time and memory stay as they were.

use attnscope::ndarray::Array2;
use attnscope::{
    Attention, CacheConfig, DType, Gpu, Inputs, KvCache, Reference, Rope, Stats, Stream, wgpu,
};
use std::time::Instant;

const CHUNK: usize = 20_000;
const CHUNKS_A_LINE: usize = 100;
const LINES: usize = 10;
const FEATURES: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = CacheConfig::new(DType::F32, 1, FEATURES)
        .window(28)
        .keep_first(4)
        .rope(Rope::new(1e4))
        .tokens_at_once(CHUNK);
    let attn = Attention::new().stats(Stats::ENTROPY);
    let mut rng = fastrand::Rng::with_seed(1);
    let [q, k, v] = [(); 3]
        .map(|()| Array2::from_shape_simple_fn((CHUNK, FEATURES), || 3.5 * (rng.f32() - 0.5)));
    let host = Inputs::new(&q, &k, &v);

    // The same chunk repeats, so from its second time on the right results repeat too.
    let mut reference = Stream::new(&Reference, &config)?;
    reference.push(&attn, &host)?;
    let expected = reference.push(&attn, &host)?;

    let gpu = Gpu::new()?;
    let inputs = host.try_map(|_, tensor| gpu.upload(tensor))?;
    let mut cache = KvCache::new(&gpu, &config)?;
    let mut step = cache.bind(&attn, &inputs, &cache.allocate_outputs(&attn, &inputs)?)?;
    let mut feed = |chunks: usize| -> Result<_, Box<dyn std::error::Error>> {
        let start = Instant::now();
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        (0..chunks).try_for_each(|_| cache.record(&mut step, &mut encoder))?;
        gpu.queue().submit([encoder.finish()]);
        gpu.device().poll(wgpu::PollType::wait_indefinitely())?;
        Ok((start.elapsed(), cache.bytes() + step.extra_bytes(), step.read()?))
    };
    feed(1)?;

    println!(
        "on {}{}",
        gpu.info().name,
        if gpu.is_software() { ", a software driver" } else { "" }
    );
    println!("    tokens  ns a token  device bytes  error in out  in entropy");
    for line in 1..=LINES {
        let (time, bytes, output) = feed(CHUNKS_A_LINE)?;
        let [out, entropy] = ["out", "entropy"].map(|name| {
            let [found, exact] =
                [&output, &expected].map(|output| output.get(name).expect("asked for").to_f32());
            (found - exact).abs().into_iter().max_by(f32::total_cmp).expect("a chunk has rows")
        });
        let (tokens, each) =
            ((1 + line * CHUNKS_A_LINE) * CHUNK, time.as_nanos() / (CHUNKS_A_LINE * CHUNK) as u128);
        println!("{tokens:>10}  {each:>10}  {bytes:>12}  {out:>12.1e}  {entropy:>10.1e}");
        assert!(out <= 1e-5 && entropy <= 3e-5, "past the accuracy table");
    }
    Ok(())
}
