//! Where a report's layers come from, and whether they belong together.

use super::layer::Call;
use super::packed;
use crate::files::format::Format;
use crate::files::source::split_name;
use crate::files::{Capture, InputFiles, Operation, ReadOptions};
use crate::front_end::text::{abridge, count};
use crate::front_end::{Context, Options, Result, Rows, bail, ensure, is_gradient};
use crate::spec::Request;
use crate::{Inputs, Tensor};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Long enough to tell models apart, and short enough for a title.
const LONGEST_MODEL_NAME: usize = 200;
/// A token is cut to this many characters wherever it is shown.
const LONGEST_TOKEN: usize = 48;

/// The layers of one model, in order, before they are measured.
pub struct Layers {
    /// At least one.
    pub(super) sources: Vec<LayerSource>,
    /// The model's name and the tokens, from any layer that has them.
    capture: Capture,
}

pub struct LayerSource {
    /// What the report calls the layer.
    pub number: usize,
    /// What errors call it.
    pub name: String,
    data: Data,
}

enum Data {
    Files(Vec<PathBuf>, ReadOptions),
    Tensors(Box<LayerInMemory>),
}

/// A layer that is in memory, with what a capture's metadata would say of it.
#[derive(Clone, Debug, Default)]
pub struct LayerInMemory {
    /// `q`, `k` and any others. With `v`, the report gives the smaller cache's cost in `out`.
    pub inputs: Inputs<Tensor<'static>>,
    /// How it attends, in place of [`Settings::options`](super::Settings::options).
    pub options: Option<Options>,
    /// Its number in the model. The default is its place in the list.
    pub number: Option<usize>,
    /// What the page says that it came from.
    pub name: Option<String>,
}

impl From<Inputs<Tensor<'static>>> for LayerInMemory {
    fn from(inputs: Inputs<Tensor<'static>>) -> Self {
        Self { inputs, ..Self::default() }
    }
}

impl LayerSource {
    /// The layer's tensors, and `options` with what its metadata fill in.
    pub fn load(&self, mut options: Options, mut on_note: impl FnMut(String)) -> Result<Call> {
        let mut inputs = match &self.data {
            Data::Tensors(layer) => {
                let Options { stats, prefix, top, .. } = options;
                options =
                    layer.options.map_or(options, |own| Options { stats, prefix, top, ..own });
                layer.inputs.clone()
            }
            Data::Files(paths, how) => {
                let open = || InputFiles::open(paths, how).map(InputFiles::forward_only);
                let files = open()?;
                let operation = files.operation(&[Operation::Attention])?;
                options = files.capture()?.defaults_for(options, &mut on_note);
                // The smaller cache goes by position, so `query_offset` always has an effect.
                let checked = Options { query_offset: None, ..options };
                let mut notes = Vec::new();
                let whole = files.load(operation, &checked, |note| notes.push(note));
                match whole.and_then(|inputs| check(&options, inputs)) {
                    Ok(inputs) => {
                        notes.into_iter().for_each(on_note);
                        inputs
                    }
                    // All the rest of the report needs no values.
                    Err(error) => {
                        let files = open()?.without("v").without("v_scale");
                        let inputs = files.load(operation, &checked, &mut on_note)?;
                        if Request::new(&options.attention(), &inputs).is_ok() {
                            on_note(format!("{} gives no change in `out`: {error}", self.name));
                        }
                        inputs
                    }
                }
            }
        };
        let mask = options.describe_mask(&inputs);
        if inputs.query_starts.is_some() {
            inputs = packed::as_batch(&options.attention(), &inputs).context(&self.name)?;
        }
        Ok(Call { rows: Rows::of(&inputs)?, mask, moved_by: Vec::new(), options, inputs })
    }

    /// Where it came from. Files are without their folders, since a report is passed on.
    pub fn label(&self) -> String {
        let name = |argument: &PathBuf| {
            let (tensor, path) = split_name(argument);
            let file = path.file_name().unwrap_or_default().display();
            tensor.map_or(file.to_string(), |tensor| format!("{tensor}={file}"))
        };
        match &self.data {
            Data::Files(paths, _) => Vec::from_iter(paths.iter().map(name)).join(" "),
            Data::Tensors(layer) => layer.name.clone().unwrap_or("tensors in memory".into()),
        }
    }

