//! Attends to 1 GiB of keys, far more than one binding holds, and checks the result against the CPU.

use attnscope::ndarray::{Array2, Zip};
use attnscope::{Attention, Cpu, Gpu, Stats};

const KEYS: usize = 1 << 22;
const FEATURES: usize = 64;

fn main() -> Result<(), attnscope::Error> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random =
        |rows, columns| Array2::from_shape_simple_fn((rows, columns), || 4.0 * rng.f32() - 2.0);
    let (q, k, v) = (random(4, FEATURES), random(KEYS, FEATURES), random(KEYS, 4));

    let (gpu, attention) = (Gpu::new()?, Attention::new().stats(Stats::ENTROPY));
    let binding = gpu.device().limits().max_storage_buffer_binding_size;
    println!(
        "{} MiB of keys on {}, whose bindings hold {} MiB",
        (4 * k.len()) >> 20,
        gpu.info().name,
        binding >> 20
    );
    let (found, expected) =
        (attention.forward(&gpu, &q, &k, &v)?, attention.forward(&Cpu, &q, &k, &v)?);
    for ((name, found), (_, expected)) in found.iter().zip(expected.iter()) {
        let differences =
            Zip::from(&found.to_f32()).and(&expected.to_f32()).map_collect(|a, b| (a - b).abs());
        println!(
            "{name}: within {:.1e} of the CPU backend",
            differences.fold(0.0, |most, &x| x.max(most))
        );
        assert!(differences.iter().all(|&difference| difference < 1e-4));
    }
    Ok(())
}
