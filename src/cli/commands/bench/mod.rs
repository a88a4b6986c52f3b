//! `attnscope bench`.

mod cases;
mod format;
mod pairs;

use super::Verdict;
use crate::Plan;
use crate::bench::{Case, Measurement, Pair, Peaks};
use crate::cli::flags::{BackendFlags, Choice};
use crate::cli::terminal::{self, print};
use crate::front_end::{self, AnyBackend, ErrorKind};
use anyhow::{Context, Result, anyhow, ensure};
use cases::CaseFlags;
use serde_json::Value;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

/// Time the kernels on random data that is already in place
///
/// Sampled rows are checked against the reference first. On a GPU each case is submitted as the
/// library submits it, and timed until it completes, and by the device's timestamps. On the CPU the
/// whole call is timed, allocation of its results included. Rates are set against the hardware's own
/// copy bandwidth and multiply-add rate. A case that does not fit is skipped.
///
/// The attention flags apply to every case. A case keeps its own mask rules where you give none.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope bench\n  \
    attnscope bench --case decode --dtype f16 --json\n  \
    attnscope bench --case causal,causal-backward --backend cpu\n  \
    attnscope bench --serving\n  \
    attnscope bench --serving q8 --keys 8192\n  \
    attnscope bench --variants\n  \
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

/// What came of a list of cases or pairs.
struct Outcomes<T> {
    timed: Vec<T>,
    /// A sentence for each one that does not fit.
    skipped: Vec<String>,
    passed: bool,
}

impl Bench {
    pub fn execute(self) -> Result<Verdict> {
        let backend = self.backend()?;
        match self.cases.pairs() {
            Some(pairs) => self.time_pairs(&backend, &pairs),
            None => self.time_cases(&backend, &self.cases.cases(&backend)?),
        }
    }

    fn time_cases(&self, backend: &AnyBackend, cases: &[Case]) -> Result<Verdict> {
        let peaks = match backend {
            AnyBackend::Gpu(gpu) => {
                terminal::while_busy("measuring the device", || Peaks::measure(gpu))?
            }
            AnyBackend::Cpu(level) => Peaks::of_cpu(*level),
            AnyBackend::Reference => unreachable!("it was refused"),
        };
        let outcomes = self.time_each(
            cases,
            |case| case,
            |case| self.run(backend, case),
            |measurement| format::to_json(measurement, &peaks, backend),
            format::skipped_json,
        )?;
        let heading = [format::describe_backend(backend), format::describe_peaks(&peaks, backend)];
        self.finish(&heading.join("\n"), outcomes, |all| format::to_table(all, &peaks, backend))
    }

    fn time_pairs(&self, backend: &AnyBackend, pairs: &[Pair]) -> Result<Verdict> {
        let outcomes = self.time_each(
            pairs,
            |pair| &pair.case,
            |pair| Ok(pair.measure(backend, self.runs)?),
            |comparison| pairs::to_json(comparison, backend),
            pairs::skipped_json,
        )?;
        self.finish(&format::describe_backend(backend), outcomes, pairs::to_table)
    }

    /// Goes on past one that is wrong or does not fit, and prints each one's JSON as it ends.
    fn time_each<Item, Timed>(
        &self,
        items: &[Item],
        case_of: impl Fn(&Item) -> &Case,
        time: impl Fn(&Item) -> Result<Timed>,
        to_json: impl Fn(&Timed) -> Value,
        skipped_json: impl Fn(&Item, &str) -> Value,
    ) -> Result<Outcomes<Timed>> {
        let mut outcomes = Outcomes { timed: Vec::new(), skipped: Vec::new(), passed: true };
        let bar = terminal::progress_bar(items.len());
        let print_json = |line| if self.json { bar.suspend(|| print(line)) } else { Ok(()) };
        for item in bar.wrap_iter(items.iter()) {
            let Case { name, dtype, .. } = *case_of(item);
            bar.set_message(name);
            let error = match time(item) {
                Ok(timed) => {
                    print_json(to_json(&timed))?;
                    outcomes.timed.push(timed);
                    continue;
                }
                Err(error) => error,
            };
            let cause = error.downcast_ref::<front_end::Error>();
            if let Some(ErrorKind::Wrong(mismatches)) = cause.map(front_end::Error::kind) {
                for line in mismatches {
                    terminal::error(&anyhow!("case {name} is wrong, so it was not timed: {line}"));
                }
                outcomes.passed = false;
            } else if cause.is_some_and(front_end::Error::does_not_fit) {
                print_json(skipped_json(item, &format!("{error:#}")))?;
                let sentence = format!("Skipped {name} in {dtype}, which does not fit: {error:#}");
                outcomes.skipped.push(sentence);
            } else {
                return Err(error.context(format!("case {name}")));
            }
        }
        Ok(outcomes)
    }

    fn finish<Timed>(
        &self,
        heading: &str,
        Outcomes { timed, skipped, passed }: Outcomes<Timed>,
        to_table: impl Fn(&[Timed]) -> String,
    ) -> Result<Verdict> {
        if !self.json {
            print(heading)?;
            if !timed.is_empty() {
                print(format!("\n{}", to_table(&timed)))?;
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

    fn run(&self, backend: &AnyBackend, case: &Case) -> Result<Measurement> {
        let workload = case.load(backend)?;
        match (&self.wgsl, workload.plan()) {
            (Some(folder), Some(plan)) => write_shaders(folder, case, plan)
                .with_context(|| format!("cannot write shaders to {}", folder.display()))?,
            (Some(_), None) => terminal::note(format!("--wgsl has no effect on {}", case.name)),
            (None, _) => {}
        }
        Ok(workload.measure(self.runs)?)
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
