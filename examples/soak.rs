//! Makes 100,000 calls of varied lengths on one `Gpu`, and prints the process's memory as it goes.

use attnscope::ndarray::{Array3, s};
use attnscope::{Attention, Gpu, Mask, Stats};

const CALLS: usize = 100_000;

fn main() -> Result<(), attnscope::Error> {
    let (gpu, mut rng) = (Gpu::new()?, fastrand::Rng::with_seed(0));
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
    let x = Array3::<f32>::ones((2, 700, 16));
    println!("on {}\n calls  resident, MiB  pipelines", gpu.info().name);
    for call in 1..=CALLS {
        let keys = rng.usize(1..=700);
        let (q, kv) =
            (x.slice(s![.., ..rng.usize(1..=keys.min(40)), ..]), x.slice(s![.., ..keys, ..]));
        let result = attention.forward(&gpu, q, kv, kv)?;
        let last = *result.entropy()?.last().expect("at least one query");
        assert!(
            (last - (keys as f32).ln()).abs() < 1e-4,
            "call {call} gave {last} for {keys} equal keys"
        );
        if call % (CALLS / 10) == 0 {
            let resident =
                memory_stats::memory_stats().map_or(f64::NAN, |stats| stats.physical_mem as f64);
            println!(
                "{call:6}  {:13.1}  {:9}",
                resident / f64::from(1 << 20),
                gpu.pipelines_compiled()
            );
        }
    }
    Ok(())
}
