//! `attnscope bench`.

mod cases;
mod measurement;
mod peaks;
mod report;

use super::Verdict;
use crate::backend::{BackendFlags, describe_adapter};
use crate::terminal::{self, print};
use crate::workload::Case;
use crate::workload::device::does_not_fit;
use anyhow::{Context, Result, anyhow};
use attnscope::{Gpu, Plan};
use cases::CaseFlags;
use measurement::Measurement;
use peaks::Peaks;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

/// Time the kernels on random data that is already on the device
///
/// Sampled rows are checked against the reference first. Each case is timed from submission to
/// completion, and by the device's timestamps. Its rates are set against the device's own copy
/// bandwidth and multiply-add rate. A case that does not fit the device is skipped.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope bench\n  \
    attnscope bench --case decode --dtype f16 --json\n  \
    attnscope bench --case causal,causal-backward\n  \
    attnscope bench --heads 4 --queries 8192 --keys 8192 --causal --window 512")]
pub struct Bench {
    /// Print one JSON object per case, and nothing else
    #[arg(long)]
    json: bool,
    /// Timed runs per case [default: as many as fit in a second, and at least 5]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Also write each case's shaders into this folder
    #[arg(long, value_name = "DIR")]
    wgsl: Option<PathBuf>,
    #[command(flatten)]
    cases: CaseFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

enum Outcome {
    Timed(Box<Measurement>),
    /// A line for each result that differs from the reference.
    Wrong(Vec<String>),
}

impl Bench {
    pub fn execute(self) -> Result<Verdict> {
        let gpu = self.backend.gpu("`bench`")?;
        let cases = self.cases.cases(&gpu);
        let peaks = terminal::while_busy("measuring the device", || Peaks::measure(&gpu))?;
        let (mut measurements, mut skipped, mut passed) = (Vec::new(), Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        let print_json = |line| if self.json { bar.suspend(|| print(line)) } else { Ok(()) };
        for case in &cases {
            bar.set_message(case.name);
            match self.run(&gpu, case) {
                Ok(Outcome::Timed(measurement)) => {
                    print_json(report::to_json(&measurement, &peaks, &gpu))?;
                    measurements.push(*measurement);
                }
                Ok(Outcome::Wrong(mismatches)) => {
                    for mismatch in mismatches {
                        let error =
                            anyhow!("case {} is wrong, so it was not timed: {mismatch}", case.name);
                        terminal::error(&error);
                    }
                    passed = false;
                }
                Err(error) if does_not_fit(&error) => {
                    print_json(report::skipped_json(case, &format!("{error:#}")))?;
                    skipped.push(format!(
                        "Skipped {} in {}, which does not fit the device: {error:#}",
                        case.name, case.dtype
                    ));
                }
                Err(error) => return Err(error.context(format!("case {}", case.name))),
            }
            bar.inc(1);
        }
        drop(bar);
        if !self.json {
            print(format!("backend gpu, on {}", describe_adapter(&gpu)))?;
            if gpu.is_software() {
                print("These are CPU times: they say little about a hardware GPU.")?;
            }
            print(report::describe_peaks(&peaks))?;
            if !measurements.is_empty() {
                print(format!("\n{}", report::to_table(&measurements, &peaks)))?;
            }
            if !skipped.is_empty() {
                print(format!("\n{}", skipped.join("\n")))?;
            }
        }
        Ok(Verdict::of(passed))
    }

    fn run(&self, gpu: &Gpu, case: &Case) -> Result<Outcome> {
        let resident = case.load(gpu)?;
        match (&self.wgsl, resident.plan()) {
            (Some(folder), Some(plan)) => write_shaders(folder, case, plan)
                .with_context(|| format!("cannot write shaders to {}", folder.display()))?,
            (Some(_), None) => terminal::note(format!("--wgsl has no effect on {}", case.name)),
            (None, _) => {}
        }
        let mismatches = resident.mismatches()?;
        if !mismatches.is_empty() {
            return Ok(Outcome::Wrong(mismatches));
        }
        Ok(Outcome::Timed(Box::new(Measurement::take(case, &*resident, self.runs)?)))
    }
}

fn write_shaders(folder: &Path, case: &Case, plan: &Plan) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (index, (label, source)) in plan.wgsl().into_iter().enumerate() {
        let label = label.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        fs::write(
            folder.join(format!("{}-{}-{index}-{label}.wgsl", case.name, case.dtype)),
            source,
        )?;
    }
    Ok(())
}
