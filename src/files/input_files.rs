//! Picks a call's tensors out of the user's files.

use super::cache_file::is_cache;
use super::format::RawTensor;
use super::names::{advice_on, standard_name};
use super::source::Source;
use super::{AxisOrder, Capture, foreign_mask};
use crate::front_end::{Context, Options, Result, bail, ensure, is_gradient};
use crate::{Inputs, Tensor};
use std::path::Path;

/// The most names that one message lists. A model's checkpoint has hundreds.
const MOST_NAMES: usize = 24;

/// How to read input files.
#[derive(Clone, Debug, PartialEq)]
pub struct ReadOptions {
    /// The order of the axes in the files.
    pub layout: AxisOrder,
    /// The most bytes that the compressed tensors of one call may unpack to. The default is 1 GiB.
    pub unpack_limit: u64,
    /// Whether to treat a capture as a plain file of tensors.
    pub ignore_metadata: bool,
    /// The names of tensors to leave out, in upper or lower case.
    pub ignore: Vec<String>,
    /// The name for a `.npy` file that is given without one. By default such a file is refused.
    pub default_name: Option<String>,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self {
            layout: AxisOrder::Bhnd,
            unpack_limit: 1 << 30,
            ignore_metadata: false,
            ignore: Vec::new(),
            default_name: None,
        }
    }
}

/// A kind of call, which decides the tensors to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Attention, which needs `q` and `k`.
    Attention,
    /// A softmax, which needs `scores`.
    Softmax,
    /// The entropy of given `weights`.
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
            "q" | "k" | "v" | "d_out" | "k_scale" | "v_scale" => self == Self::Attention,
            "query_starts" | "key_starts" | "page_table" => self == Self::Attention,
            "scores" | "d_weights" => self == Self::Softmax,
            "weights" => self == Self::RowEntropy,
            // It means something only on the device that wrote it.
            "saved" => false,
            // It belongs to one step of a cache.
            "positions" => false,
            // No file holds a function to read tables, and a saved `seed` is seldom dropout's.
            "table_0" | "table_1" | "table_2" | "table_3" | "seed" => false,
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

/// The open files of one call, none of whose tensors has been read yet.
pub struct InputFiles {
    how: ReadOptions,
    sources: Vec<Source>,
    entries: Vec<Entry>,
    takes_gradients: bool,
}

impl InputFiles {
    /// Reads the headers of `.safetensors` and `.npz` files, and of `.npy` files that are given as
    /// `NAME=FILE.npy`.
    pub fn open(paths: &[impl AsRef<Path>], how: &ReadOptions) -> Result<Self> {
        let sources =
            paths.iter().map(|path| Source::open(path.as_ref(), how.default_name.as_deref()));
        Ok(Self::new(sources.collect::<Result<_>>()?, how))
    }

    /// Reads the header of a safetensors file that is in memory. Messages call it `name`.
    pub fn from_safetensors(
        name: &str,
        bytes: impl AsRef<[u8]> + Send + 'static,
        how: &ReadOptions,
    ) -> Result<Self> {
        Ok(Self::new(vec![Source::in_memory(name, bytes)?], how))
    }

    fn new(sources: Vec<Source>, how: &ReadOptions) -> Self {
        let mut entries = Vec::new();
        for (source, Source { archive, .. }) in sources.iter().enumerate() {
            for (index, written) in archive.names().into_iter().enumerate() {
                if !how.ignore.iter().any(|name| name.eq_ignore_ascii_case(&written)) {
                    entries.push(Entry { source, index, name: standard_name(&written), written });
                }
            }
        }
        Self { how: how.clone(), sources, entries, takes_gradients: true }
    }

