//! Requests of unequal lengths.

use crate::assert_near;
use attnscope::ndarray::{Array2, array};
use attnscope::{Attention, Cpu, Gpu, Inputs, Mask, Output, Result};

fn values() -> [Array2<f32>; 2] {
    [array![[2.0]], array![[1.0], [3.0], [8.0]]]
}

/// With a scale of 0, each query takes the mean of the values so far.
fn running_mean() -> Attention {
    Attention::new().scale(0.0).mask(Mask::causal())
}

fn check(results: &[Output]) -> Result<()> {
    assert_near(results[0].out::<f32>()?, &[2.0]);
    assert_near(results[1].out::<f32>()?, &[1.0, 2.0, 4.0]);
    Ok(())
}

#[test]
fn on_the_host() -> Result<()> {
    let values = values();
    let batch = values.each_ref().map(|x| Inputs::new(x, x, x));
    check(&running_mean().run_batch(&Cpu, &batch)?)?;
    check(&pollster::block_on(running_mean().run_batch_async(&Cpu, &batch))?)
}

#[test]
fn on_a_device() -> Result<()> {
    let (gpu, [short, long]) = (Gpu::new()?, values());
    let batch = [gpu.upload(short)?, gpu.upload(long)?].map(|x| Inputs::new(&x, &x, &x));
    let plan = gpu.plan_batch(&running_mean(), &batch)?;
    let outputs = plan.allocate_batch_outputs()?;
    gpu.submit(&plan.bind_batch(&batch, &outputs)?)?;
    check(&[plan.read(&outputs[0])?, pollster::block_on(plan.read_async(&outputs[1]))?])
}
