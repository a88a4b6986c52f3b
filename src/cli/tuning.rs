//! Where `attnscope tune` keeps each adapter's table, and how the other commands pick it up.

use crate::cli::terminal;
use crate::front_end::text::escape;
use crate::{Gpu, Tuning};
use anyhow::{Context, Result};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const FOLDER_VARIABLE: &str = "ATTNSCOPE_TUNING_DIR";

pub fn path_for(gpu: &Gpu) -> Result<PathBuf> {
    let chosen = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    let folder = (chosen.map(PathBuf::from))
        .or_else(|| Some(dirs::config_dir()?.join("attnscope")))
        .with_context(|| format!("there is no home folder, so set {FOLDER_VARIABLE}"))?;
    let name = format!("{} {}", gpu.info().name, gpu.info().backend).to_lowercase();
    let words: Vec<_> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    Ok(folder.join(format!("{}.tuning", words.join("-"))))
}

/// None if there is no such file.
pub fn read(path: &Path) -> Result<Option<Tuning>> {
    let parsed = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.map_err(anyhow::Error::from).and_then(|text| Ok(text.parse()?)),
    };
    parsed.map(Some).with_context(|| format!("cannot read {}", escape(path.display())))
}

/// A table that cannot be used costs only speed, so it gets a note.
pub fn apply_saved(gpu: Gpu) -> Gpu {
    let Ok(path) = path_for(&gpu) else { return gpu };
    let tuned = read(&path).and_then(|table| {
        let stale = || format!("{} is out of date; run `attnscope tune`", escape(path.display()));
        table.map(|table| gpu.with_tuning(&table).with_context(stale)).transpose()
    });
    let note = |error: &_| terminal::note(format!("using the default kernels: {error:#}"));
    tuned.inspect_err(note).ok().flatten().unwrap_or(gpu)
}
