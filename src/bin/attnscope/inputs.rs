//! Picks a call's tensors out of the user's files.

use crate::capture::Capture;
use crate::files::{Source, Stored};
use crate::foreign_mask;
use crate::gradients::is_gradient;
use crate::names::{advice_on, standard_name};
use crate::options::Options;
use crate::table::count;
use crate::terminal;
use anyhow::{Context, Result, bail, ensure};
use attnscope::{Inputs, Tensor};
use clap::{Args, ValueEnum};
use indicatif::BinaryBytes;
use std::path::PathBuf;

/// The inputs and results whose axes `--layout` orders.
const IN_LAYOUT: [&str; 8] = ["q", "k", "v", "out", "d_q", "d_k", "d_v", "d_out"];
/// The most names that one message lists. A model's checkpoint has hundreds.
const MOST_NAMES: usize = 24;

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct InputFlags {
    /// .safetensors or .npz files that hold tensors by name, or NAME=FILE.npy pairs
    #[arg(value_name = "INPUT")]
    pub files: Vec<PathBuf>,
    /// The order of the axes of q, k, v and out, and of their gradients
    #[arg(long, value_enum, default_value_t = AxisOrder::Bhnd, ignore_case = true)]
    pub layout: AxisOrder,
    /// Refuse compressed input that unpacks to more than this: bytes, or 500MB, 8GiB and so on
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = |text: &str| parse_size::parse_size(text))]
    unpack_limit: u64,
    /// Take nothing from a capture's metadata: no mask rule, scale, softcap or tokens
    #[arg(long)]
    ignore_metadata: bool,
    /// Leave out the tensors with these names
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    ignore: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum AxisOrder {
    /// Batch, heads, tokens, features
    Bhnd,
    /// Batch, tokens, heads, features
    Bnhd,
}

impl AxisOrder {
    /// Goes from this order to the library's, or back: the swap is its own inverse.
    pub fn swap<'a>(self, tensor: Tensor<'a>) -> Result<Tensor<'a>> {
        Ok(match (self, tensor.shape().len()) {
            (Self::Bnhd, 3) => tensor.permute(&[1, 0, 2])?,
            (Self::Bnhd, 4) => tensor.permute(&[0, 2, 1, 3])?,
            _ => tensor,
        })
    }

    /// A note if, read in this order, the keys have more heads than tokens.
    fn doubt(self, inputs: &Inputs<Tensor<'_>>) -> Option<String> {
        let &[.., heads, tokens, _] = inputs.k.as_ref()?.shape() else { return None };
        let (other, flag) = match self {
            Self::Bhnd => ("[B, N, H, D]", "bnhd"),
            Self::Bnhd => ("[B, H, N, D]", "bhnd"),
        };
        let tokens_read = count(tokens, "token", "tokens");
        (heads > tokens.max(1)).then(|| {
            format!("`k` is read as {heads} heads of {tokens_read}. If it is {other}, use --layout {flag}")
        })
    }

    /// Results as a file gets them: `out`, `d_q`, `d_k` and `d_v` in this order, and the rest as
    /// they are.
    pub fn as_saved<'a>(
        self,
        results: &'a [(&'a str, Tensor<'_>)],
    ) -> Result<Vec<(&'a str, Tensor<'a>)>> {
        let saved = results.iter().map(|(name, tensor)| match *name {
            name if IN_LAYOUT.contains(&name) => Ok((name, self.swap(tensor.view())?)),
            name => Ok((name, tensor.view())),
        });
        saved.collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Attention,
    Softmax,
    RowEntropy,
}

impl Operation {
    fn required(self) -> &'static [&'static str] {
        match self {
            Self::Attention => &["q", "k"],
            Self::Softmax => &["scores"],
            Self::RowEntropy => &["weights"],
        }
    }

    fn uses(self, name: &str) -> bool {
        match name {
            "q" | "k" | "v" | "d_out" => self == Self::Attention,
            "scores" | "d_weights" => self == Self::Softmax,
            "weights" => self == Self::RowEntropy,
            // It means something only on the device that wrote it.
            "saved" => false,
            _ => self != Self::RowEntropy && Inputs::<()>::default().field_mut(name).is_some(),
        }
    }
}

/// A tensor that some file has.
struct Entry {
    source: usize,
    index: usize,
    /// As the file spells it.
    written: String,
    /// As the library does.
    name: String,
}

impl Entry {
    fn is_foreign_mask(&self) -> bool {
        self.name == "mask" && !self.written.eq_ignore_ascii_case("mask")
    }
}

/// The open input files, none of whose tensors has been read yet.
pub struct Catalog<'a> {
    flags: &'a InputFlags,
    pub sources: Vec<Source>,
    entries: Vec<Entry>,
    takes_gradients: bool,
}

