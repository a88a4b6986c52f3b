//! Where a model's files are.

use crate::text;
use anyhow::{Result, bail, ensure};
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};

pub enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(crate::hub::Repository),
}

impl Source {
    pub fn find(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        match model.split_once('/').filter(|(owner, name)| is_plain(owner) && is_plain(name)) {
            #[cfg(feature = "hub")]
            Some((owner, name)) => Ok(Self::Hub(crate::hub::Repository::new(owner, name)?)),
            #[cfg(not(feature = "hub"))]
            Some(_) => bail!("{model} is not a folder, and this build has no `hub` feature"),
            None => bail!("{model} is neither a folder nor a Hub name such as OWNER/MODEL"),
        }
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        // A checkpoint's index names files too.
        ensure!(is_plain(name), "{name:?} is not the name of a file beside config.json");
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                ensure!(path.is_file(), "{} has no {name}", folder.display());
                Ok(path)
            }
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        text::read_json(&self.file(name)?)
    }
}

fn is_plain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
