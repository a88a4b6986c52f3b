//! Watches four heads through a mock training run, reading back a few numbers a head each step.
//!
//!     cargo run --example collapse_monitor [DIR]    # DIR gets history.csv and history.svg

use attnscope::analysis::{CollapseMonitor, CollapseRule};
use attnscope::ndarray::{Array2, Array4};
use attnscope::{Attention, Gpu, Inputs, Mask, Stats};
use std::{fs, path::PathBuf};

/// Stands in for the optimiser. Head 0 is steady, 1 learns a sharp pattern, 2 collapses over 40
/// steps, and 3 never learns.
fn temperatures(step: u64) -> [f32; 4] {
    let falling = |from: f32, to: f32, start: f32| {
        from * (to / from).powf(((step as f32 - start) / 40.0).clamp(0.0, 1.0))
    };
    [0.5, falling(2.0, 0.15, 0.0), falling(0.8, 0.003, 120.0), 20.0]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Gpu::new()?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = || Array4::from_shape_simple_fn((2, 4, 64, 16), || 4.0 * rng.f32() - 2.0);
    let temperature = gpu.upload(Array2::<f32>::ones((4, 1)))?;
    let inputs = Inputs::from_qk(gpu.upload(random())?, gpu.upload(random())?);
    let inputs = inputs.temperature(&temperature);

    let attn = Attention::new().mask(Mask::causal()).stats(Stats::HEAD_SUMMARY);
    let plan = gpu.plan(&attn, &inputs)?;
    let outputs = plan.allocate_outputs()?;
    let layer = plan.bind(&inputs, &outputs)?;

    let mut monitor = CollapseMonitor::new(CollapseRule::new().uniform_steps(50))?;
    for step in 0..200 {
        let values = temperatures(step);
        let bytes = bytemuck::cast_slice(&values);
        gpu.queue().write_buffer(temperature.buffer(), temperature.offset(), bytes);
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        layer.record(&mut encoder);
        gpu.queue().submit([encoder.finish()]);

        for alert in monitor.observe(step, 0, &plan.read_head_summaries(&outputs)?)? {
            println!("{alert}");
        }
    }

    if let Some(dir) = std::env::args_os().nth(1).map(PathBuf::from) {
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("history.csv"), monitor.to_csv())?;
        fs::write(dir.join("history.svg"), monitor.to_svg())?;
    }
    Ok(())
}
