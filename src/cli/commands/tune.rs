//! `attnscope tune`.

use super::Verdict;
use crate::bench::{CallKind, Case, Race};
use crate::cli::flags::float_type;
use crate::cli::table::table;
use crate::cli::terminal::{self, print};
use crate::cli::{interrupt, tuning};
use crate::files::OutFile;
use crate::front_end::text::{describe_adapter, escape};
use crate::{DType, Gpu, Tuning};
use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use std::time::Duration;

/// Find the fastest kernel and tile on this GPU for each kind of call, and save them
///
/// A kernel replaces the default only if it is 3% faster and matches the reference. The table is for this adapter and driver,
/// and the other commands use it from then on. It goes in the user's configuration folder, or in
/// ATTNSCOPE_TUNING_DIR; delete the file to go back to the defaults. A run takes some minutes, and
/// keeps what earlier ones found for other kinds of call.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope tune\n  \
    attnscope tune --kind prefill,decode --dtype f16 --head-dim 128")]
pub struct Tune {
    /// The kinds of call to tune, separated by commas
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "prefill,decode,gradients,softmax")]
    kind: Vec<Kind>,
    /// The storage types to tune for, separated by commas
    #[arg(long, value_name = "TYPE", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "f32,f16,bf16", value_parser = float_type())]
    dtype: Vec<DType>,
    /// The head sizes to tune for, each from 1 to 512 features and separated by commas
    #[arg(long, value_name = "D", value_delimiter = ',', default_value = "64,128")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=512))]
    head_dim: Vec<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Causal attention with many queries
    Prefill,
    /// One query on many keys, with 1, 4 and 8 query heads to a KV head
    Decode,
    /// The backward pass of causal attention
    Gradients,
    /// A softmax of rows of 1,024, 8,192 and 32,768 scores
    Softmax,
}

impl Tune {
    /// Each with a name for people.
    fn cases(&self, gpu: &Gpu) -> Vec<(String, Case)> {
        let kinds = self.kind.iter().map(|kind| match kind {
            Kind::Prefill => CallKind::Prefill,
            Kind::Decode => CallKind::Decode,
            Kind::Gradients => CallKind::Gradients,
            Kind::Softmax => CallKind::Softmax,
        });
        let in_each_type = |(name, case): (String, Case)| {
            self.dtype.iter().map(move |&dtype| (name.clone(), Case { dtype, ..case }))
        };
        kinds.flat_map(|kind| kind.cases(gpu, &self.head_dim)).flat_map(in_each_type).collect()
    }

    pub fn execute(self) -> Result<Verdict> {
        let gpu = Gpu::new()?;
        let path = tuning::path_for(&gpu)?;
        let earlier = tuning::read(&path).context("to tune afresh, delete the saved table")?;
        let earlier = earlier.filter(|table| gpu.with_tuning(table).is_ok());
        let mut tuning = earlier.unwrap_or_else(|| Tuning::new(&gpu));
        let out = interrupt::deferred(|| OutFile::replacing(&path))?;

        let (cases, mut lines, mut passed) = (self.cases(&gpu), Vec::new(), true);
        let bar = terminal::progress_bar(cases.len());
        for (name, case) in bar.wrap_iter(cases.into_iter()) {
            bar.set_message(format!("{name}, {}", case.dtype));
            let mut race = match Race::run(&gpu, &case) {
                Err(error) if error.does_not_fit() => {
                    terminal::note(format!("skipped {name} in {}: {error:#}", case.dtype));
                    continue;
                }
                race => race.with_context(|| format!("{name} in {}", case.dtype))?,
            };
            passed &= race.faults.is_empty();
            race.faults.drain(..).for_each(|fault| terminal::error(&fault.into()));
            let Some(winner) = race.winner else { continue };
            race.record_in(&mut tuning)?;
            // After each kind, so that an interrupted run keeps what it found.
            interrupt::write_whole(&out, |draft| draft.write_text(&tuning.to_string()))?;

            let ms = |time: Duration| format!("{:.3}", time.as_secs_f64() * 1e3);
            let (default, dtype) = (race.default, case.dtype.to_string());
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
