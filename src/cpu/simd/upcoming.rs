//! Fetches what a thread's next task needs while the products of its present one run.
//!
//! A short sequence's tile would otherwise wait for memory and compute in turns. Asking for it all at
//! once waits just as long, so each block of a product asks for a little.

use super::read_ahead::{CACHE_LINE, prefetch_address};
use std::cell::RefCell;

/// More than this would not stay in the second-level cache until it is needed.
const MOST_BYTES: usize = 256 << 10;

thread_local! {
    static UPCOMING: RefCell<Upcoming> = const { RefCell::new(Upcoming::NOTHING) };
}

/// Where some rows lie. The addresses are only ever prefetched, so they may outlive their memory.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub address: usize,
    pub row_bytes: usize,
    pub stride: isize,
    pub rows: usize,
}

pub struct Upcoming {
    /// The addresses that are left of the present row.
    next: usize,
    end: usize,
    later: Vec<Footprint>,
    bytes: usize,
}

impl Upcoming {
    const NOTHING: Self = Self { next: 0, end: 0, later: Vec::new(), bytes: 0 };

    /// This thread's.
    #[inline]
    pub fn with<T>(visit: impl FnOnce(&mut Self) -> T) -> T {
        UPCOMING.with_borrow_mut(visit)
    }

    pub fn clear(&mut self) {
        (self.next, self.end, self.bytes) = (0, 0, 0);
        self.later.clear();
    }

    /// The last to be added is fetched first.
    pub fn add(&mut self, mut rows: Footprint) {
        rows.rows = rows.rows.min((MOST_BYTES - self.bytes) / rows.row_bytes.max(1));
        self.bytes += rows.rows * rows.row_bytes;
        if rows.stride == rows.row_bytes.cast_signed() {
            (rows.row_bytes, rows.rows) = (rows.rows * rows.row_bytes, rows.rows.min(1));
        }
        self.later.extend((rows.rows > 0).then_some(rows));
    }

    /// Asks for so many more cache lines.
    #[inline]
    pub fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.next >= self.end && !self.start_row() {
                return;
            }
            prefetch_address(std::ptr::without_provenance::<u8>(self.next));
            self.next = self.next.wrapping_add(CACHE_LINE);
        }
    }

    #[inline]
    fn start_row(&mut self) -> bool {
        let Some(rows) = self.later.last_mut() else { return false };
        self.next = rows.address / CACHE_LINE * CACHE_LINE;
        self.end = rows.address.wrapping_add(rows.row_bytes);
        (rows.address, rows.rows) = (rows.address.wrapping_add_signed(rows.stride), rows.rows - 1);
        self.later.pop_if(|rows| rows.rows == 0);
        true
    }
}
