//! An `--out` file of tensors, in the format that its name asks for.

use super::{OutFile, Source, npy, npz, safetensors};
use anyhow::{Context, Result, bail};
use attnscope::{DType, Tensor};
use std::path::Path;

#[derive(Clone, Copy)]
enum Format {
    Safetensors,
    Npz,
}

pub struct Destination {
    file: OutFile,
    format: Format,
}

impl Destination {
    pub fn new(path: &Path, inputs: &[Source]) -> Result<Self> {
        let format = match path.extension().map(|ending| ending.to_ascii_lowercase()) {
            Some(ending) if ending == "safetensors" => Format::Safetensors,
            Some(ending) if ending == "npz" => Format::Npz,
            _ => bail!("{}: the name must end in .safetensors or .npz", OutFile::about(path)),
        };
        let file = OutFile::new(path, inputs.iter().map(|input| input.path.as_path()))?;
        Ok(Self { file, format })
    }

    /// As the user wrote it.
    pub fn path(&self) -> &Path {
        &self.file.given
    }

    /// Fails if the format cannot hold a result of this type.
    pub fn check_type(&self, dtype: DType) -> Result<()> {
        if let Format::Npz = self.format {
            npy::type_string(dtype).with_context(|| OutFile::about(self.path()))?;
        }
        Ok(())
    }

    pub fn write(&self, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
        self.file.write(|file| match self.format {
            Format::Safetensors => safetensors::write(file, tensors),
            Format::Npz => npz::write(file, tensors),
        })
    }
}
