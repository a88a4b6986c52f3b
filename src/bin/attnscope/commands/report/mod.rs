//! `attnscope report`.

mod cache;
mod findings;
mod layer;
mod page;
mod pictures;
mod stack;
mod unpad;

use crate::backend::{BackendFlags, Selected};
use crate::files::{OutFile, split_name};
use crate::inputs::{InputFlags, Operation};
use crate::options::Options;
use crate::rows::Rows;
use crate::table::count;
use crate::target::{Solved, Target};
use crate::terminal::{self, escape, print};
use anyhow::{Context, Result, ensure};
use cache::Cache;
use findings::Findings;
use indicatif::DecimalBytes;
use layer::{Call, Layer};
use pictures::Resolution;
use stack::{Member, Stack};
use std::collections::BTreeMap;
use std::io::Write;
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
    "The smaller cache to compare each layer with [default: about a quarter of the keys]")))]
#[command(mut_arg("keep_first", |flag| flag.help(
    "How many first keys that cache keeps as well [default: 4]")))]
#[command(mut_arg("prefix", |flag| flag.help(
    "How many first keys always count towards the weight on sinks [default: 1]")))]
#[command(mut_arg("stats", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  attnscope report gpt2/\n  \
    attnscope report layer*.npz --causal --window 128 --keep-first 4 --out layers.html")]
pub struct Report {
    /// The HTML file to write
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    backend: BackendFlags,
}

/// Everything that a report says about a model.
struct Survey {
    stack: Stack,
    /// The shape that every layer has.
    rows: Rows,
    resolution: Resolution,
    cache: Cache,
    /// The flags that the layers share.
    options: Options,
    layers: Vec<Layer>,
}

impl Report {
    pub fn execute(self) -> Result<()> {
        ensure!(self.options.window != Some(0), "--window is 0, expected at least 1");
        if self.options.stats.is_some() {
            terminal::note("--stats has no effect on a report");
        }
        let stack = Stack::find(&self.input)?;
        let files = stack.members.iter().flat_map(|member| &member.files);
        let out = OutFile::new(&self.out, files.map(|file| split_name(file).1))?;
        ensure!(
            !stack::is_layer_file(&self.out),
            "{}: a report is HTML, and this is the name of a tensor file",
            OutFile::about(&self.out)
        );

        let (survey, solved) = self.survey(stack, &self.backend.select()?)?;
        let findings = Findings::of(&survey);
        let html = page::render(&survey, &findings, solved.as_ref());
        out.write(|mut file| Ok(file.write_all(html.as_bytes())?))?;

        print(format!("{}\n{}", survey.layers[0].backend, survey.describe()))?;
        print(format!("mask: {}\n", survey.describe_masks()))?;
        print(findings)?;
        solved.iter().try_for_each(print)?;
        print(format!("Wrote {} ({})", escape(self.out.display()), DecimalBytes(html.len() as u64)))
    }

    /// Measures the layers in turn, with one in memory at a time.
    fn survey(&self, stack: Stack, backend: &Selected) -> Result<(Survey, Option<Solved>)> {
        let bar = terminal::progress_bar(stack.members.len());
        let (mut first, mut layers, mut solved) = (None, Vec::new(), Vec::new());
        for member in &stack.members {
            bar.set_message(escape(&member.name));
            let mut call = self.load(member)?;
            let (rows, resolution, cache) = &*first.get_or_insert_with(|| {
                let resolution = Resolution::within_budget(stack.members.len(), &call.rows);
                (call.rows.clone(), resolution, Cache::new(&self.options, call.rows.keys))
            });
            stack.check_shape(member, &call.rows, rows)?;
            let mut measure = || {
                call.move_padding_to_the_end()?;
                let attention = call.options.attention();
                solved.extend(self.target.solve(&attention, backend.as_dyn(), &mut call.inputs)?);
                Layer::measure(&call, backend, resolution, cache)
            };
            layers.push(measure().with_context(|| member.name.clone())?);
            bar.inc(1);
        }
        let (rows, resolution, cache) = first.expect("a stack has a layer");
        let survey = Survey { stack, rows, resolution, cache, options: self.options, layers };
        Ok((survey, solved.into_iter().reduce(Solved::and)))
    }

    fn load(&self, member: &Member) -> Result<Call> {
        let mut catalog = self.input.open_files(&member.files, None)?.forward_only();
        let operation = catalog.operation(&[Operation::Attention])?;
        catalog.forget("v");
        // Here --window and --keep-first describe the smaller cache, not the layer.
        let flags =
            Options { window: None, keep_first: None, stats: Some(layer::STATS), ..self.options };
        let options = catalog.capture()?.defaults_for(flags);
        // The smaller cache goes by position, so --query-offset is never idle.
        let inputs = catalog.load(operation, &Options { query_offset: None, ..options })?;
        let (rows, mask) = (Rows::of(&inputs)?, options.describe_mask(&inputs));
        Ok(Call { rows, mask, moved_by: Vec::new(), options, inputs })
    }
}

impl Survey {
    fn describe(&self) -> String {
        let Rows { sequences, heads, queries, keys, .. } = self.rows;
        let mut length = count(keys, "token", "tokens");
        if queries != keys {
            length =
                format!("{} on {}", count(queries, "query", "queries"), count(keys, "key", "keys"));
        }
        if sequences > 1 {
            length = format!("{sequences} sequences of {length}");
        }
        let layers = count(self.layers.len(), "layer", "layers");
        let is_padded = self.layers.iter().any(|layer| layer.is_left_padded);
        let padding = if is_padded { ", counted from the end of the left padding" } else { "" };
        format!("{layers} of {}, {length}{padding}", count(heads, "head", "heads"))
    }

    /// The layers' mask, or each of their masks with how many layers have it.
    fn describe_masks(&self) -> String {
        let mut uses = BTreeMap::new();
        self.layers.iter().for_each(|layer| *uses.entry(&layer.mask).or_insert(0) += 1);
        if uses.len() == 1 {
            return self.layers[0].mask.clone();
        }
        let each = |(mask, layers)| format!("{mask} in {}", count(layers, "layer", "layers"));
        Vec::from_iter(uses.into_iter().map(each)).join("; ")
    }

    /// Each layer, with where it came from.
    fn numbered(&self) -> impl Iterator<Item = (&Member, &Layer)> {
        self.stack.members.iter().zip(&self.layers)
    }
}
