//! A file to write: checked before any work, and replaced only by a complete file.

use super::Draft;
use super::cache_file::is_cache;
use super::format::{Format, npy};
use super::names::standard_name;
use super::source::Source;
use crate::front_end::text::escape;
use crate::front_end::{Context, Result, bail, ensure};
use crate::{DType, Tensor};
use std::fs;
use std::path::{Path, PathBuf};

/// A file that can be written. Make it before the work, so that a bad path costs no time.
#[derive(Clone, Debug)]
pub struct OutFile {
    given: PathBuf,
    /// With links followed, so that a link to the file stays one.
    pub(super) target: PathBuf,
    /// The start of every error about this file.
    pub(super) about: String,
}

impl OutFile {
    /// A `.safetensors` or `.npz` file for results.
    ///
    /// It refuses to replace one of `inputs`, a `.npy` file, or a file that holds tensors which no
    /// call could make again, such as `q`, `k`, `scores` or a saved cache.
    pub fn for_tensors<'a>(
        path: impl AsRef<Path>,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Self> {
        let path = path.as_ref();
        format_of(path).and_then(|_| Self::for_results(path, inputs)).with_context(|| about(path))
    }

    /// A file for a report's HTML. It refuses the same files, and the name of any tensor file.
    pub fn for_report<'a>(
        path: impl AsRef<Path>,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let file = Self::for_results(path, inputs).with_context(|| about(path))?;
        ensure!(
            Format::named_by(path).is_none(),
            "{}: a report is HTML, and this is the name of a tensor file",
            file.about
        );
        Ok(file)
    }

    /// A file for a saved cache. It may replace an earlier one, and refuses the other files that
    /// [`for_tensors`](Self::for_tensors) does.
    pub fn for_cache<'a>(
        path: impl AsRef<Path>,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let about = format!("cannot write the cache {}", path.display());
        let ending = path.extension().unwrap_or_default();
        ensure!(
            !["npz", "npy"].iter().any(|numpy| ending.eq_ignore_ascii_case(numpy)),
            "{about}: a cache is a .safetensors file, and this is the name of one of NumPy's"
        );
        Self::guarded(path, inputs, about.clone()).context(about)
    }

    /// A file of the program's own, which replaces whatever is at `path`. Its folder is made if need be.
    pub fn replacing(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref().to_owned();
        let about = format!("cannot write {}", escape(given.display()));
        let file = Self { target: std::path::absolute(&given).context(&about)?, given, about };
        let folder =
            file.target.parent().with_context(|| format!("{}: it is not a file", file.about))?;
        fs::create_dir_all(folder).context(&file.about)?;
        file.begin()?;
        Ok(file)
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.given
    }

    /// Fails if `other` is the same file, which need not exist yet.
    pub fn check_apart_from(&self, other: &Self) -> Result<()> {
        let [own, others] = [self, other].map(|file| {
            let folder = file.target.parent().and_then(|folder| fs::canonicalize(folder).ok());
            (folder, file.target.file_name())
        });
        ensure!(own != others, "{}: another output goes to the same file", self.about);
        Ok(())
    }

    /// Fails if the file's format cannot hold a result of this type, as `.npz` cannot hold bf16.
    pub fn check_type(&self, dtype: DType) -> Result<()> {
        if Format::named_by(&self.given) == Some(Format::Npz) {
            npy::type_string(dtype).context(&self.about)?;
        }
        Ok(())
    }

    /// Writes tensors by name. The file appears only once it is complete.
    pub fn save_tensors(&self, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
        let draft = self.begin()?;
        draft.write_tensors(tensors)?;
        draft.commit()
    }

    /// Writes text in the same way.
    pub fn save_text(&self, text: &str) -> Result<()> {
        let draft = self.begin()?;
        draft.write_text(text)?;
        draft.commit()
    }

    /// Starts to write in steps, for a program that must remove the unfinished file on a signal.
    pub fn begin(&self) -> Result<Draft<'_>> {
        Draft::new(self).context(&self.about)
    }

    fn for_results<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let file = Self::guarded(path, inputs, about(path))?;
        ensure!(
            !Source::open(&file.target, Some("")).is_ok_and(|source| is_cache(&*source.archive)),
            "it holds a saved cache, which would be lost. To replace it, delete it first"
        );
        Ok(file)
    }

    fn guarded<'a>(
        path: &Path,
        inputs: impl IntoIterator<Item = &'a Path>,
        about: String,
    ) -> Result<Self> {
        let target = fs::canonicalize(path).or_else(|_| end_of_links(path))?;
        if let Ok(existing) = fs::metadata(&target) {
            ensure!(existing.is_file(), "it exists and is not a file");
            ensure!(!existing.permissions().readonly(), "it is read-only");
            ensure!(
                !inputs
                    .into_iter()
                    .any(|input| fs::canonicalize(input).is_ok_and(|path| path == target)),
                "it is also an input, whose tensors would be lost"
            );
            // In `--out layers/*.npz` the shell makes the first layer the output.
            if let Some(name) = input_held_by(&target) {
                bail!("it holds {name}, which would be lost. To replace it, delete it first");
            }
        }
        let folder = target.parent().expect("an absolute path that is no folder has a parent");
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let file = Self { given: path.into(), target, about };
        // This finds a folder that cannot be written to.
        Draft::new(&file)?;
        Ok(file)
    }
}

fn about(path: &Path) -> String {
    format!("cannot write --out {}", path.display())
}

pub(super) fn format_of(path: &Path) -> Result<Format> {
    Format::named_by(path).context("the name must end in .safetensors or .npz")
}

/// A tensor in this file that no call gives, and so none could make again.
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