    /// The files, without any `NAME=`.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.sources.iter().map(|source| source.path.as_path())
    }

    /// Whether a file has this tensor, under this name or another library's name for it.
    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    /// Leaves a tensor unread, without a note.
    pub fn without(mut self, name: &str) -> Self {
        self.entries.retain(|entry| entry.name != name);
        self
    }

    /// Makes incoming gradients count as unused, for a caller with no backward pass.
    pub fn forward_only(self) -> Self {
        Self { takes_gradients: false, ..self }
    }

    /// What the files say about themselves. It is empty if none of them is a capture.
    pub fn capture(&self) -> Result<Capture> {
        if self.how.ignore_metadata { Ok(Capture::default()) } else { Capture::of(&self.sources) }
    }

    /// Reads one tensor of floats by its name in lower case, such as a result that was saved earlier.
    pub fn read_floats(&mut self, name: &str) -> Result<Tensor<'static>> {
        let entry = self.entries.iter().find(|entry| entry.name == name);
        let entry = entry
            .with_context(|| format!("found {}, expected `{name}`", list(self.entries.iter())))?;
        self.check_unpacked_size(&[entry])?;
        let raw = self.sources[entry.source].archive.read(entry.index);
        raw.and_then(|raw| self.how.layout.swap(name, raw.to_floats()?))
            .with_context(|| self.locate(entry))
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
                _ if self.sources.iter().any(|source| is_cache(&*source.archive)) => {
                    ". A saved cache goes after `attnscope stream --resume`"
                }
                _ if self.has("arr_0") => ". Name the arrays, as in np.savez(FILE, q=q, k=k, v=v)",
                _ => "",
            };
            let files = self.paths().map(|path| path.display().to_string());
            format!(
                "{}: found {}, expected {}{hint}",
                files.collect::<Vec<_>>().join(", "),
                list(self.entries.iter()),
                needs.collect::<Vec<_>>().join(", or "),
            )
        })
    }

    /// Reads the tensors that `operation` uses, in the library's order of axes. It refuses a tensor
    /// whose meaning is unclear, or that says again what `options` say.
    ///
    /// `on_note` gets a sentence for each thing that a user may not expect, such as a tensor that
    /// is left unused, or an option that has no effect.
    pub fn load(
        mut self,
        operation: Operation,
        options: &Options,
        mut on_note: impl FnMut(String),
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
        // How to read a scale, or another library's mask, depends on the shapes of the rest.
        used.sort_by_key(|entry| entry.is_foreign_mask() || entry.name.ends_with("_scale"));
        self.check_unpacked_size(&used)?;

        let mut inputs = Inputs::default();
        for entry in used {
            let raw = self.sources[entry.source].archive.read(entry.index);
            let tensor = raw.and_then(|raw| {
                if entry.is_foreign_mask() {
                    return self.convert_foreign_mask(entry, &raw, &inputs, &mut on_note);
                }
                Ok((entry.name.as_str(), self.convert(entry, &raw, &inputs, &mut on_note)?))
            });
            let (name, tensor) = tensor.with_context(|| self.locate(entry))?;
            *inputs.field_mut(name).expect("a used name is a field") = Some(tensor);
        }
        ensure!(
            options.gradients.is_none_or(|asked| asked.is_empty())
                || inputs.iter().any(|(name, _)| is_gradient(name)),
            "--gradients needs a backward pass: give `attnscope run` or `softmax` one of d_out, \
             d_weights, d_entropy and d_lse"
        );
        if options.dropout.is_some() && inputs.v.is_none() {
            on_note("--dropout has no effect without v, since it changes only out".into());
        }
        if !unused.is_empty() {
            on_note(format!("unused: {}", list(unused.into_iter())));
        }
        if self.how.layout != AxisOrder::Bhnd && operation != Operation::Attention {
            on_note("--layout has no effect without q and k".into());
        }
        if !self.capture().is_ok_and(|capture| capture.is_present) {
            self.how.layout.note_if_unlikely(&inputs).into_iter().for_each(&mut on_note);
        }
        options.without_effect(inputs.alibi.is_some()).map(String::from).for_each(on_note);
        Ok(inputs)
    }

    fn convert(
        &self,
        entry: &Entry,
        raw: &RawTensor,
        others: &Inputs<Tensor<'_>>,
        on_note: impl FnOnce(String),
    ) -> Result<Tensor<'static>> {
        let name = entry.name.as_str();
        // In these the lowest f64 is a usual way to write -inf.
        let may_hide = matches!(name, "bias" | "scores" | "sink");
        if let Some(value) = raw.overflowing().find(|&value| value > 0.0 || !may_hide) {
            let place = self.locate(entry);
            on_note(format!("{place} holds {value:e}, which is infinite in f32"));
        }
        match name {
            "mask" => raw.to_mask(),
            "bias" => raw.to_bias(),
            "temperature" | "sink" | "alibi" => raw.to_numbers(),
            "key_lengths" | "query_lengths" => raw.to_counts("a length"),
            "key_starts" | "query_starts" => raw.to_counts("a start"),
            "page_table" => raw.to_page_table(),
            "k" | "v" => self.how.layout.swap(name, raw.to_keys_or_values()?),
            "k_scale" => self.how.layout.swap_scale(raw.to_numbers()?, others.k.as_ref()),
            "v_scale" => self.how.layout.swap_scale(raw.to_numbers()?, others.v.as_ref()),
            _ => self.how.layout.swap(name, raw.to_floats()?),
        }
    }

    fn convert_foreign_mask(
        &self,
        entry: &Entry,
        raw: &RawTensor,
        others: &Inputs<Tensor<'_>>,
        on_note: impl FnOnce(String),
    ) -> Result<(&'static str, Tensor<'static>)> {
        let (name, tensor) = foreign_mask::convert(&entry.written, raw, others)?;
        ensure!(
            others.get(name).is_none(),
            "it is a `{name}`, and so is another tensor: keep one, or leave one out with --ignore"
        );
        let meaning =
            if name == "mask" { "true or 1 is visible" } else { "it is added to the scores" };
        on_note(format!("`{}` is read as `{name}` {}: {meaning}", entry.written, tensor.layout()));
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
                total <= self.how.unpack_limit,
                "{} brings the unpacked input to {}, past the limit of {}. If you trust the file, \
                 raise --unpack-limit",
                self.locate(entry),
                in_binary_units(total),
                in_binary_units(self.how.unpack_limit),
            );
        }
        Ok(())
    }

    fn locate(&self, entry: &Entry) -> String {
        format!("`{}` in {}", entry.written, self.sources[entry.source].path.display())
    }
}

/// As in "512 B" or "1.50 GiB".
fn in_binary_units(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024) as usize;
    let amount = bytes as f64 / 1024f64.powi(power as i32);
    match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power] {
        "B" => format!("{bytes} B"),
        unit => format!("{amount:.2} {unit}"),
    }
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