impl InputFlags {
    /// A `.npy` file with no name gets `default_name`.
    pub fn open(&self, default_name: Option<&str>) -> Result<Catalog<'_>> {
        self.open_files(&self.files, default_name)
    }

    /// [`open`](Self::open) for other files than the arguments themselves.
    pub fn open_files(&self, files: &[PathBuf], default_name: Option<&str>) -> Result<Catalog<'_>> {
        let sources = files.iter().map(|file| Source::open(file, default_name));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let mut entries = Vec::new();
        for (source, Source { archive, .. }) in sources.iter().enumerate() {
            for (index, written) in archive.names().into_iter().enumerate() {
                if !self.ignore.iter().any(|name| name.eq_ignore_ascii_case(&written)) {
                    entries.push(Entry { source, index, name: standard_name(&written), written });
                }
            }
        }
        Ok(Catalog { flags: self, sources, entries, takes_gradients: true })
    }
}

impl Catalog<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    /// Leaves a tensor unread, without a note.
    pub fn forget(&mut self, name: &str) {
        self.entries.retain(|entry| entry.name != name);
    }

    /// For a command with no backward pass: incoming gradients count as unused.
    pub fn forward_only(self) -> Self {
        Self { takes_gradients: false, ..self }
    }

    /// What the files say about themselves. It is empty if none of them is a capture.
    pub fn capture(&self) -> Result<Capture> {
        if self.flags.ignore_metadata { Ok(Capture::default()) } else { Capture::of(&self.sources) }
    }

    /// The first of `operations` whose tensors are all there.
    pub fn operation(&self, operations: &[Operation]) -> Result<Operation> {
        let is_possible =
            |operation: &Operation| operation.required().iter().all(|name| self.has(name));
        operations.iter().copied().find(is_possible).with_context(|| {
            let needs = operations
                .iter()
                .map(|operation| format!("`{}`", operation.required().join("` and `")));
            let hint = match operations {
                [Operation::Attention] if self.has("scores") => {
                    ". For scores, use `attnscope softmax`"
                }
                [Operation::Softmax] if self.has("q") => {
                    ". For q and k, use `attnscope run --stats weights`"
                }
                _ if self.has("arr_0") => ". Name the arrays, as in np.savez(FILE, q=q, k=k, v=v)",
                _ => "",
            };
            let files = self.sources.iter().map(|source| source.path.display().to_string());
            format!(
                "{}: found {}, expected {}{hint}",
                files.collect::<Vec<_>>().join(", "),
                list(self.entries.iter()),
                needs.collect::<Vec<_>>().join(", or "),
            )
        })
    }

    /// Reads the tensors that `operation` uses. Those it leaves, and idle flags, get a note.
    pub fn load(
        mut self,
        operation: Operation,
        options: &Options,
    ) -> Result<Inputs<Tensor<'static>>> {
        let entries = std::mem::take(&mut self.entries);
        let (mut used, unused): (Vec<_>, Vec<_>) =
            entries.iter().partition(|Entry { name, .. }| {
                operation.uses(name) && (self.takes_gradients || !is_gradient(name))
            });
        self.check_repeats(&used, options)?;
        if operation != Operation::RowEntropy {
            self.check_unused(&unused, options)?;
        }
        // How to read another library's mask depends on the shapes of the rest.
        used.sort_by_key(|entry| entry.is_foreign_mask());
        self.check_unpacked_size(&used)?;

        let (mut inputs, mut shared_type) = (Inputs::default(), None);
        for entry in used {
            let stored = terminal::while_busy("reading", || {
                self.sources[entry.source].archive.read(entry.index)
            });
            let tensor = stored.and_then(|stored| {
                if entry.is_foreign_mask() {
                    return self.convert_foreign_mask(entry, &stored, &inputs);
                }
                if matches!(entry.name.as_str(), "q" | "k" | "v") {
                    let (first, its_type) = *shared_type.get_or_insert((entry, stored.scalar()));
                    ensure!(
                        stored.scalar().as_computed() == its_type.as_computed(),
                        "found {}, but `{}` is {its_type}: save both in one type",
                        stored.scalar(),
                        first.written
                    );
                }
                Ok((entry.name.as_str(), self.convert(entry, &stored)?))
            });
            let (name, tensor) = tensor.with_context(|| self.locate(entry))?;
            *inputs.field_mut(name).expect("a used name is a field") = Some(tensor);
        }
        if !unused.is_empty() {
            terminal::note(format!("unused: {}", list(unused.into_iter())));
        }
        if self.flags.layout != AxisOrder::Bhnd && operation != Operation::Attention {
            terminal::note("--layout has no effect without q and k");
        }
        if !self.capture().is_ok_and(|capture| capture.is_present) {
            self.flags.layout.doubt(&inputs).into_iter().for_each(terminal::note);
        }
        options.idle_flags(inputs.alibi.is_some()).for_each(terminal::note);
        Ok(inputs)
    }

    fn convert(&self, entry: &Entry, stored: &Stored) -> Result<Tensor<'static>> {
        let name = entry.name.as_str();
        // In these the lowest f64 is a usual way to write -inf.
        let may_hide = matches!(name, "bias" | "scores" | "sink");
        if let Some(value) = stored.overflowing().find(|&value| value > 0.0 || !may_hide) {
            let place = self.locate(entry);
            terminal::note(format!("{place} holds {value:e}, which is infinite in f32"));
        }
        match name {
            _ if IN_LAYOUT.contains(&name) => self.flags.layout.swap(stored.to_floats()?),
            "mask" => stored.to_mask(),
            "bias" => stored.to_bias(),
            "temperature" | "sink" | "alibi" => stored.to_numbers(),
            "key_lengths" | "query_lengths" => stored.to_lengths(),
            _ => stored.to_floats(),
        }
    }

    fn convert_foreign_mask(
        &self,
        entry: &Entry,
        stored: &Stored,
        others: &Inputs<Tensor<'_>>,
    ) -> Result<(&'static str, Tensor<'static>)> {
        let (name, tensor) = foreign_mask::convert(&entry.written, stored, others)?;
        ensure!(
            others.get(name).is_none(),
            "it is a `{name}`, and so is another tensor: keep one, or leave one out with --ignore"
        );
        let meaning =
            if name == "mask" { "true or 1 is visible" } else { "it is added to the scores" };
        terminal::note(format!(
            "`{}` is read as `{name}` {}: {meaning}",
            entry.written,
            tensor.layout()
        ));
        Ok((name, tensor))
    }

    /// Refuses a tensor that would have changed the results in the program that saved it.
    fn check_unused(&self, unused: &[&Entry], options: &Options) -> Result<()> {
        for entry in unused {
            if let Some(advice) = advice_on(&entry.name, options) {
                bail!(
                    "{} is not an input that attnscope reads. {advice}, or leave it out with \
                     --ignore {}",
                    self.locate(entry),
                    entry.written
                );
            }
        }
        Ok(())
    }

    /// Refuses anything that is given twice: by two tensors, or by a tensor and a flag.
    fn check_repeats(&self, used: &[&Entry], options: &Options) -> Result<()> {
        for (index, entry) in used.iter().enumerate() {
            let other = match entry.name.as_str() {
                "sink" if options.softmax1 => Some("--softmax1".into()),
                "temperature" if options.temperature.is_some() => Some("--temperature".into()),
                // It may yet turn out to be a bias.
                _ if entry.is_foreign_mask() => None,
                name => used[..index]
                    .iter()
                    .find(|other| other.name == name && !other.is_foreign_mask())
                    .map(|other| self.locate(other)),
            };
            if let Some(other) = other {
                bail!(
                    "`{}` is given twice, by {other} and by {}: keep one",
                    entry.name,
                    self.locate(entry)
                );
            }
        }
        Ok(())
    }

    fn check_unpacked_size(&self, used: &[&Entry]) -> Result<()> {
        let mut total = 0u64;
        for entry in used {
            let bytes = self.sources[entry.source].archive.unpacked_bytes(entry.index);
            total = total.saturating_add(bytes.with_context(|| self.locate(entry))?);
            ensure!(
                total <= self.flags.unpack_limit,
                "{} brings the unpacked input to {}, past the limit of {}. If you trust the file, \
                 raise --unpack-limit",
                self.locate(entry),
                BinaryBytes(total),
                BinaryBytes(self.flags.unpack_limit),
            );
        }
        Ok(())
    }

    fn locate(&self, entry: &Entry) -> String {
        format!("`{}` in {}", entry.written, self.sources[entry.source].path.display())
    }
}

/// Each tensor's type and shape, in the library's order of axes.
pub fn describe(inputs: &Inputs<Tensor<'_>>) -> String {
    let described = inputs.iter().map(|(name, tensor)| format!("{name} {}", tensor.layout()));
    described.collect::<Vec<_>>().join(", ")
}

fn list<'a>(entries: impl ExactSizeIterator<Item = &'a Entry>) -> String {
    let total = entries.len();
    let names: Vec<_> =
        entries.take(MOST_NAMES).map(|entry| format!("`{}`", entry.written)).collect();
    match total {
        0 => "no tensors".into(),
        1..=MOST_NAMES => names.join(", "),
        _ => format!("{} and {} more", names.join(", "), total - MOST_NAMES),
    }
}