    fn arguments(&self) -> &[PathBuf] {
        match &self.data {
            Data::Files(paths, _) => paths,
            Data::Tensors(_) => &[],
        }
    }
}

impl Layers {
    /// Takes each file as a layer, in the natural order of their names, and reads only their headers.
    ///
    /// A folder stands for its `.safetensors` and `.npz` files, and a `NAME=FILE.npy` pair is added
    /// to every layer. `on_note` gets a sentence if the layers cannot take their own numbers.
    pub fn find(
        paths: &[impl AsRef<Path>],
        how: &ReadOptions,
        on_note: impl FnOnce(String),
    ) -> Result<Self> {
        ensure!(!paths.is_empty(), "a report needs at least one layer");
        let mut sources = sources(paths, how)?;
        let mut first: Option<(&LayerSource, Capture)> = None;
        let mut numbers = Vec::new();
        for source in &sources {
            let capture = InputFiles::open(source.arguments(), how)?.capture()?;
            numbers.extend(capture.layer);
            match &first {
                Some((other, known)) => {
                    check_origin(&capture, known).with_context(|| misfit(source, other))?
                }
                None if capture != Capture::default() => first = Some((source, capture)),
                None => {}
            }
        }
        let capture = first.map(|(_, capture)| capture).unwrap_or_default();
        if BTreeSet::from_iter(&numbers).len() == sources.len() {
            sources.iter_mut().zip(numbers).for_each(|(source, number)| source.number = number);
        } else if !numbers.is_empty() {
            on_note("some layer numbers are missing or repeat, so layers count from 0".into());
        }
        Ok(Self { sources, capture })
    }

    /// Takes layers that are in memory, as `Inputs` or as [`LayerInMemory`]. Each needs `q` and `k`,
    /// and any incoming gradients are dropped.
    pub fn from_tensors<L: Into<LayerInMemory>>(
        layers: impl IntoIterator<Item = L>,
    ) -> Result<Self> {
        let mut sources = Vec::new();
        for (place, layer) in layers.into_iter().enumerate() {
            let mut layer = Box::new(layer.into());
            let (number, inputs) = (layer.number.unwrap_or(place), &mut layer.inputs);
            let name = format!("layer {number}");
            ensure!(inputs.q.is_some() && inputs.k.is_some(), "{name} needs `q` and `k`");
            for unused in Vec::from_iter(inputs.iter().map(|(name, _)| name)) {
                if is_gradient(unused) {
                    *inputs.field_mut(unused).expect("an input's name") = None;
                }
            }
            sources.push(LayerSource { number, name, data: Data::Tensors(layer) });
        }
        ensure!(!sources.is_empty(), "a report needs at least one layer");
        Ok(Self { sources, capture: Capture::default() })
    }

    /// Names the model, and the token of each key of the first sequence.
    pub fn named(mut self, model: Option<String>, tokens: Option<Vec<String>>) -> Self {
        (self.capture.model, self.capture.tokens) = (model, tokens);
        self
    }

    /// How many layers there are.
    pub fn count(&self) -> usize {
        self.sources.len()
    }

    /// The files that will be read, without any `NAME=`.
    pub fn paths(&self) -> Vec<PathBuf> {
        let arguments = self.sources.iter().flat_map(LayerSource::arguments);
        arguments.map(|argument| split_name(argument).1).collect()
    }

    /// Requires the shape of the first layer, and a token for each key.
    pub(super) fn check_shape(
        &self,
        source: &LayerSource,
        rows: &Rows,
        first: &Rows,
    ) -> Result<()> {
        for (one, many, found, expected) in [
            ("sequence", "sequences", rows.sequences, first.sequences),
            ("head", "heads", rows.heads, first.heads),
            ("query", "queries", rows.queries, first.queries),
            ("key", "keys", rows.keys, first.keys),
        ] {
            ensure!(found > 0, "{} has no {many}, so there is nothing to show", source.name);
            let misfit = || misfit(source, &self.sources[0]);
            ensure!(
                found == expected,
                "{}: it has {}, not {expected}",
                misfit(),
                count(found, one, many)
            );
        }
        if let Some(tokens) = self.capture.tokens.as_ref().filter(|all| all.len() != rows.keys) {
            bail!(
                "{} has {}, but the metadata list {} (--ignore-metadata skips them)",
                source.name,
                count(rows.keys, "key", "keys"),
                count(tokens.len(), "token", "tokens")
            );
        }
        Ok(())
    }

