//! `attnscope bench`.

mod cases;
mod format;

use super::Verdict;
use crate::flags::{BackendFlags, Choice};
use crate::terminal::{self, print};
use anyhow::{Context, Result, anyhow, ensure};
use attnscope::Plan;
use attnscope::bench::{Case, Measurement, Peaks};
use attnscope::front_end::{self, AnyBackend, ErrorKind};
use cases::CaseFlags;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

/// Time the kernels on random data that is already in place
///
/// Sampled rows are checked against the reference first. On a GPU each case is submitted as the
/// library submits it, and timed until it completes, and by the device's timestamps. Its rates are
/// set against the device's own copy bandwidth and multiply-add rate. On the CPU the whole call is
/// timed, allocation of its results included. A case that does not fit is skipped.
///
/// The attention flags apply to every case. A case keeps its own mask rules where you give none.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope bench\n  \
    attnscope bench --case decode --dtype f16 --json\n  \
    attnscope bench --case causal,causal-backward --backend cpu\n  \
    attnscope bench --heads 4 --queries 8192 --keys 8192 --causal --window 512")]
pub struct Bench {
    /// Print one JSON object per line, for each case and type, and nothing else
    #[arg(long)]
    json: bool,
    /// Timed runs per case [default: as many as fit in a second, and at least 5]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Also write each case's shaders into this folder, apart from those of `stream`. It implies
    /// --backend gpu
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
        let backend = self.backend()?;
        let cases = self.cases.cases(&backend)?;
        let measure = |gpu| terminal::while_busy("measuring the device", || Peaks::measure(gpu));
        let peaks = backend.gpu().map(measure).transpose()?;
        let (mut measurements, mut skipped, mut passed) = (Vec::new(), Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        let print_json = |line| if self.json { bar.suspend(|| print(line)) } else { Ok(()) };
        for case in &cases {
            bar.set_message(case.name);
            match self.run(&backend, case) {
                Ok(Outcome::Timed(measurement)) => {
                    print_json(format::to_json(&measurement, peaks.as_ref(), &backend))?;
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
                Err(error) if error.downcast_ref().is_some_and(front_end::Error::does_not_fit) => {
                    print_json(format::skipped_json(case, &format!("{error:#}")))?;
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
            print(format::describe_backend(&backend))?;
            peaks.iter().map(format::describe_peaks).try_for_each(print)?;
            if !measurements.is_empty() {
                print(format!("\n{}", format::to_table(&measurements, peaks.as_ref())))?;
            }
            if !skipped.is_empty() {
                print(format!("\n{}", skipped.join("\n")))?;
            }
        }
        Ok(Verdict::of(passed))
    }

    fn backend(&self) -> Result<AnyBackend> {
        let choice = self.backend.choice(self.wgsl.as_ref().map(|_| "--wgsl"))?;
        ensure!(
            choice != Choice::Reference,
            "`bench` times the gpu or the cpu, so it cannot go with --backend reference"
        );
        self.backend.select_as(choice)
    }

    fn run(&self, backend: &AnyBackend, case: &Case) -> Result<Outcome> {
        let workload = case.load(backend)?;
        match (&self.wgsl, workload.plan()) {
            (Some(folder), Some(plan)) => write_shaders(folder, case, plan)
                .with_context(|| format!("cannot write shaders to {}", folder.display()))?,
            (Some(_), None) => terminal::note(format!("--wgsl has no effect on {}", case.name)),
            (None, _) => {}
        }
        match workload.measure(self.runs) {
            Ok(measurement) => Ok(Outcome::Timed(Box::new(measurement))),
            Err(error) => match error.kind() {
                ErrorKind::Wrong(mismatches) => Ok(Outcome::Wrong(mismatches.clone())),
                _ => Err(error.into()),
            },
        }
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
