//! Causal attention forward and backward, on our kernels and on Burn's own with autodiff: device
//! memory by length, then time at one shape. It fails if the two disagree or memory is not linear.

use anyhow::{Context, Result, ensure};
use attnscope::{Attention, Mask, wgpu};
use attnscope_burn::{AttentionInput, attention};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Device, Distribution, Tensor, module};
use std::time::Instant;

const TIMED_SHAPE: [usize; 4] = [1, 8, 1024, 64];
const WARM_UP_ROUNDS: usize = 3;
const ROUNDS: usize = 11;
const TARGET: f64 = 1.3;
const LENGTHS: [usize; 5] = [1024, 2048, 4096, 8192, 16384];
/// Past the first few, Burn's own needs gigabytes.
const LENGTHS_FOR_BURN: usize = 3;
const MIB: f64 = (1 << 20) as f64;

type Attend = fn([Tensor<4>; 3]) -> Tensor<4>;

fn ours([q, k, v]: [Tensor<4>; 3]) -> Tensor<4> {
    let causal = Attention::new().mask(Mask::causal());
    attention(&causal, AttentionInput::new(q, k, v)).expect("the shapes fit").out
}

fn burns([q, k, v]: [Tensor<4>; 3]) -> Tensor<4> {
    let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
    module::attention(q, k, v, None, None, options)
}

struct Problem {
    inputs: [Tensor<4>; 3],
    d_out: Tensor<4>,
}

impl Problem {
    fn new(shape: [usize; 4], device: &Device) -> Self {
        let normal = || Tensor::random(shape, Distribution::Normal(0.0, 1.0), device);
        Self { inputs: std::array::from_fn(|_| normal().require_grad()), d_out: normal() }
    }

    /// `out` and the three gradients, once the device has finished. `between` runs between passes.
    fn step(&self, attend: Attend, mut between: impl FnMut()) -> Result<Vec<Tensor<4>>> {
        let out = attend(self.inputs.clone());
        between();
        let grads = (out.clone() * self.d_out.clone()).backward();
        let gradients = self.inputs.iter().map(|input| input.grad(&grads).context("no gradient"));
        let results = gradients.chain([Ok(out.without_autodiff())]).collect();
        self.d_out.device().sync()?;
        results
    }
}

fn compare_time(device: &Device) -> Result<()> {
    let problem = Problem::new(TIMED_SHAPE, device);
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        for (attend, times) in [ours as Attend, burns].into_iter().zip(&mut times) {
            let start = Instant::now();
            let _results = problem.step(attend, || {})?;
            if round >= WARM_UP_ROUNDS {
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
        }
    }

    let mut largest = 0f32;
    for (a, b) in problem.step(ours, || {})?.iter().zip(problem.step(burns, || {})?) {
        for (a, b) in a.try_to_vec_as::<f32>()?.into_iter().zip(b.try_to_vec_as::<f32>()?) {
            ensure!((a - b).abs() <= 1e-4, "we give {a} where Burn gives {b}");
            largest = largest.max((a - b).abs());
        }
    }
    println!("\n{TIMED_SHAPE:?} in f32, {ROUNDS} rounds; results differ by at most {largest:.1e}");
    for (name, times) in ["attnscope", "Burn"].into_iter().zip(&mut times) {
        times.sort_by(f64::total_cmp);
        let (least, median, most) = (times[0], times[ROUNDS / 2], times[ROUNDS - 1]);
        println!("{name:>10}: median {median:.1} ms, from {least:.1} to {most:.1}");
    }
    let ratio = times[1][ROUNDS / 2] / times[0][ROUNDS / 2];
    println!("{ratio:.2} times as fast; the target is {TARGET}");
    Ok(())
}

/// Bytes that wgpu holds for anything but Burn's pools: our scratch memory above all.
fn outside_pools(device: &Device, raw: &wgpu::Device) -> Result<u64> {
    let report = raw.generate_allocator_report().context("this driver reports no memory")?;
    let pools = device.memory_pool_usage().context("Burn reports no memory")?;
    Ok(report.total_allocated_bytes.saturating_sub(pools.bytes_reserved))
}

/// MiB that one step needs, its inputs included.
struct Memory {
    /// The tensors that are live between the passes or after them, whichever is more.
    tensors: f64,
    /// The pages in which Burn keeps those, and any that were freed along the way.
    pools: f64,
    scratch: f64,
}

fn step_memory(attend: Attend, tokens: usize, device: &Device) -> Result<Memory> {
    let raw = attnscope_burn::gpu(device)?.device().clone();
    let usage = || {
        device.sync().expect("the device works");
        device.memory_pool_usage().expect("Burn reports its memory")
    };
    let outside_before = outside_pools(device, &raw)?;
    let problem = Problem::new([1, 1, tokens, 64], device);
    // Burn tunes its kernels in the first step, with memory that later ones do not need.
    problem.step(attend, || {})?;
    device.sync()?;
    device.memory_cleanup();

    let mut between = usage();
    let _results = problem.step(attend, || between = usage())?;
    let after = usage();
    Ok(Memory {
        tensors: between.bytes_in_use.max(after.bytes_in_use) as f64 / MIB,
        pools: between.bytes_reserved.max(after.bytes_reserved) as f64 / MIB,
        scratch: outside_pools(device, &raw)?.saturating_sub(outside_before) as f64 / MIB,
    })
}

/// Returns each length's total, by token.
fn print_memory(
    name: &str,
    attend: Attend,
    lengths: &[usize],
    device: &Device,
) -> Result<Vec<f64>> {
    println!("\n{name}: MiB for one head of 64 features in f32");
    println!("{:>7} {:>9} {:>9} {:>9} {:>9}", "tokens", "tensors", "pools", "scratch", "total");
    let row = |&tokens: &usize| {
        let Memory { tensors, pools, scratch } = step_memory(attend, tokens, device)?;
        let total = pools + scratch;
        println!("{tokens:>7} {tensors:>9.1} {pools:>9.1} {scratch:>9.1} {total:>9.1}");
        Ok(total / tokens as f64)
    };
    lengths.iter().map(row).collect()
}

fn compare_memory(device: &Device) -> Result<()> {
    let by_token = print_memory("attnscope", ours, &LENGTHS, device)?;
    ensure!(by_token[LENGTHS.len() - 1] <= by_token[0], "memory grows faster than length");
    print_memory("Burn", burns, &LENGTHS[..LENGTHS_FOR_BURN], device).map(drop)
}

fn main() -> Result<()> {
    let device = attnscope_burn::device()?.autodiff();
    let gpu = attnscope_burn::gpu(&device)?;
    println!("{} ({} {})", gpu.info().name, gpu.info().driver, gpu.info().driver_info);
    device.seed(0);
    // Burn's pages grow with the largest tensor so far, so the smallest tensors come first.
    compare_memory(&device)?;
    compare_time(&device)
}
