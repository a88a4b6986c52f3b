//! The `--out` file: checked before any work, and replaced only by a complete file.

use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub struct OutFile {
    /// As the user wrote it.
    pub given: PathBuf,
    /// With links followed, so that a link to the file stays one.
    target: PathBuf,
}

impl OutFile {
    pub fn new<'a>(path: &Path, inputs: impl Iterator<Item = &'a Path>) -> Result<Self> {
        Self::checked(path, inputs).with_context(|| Self::about(path))
    }

    /// The start of every error about this file.
    pub fn about(path: &Path) -> String {
        format!("cannot write --out {}", path.display())
    }

    fn checked<'a>(path: &Path, mut inputs: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        if let Ok(existing) = fs::metadata(&target) {
            ensure!(existing.is_file(), "it exists and is not a file");
            ensure!(!existing.permissions().readonly(), "it is read-only");
            ensure!(
                !inputs.any(|input| fs::canonicalize(input).is_ok_and(|path| path == target)),
                "it is also an input, whose tensors would be lost"
            );
        }
        let file = Self { given: path.into(), target };
        let folder = file.folder();
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        // Finds a folder that cannot be written to. It is not kept, so Ctrl-C leaves nothing behind.
        file.temporary_file()?;
        Ok(file)
    }

    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        self.replace(fill).with_context(|| Self::about(&self.given))
    }

    fn replace(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        let temporary = self.temporary_file()?;
        let mut writer = BufWriter::new(temporary.as_file());
        fill(&mut writer)?;
        let file = writer.into_inner().map_err(|error| error.into_error())?;
        if let Ok(existing) = fs::metadata(&self.target) {
            file.set_permissions(existing.permissions())?;
        }
        file.sync_all()?;
        temporary.persist(&self.target).map_err(|error| error.error)?;
        Ok(())
    }

    /// Beside the target, since only a rename within one file system is atomic.
    fn temporary_file(&self) -> Result<NamedTempFile> {
        // tempfile's own files are for their owner alone; this one gets the usual permissions.
        let create = |path: &Path| File::create_new(path);
        Ok(tempfile::Builder::new().prefix(".attnscope-").make_in(self.folder(), create)?)
    }

    fn folder(&self) -> &Path {
        self.target.parent().expect("an absolute path that is no folder has a parent")
    }
}
