//! Prints the heap that the CPU backend takes beyond its results, on one fresh thread, as the
//! length grows.

use attnscope::{Attention, Cpu, Mask, Stats, ndarray::Array2};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
    println!("tokens  scratch, KiB");
    for tokens in [1024, 8192, 65_536] {
        let x = Array2::from_shape_fn((tokens, 64), |(i, j)| ((i * j) as f32).sin());
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
        HEAP.reset_peak_usage();
        let before = HEAP.current_usage();
        let output = pool.install(|| attention.forward(&Cpu, &x, &x, &x))?;
        let peak = HEAP.peak_usage();
        let results: u64 = output.iter().map(|(_, tensor)| tensor.layout().bytes()).sum();
        println!("{tokens:6}  {:12}", (peak - before - results as usize) / 1024);
    }
    Ok(())
}
