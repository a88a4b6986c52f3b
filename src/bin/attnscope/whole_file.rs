//! Writes a file completely or not at all, through an error, a full disk or Ctrl-C.

use crate::interrupt::unfinished_file;
use anyhow::Result;
use std::fs::{self, File};
use std::path::Path;

pub fn write(target: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let filled = complete(start_beside(target)?, target, fill);
    let mut unfinished = unfinished_file();
    let temporary = unfinished.take().expect("the file was started");
    filled?;
    Ok(temporary.persist(target).map_err(|error| error.error)?)
}

/// Finds a folder that cannot be written to, before any work is done.
pub fn check(target: &Path) -> Result<()> {
    start_beside(target)?;
    *unfinished_file() = None;
    Ok(())
}

/// Only a rename within one file system is atomic.
fn start_beside(target: &Path) -> Result<File> {
    let folder = target.parent().expect("a file has a folder");
    // tempfile's own files are for their owner alone; this one gets the usual permissions.
    let create = |path: &Path| File::create_new(path);
    let mut unfinished = unfinished_file();
    let (file, path) =
        tempfile::Builder::new().prefix(".attnscope-").make_in(folder, create)?.into_parts();
    assert!(unfinished.replace(path).is_none(), "files are written one at a time");
    Ok(file)
}

fn complete(file: File, target: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if let Ok(existing) = fs::metadata(target) {
        file.set_permissions(existing.permissions())?;
    }
    fill(&file)?;
    Ok(file.sync_all()?)
}
