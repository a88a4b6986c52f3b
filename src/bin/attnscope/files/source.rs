//! Opens one `INPUT` argument. A file's first bytes decide its format, whatever its name.

use super::Stored;
use super::npy::{self, Npy};
use super::npz::Npz;
use super::safetensors::{PREAMBLE, Safetensors};
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

pub const FROM_PYTORCH: &str = "Convert it in Python: load it, with torch.load(FILE, \
    weights_only=True) if it is PyTorch's, then call \
    safetensors.torch.save_file({'q': q.contiguous(), 'k': ...}, 'qkv.safetensors') \
    or np.savez('qkv.npz', q=q, k=k, v=v)";
/// The oldest pickles have no mark at their start, so only a name gives them away.
const PICKLE_ENDINGS: [&str; 4] = ["pkl", "pickle", "pt", "pth"];

/// Named tensors that are read one at a time.
pub trait Archive {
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

    fn read(&mut self, index: usize) -> Result<Stored>;
}

pub struct Source {
    pub path: PathBuf,
    pub archive: Box<dyn Archive>,
}

impl Source {
    /// Opens `FILE` or `NAME=FILE`. A `.npy` file with no name gets `default_name`.
    pub fn open(argument: &Path, default_name: Option<&str>) -> Result<Self> {
        let (name, path) = split_name(argument);
        // Until the file is found, an `=` may have been part of a mistyped path.
        let shown = if path.exists() { &path } else { argument };
        let archive =
            open_archive(&path, name, default_name).with_context(|| shown.display().to_string())?;
        Ok(Self { path, archive })
    }

    /// A safetensors file that is part of the program.
    pub fn bundled(name: &str, bytes: &'static [u8]) -> Result<Self> {
        Ok(Self { path: name.into(), archive: Box::new(Safetensors::open(Cursor::new(bytes))?) })
    }
}

/// Splits `NAME=FILE`. Paths such as `lr=0.1/qkv.npz` are common, so one that exists is never split.
pub fn split_name(argument: &Path) -> (Option<&str>, PathBuf) {
    let bytes = argument.as_os_str().as_encoded_bytes();
    let length =
        bytes.iter().take_while(|&&x| x.is_ascii_alphanumeric() || b"_-.".contains(&x)).count();
    let (name @ [_, ..], [b'=', path @ ..]) = bytes.split_at(length) else {
        return (None, argument.into());
    };
    if argument.exists() {
        return (None, argument.into());
    }
    // SAFETY: an `OsStr`'s bytes may be cut just after valid UTF-8, which `=` is.
    let path = Path::new(unsafe { OsStr::from_encoded_bytes_unchecked(path) });
    // Most shells expand `~` only at the start of a word.
    let at_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
    (str::from_utf8(name).ok(), at_home.map_or(path.into(), |(rest, home)| home.join(rest)))
}

fn open_archive(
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
