//! Prints the heap that the CPU backend takes beyond its results, on one fresh thread, as the
//! length grows and as the number of sequences does.

use attnscope::ndarray::{Array1, Array4, Axis};
use attnscope::{Attention, Cpu, Inputs, Mask, Stats};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
    let long = [1024, 8192, 65_536].map(|tokens| (1, tokens, 64, false));
    let many = [false, true].map(|is_packed| (1_000_000, 2, 4, is_packed));
    println!("sequences  tokens   D  packed  tensors, KiB  scratch, KiB");
    for (sequences, tokens, features, is_packed) in long.into_iter().chain(many) {
        let (batch, rows) = if is_packed { (1, sequences * tokens) } else { (sequences, tokens) };
        let x = Array4::from_shape_fn((batch, 1, rows, features), |(b, _, i, j)| {
            (((b + i) * j) as f32).sin()
        });
        // Packed tensors have no batch axis.
        let x = if is_packed { x.remove_axis(Axis(0)).into_dyn() } else { x.into_dyn() };
        let starts = Array1::from_iter((0..=sequences).map(|index| (index * tokens) as i32));
        let mut inputs = Inputs::new(&x, &x, &x);
        inputs.query_starts = is_packed.then(|| (&starts).into());

        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
        HEAP.reset_peak_usage();
        let before = HEAP.current_usage();
        let output = pool.install(|| attention.run(&Cpu, &inputs))?;
        let results: u64 = output.iter().map(|(_, tensor)| tensor.layout().bytes()).sum();
        let scratch = (HEAP.peak_usage() - before - results as usize) / 1024;
        let tensors = (3 * x.len() * size_of::<f32>() + results as usize) / 1024;
        println!(
            "{sequences:9}  {tokens:6}  {features:2}  {is_packed:6}  {tensors:12}  {scratch:12}"
        );
    }
    Ok(())
}
