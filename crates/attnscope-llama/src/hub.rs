//! Files from the Hugging Face Hub, through the cache that its other clients use.

use crate::terminal;
use anyhow::{Result, anyhow};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::ProgressBar;
use std::path::PathBuf;

pub struct Repository(HFRepositorySync<RepoTypeModel>);

impl Repository {
    pub fn new(owner: &str, name: &str) -> Result<Self> {
        Ok(Self(HFClientSync::new()?.model(owner, name)))
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let bar = terminal::progress_bar(0, "{bytes}/{total_bytes}", file.into());
        let request = self.0.download_file().filename(file).local_files_only(offline);
        request.progress(Download(bar)).send().map_err(|error| {
            let hint = match error {
                HFError::AuthRequired { .. }
                | HFError::Forbidden { .. }
                | HFError::RepoNotFound { .. } => {
                    ". Check the name; a private or gated model needs HF_TOKEN"
                }
                _ => "",
            };
            anyhow!("cannot get {file} of {} from the Hub: {error}{hint}", self.0.repo_path())
        })
    }
}

struct Download(ProgressBar);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