    /// The model's name on a hub, which is `owner/name`, or the last part of its folder's path.
    pub(super) fn name(&self) -> Option<String> {
        let given = self.capture.model.as_ref()?;
        let is_path = given.starts_with(['/', '.', '~'])
            || given.contains(['\\', ':'])
            || given.matches('/').count() > 1;
        let name = if is_path { given.rsplit(['/', '\\']).find(|x| !x.is_empty())? } else { given };
        Some(abridge(name, LONGEST_MODEL_NAME))
    }

    pub(super) fn tokens(&self) -> Option<&[String]> {
        self.capture.tokens.as_deref()
    }

    /// A key's token, fit to be shown.
    pub(super) fn token(&self, key: usize) -> Option<String> {
        Some(abridge(self.capture.tokens.as_ref()?.get(key)?, LONGEST_TOKEN))
    }
}

fn check(options: &Options, inputs: Inputs<Tensor<'static>>) -> Result<Inputs<Tensor<'static>>> {
    Request::new(&options.attention(), &inputs)?;
    Ok(inputs)
}

fn sources(arguments: &[impl AsRef<Path>], how: &ReadOptions) -> Result<Vec<LayerSource>> {
    let (mut paths, mut pairs) = (Vec::new(), Vec::new());
    for argument in arguments.iter().map(AsRef::as_ref) {
        if argument.is_dir() {
            paths.extend(layers_in(argument).with_context(|| argument.display().to_string())?);
        } else if split_name(argument).0.is_some() {
            pairs.push(argument.to_owned());
        } else {
            paths.push(argument.to_owned());
        }
    }
    if paths.is_empty() {
        let names: Vec<_> = pairs.iter().map(|pair| pair.display().to_string()).collect();
        return Ok(vec![LayerSource {
            number: 0,
            name: names.join(" "),
            data: Data::Files(pairs, how.clone()),
        }]);
    }
    alphanumeric_sort::sort_path_slice(&mut paths);
    let source = |(number, path): (usize, PathBuf)| LayerSource {
        number,
        name: path.display().to_string(),
        data: Data::Files([&[path], &pairs[..]].concat(), how.clone()),
    };
    Ok(paths.into_iter().enumerate().map(source).collect())
}

fn layers_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // macOS leaves a `._layer.safetensors` beside each file that it copies.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !is_hidden && Format::named_by(&entry.path()).is_some() {
            paths.push(entry.path());
        }
    }
    ensure!(!paths.is_empty(), "this folder has no .safetensors or .npz files");
    Ok(paths)
}

/// Requires the same model and text, as far as both say.
fn check_origin(found: &Capture, known: &Capture) -> Result<()> {
    if let Some((found, known)) = found.model.as_ref().zip(known.model.as_ref()) {
        let [found_name, known_name] = [found, known].map(|x| abridge(x, LONGEST_MODEL_NAME));
        ensure!(found == known, "it is from the model {found_name}, not {known_name}");
    }
    if let Some((found, known)) = found.tokens.as_ref().zip(known.tokens.as_ref()) {
        let tokens = count(found.len(), "token", "tokens");
        ensure!(found.len() == known.len(), "it has {tokens}, not {}", known.len());
        if let Some(index) = found.iter().zip(known).position(|(a, b)| a != b) {
            let [found, known] = [found, known].map(|x| abridge(&x[index], LONGEST_TOKEN));
            bail!("its token {index} is \"{found}\", not \"{known}\"");
        }
    }
    Ok(())
}

fn misfit(source: &LayerSource, other: &LayerSource) -> String {
    format!("{} does not fit with {}", source.name, other.name)
}
