//! `attnscope tune`.

mod cases;
mod race;

use super::Verdict;
use crate::backend::describe_adapter;
use crate::table::table;
use crate::terminal::{self, escape, print};
use crate::workload::device::does_not_fit;
use crate::{tuning, whole_file};
use anyhow::{Context, Result};
use attnscope::{Gpu, Tuning};
use cases::CaseFlags;
use std::io::Write;
use std::time::Duration;

/// Find the fastest kernel and tile on this GPU for each kind of call, and save them
///
/// Each winner is checked against the reference first. The table is for this adapter and driver,
/// and the other commands use it from then on. It goes in the user's configuration folder, or in
/// ATTNSCOPE_TUNING_DIR; delete the file to go back to the defaults. A run takes some minutes, and
/// keeps what earlier ones found for other kinds of call.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope tune\n  \
    attnscope tune --kind prefill,decode --dtype f16 --head-dim 128")]
pub struct Tune {
    #[command(flatten)]
    cases: CaseFlags,
}

impl Tune {
    pub fn execute(self) -> Result<Verdict> {
        let gpu = Gpu::new()?;
        let path = tuning::path_for(&gpu)?;
        let earlier = tuning::read(&path).context("to tune afresh, delete the saved table")?;
        let earlier = earlier.filter(|table| gpu.with_tuning(table).is_ok());
        let mut tuning = earlier.unwrap_or_else(|| Tuning::new(&gpu));
        let unwritable = || format!("cannot write {}", escape(path.display()));
        std::fs::create_dir_all(path.parent().expect("it is in a folder"))
            .with_context(unwritable)?;
        whole_file::check(&path).with_context(unwritable)?;

        let (cases, mut lines, mut passed) = (self.cases.cases(&gpu), Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        for (name, case) in bar.wrap_iter(cases.into_iter()) {
            bar.set_message(format!("{name}, {}", case.dtype));
            let outcome = match race::run(&gpu, &case) {
                Err(error) if does_not_fit(&error) => {
                    terminal::note(format!("skipped {name} in {}: {error:#}", case.dtype));
                    continue;
                }
                outcome => outcome.with_context(|| format!("{name} in {}", case.dtype))?,
            };
            outcome.faults.iter().for_each(terminal::error);
            passed &= outcome.faults.is_empty();
            let Some(winner) = outcome.winner else { continue };
            // The default is not pinned, since a later version may have a better one.
            let chosen = Some(winner.kernel).filter(|&kernel| kernel != outcome.default.kernel);
            tuning.prefer(&case.options.attention(), &case.layouts(), chosen)?;
            // After each kind, so that an interrupted run keeps what it found.
            whole_file::write(&path, |mut file| Ok(write!(file, "{tuning}")?))
                .with_context(unwritable)?;

            let ms = |time: Duration| format!("{:.3}", time.as_secs_f64() * 1e3);
            let (default, dtype) = (outcome.default, case.dtype.to_string());
            let kernels = [default.kernel, winner.kernel].map(|kernel| kernel.to_string());
            let gain = format!("{:.2}", default.time.div_duration_f64(winner.time));
            let times = [ms(default.time), ms(winner.time), gain];
            lines.push([&[name, dtype][..], &kernels, &times].concat());
        }
        drop(bar);
        print(format!("backend gpu, on {}\n", describe_adapter(&gpu)))?;
        gpu.passed_over().iter().try_for_each(|failure| print(format!("{failure}\n")))?;
        if !lines.is_empty() {
            let header =
                ["call", "type", "default", "chosen", "default ms", "chosen ms", "speed-up"];
            print(format!("{}\n\nWrote {}", table(header, 4, lines), escape(path.display())))?;
        }
        Ok(Verdict::of(passed))
    }
}
