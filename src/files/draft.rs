//! Writes a file completely or not at all.

use super::format::{Format, npz, safetensors};
use super::out_file::format_of;
use super::{OutFile, cache_file};
use crate::front_end::{Context, Result};
use crate::{SavedSequence, Tensor};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use tempfile::NamedTempFile;

/// A temporary file that takes the place of an [`OutFile`] when it is committed, and is removed if
/// it is dropped first. Write to it once.
pub struct Draft<'a> {
    out: &'a OutFile,
    file: NamedTempFile,
}

impl<'a> Draft<'a> {
    pub(super) fn new(out: &'a OutFile) -> Result<Self> {
        // Only a rename within one file system is atomic.
        let folder = out.target.parent().expect("a file has a folder");
        // tempfile's own files are for their owner alone; this one gets the usual permissions.
        let create = |path: &Path| File::create_new(path);
        Ok(Self {
            out,
            file: tempfile::Builder::new().prefix(".attnscope-").make_in(folder, create)?,
        })
    }

    /// Where the temporary file is.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Writes tensors by name, in the format that the final name asks for.
    pub fn write_tensors(&self, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
        self.write(|file| match format_of(self.out.path())? {
            Format::Safetensors => safetensors::write(file, tensors, &BTreeMap::new()),
            Format::Npz => npz::write(file, tensors),
        })
    }

    /// Writes a cache's sequences, as [`save_cache`](super::save_cache) does.
    pub fn write_cache(&self, sequences: &[SavedSequence]) -> Result<()> {
        self.write(|file| cache_file::write(file, sequences))
    }

    /// Writes text.
    pub fn write_text(&self, text: &str) -> Result<()> {
        self.write(|mut file| Ok(file.write_all(text.as_bytes())?))
    }

    /// Gives the file its final name.
    pub fn commit(self) -> Result<()> {
        let renamed = self.file.into_temp_path().persist(&self.out.target);
        renamed.map_err(|failure| failure.error).context(&self.out.about)
    }

    fn write(&self, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let file = self.file.as_file();
        let complete = || -> Result<()> {
            if let Ok(existing) = fs::metadata(&self.out.target) {
                file.set_permissions(existing.permissions())?;
            }
            fill(file)?;
            Ok(file.sync_all()?)
        };
        complete().context(&self.out.about)
    }
}
