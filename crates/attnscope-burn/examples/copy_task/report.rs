//! What a run prints at its end, and the files that it leaves.

use crate::model::{HEADS, LAYERS};
use crate::plot;
use crate::train::{HELD_OUT_ANSWERS, Run};
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

pub fn print(run: &Run, accuracy: f64) {
    println!("layer  head  least entropy  largest logit");
    for layer in 0..LAYERS {
        for head in 0..HEADS {
            let spans = run.monitor.history(layer, head);
            let least = spans.iter().map(|span| span.lowest_entropy).fold(f32::NAN, f32::min);
            let logit = spans.iter().map(|span| span.max_logit).fold(f32::NAN, f32::max);
            println!("{layer:5}  {head:4}  {least:13.3}  {logit:13.0}");
        }
    }
    if let Some(loss) = run.losses.last() {
        println!("loss at step {}: {loss:.4}", run.losses.len());
    }
    println!("held-out accuracy: {:.2}% of {HELD_OUT_ANSWERS} tokens", 100.0 * accuracy);
    match run.alerts.first() {
        Some(first) => println!("alerts: {}, the first at step {}", run.alerts.len(), first.step),
        None => println!("alerts: none"),
    }
}

pub fn write_files(run: &Run, dir: &Path) -> Result<()> {
    let rows = (1..).zip(&run.losses).map(|(step, loss): (u64, _)| format!("{step},{loss}\n"));
    for (name, text) in [
        ("loss.csv", format!("step,loss\n{}", rows.collect::<String>())),
        ("loss.svg", plot::losses(&run.losses, &run.alerts)?),
        ("entropy.csv", run.monitor.to_csv()),
        ("entropy.svg", run.monitor.to_svg()),
    ] {
        let path = dir.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
    }
    eprintln!("The plots and their data are in {dir:?}.");
    Ok(())
}
