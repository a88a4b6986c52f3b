//! The formats of tensor files. A file's first bytes decide which it has, whatever its name.

pub mod npy;
pub mod npz;
mod raw_tensor;
pub mod safetensors;

use self::safetensors::{PREAMBLE, Safetensors};
use crate::front_end::{Context, Result, bail, ensure};
use crate::half::{bf16, f16};
use crate::{DType, Element, Tensor};
use npy::Npy;
use npz::Npz;
pub use raw_tensor::RawTensor;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::Path;

const FROM_PYTORCH: &str = "Convert it in Python: load it, with torch.load(FILE, \
    weights_only=True) if it is PyTorch's, then call \
    safetensors.torch.save_file({'q': q.contiguous(), 'k': ...}, 'qkv.safetensors') \
    or np.savez('qkv.npz', q=q, k=k, v=v)";
/// The oldest pickles have no mark at their start, so only a name gives them away.
const PICKLE_ENDINGS: [&str; 4] = ["pkl", "pickle", "pt", "pth"];

/// Named tensors that are read one at a time.
pub trait Archive: Send {
    /// The other methods take an index into these.
    fn names(&self) -> Vec<String>;

    /// How large a compressed tensor claims to be; 0 for one that is stored as it is.
    fn unpacked_bytes(&self, _index: usize) -> Result<u64> {
        Ok(0)
    }

    /// The text that a safetensors header may hold beside its tensors.
    fn metadata(&self) -> Option<&HashMap<String, String>> {
        None
    }

    fn read(&mut self, index: usize) -> Result<RawTensor>;
}

/// The formats that hold several tensors by name.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Safetensors,
    Npz,
}

impl Format {
    /// The one that a file's name asks for.
    pub fn named_by(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "safetensors" => Some(Self::Safetensors),
            "npz" => Some(Self::Npz),
            _ => None,
        }
    }
}

/// A `.npy` file gets `name`, or else `default_name`. Other files may not be given a `name`.
pub fn open_archive(
    path: &Path,
    name: Option<&str>,
    default_name: Option<&str>,
) -> Result<Box<dyn Archive>> {
    ensure!(fs::metadata(path)?.is_file(), "found a folder, pipe or device, expected a file");
    let file = File::open(path)?;
    let mut start = Vec::new();
    (&file).take(PREAMBLE as u64 + 1).read_to_end(&mut start)?;

    if start.starts_with(npy::MAGIC) {
        npy::check_header(&file)?;
        let name = name.or(default_name).with_context(|| {
            format!(
                "a .npy file holds no name, so give it one, as in q={0} or scores={0}",
                path.display()
            )
        })?;
        return Ok(Box::new(Npy { name: name.into(), file }));
    }
    let ending = path.extension().unwrap_or_default();
    let is_pickle = matches!(start[..], [0x80, 2..=5, ..])
        || PICKLE_ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known));
    let archive: Box<dyn Archive> = match &start[..] {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Box::new(Npz::open(file)?),
        [_, _, _, _, _, _, _, _, b'{'] => Box::new(Safetensors::open(file)?),
        [] => bail!("the file is empty"),
        [0x1f, 0x8b, 8, ..] => bail!("this is a gzip file, so unpack it first"),
        b"version h" => bail!("this is a Git LFS pointer. Fetch the file with `git lfs pull`"),
        _ if is_pickle => bail!("this is a Python pickle, which is never loaded. {FROM_PYTORCH}"),
        _ => bail!("not a .safetensors, .npz or .npy file, or its start is damaged"),
    };
    ensure!(
        name.is_none(),
        "NAME=FILE is for .npy files: the tensors in this one have their own names"
    );
    Ok(archive)
}

/// Writes a result's elements in row-major order, little-endian, as both formats store them.
fn write_elements(writer: impl Write, tensor: &Tensor<'_>) -> Result<()> {
    fn each<T: Element, const N: usize>(
        writer: impl Write,
        tensor: &Tensor<'_>,
        encode: impl Fn(T) -> [u8; N],
    ) -> Result<()> {
        let mut writer = BufWriter::with_capacity(1 << 16, writer);
        tensor.as_array::<T>()?.iter().try_for_each(|&x| writer.write_all(&encode(x)))?;
        Ok(writer.flush()?)
    }
    match tensor.dtype() {
        DType::F16 => each(writer, tensor, f16::to_le_bytes),
        DType::BF16 => each(writer, tensor, bf16::to_le_bytes),
        DType::I32 => each(writer, tensor, i32::to_le_bytes),
        DType::F32 => each(writer, tensor, f32::to_le_bytes),
        other => bail!("a result cannot have the type {other}"),
    }
}
