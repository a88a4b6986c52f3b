//! A saved sequence's policy and extent, as the text of a file's metadata.

use super::{Metadata, name_in};
use crate::front_end::text::abridge;
use crate::front_end::{Context, Result};
use crate::paging::Extent;
use crate::{CacheConfig, DType, Rope, SavedSequence};
use std::str::FromStr;

/// The most characters of a bad value that an error repeats.
pub const LONGEST_QUOTE: usize = 60;

/// A setting that is off has no entry. Floats print with all the digits that their bits need.
pub fn of(sequence: &SavedSequence) -> Result<Vec<(&'static str, String)>> {
    let SavedSequence { config, extent, .. } = sequence;
    let mut entries = vec![
        ("dtype", config.dtype.to_string()),
        ("cache_type", config.cache_type.to_string()),
        ("kv_heads", config.kv_heads.to_string()),
        ("head_dim", config.head_dim.to_string()),
        ("value_dim", config.value_dim.to_string()),
        ("keep_first", config.kept().to_string()),
        ("margin", config.margin.to_string()),
        ("tokens", extent.tokens.to_string()),
        ("evicted", extent.evicted.to_string()),
    ];
    entries.extend(config.window.map(|tokens| ("window", tokens.to_string())));
    entries.extend(config.keep_heavy.map(|tokens| ("keep_heavy", tokens.to_string())));
    if let Some(rope) = &config.rope {
        let frequencies = Vec::from_iter(config.frequencies()?.iter().map(|x| format!("{x:?}")));
        entries.extend([
            ("rope_frequencies", frequencies.join(",")),
            ("rope_adjacent", rope.adjacent_pairs.to_string()),
            ("rope_score_factor", format!("{:?}", rope.score_factor)),
        ]);
    }
    Ok(entries)
}

/// Parses each entry, and leaves it to the caller to check that they fit together.
pub fn read(metadata: &Metadata, sequence: usize) -> Result<(CacheConfig, Extent)> {
    let key = |name| name_in(sequence, name);
    let has = |name| metadata.contains_key(&key(name));
    let size = |name| parse::<usize>(metadata, &key(name));
    let dtype = parse_with(metadata, &key("dtype"), |text| {
        [DType::F32, DType::F16, DType::BF16].into_iter().find(|dtype| dtype.to_string() == text)
    })?;
    let mut config = CacheConfig::new(dtype, size("kv_heads")?, size("head_dim")?)
        .value_dim(size("value_dim")?)
        .cache_type(parse(metadata, &key("cache_type"))?)
        .keep_first(size("keep_first")?)
        .margin(size("margin")?);
    config.window = has("window").then(|| size("window")).transpose()?;
    config.keep_heavy = has("keep_heavy").then(|| size("keep_heavy")).transpose()?;
    if ["rope_frequencies", "rope_adjacent", "rope_score_factor"].into_iter().any(has) {
        let mut rope =
            Rope::from_frequencies(parse_with(metadata, &key("rope_frequencies"), |text| {
                text.split(',').map(|number| number.parse().ok()).collect()
            })?);
        rope.adjacent_pairs = parse(metadata, &key("rope_adjacent"))?;
        rope.score_factor = parse_with(metadata, &key("rope_score_factor"), |text| {
            text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor > 0.0)
        })?;
        config = config.rope(rope);
    }
    let [tokens, evicted] = ["tokens", "evicted"].map(|name| parse(metadata, &key(name)));
    Ok((config, Extent { tokens: tokens?, evicted: evicted? }))
}

pub fn parse<T: FromStr>(metadata: &Metadata, key: &str) -> Result<T> {
    parse_with(metadata, key, |text| text.parse().ok())
}

fn parse_with<T>(metadata: &Metadata, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
    let text = metadata.get(key).with_context(|| format!("its metadata have no `{key}`"))?;
    parse(text).with_context(|| format!("`{key}` cannot be \"{}\"", abridge(text, LONGEST_QUOTE)))
}
