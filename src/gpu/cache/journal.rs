//! The host's copy of a cache's books. Only the device knows them for sure: the host sees neither
//! `query_lengths`, nor whether an encoder will be submitted.

use super::fate::Fate;
use crate::error::Result;
use crate::paging::{Change, Extent, PageTable};
use crate::spec::CacheConfig;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use wgpu::CommandEncoder;

/// Each sequence's extent, once it has come back from the device. A faulty one has none.
pub type Extents = Arc<OnceLock<Vec<Option<Extent>>>>;

#[derive(Debug)]
pub struct Journal {
    /// After the encoders whose fate is known.
    settled: PageTable,
    open: VecDeque<Entry>,
    /// Should all the others run too.
    pub expected: PageTable,
    /// Whether padding may have been counted as tokens.
    pub has_guessed: bool,
}

/// What one encoder does to the cache.
#[derive(Debug)]
struct Entry {
    fate: Fate,
    events: Vec<Event>,
    /// The most pages that it takes from sequences.
    given_up: usize,
}

#[derive(Debug)]
enum Event {
    Change(Change),
    Reading(Extents),
}

impl Entry {
    fn apply(&self, table: &mut PageTable) {
        for event in &self.events {
            match event {
                Event::Change(change) => table.apply(change),
                Event::Reading(extents) => {
                    for (sequence, &extent) in extents.get().into_iter().flatten().enumerate() {
                        // Padding makes the host's count too high, so a higher reading is a lost copy's.
                        let known = table.extent(sequence).tokens;
                        let extent = extent.filter(|extent| extent.tokens <= known);
                        extent.into_iter().for_each(|extent| table.resize(sequence, extent));
                    }
                }
            }
        }
    }

    fn has_reading(&self) -> bool {
        self.events.iter().any(|event| matches!(event, Event::Reading(_)))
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
        while let Some(entry) = self.open.pop_front_if(|entry| entry.fate.has_run() == Some(true)) {
            entry.apply(&mut self.settled);
            is_outdated |= entry.has_reading();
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
        self.in_flight(encoder).any(|entry| entry.given_up > 0 || entry.has_reading())
    }

    pub fn has_reading_in(&self, encoder: &CommandEncoder) -> bool {
        self.open.back().is_some_and(|entry| entry.fate.is_of(encoder) && entry.has_reading())
    }

    /// That of the last entry, if it is this encoder's.
    pub fn fate_of(&self, encoder: &CommandEncoder) -> Fate {
        let known = self.open.back().filter(|entry| entry.fate.is_of(encoder));
        known.map_or_else(|| Fate::of(encoder), |entry| entry.fate.clone())
    }

    /// Any reading was taken just before the change.
    pub fn add(&mut self, fate: &Fate, reading: Option<Extents>, change: Change) {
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
            self.open.push_back(Entry { fate: fate.clone(), events: Vec::new(), given_up: 0 });
        }
        let entry = self.open.back_mut().expect("it has one");
        entry.events.extend(reading.map(Event::Reading).into_iter().chain([Event::Change(change)]));
        entry.given_up += given_up;
    }

    fn in_flight(&self, encoder: Option<&CommandEncoder>) -> impl Iterator<Item = &Entry> {
        self.open.iter().filter(move |Entry { fate, .. }| {
            fate.has_run().is_none() && !encoder.is_some_and(|encoder| fate.is_of(encoder))
        })
    }
}
