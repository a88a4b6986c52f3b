//! One open input file, given as `FILE` or `NAME=FILE`.

use super::format::safetensors::Safetensors;
use super::format::{Archive, open_archive};
use crate::front_end::{Context, Result};
use std::ffi::OsStr;
use std::io::Cursor;
use std::path::{Path, PathBuf};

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

    /// A safetensors file that is in memory.
    pub fn in_memory(name: &str, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let archive = Safetensors::open(Cursor::new(bytes)).context(name)?;
        Ok(Self { path: name.into(), archive: Box::new(archive) })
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
