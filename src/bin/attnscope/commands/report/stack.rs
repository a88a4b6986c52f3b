//! Which files are a report's layers, and whether they belong together.

use crate::capture::Capture;
use crate::files::split_name;
use crate::inputs::InputFlags;
use crate::rows::Rows;
use crate::table::count;
use crate::terminal;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Long enough to tell models apart, and short enough for a title.
const LONGEST_MODEL_NAME: usize = 200;
/// A token is cut to this many characters wherever it is shown.
const LONGEST_TOKEN: usize = 48;

pub struct Stack {
    /// At least one.
    pub members: Vec<Member>,
    /// The model's name and the tokens, from any layer that has them.
    capture: Capture,
}

pub struct Member {
    /// What the report calls the layer.
    pub number: usize,
    /// What errors call it.
    pub name: String,
    pub files: Vec<PathBuf>,
}

impl Member {
    /// Without their folders, since a report is passed on.
    pub fn file_names(&self) -> String {
        let name = |argument: &PathBuf| {
            let (tensor, path) = split_name(argument);
            let file = path.file_name().unwrap_or_default().display();
            tensor.map_or(file.to_string(), |tensor| format!("{tensor}={file}"))
        };
        Vec::from_iter(self.files.iter().map(name)).join(" ")
    }
}

impl Stack {
    /// Reads only the files' headers.
    pub fn find(input: &InputFlags) -> Result<Self> {
        let mut members = members(&input.files)?;
        let mut first: Option<(&Member, Capture)> = None;
        let mut numbers = Vec::new();
        for member in &members {
            let capture = input.open_files(&member.files, None)?.capture()?;
            numbers.extend(capture.layer);
            match &first {
                Some((other, known)) => {
                    check_origin(&capture, known).with_context(|| misfit(member, other))?
                }
                None if capture != Capture::default() => first = Some((member, capture)),
                None => {}
            }
        }
        let capture = first.map(|(_, capture)| capture).unwrap_or_default();
        if BTreeSet::from_iter(&numbers).len() == members.len() {
            members.iter_mut().zip(numbers).for_each(|(member, number)| member.number = number);
        } else if !numbers.is_empty() {
            terminal::note("some layer numbers are missing or repeat, so layers count from 0");
        }
        Ok(Self { members, capture })
    }

    /// Requires the shape of the first layer, and a token for each key.
    pub fn check_shape(&self, member: &Member, rows: &Rows, first: &Rows) -> Result<()> {
        for (one, many, found, expected) in [
            ("sequence", "sequences", rows.sequences, first.sequences),
            ("head", "heads", rows.heads, first.heads),
            ("query", "queries", rows.queries, first.queries),
            ("key", "keys", rows.keys, first.keys),
        ] {
            ensure!(found > 0, "{} has no {many}, so there is nothing to show", member.name);
            let misfit = || misfit(member, &self.members[0]);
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
                member.name,
                count(rows.keys, "key", "keys"),
                count(tokens.len(), "token", "tokens")
            );
        }
        Ok(())
    }

    /// Its name on a hub, which is `owner/name`, or the last part of its folder's path.
    pub fn model(&self) -> Option<String> {
        let given = self.capture.model.as_ref()?;
        let is_path = given.starts_with(['/', '.', '~'])
            || given.contains(['\\', ':'])
            || given.matches('/').count() > 1;
        let name = if is_path { given.rsplit(['/', '\\']).find(|x| !x.is_empty())? } else { given };
        Some(terminal::abridge(name, LONGEST_MODEL_NAME))
    }

    /// A key's token, fit to be shown.
    pub fn token(&self, key: usize) -> Option<String> {
        Some(terminal::abridge(self.capture.tokens.as_ref()?.get(key)?, LONGEST_TOKEN))
    }
}

pub fn is_layer_file(path: &Path) -> bool {
    let is = |ending| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending));
    is("safetensors") || is("npz")
}

fn members(arguments: &[PathBuf]) -> Result<Vec<Member>> {
    let (mut paths, mut pairs) = (Vec::new(), Vec::new());
    for argument in arguments {
        if argument.is_dir() {
            paths.extend(layers_in(argument).with_context(|| argument.display().to_string())?);
        } else if split_name(argument).0.is_some() {
            pairs.push(argument.clone());
        } else {
            paths.push(argument.clone());
        }
    }
    if paths.is_empty() {
        let names: Vec<_> = pairs.iter().map(|pair| pair.display().to_string()).collect();
        return Ok(vec![Member { number: 0, name: names.join(" "), files: pairs }]);
    }
    alphanumeric_sort::sort_path_slice(&mut paths);
    let member = |(number, path): (usize, PathBuf)| Member {
        number,
        name: path.display().to_string(),
        files: [&[path], &pairs[..]].concat(),
    };
    Ok(paths.into_iter().enumerate().map(member).collect())
}

fn layers_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // macOS leaves a `._layer.safetensors` beside each file that it copies.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !is_hidden && is_layer_file(&entry.path()) {
            paths.push(entry.path());
        }
    }
    ensure!(!paths.is_empty(), "this folder has no .safetensors or .npz files");
    Ok(paths)
}

/// Requires the same model and text, as far as both say.
fn check_origin(found: &Capture, known: &Capture) -> Result<()> {
    if let Some((found, known)) = found.model.as_ref().zip(known.model.as_ref()) {
        let [found_name, known_name] =
            [found, known].map(|x| terminal::abridge(x, LONGEST_MODEL_NAME));
        ensure!(found == known, "it is from the model {found_name}, not {known_name}");
    }
    if let Some((found, known)) = found.tokens.as_ref().zip(known.tokens.as_ref()) {
        let tokens = count(found.len(), "token", "tokens");
        ensure!(found.len() == known.len(), "it has {tokens}, not {}", known.len());
        if let Some(index) = found.iter().zip(known).position(|(a, b)| a != b) {
            let [found, known] =
                [found, known].map(|x| terminal::abridge(&x[index], LONGEST_TOKEN));
            bail!("its token {index} is \"{found}\", not \"{known}\"");
        }
    }
    Ok(())
}

fn misfit(member: &Member, other: &Member) -> String {
    format!("{} does not fit with {}", member.name, other.name)
}
