//! Text files, and text as tokens.

use crate::source::Source;
use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use std::path::Path;
use tokenizers::Tokenizer;

/// UTF-8 without its byte-order mark, and with LF for line ends.
pub fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read(path)?).with_context(|| format!("cannot use {}", path.display()))
}

pub fn tokenizer(source: &Source) -> Result<Tokenizer> {
    let path = source.file("tokenizer.json")?;
    let unusable = |error| anyhow!("cannot use {}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(unusable)?;
    // Some files come with the length limit of their last training run.
    tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
    Ok(tokenizer)
}

/// With the start token, if the tokenizer adds one.
pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode_fast(text, true);
    Ok(encoding.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?.get_ids().to_vec())
}

/// Gives the text of each token in turn. That can hang on its neighbours, so start with the prompt.
pub fn decoder(tokenizer: &Tokenizer) -> impl FnMut(u32) -> Result<String> {
    let mut stream = tokenizer.decode_stream(false);
    move |id| match stream.step(id) {
        Ok(text) => Ok(text.unwrap_or_default()),
        Err(error) => Err(anyhow!("cannot turn token {id} into text: {error}")),
    }
}
