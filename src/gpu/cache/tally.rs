//! The most tokens that each sequence of a growing cache may hold. Only the device knows for sure:
//! the host sees neither `query_lengths`, nor whether an encoder will be submitted.

use super::fate::Fate;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use wgpu::CommandEncoder;

/// Older encoders are no longer waited for, and count as whichever fate leaves more tokens.
const MOST_OPEN: usize = 64;

/// Each sequence's length, once it has come back from the device.
pub type Lengths = Arc<OnceLock<Vec<usize>>>;

#[derive(Clone, Debug)]
pub struct Tally {
    settled: Vec<usize>,
    open: VecDeque<Entry>,
}

/// What one encoder does to the cache.
#[derive(Clone, Debug)]
pub struct Entry {
    fate: Fate,
    /// Read on the way through it. They take the place of all earlier entries.
    pub lengths: Option<Lengths>,
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub is_reset: bool,
    /// Since any reset, padding included.
    pub arrivals: usize,
}

impl Entry {
    fn apply(&self, most: &mut [usize], runs: Option<bool>) {
        if let Some(lengths) = self.lengths.as_ref().and_then(|lengths| lengths.get()) {
            most.copy_from_slice(lengths);
        }
        for (most, change) in most.iter_mut().zip(&self.changes) {
            let after = change.arrivals + if change.is_reset { 0 } else { *most };
            *most = match runs {
                Some(true) => after,
                Some(false) => *most,
                None => after.max(*most),
            };
        }
    }
}

impl Tally {
    pub fn new(batch: usize) -> Self {
        Self { settled: vec![0; batch], open: VecDeque::new() }
    }

    /// At the end of `encoder`, should that run.
    pub fn most(&self, encoder: Option<&CommandEncoder>) -> Vec<usize> {
        let mut most = self.settled.clone();
        for entry in &self.open {
            let is_current = encoder.is_some_and(|encoder| entry.fate.is_of(encoder));
            entry.apply(&mut most, entry.fate.has_run().or(is_current.then_some(true)));
        }
        most
    }

    /// Whether `most` may fall once the encoders other than this one have run.
    pub fn may_fall(&self, encoder: Option<&CommandEncoder>) -> bool {
        self.open.iter().any(|Entry { fate, lengths, changes }| {
            fate.has_run().is_none()
                && !encoder.is_some_and(|encoder| fate.is_of(encoder))
                && (lengths.is_some() || changes.iter().any(|change| change.is_reset))
        })
    }

    /// An encoder that `is_certain` to run needs no watching.
    pub fn entry(&mut self, encoder: &CommandEncoder, is_certain: bool) -> &mut Entry {
        while let Some(Entry { fate, .. }) = self.open.front()
            && (fate.has_run().is_some() || self.open.len() > MOST_OPEN)
        {
            let oldest = self.open.pop_front().expect("just seen");
            oldest.apply(&mut self.settled, oldest.fate.has_run());
        }
        if !self.open.back().is_some_and(|entry| entry.fate.is_of(encoder)) {
            let fate = if is_certain { Fate::certain() } else { Fate::of(encoder) };
            let changes = vec![Change::default(); self.settled.len()];
            self.open.push_back(Entry { fate, lengths: None, changes });
        }
        self.open.back_mut().expect("it has one")
    }

    pub fn reads_lengths_in(&self, encoder: &CommandEncoder) -> bool {
        self.open.back().is_some_and(|entry| entry.lengths.is_some() && entry.fate.is_of(encoder))
    }
}
