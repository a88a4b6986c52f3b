//! Each row's keys of largest logit so far.

use super::row_state::FinishedRow;
use crate::cpu::simd::{Arithmetic, MARKS};
use crate::cpu::tiling::{Parts, Places, Row};
use crate::spec::{CacheConfig, Stats};

/// Keys that are held to one bar.
const AT_ONCE: usize = 512;

#[derive(Clone, Copy)]
struct Entry {
    logit: f32,
    place: u64,
}

const NO_KEY: Entry = Entry { logit: f32::NEG_INFINITY, place: 0 };

impl Entry {
    fn outranks(self, other: Self) -> bool {
        self.logit > other.logit || (self.logit == other.logit && self.place < other.place)
    }
}

/// A list for each row of a tile, largest first.
pub struct TopKeys {
    count: usize,
    entries: Vec<Entry>,
}

impl TopKeys {
    pub fn new(rows: usize, count: usize) -> Self {
        Self { count, entries: vec![NO_KEY; rows * count] }
    }

    /// `logits` are padded, start at `first_key`, and have `largest` as their largest.
    pub fn add(
        &mut self,
        arithmetic: &dyn Arithmetic,
        row: usize,
        logits: &[f32],
        largest: f32,
        first_key: usize,
        places: &Places,
    ) {
        let list = &mut self.entries[row * self.count..][..self.count];
        // A hidden key never enters.
        let least = |list: &[Entry]| list.last().map_or(f32::NAN, |last| last.logit.max(f32::MIN));
        if !(least(list)..).contains(&largest) {
            return;
        }
        let mut bar = least(list);
        // This spares an empty list most of its insertions.
        if bar == f32::MIN {
            bar = bar.max(arithmetic.reached_by(logits, self.count));
        }
        for (first, logits) in (first_key..).step_by(AT_ONCE).zip(logits.chunks(AT_ONCE)) {
            let mut marks = [0; AT_ONCE / MARKS];
            arithmetic.mark_reaching(logits, bar, &mut marks);
            // One loop over all the words' bits has one end to mispredict.
            let mut words =
                (0..marks.len()).fold(0u32, |all, at| all | u32::from(marks[at] != 0) << at);
            while words != 0 {
                let word = words.trailing_zeros() as usize;
                let key = word * MARKS + marks[word].trailing_zeros() as usize;
                insert(list, Entry { logit: logits[key], place: places.of(first + key) });
                marks[word] &= marks[word] - 1;
                words ^= u32::from(marks[word] == 0) << word;
            }
            bar = bar.max(least(list));
        }
    }

    /// Adds the keys of another list's row `there`.
    pub fn merge_row(&mut self, row: usize, other: &Self, there: usize) {
        let list = &mut self.entries[row * self.count..][..self.count];
        other.of_row(there).iter().for_each(|&entry| insert(list, entry));
    }

    /// Does nothing if the task has no part of their tables.
    pub fn write(&self, finished: &[FinishedRow], rows: &[Row], parts: &mut Parts<'_>) {
        for statistic in Stats::TOP.iter().take_while(|_| self.count > 0) {
            let Some(part) = parts.get(statistic.name()) else { return };
            for (row, FinishedRow { state, factor, .. }) in finished.iter().enumerate() {
                for (to, entry) in part.row_mut(row).iter_mut().zip(self.of_row(row)) {
                    let is_key = entry.logit != f32::NEG_INFINITY && !state.is_poisoned();
                    let gap = f64::from(entry.logit) - f64::from(state.m);
                    let key = i32::try_from(entry.place).unwrap_or(CacheConfig::ARGMAX_TOO_FAR);
                    *to = match (statistic, is_key) {
                        (Stats::TOP_KEYS, true) => f32::from_bits(key.cast_unsigned()),
                        (Stats::TOP_KEYS, false) => f32::from_bits(u32::MAX),
                        (_, true) => {
                            ((gap / f64::from(rows[row].temperature)).exp() * factor) as f32
                        }
                        (_, false) => 0.0 * *factor as f32,
                    };
                }
            }
        }
    }

    fn of_row(&self, row: usize) -> &[Entry] {
        &self.entries[row * self.count..][..self.count]
    }
}

fn insert(list: &mut [Entry], entry: Entry) {
    let mut at = list.len();
    while at > 0 && entry.outranks(list[at - 1]) {
        at -= 1;
        if at + 1 < list.len() {
            list[at + 1] = list[at];
        }
    }
    if let Some(place) = list.get_mut(at) {
        *place = entry;
    }
}
