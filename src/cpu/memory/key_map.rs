//! Where a sequence's keys lie in memory: the CPU backend's one account of it.

use crate::cpu::simd::StoredRows;
use ndarray::{ArrayBase, Ix1, ViewRepr};
use std::ops::Range;

/// Turns a key's index into a page and a slot in it.
#[derive(Clone, Copy)]
pub struct KeyMap<'a> {
    pub pages: Pages<'a>,
    /// This key lies in `first_slot`, which counts on through the pages, and later keys follow it.
    pub first_key: usize,
    pub first_slot: usize,
}

#[derive(Clone, Copy)]
pub enum Pages<'a> {
    /// A tensor without pages is a pool whose pages are its sequences.
    One(usize),
    Listed {
        pages: ArrayBase<ViewRepr<&'a i32>, Ix1, i32>,
        page_size: usize,
    },
}

/// Keys that lie side by side.
pub struct Run {
    pub page: usize,
    pub slots: Range<usize>,
}

impl KeyMap<'_> {
    pub fn runs(&self, keys: &Range<usize>) -> impl Iterator<Item = Run> {
        let mut next = keys.start - self.first_key + self.first_slot;
        let end = next + keys.len();
        std::iter::from_fn(move || {
            let run = match self.pages {
                _ if next == end => return None,
                Pages::One(page) => Run { page, slots: next..end },
                Pages::Listed { pages, page_size } => {
                    let (page, slot) = (pages[next / page_size] as usize, next % page_size);
                    Run { page, slots: slot..page_size.min(slot + end - next) }
                }
            };
            next += run.slots.len();
            Some(run)
        })
    }
}

/// The pages of either keys or values.
pub trait KeyStore: Sync {
    /// Shows `visit` one head's rows for these keys.
    fn find(
        &self,
        head: usize,
        map: &KeyMap<'_>,
        keys: &Range<usize>,
        visit: &mut dyn FnMut(&StoredRows<'_>),
    );
}
