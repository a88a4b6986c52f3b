//! The `--out` file: checked before any work, and replaced only by a complete file.

use super::Source;
use crate::names::standard_name;
use crate::whole_file;
use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub struct OutFile {
    /// As the user wrote it.
    pub given: PathBuf,
    /// With links followed, so that a link to the file stays one.
    target: PathBuf,
}

impl OutFile {
    pub fn new(path: &Path, inputs: impl Iterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::checked(path, inputs).with_context(|| Self::about(path))
    }

    /// The start of every error about this file.
    pub fn about(path: &Path) -> String {
        format!("cannot write --out {}", path.display())
    }

    fn checked(path: &Path, mut inputs: impl Iterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let target = fs::canonicalize(path).or_else(|_| end_of_links(path))?;
        if let Ok(existing) = fs::metadata(&target) {
            ensure!(existing.is_file(), "it exists and is not a file");
            ensure!(!existing.permissions().readonly(), "it is read-only");
            ensure!(
                !inputs.any(|input| fs::canonicalize(input).is_ok_and(|path| path == target)),
                "it is also an input, whose tensors would be lost"
            );
            // In `--out layers/*.npz` the shell makes the first layer the output.
            if let Some(name) = input_held_by(&target) {
                bail!("it holds {name}, which would be lost. To replace it, delete it first");
            }
        }
        let folder = target.parent().expect("an absolute path that is no folder has a parent");
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        whole_file::check(&target)?;
        Ok(Self { given: path.into(), target })
    }

    pub fn write(&self, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        whole_file::write(&self.target, fill).with_context(|| Self::about(&self.given))
    }
}

/// A tensor in this file that no command writes, and so none could make again.
fn input_held_by(path: &Path) -> Option<String> {
    let names = Source::open(path, Some("")).ok()?.archive.names();
    names.into_iter().find_map(|name| {
        match standard_name(name.rsplit(['.', '/']).next()?).as_str() {
            "q" | "k" | "v" | "scores" | "mask" | "bias" | "d_out" => Some(format!("`{name}`")),
            "" => Some("a NumPy array".into()),
            _ => None,
        }
    })
}

/// Where a file that does not exist yet would be made.
fn end_of_links(path: &Path) -> Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(next);
    }
    bail!("its links go round in a loop")
}
