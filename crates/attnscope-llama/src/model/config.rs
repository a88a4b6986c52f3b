//! A model's `config.json`, and whether this program can run it.

use super::rotary::Rotary;
use crate::policy::Policy;
use crate::source::Source;
use anyhow::{Context, Result, bail, ensure};
use attnscope::{CacheConfig, DType, Rope};
use serde::Deserialize;
use serde_json::Value;

pub struct Config {
    pub layers: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub epsilon: f32,
    pub tied: bool,
    pub end_tokens: Vec<u32>,
    sliding_window: Option<usize>,
    rope: Rope,
}

#[derive(Deserialize)]
struct Fields {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    eos_token_id: Option<EndTokens>,
    sliding_window: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id should be a token id or a list of them")]
enum EndTokens {
    One(u32),
    Many(Vec<u32>),
}

impl Config {
    pub fn read(source: &Source) -> Result<Self> {
        Self::parse(&source.json("config.json")?).context("cannot run this model's config.json")
    }

    fn parse(json: &Value) -> Result<Self> {
        check_family(json)?;
        let fields = Fields::deserialize(json)?;
        let size = |name: &str, value: usize| {
            ensure!((1..=1 << 24).contains(&value), "{name} is {value}: expected 1 to 16777216");
            Ok(value)
        };
        let width = size("hidden_size", fields.hidden_size)?;
        let heads = size("num_attention_heads", fields.num_attention_heads)?;
        let kv_heads = size("num_key_value_heads", fields.num_key_value_heads.unwrap_or(heads))?;
        let head_dim = size("head_dim", fields.head_dim.unwrap_or(width / heads))?;
        ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads");
        ensure!(head_dim.is_multiple_of(2), "head_dim is {head_dim}: expected an even number");
        Ok(Self {
            layers: size("num_hidden_layers", fields.num_hidden_layers)?,
            width,
            inner_width: size("intermediate_size", fields.intermediate_size)?,
            heads,
            kv_heads,
            head_dim,
            vocabulary: size("vocab_size", fields.vocab_size)?,
            epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            tied: fields.tie_word_embeddings.unwrap_or(false),
            end_tokens: match fields.eos_token_id {
                None => Vec::new(),
                Some(EndTokens::One(token)) => vec![token],
                Some(EndTokens::Many(tokens)) => tokens,
            },
            // Qwen2 names a window that it does not use.
            sliding_window: fields.sliding_window.filter(|_| json["model_type"] == "mistral"),
            rope: Rotary::deserialize(json)?.rope(head_dim)?,
        })
    }

    /// One layer's cache.
    pub fn cache(&self, policy: Policy) -> Result<CacheConfig> {
        let cache =
            CacheConfig::new(DType::F32, self.kv_heads, self.head_dim).rope(self.rope.clone());
        Ok(match (policy, self.sliding_window) {
            (Policy::Dense, None) => cache,
            (Policy::Dense, Some(own)) => cache.window(own),
            (_, Some(own)) if policy.budget() > Some(own) => {
                bail!("{policy} keeps more tokens than this model's own sliding window of {own}")
            }
            (Policy::Bounded { keep_first, keep_heavy, window }, _) => {
                let cache = cache.window(window).keep_first(keep_first);
                keep_heavy.into_iter().fold(cache, CacheConfig::keep_heavy)
            }
        })
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => bail!("token id {token} is not among the model's {}", self.vocabulary),
            None => Ok(()),
        }
    }
}

/// Refuses what would load well enough and then give wrong numbers.
fn check_family(json: &Value) -> Result<()> {
    let family = &json["model_type"];
    let known = matches!(family.as_str(), Some("llama" | "mistral" | "qwen2"));
    ensure!(known, "model_type is {family}: expected llama, mistral or qwen2");
    let activation = &json["hidden_act"];
    ensure!(
        activation.is_null() || activation == "silu",
        "hidden_act is {activation}: expected silu"
    );
    ensure!(json["quantization_config"].is_null(), "quantized weights are not supported");
    for name in ["use_sliding_window", "rope_interleaved"] {
        ensure!(json[name] != true, "{name} is not supported");
    }
    let places = [json, &json["rope_parameters"], &json["rope_scaling"]];
    for part in places.map(|json| &json["partial_rotary_factor"]) {
        ensure!(part.is_null() || part == 1.0, "partial_rotary_factor is not supported");
    }
    Ok(())
}
