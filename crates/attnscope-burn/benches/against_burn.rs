//! Causal attention forward and backward, on our kernels and on Burn's own with autodiff: time at
//! one shape, then device memory by length. It fails if the two disagree or memory is not linear.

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
/// Past this, Burn's own needs gigabytes.
const LONGEST_FOR_BURN: usize = 4096;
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
    println!("{TIMED_SHAPE:?} in f32, {ROUNDS} rounds; results differ by at most {largest:.1e}");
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

/// What a step adds to the device, inputs included: the tensors that are live between the passes,
/// the three gradients, and all that is outside Burn's pools at the end.
fn step_bytes(attend: Attend, tokens: usize, device: &Device) -> Result<(u64, u64)> {
    let raw = attnscope_burn::gpu(device)?.device().clone();
    let live = || {
        device.sync().expect("the device works");
        device.memory_pool_usage().expect("Burn reports its memory").bytes_in_use
    };
    let (live_before, outside_before) = (live(), outside_pools(device, &raw)?);
    let problem = Problem::new([1, 1, tokens, 64], device);
    let mut between = 0;
    let _results = problem.step(attend, || between = live())?;
    let tensors = between - live_before + 3 * 4 * 64 * tokens as u64;
    Ok((tensors, outside_pools(device, &raw)?.saturating_sub(outside_before)))
}

fn compare_memory(device: &Device) -> Result<()> {
    println!("\nMiB for one head of 64 features in f32");
    println!("{:>7} {:>9} {:>9} {:>9} {:>9}", "tokens", "tensors", "scratch", "total", "Burn");
    let mut per_token = Vec::new();
    for tokens in LENGTHS {
        let (tensors, scratch) = step_bytes(ours, tokens, device)?;
        let [tensors, scratch] = [tensors, scratch].map(|bytes| bytes as f64 / MIB);
        print!("{tokens:>7} {tensors:>9.1} {scratch:>9.1} {:>9.1}", tensors + scratch);
        if tokens <= LONGEST_FOR_BURN {
            print!(" {:>9.1}", step_bytes(burns, tokens, device)?.0 as f64 / MIB);
        }
        println!();
        per_token.push((tensors + scratch) / tokens as f64);
    }
    ensure!(per_token[LENGTHS.len() - 1] <= 1.1 * per_token[0], "memory grows faster than length");
    Ok(())
}

fn main() -> Result<()> {
    let device = attnscope_burn::device()?.autodiff();
    let gpu = attnscope_burn::gpu(&device)?;
    println!("{} ({} {})", gpu.info().name, gpu.info().driver, gpu.info().driver_info);
    device.seed(0);
    compare_time(&device)?;
    compare_memory(&device)
}
