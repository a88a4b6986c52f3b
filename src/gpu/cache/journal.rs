//! The host's copy of a cache's books. Only the device knows them for sure: the host sees neither
//! `query_lengths`, nor whether an encoder will be submitted.

use super::fate::Fate;
use crate::error::Result;
use crate::paging::{Change, PageTable};
use crate::spec::CacheConfig;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use wgpu::CommandEncoder;

/// A padded step's `query_lengths`, once they have come back from the device. Empty if that failed.
pub type Lengths = Arc<OnceLock<Vec<u32>>>;

#[derive(Debug)]
pub struct Journal {
    /// After the encoders whose fate is known.
    settled: PageTable,
    open: VecDeque<Entry>,
    /// Should all the others run too, and have no padding.
    pub expected: PageTable,
    /// Whether padding has been counted as tokens for good.
    pub has_guessed: bool,
}

/// What one encoder does to the cache.
#[derive(Debug)]
struct Entry {
    fate: Fate,
    changes: Vec<(Change, Option<Lengths>)>,
    /// The most pages that it takes from sequences.
    given_up: usize,
    has_padding: bool,
}

impl Entry {
    fn apply(&self, table: &mut PageTable) {
        for (change, lengths) in &self.changes {
            match lengths.as_ref().and_then(|lengths| lengths.get()) {
                Some(lengths) => table.apply(&change.without_padding(lengths)),
                None => table.apply(change),
            }
        }
    }

    fn is_known(&self) -> bool {
        let mut readings = self.changes.iter().filter_map(|(_, lengths)| lengths.as_ref());
        self.fate.has_run() == Some(true) && readings.all(|lengths| lengths.get().is_some())
    }
}

impl Journal {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let settled = PageTable::new(config)?;
        Ok(Self { expected: settled.clone(), settled, open: VecDeque::new(), has_guessed: false })
    }

    /// Takes in what has become known of the encoders.
    pub fn settle(&mut self) {
        let count = self.open.len();
        self.open.retain(|entry| entry.fate.has_run() != Some(false));
        let mut is_outdated = self.open.len() < count;
        while let Some(entry) = self.open.pop_front_if(|entry| entry.is_known()) {
            entry.apply(&mut self.settled);
            is_outdated |= entry.has_padding;
        }
        if is_outdated {
            self.expected = self.settled.clone();
            self.open.iter().for_each(|entry| entry.apply(&mut self.expected));
        }
    }

    /// How many more pages a sequence or the pool may hold than is expected, should encoders other
    /// than this one be dropped.
    pub fn doubt(&self, encoder: Option<&CommandEncoder>) -> usize {
        self.in_flight(encoder).map(|entry| entry.given_up).sum()
    }

    /// Whether the cache may turn out emptier once the encoders other than this one have run.
    pub fn may_fall(&self, encoder: Option<&CommandEncoder>) -> bool {
        self.in_flight(encoder).any(|entry| entry.given_up > 0 || entry.has_padding)
    }

    /// Whether the lengths of some padded step have yet to come back.
    pub fn awaits_lengths(&self) -> bool {
        self.open.iter().any(|entry| entry.has_padding)
    }

    /// Whether the expected extents may count padding.
    pub fn is_guessing(&self) -> bool {
        self.has_guessed || self.awaits_lengths()
    }

    /// That of the last entry, if it is this encoder's.
    pub fn fate_of(&self, encoder: &CommandEncoder) -> Fate {
        let known = self.open.back().filter(|entry| entry.fate.is_of(encoder));
        known.map_or_else(|| Fate::of(encoder), |entry| entry.fate.clone())
    }

    pub fn add(&mut self, fate: &Fate, change: Change, lengths: Option<Lengths>) {
        let replaced = match change {
            Change::Step { .. } => None,
            Change::Fork { to, .. } => Some((to, false)),
            Change::Resume { sequence, .. } => Some((sequence, false)),
            Change::Truncate { sequence, .. } => Some((sequence, true)),
        };
        let pages = |table: &PageTable| replaced.map_or(0, |(one, _)| table.pages_of(one).len());
        let before = pages(&self.expected);
        self.expected.apply(&change);
        // One more, since later tokens would start elsewhere in a page.
        let given_up = replaced.map_or(0, |(_, keeps_some)| {
            1 + before.saturating_sub(if keeps_some { pages(&self.expected) } else { 0 })
        });

        if !self.open.back().is_some_and(|entry| entry.fate.is_same(fate)) {
            let (fate, changes) = (fate.clone(), Vec::new());
            self.open.push_back(Entry { fate, changes, given_up: 0, has_padding: false });
        }
        let entry = self.open.back_mut().expect("it has one");
        entry.has_padding |= lengths.is_some();
        entry.changes.push((change, lengths));
        entry.given_up += given_up;
    }

    fn in_flight(&self, encoder: Option<&CommandEncoder>) -> impl Iterator<Item = &Entry> {
        self.open.iter().filter(move |Entry { fate, .. }| {
            fate.has_run().is_none() && !encoder.is_some_and(|encoder| fate.is_of(encoder))
        })
    }
}
