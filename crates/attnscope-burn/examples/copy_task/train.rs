//! The training loop, with the monitor in it, and the test that follows.

use crate::flags::Flags;
use crate::model::Gpt;
use crate::task::{ANSWERS, Batch, answer_rows};
use anyhow::Result;
use attnscope_burn::attnscope::analysis::{Alert, CollapseMonitor};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

const HELD_OUT_BATCHES: usize = 20;
pub const HELD_OUT_ANSWERS: usize = HELD_OUT_BATCHES * ANSWERS;

pub struct Run {
    pub model: Gpt,
    /// One a step, from step 1.
    pub losses: Vec<f32>,
    pub monitor: CollapseMonitor,
    pub alerts: Vec<Alert>,
}

/// Stops early if the loss is not finite, since nothing recovers from that.
pub fn train(flags: &Flags, device: &Device) -> Result<Run> {
    let device = &device.clone().autodiff();
    device.seed(flags.seed);
    // Forked, so that no seed trains on the held-out sequences.
    let mut rng = Rng::with_seed(flags.seed).fork();
    let mut model = Gpt::new(flags, device)?;
    let mut optimizer = AdamConfig::new().init();
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    let mut monitor = CollapseMonitor::default();
    let (mut losses, mut alerts) = (Vec::new(), Vec::new());

    let bar = progress_bar(flags.steps)?;
    for step in 1..=flags.steps {
        let batch = Batch::random(&mut rng);
        let (logits, summaries) = model.forward(batch.tokens(device))?;
        let loss = cross_entropy.forward(answer_rows(logits), batch.targets(device));
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(flags.learning_rate_at(step), model, gradients);

        let loss: f32 = loss.try_into_scalar()?;
        for (layer, heads) in summaries.iter().enumerate() {
            for alert in monitor.observe(step, layer, &heads.read()?)? {
                bar.suspend(|| println!("{alert}"));
                alerts.push(alert);
            }
        }
        losses.push(loss);
        bar.set_message(format!("loss {loss:.3}"));
        bar.inc(1);
        if !loss.is_finite() {
            break;
        }
    }
    bar.finish_and_clear();
    Ok(Run { model, losses, monitor, alerts })
}

/// The share of right answers on sequences that are the same for every run.
pub fn held_out_accuracy(model: &Gpt, device: &Device) -> Result<f64> {
    let model = model.valid();
    let mut rng = Rng::with_seed(0);
    let mut right = 0;
    for _ in 0..HELD_OUT_BATCHES {
        let batch = Batch::random(&mut rng);
        let (logits, _) = model.forward(batch.tokens(device))?;
        right += batch.count_right(&answer_rows(logits).try_into_vec_as()?);
    }
    Ok(right as f64 / HELD_OUT_ANSWERS as f64)
}

fn progress_bar(steps: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{elapsed:>4} {wide_bar} step {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(steps).with_style(style);
    // The clock goes on through the long first step.
    bar.enable_steady_tick(Duration::from_millis(500));
    Ok(bar)
}
