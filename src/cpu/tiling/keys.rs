//! The keys that a tile attends to, and where each stands in its sequence.

use crate::cpu::memory::{KeyMap, KeyStore, View};
use std::ops::Range;

/// Some keys of one head, and their values.
pub struct Keys<'a> {
    /// None for given scores.
    pub k: Option<&'a dyn KeyStore>,
    pub v: Option<&'a dyn KeyStore>,
    pub head: usize,
    /// The indices of the keys that `map` can find.
    pub held: Range<usize>,
    pub map: KeyMap<'a>,
    pub places: Places,
}

/// Where keys stand in their whole sequence, or in a cache's whole stream.
pub enum Places {
    /// In order, each so much later than its index: a cache has evicted that many before them.
    After(u64),
    /// By index, and in any order, as a cache's heavy keys are.
    Listed(Vec<u64>),
}

impl Places {
    pub fn of(&self, key: usize) -> u64 {
        match self {
            Self::After(evicted) => key as u64 + evicted,
            Self::Listed(places) => places[key],
        }
    }

    /// The earliest place among `keys` that has this logit.
    pub fn earliest_with(&self, keys: &Range<usize>, logits: &[f32], logit: f32) -> Option<u64> {
        let mut found =
            keys.clone().zip(logits).filter(|(_, z)| **z == logit).map(|(key, _)| self.of(key));
        match self {
            Self::After(_) => found.next(),
            Self::Listed(_) => found.min(),
        }
    }
}

/// One sequence's part of a tensor that has an element for each query and key.
#[derive(Clone, Copy)]
pub enum Columns<'a> {
    /// A key's column is its index.
    OfEveryKey(View<'a>),
    /// They are those of a stream's places from `first` on, and keys before that get `earlier`.
    OfLatest { view: View<'a>, first: i64, earlier: f32 },
}

impl Columns<'_> {
    /// Fills `to` with one query's elements for `keys`.
    pub fn read(
        &self,
        [head, query]: [usize; 2],
        keys: &Range<usize>,
        places: &Places,
        to: &mut [f32],
    ) {
        match (*self, places) {
            (Self::OfEveryKey(view), _) => view.read(head, query, keys.start, to),
            (Self::OfLatest { view, first, earlier }, Places::After(_)) => {
                let column = places.of(keys.start) as i64 - first;
                let (before, rest) =
                    to.split_at_mut((-column).clamp(0, keys.len() as i64) as usize);
                before.fill(earlier);
                if !rest.is_empty() {
                    view.read(head, query, column.max(0) as usize, rest);
                }
            }
            (Self::OfLatest { view, first, earlier }, Places::Listed(places)) => {
                for (to, &place) in to.iter_mut().zip(&places[keys.clone()]) {
                    let column = usize::try_from(place as i64 - first);
                    *to = column.map_or(earlier, |column| view.at(head, query, column));
                }
            }
        }
    }
}
