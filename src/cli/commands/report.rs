//! `attnscope report`.

use crate::cli::flags::{AttentionFlags, BackendFlags, InputFlags, TargetFlag};
use crate::cli::interrupt;
use crate::cli::terminal::{self, print};
use crate::files::OutFile;
use crate::front_end::Options;
use crate::front_end::text::escape;
use crate::report::{self, Layers, Settings};
use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use std::path::PathBuf;

/// Draw a model's attention as one HTML file: entropy, sinks, and the cost of a smaller cache
///
/// Each file is a layer with q, k and v, as for `run`, and a folder stands for its .safetensors and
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
    attnscope report layer*.npz --causal --window 128 --keep-first 4 --out layers.html\n  \
    attnscope report step2000/ --compare step1000/ --json")]
pub struct Report {
    /// The HTML file to write. It appears only once it is complete, and never replaces a file of
    /// tensors [default: report.html, or none with --json]
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print one JSON object per line, for each layer and head, and nothing else
    #[arg(long)]
    json: bool,
    /// Say how each head differs from this earlier capture, such as another checkpoint's. Give a
    /// folder, or this flag once for each file
    #[arg(long, value_name = "INPUT")]
    compare: Vec<PathBuf>,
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
        let find = |files| Layers::find(files, &self.input.read_options(), terminal::note);
        let layers = find(&self.input.files)?;
        let before = (!self.compare.is_empty()).then(|| find(&self.compare)).transpose()?;
        let inputs = Vec::from_iter(before.iter().chain([&layers]).flat_map(Layers::paths));
        let path = self.out.clone().or_else(|| (!self.json).then(|| "report.html".into()));
        let checked = |path| {
            interrupt::deferred(|| OutFile::for_report(path, inputs.iter().map(PathBuf::as_path)))
        };
        let out = path.map(checked).transpose()?;

        let backend = self.backend.select()?;
        let measure = |layers: Layers, window| {
            let bar = terminal::progress_bar(layers.count());
            let advance = move |index, name: &str| {
                bar.set_position(index as u64);
                bar.set_message(escape(name));
            };
            report::Report::new(
                layers,
                &Settings { window, ..settings },
                &backend,
                terminal::note,
                advance,
            )
        };
        let report = measure(layers, settings.window)?;
        let compare = |before| report.compare(&measure(before, Some(report.cache_window()))?);
        let comparison = before.map(compare).transpose()?;
        if comparison.as_ref().is_some_and(|comparison| comparison.inputs_differ) {
            terminal::note(
                "the two captures are of different inputs, which changes the figures too",
            );
        }
        let mut written = None;
        if let Some(out) = &out {
            let html = report.html();
            interrupt::write_whole(out, |draft| draft.write_text(&html))?;
            let size = DecimalBytes(html.len() as u64);
            written = Some(format!("Wrote {} ({size})", escape(out.path().display())));
        }
        if self.json {
            return print(
                comparison.map_or_else(|| report.json_lines(), |x| x.json_lines().into()),
            );
        }
        print(format!("{}\n{}", report.describe_backend(), report.describe_shape()))?;
        print(format!("mask: {}\n", report.describe_masks()))?;
        print(report.findings())?;
        comparison.iter().try_for_each(print)?;
        report.target_entropy().iter().try_for_each(print)?;
        written.iter().try_for_each(print)
    }
}
