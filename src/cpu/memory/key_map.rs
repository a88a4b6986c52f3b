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
        let (first, mut left) = (keys.start - self.first_key + self.first_slot, keys.len());
        let page_size = match self.pages {
            Pages::One(_) => usize::MAX,
            Pages::Listed { page_size, .. } => page_size,
        };
        let (mut entry, mut slot) = (first / page_size, first % page_size);
        std::iter::from_fn(move || {
            let page = match self.pages {
                _ if left == 0 => return None,
                Pages::One(page) => page,
                Pages::Listed { pages, .. } => pages[entry] as usize,
            };
            let slots = slot..page_size.min(slot + left);
            (entry, slot, left) = (entry + 1, 0, left - slots.len());
            Some(Run { page, slots })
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
        visit: &mut dyn FnMut(&mut StoredRows<'_>),
    );
}
