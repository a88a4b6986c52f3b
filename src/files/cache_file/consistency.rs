//! Checks that a sequence from a file is one that a cache could have saved. Backends rely on that.

use super::TENSORS;
use crate::SavedSequence;
use crate::front_end::{Result, ensure};
use crate::paging::RowFormat;
use std::collections::HashSet;

/// Far more than any stream has, and far enough from overflow for any to follow.
const MOST_TOKENS: u64 = 1 << 62;

pub fn check(sequence: &SavedSequence) -> Result<()> {
    let SavedSequence { config, extent, rows } = sequence;
    config.check()?;
    let (tokens, evicted) = (extent.tokens, extent.evicted);
    let most_evicted = match config.most_seen(0) {
        Some(seen) => tokens.saturating_sub(seen as u64),
        None => 0,
    };
    ensure!(tokens <= MOST_TOKENS, "a stream cannot have had {tokens} tokens");
    ensure!(
        evicted <= most_evicted && extent.after(config, 0) == *extent,
        "its policy cannot have evicted {evicted} of {tokens} tokens"
    );
    let format = RowFormat::new(config);
    for ((name, rows), words) in TENSORS.into_iter().zip(rows).zip(format.words) {
        let expected = [config.kv_heads as u64, tokens - evicted, words as u64];
        ensure!(
            rows.shape().iter().map(|&len| len as u64).eq(expected),
            "`{name}` has the shape {:?}, expected {expected:?} for its policy and tokens",
            rows.shape()
        );
    }
    if format.history.is_some() { check_histories(sequence, &format) } else { Ok(()) }
}

/// A heavy slot may hold any token that has left the window. Every other slot has its own.
fn check_histories(sequence: &SavedSequence, format: &RowFormat) -> Result<()> {
    let SavedSequence { config, extent, rows: [keys, _] } = sequence;
    let heavy_slots = config.kept()..config.fixed_slots();
    let older = config.kept() as u64..extent.oldest(config);
    for (head, rows) in keys.outer_iter().enumerate() {
        let mut heavy = HashSet::new();
        for (slot, row) in rows.outer_iter().enumerate() {
            let (token, weight) =
                format.history(row.as_slice().expect("row-major")).expect("it has one");
            let is_in_place = if heavy_slots.contains(&slot) && extent.evicted > 0 {
                older.contains(&token) && heavy.insert(token)
            } else {
                token == slot as u64 + if slot < heavy_slots.end { 0 } else { extent.evicted }
            };
            ensure!(is_in_place, "slot {slot} of head {head} cannot hold token {token}");
            ensure!(
                weight >= 0.0 || weight.is_nan(),
                "slot {slot} of head {head} cannot have drawn a weight of {weight}"
            );
        }
    }
    Ok(())
}
