//! `attnscope bench`.

mod cases;
mod measurement;

use super::Verdict;
use crate::backend::{BackendFlags, describe_adapter};
use crate::terminal::{self, print};
use crate::workload::{Case, Resident};
use anyhow::{Context, Result, anyhow};
use attnscope::Plan;
use cases::CaseFlags;
use measurement::Measurement;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

/// Time the kernels on random data that is already on the device
///
/// Sampled rows are checked against the reference first. The clock runs from submission to
/// completion.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope bench\n  \
    attnscope bench --case decode --dtype f16 --json\n  \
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

impl Bench {
    pub fn execute(self) -> Result<Verdict> {
        let cases = self.cases.cases();
        let gpu = self.backend.gpu("`bench`")?;
        let (mut measurements, mut passed) = (Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        for case in &cases {
            bar.set_message(case.name);
            let about = || format!("case {}", case.name);
            let resident = Resident::new(&gpu, case).with_context(about)?;
            if let Some(folder) = &self.wgsl {
                write_shaders(folder, case, &resident.plan)
                    .with_context(|| format!("cannot write shaders to {}", folder.display()))?;
            }
            let mismatches = resident.mismatches().with_context(about)?;
            for mismatch in &mismatches {
                let error = anyhow!("case {} is wrong, so it was not timed: {mismatch}", case.name);
                bar.suspend(|| terminal::error(&error));
                passed = false;
            }
            if mismatches.is_empty() {
                let measurement =
                    Measurement::take(case, &resident, self.runs).with_context(about)?;
                if self.json {
                    bar.suspend(|| print(measurement.to_json(&gpu)))?;
                }
                measurements.push(measurement);
            }
            bar.inc(1);
        }
        drop(bar);
        if !self.json {
            print(format!("backend gpu, on {}", describe_adapter(&gpu)))?;
            if gpu.is_software() {
                print("These are CPU times: they say little about a hardware GPU.")?;
            }
            print(format!("\n{}", measurement::to_table(&measurements)))?;
        }
        Ok(Verdict::of(passed))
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
