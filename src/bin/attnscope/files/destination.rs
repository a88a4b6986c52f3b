//! The `--out` file: checked before any work, and replaced only by a complete file.

use super::{Source, npy, npz, safetensors};
use anyhow::{Context, Result, bail, ensure};
use attnscope::{DType, Tensor};
use std::fs;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

#[derive(Clone, Copy)]
enum Format {
    Safetensors,
    Npz,
}

pub struct Destination {
    /// As the user wrote it.
    pub given: PathBuf,
    /// With links followed, so that a link to the file stays one.
    target: PathBuf,
    format: Format,
}

impl Destination {
    pub fn new(path: &Path, inputs: &[Source]) -> Result<Self> {
        Self::checked(path, inputs).with_context(|| about(path))
    }

    fn checked(path: &Path, inputs: &[Source]) -> Result<Self> {
        let format = match path.extension().map(|ending| ending.to_ascii_lowercase()) {
            Some(ending) if ending == "safetensors" => Format::Safetensors,
            Some(ending) if ending == "npz" => Format::Npz,
            _ => bail!("the name must end in .safetensors or .npz"),
        };
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        if let Ok(existing) = fs::metadata(&target) {
            ensure!(existing.is_file(), "it exists and is not a file");
            ensure!(!existing.permissions().readonly(), "it is read-only");
            let is_target =
                |input: &Source| fs::canonicalize(&input.path).is_ok_and(|path| path == target);
            ensure!(
                !inputs.iter().any(is_target),
                "it is also an input, whose tensors would be lost"
            );
        }
        let destination = Self { given: path.into(), target, format };
        let folder = destination.folder();
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        // Finds a folder that cannot be written to. It is not kept, so Ctrl-C leaves nothing behind.
        destination.temporary_file()?;
        Ok(destination)
    }

    /// Fails if the format cannot hold a result of this type.
    pub fn check_type(&self, dtype: DType) -> Result<()> {
        if let Format::Npz = self.format {
            npy::type_string(dtype).with_context(|| about(&self.given))?;
        }
        Ok(())
    }

    pub fn write(&self, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
        self.replace(tensors).with_context(|| about(&self.given))
    }

    fn replace(&self, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
        let temporary = self.temporary_file()?;
        let mut writer = BufWriter::new(temporary.as_file());
        match self.format {
            Format::Safetensors => safetensors::write(&mut writer, tensors)?,
            Format::Npz => npz::write(&mut writer, tensors)?,
        }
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
        let create = |path: &Path| fs::File::create_new(path);
        Ok(tempfile::Builder::new().prefix(".attnscope-").make_in(self.folder(), create)?)
    }

    fn folder(&self) -> &Path {
        self.target.parent().expect("an absolute path with an extension has a parent")
    }
}

fn about(path: &Path) -> String {
    format!("cannot write --out {}", path.display())
}
