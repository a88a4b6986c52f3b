//! `attnscope report`.

use crate::flags::{AttentionFlags, BackendFlags, InputFlags, TargetFlag};
use crate::interrupt;
use crate::terminal::{self, print};
use anyhow::{Result, ensure};
use attnscope::files::OutFile;
use attnscope::front_end::Options;
use attnscope::front_end::text::escape;
use attnscope::report::{self, Layers, Settings};
use indicatif::DecimalBytes;
use std::path::PathBuf;

/// Draw a model's attention as one HTML file: entropy, sinks, and the cost of a smaller cache
///
/// Each file is a layer with q and k, as for `run`, and a folder stands for its .safetensors and
/// .npz files. Layers go in the natural order of their names. A capture's metadata give the tokens
/// and each layer's own mask rule and scale.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true).help(
    "A folder of layers, or a file for each. NAME=FILE.npy pairs are added to every layer")))]
#[command(mut_arg("window", |flag| flag.help(
    "The keys of the smaller cache to compare each layer with. A layer's own window comes only \
     from its metadata [default: the largest power of two up to a quarter of the keys]")))]
#[command(mut_arg("keep_first", |flag| flag.help(
    "How many first keys that cache keeps as well [default: 4]")))]
#[command(mut_arg("prefix", |flag| flag.help(
    "How many first keys always count towards the weight on sinks [default: 1]")))]
#[command(mut_arg("top", |flag| flag.help(
    "How many top keys to show for a query, from 1 to 16 [default: 4]")))]
#[command(mut_arg("stats", |flag| flag.hide(true)))]
#[command(mut_arg("dropout", |flag| flag.hide(true)))]
#[command(mut_arg("seed", |flag| flag.hide(true)))]
#[command(mut_arg("gradients", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  attnscope report gpt2/\n  \
    attnscope report layer*.npz --causal --window 128 --keep-first 4 --out layers.html")]
pub struct Report {
    /// The HTML file to write. It appears only once it is complete, and never replaces a file of
    /// tensors
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    attention: AttentionFlags,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Report {
    pub fn execute(self) -> Result<()> {
        let given = self.attention.options();
        ensure!(given.window != Some(0), "--window is 0, expected at least 1");
        if given.stats.is_some() {
            terminal::note("--stats has no effect on a report");
        }
        let settings = Settings {
            // Here --window and --keep-first describe the smaller cache, not the layers.
            options: Options { window: None, keep_first: None, ..given },
            window: given.window,
            keep_first: given.keep_first,
            target_entropy: self.target.target_entropy,
        };
        let layers = Layers::find(&self.input.files, &self.input.read_options(), terminal::note)?;
        let inputs = layers.paths();
        let out = interrupt::deferred(|| {
            OutFile::for_report(&self.out, inputs.iter().map(PathBuf::as_path))
        })?;

        let backend = self.backend.select()?;
        let bar = terminal::progress_bar(layers.count());
        let advance = move |index, name: &str| {
            bar.set_position(index as u64);
            bar.set_message(escape(name));
        };
        let report = report::Report::new(layers, &settings, &backend, terminal::note, advance)?;
        let html = report.html();
        interrupt::write_whole(&out, |draft| draft.write_text(&html))?;

        print(format!("{}\n{}", report.describe_backend(), report.describe_shape()))?;
        print(format!("mask: {}\n", report.describe_masks()))?;
        print(report.findings())?;
        report.target_entropy().iter().try_for_each(print)?;
        print(format!("Wrote {} ({})", escape(self.out.display()), DecimalBytes(html.len() as u64)))
    }
}
