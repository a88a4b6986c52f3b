//! The file of requests, and their tokens.

use crate::text;
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::num::NonZeroUsize;
use std::path::Path;
use tokenizers::Tokenizer;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    system: String,
    requests: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    prompt: String,
    #[serde(default)]
    arrives: u32,
    tokens: Option<NonZeroUsize>,
}

pub struct Requests {
    /// The tokens of the system prompt that every request starts with.
    pub shared: Vec<u32>,
    pub list: Vec<Request>,
}

pub struct Request {
    /// The system prompt is part of it.
    pub prompt: Vec<u32>,
    /// The first step that it may join.
    pub arrives: u64,
    pub most_tokens: usize,
}

impl Requests {
    pub fn read(path: &Path, tokenizer: &Tokenizer, most_tokens: NonZeroUsize) -> Result<Self> {
        let File { system, requests } = text::read_json(path)?;
        ensure!(!requests.is_empty(), "{} has no requests", path.display());
        let (mut shared, mut list) = (text::encode(tokenizer, &system)?, Vec::new());
        for (index, entry) in requests.into_iter().enumerate() {
            // A token may span the two texts, so they are tokenized as one.
            let prompt = text::encode(tokenizer, &format!("{system}{}", entry.prompt))?;
            ensure!(!prompt.is_empty(), "request {index} has no tokens");
            // The last token is the request's own, since its row predicts the first new one.
            let context = &prompt[..prompt.len() - 1];
            shared.truncate(shared.iter().zip(context).take_while(|(a, b)| a == b).count());
            let most_tokens = entry.tokens.unwrap_or(most_tokens).get();
            list.push(Request { prompt, arrives: entry.arrives.into(), most_tokens });
        }
        Ok(Self { shared, list })
    }
}
