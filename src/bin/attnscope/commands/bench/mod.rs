//! `attnscope bench`.

mod cases;
mod measurement;
mod peaks;
mod report;

use super::Verdict;
use crate::backend::{BackendFlags, Selected};
use crate::terminal::{self, print};
use crate::workload::device::does_not_fit;
use crate::workload::{Case, Place};
use anyhow::{Context, Result, anyhow, bail};
use attnscope::Plan;
use cases::CaseFlags;
use measurement::Measurement;
use peaks::Peaks;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

/// Time the kernels on random data that is already in place
///
/// Sampled rows are checked against the reference first. On a GPU each case is submitted as the
/// library submits it, and timed until it completes, and by the device's timestamps. Its rates are
/// set against the device's own copy bandwidth and multiply-add rate. On the CPU the whole call is
/// timed, allocation of its results included. A case that does not fit is skipped.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope bench\n  \
    attnscope bench --case decode --dtype f16 --json\n  \
    attnscope bench --case causal,causal-backward --backend cpu\n  \
    attnscope bench --heads 4 --queries 8192 --keys 8192 --causal --window 512")]
pub struct Bench {
    /// Print one JSON object per case, and nothing else
    #[arg(long)]
    json: bool,
    /// Timed runs per case [default: as many as fit in a second, and at least 5]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Also write each case's shaders into this folder; implies --backend gpu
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
        let place = self.place()?;
        let cases = self.cases.cases(&place);
        let measure = |gpu| terminal::while_busy("measuring the device", || Peaks::measure(gpu));
        let peaks = place.gpu().map(measure).transpose()?;
        let (mut measurements, mut skipped, mut passed) = (Vec::new(), Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        let print_json = |line| if self.json { bar.suspend(|| print(line)) } else { Ok(()) };
        for case in &cases {
            bar.set_message(case.name);
            match self.run(&place, case) {
                Ok(Outcome::Timed(measurement)) => {
                    print_json(report::to_json(&measurement, peaks.as_ref(), &place))?;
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
                        "Skipped {} in {}, which does not fit: {error:#}",
                        case.name, case.dtype
                    ));
                }
                Err(error) => return Err(error.context(format!("case {}", case.name))),
            }
            bar.inc(1);
        }
        drop(bar);
        if !self.json {
            print(report::describe_place(&place))?;
            peaks.iter().map(report::describe_peaks).try_for_each(print)?;
            if !measurements.is_empty() {
                print(format!("\n{}", report::to_table(&measurements, peaks.as_ref())))?;
            }
            if !skipped.is_empty() {
                print(format!("\n{}", skipped.join("\n")))?;
            }
        }
        Ok(Verdict::of(passed))
    }

    fn place(&self) -> Result<Place> {
        let choice = self.backend.choice(self.wgsl.as_ref().map(|_| "--wgsl"))?;
        Ok(match self.backend.select_as(choice)? {
            Selected::Gpu(gpu) => Place::Gpu(gpu),
            Selected::Cpu(level) => Place::Cpu(level),
            Selected::Reference => {
                bail!("`bench` times the gpu or the cpu, so it cannot go with --backend reference")
            }
        })
    }

    fn run(&self, place: &Place, case: &Case) -> Result<Outcome> {
        let resident = case.load(place)?;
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
