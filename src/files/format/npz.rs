//! NumPy's zip archive of `.npy` files.

use super::{Archive, FROM_PYTORCH, RawTensor, npy};
use crate::Tensor;
use crate::front_end::{Context, Error, Result, bail, ensure};
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub struct Npz {
    zip: ZipArchive<BufReader<File>>,
    names: Vec<String>,
}

impl Npz {
    pub fn open(file: File) -> Result<Self> {
        let zip = ZipArchive::new(BufReader::new(file))
            .map_err(from_zip)
            .context("truncated or damaged .npz archive")?;
        ensure!(
            !zip.has_duplicate_names(),
            "two of its arrays have the same name, as happens after appending to an archive: keep one"
        );
        let mut names = Vec::new();
        for name in zip.file_names_raw().map(String::from_utf8_lossy) {
            if name.ends_with("/data.pkl") {
                bail!("this is a PyTorch pickle, which is never loaded. {FROM_PYTORCH}");
            }
            let stem =
                name.rsplit_once('.').filter(|(_, ending)| ending.eq_ignore_ascii_case("npy"));
            names.push(stem.map_or(&*name, |(stem, _)| stem).to_owned());
        }
        Ok(Self { zip, names })
    }
}

impl Archive for Npz {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn unpacked_bytes(&self, index: usize) -> Result<u64> {
        let entry = self.zip.by_index_data(index).map_err(from_zip)?;
        Ok(if entry.compression() == CompressionMethod::Stored { 0 } else { entry.size() })
    }

    fn read(&mut self, index: usize) -> Result<RawTensor> {
        let method = self.zip.by_index_data(index).map_err(from_zip)?.compression();
        ensure!(
            [CompressionMethod::Stored, CompressionMethod::Deflated].contains(&method),
            "found a compression that NumPy does not write. Save it with np.savez_compressed"
        );
        let entry = self.zip.by_index(index).map_err(from_zip)?;
        let len = entry.size();
        npy::read(entry, len)
    }
}

pub fn write(file: &File, tensors: &[(&str, Tensor<'_>)]) -> Result<()> {
    let mut zip = ZipWriter::new(FailsOnce { file, has_failed: false });
    // As `np.savez` does: floats barely compress, and a tensor may pass 4 GiB.
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        zip.start_file(format!("{name}.npy"), options).map_err(from_zip)?;
        npy::write(&mut zip, tensor)?;
    }
    zip.finish().map(drop).map_err(from_zip)
}

fn from_zip(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => error.into(),
        other => Error::input(other),
    }
}

/// After an error a `ZipWriter` tries to finish as it is dropped, and prints a complaint if it
/// cannot. So once a write has failed, later ones only move the position.
struct FailsOnce<'a> {
    file: &'a File,
    has_failed: bool,
}

impl Write for FailsOnce<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.has_failed {
            self.file.seek_relative(bytes.len() as i64)?;
        } else {
            self.file.write_all(bytes).inspect_err(|_| self.has_failed = true)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for FailsOnce<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
