//! Asks for memory before it is read, since the processor cannot guess where the next page lies.

use super::StoredRun;

pub const CACHE_LINE: usize = 64;
/// A whole number of vectors in every type. Any farther, and requests only wait for each other.
const BYTES_AHEAD: usize = 2048;
/// The least memory that has an entry of its own in the system's page tables.
const SYSTEM_PAGE: usize = 4096;

/// The bytes that have not been asked for yet.
pub struct ReadAhead<'a> {
    bytes: &'a [u8],
    later: &'a [StoredRun<'a>],
}

impl<'a> ReadAhead<'a> {
    pub fn new(runs: &'a [StoredRun<'a>]) -> Self {
        // Looking a page up in the system's tables takes longer than reading it, but the processor
        // looks up several at once. With short runs, reading ahead already reaches several.
        for StoredRun { numbers, .. } in
            runs.iter().filter(|run| run.numbers.len() > BYTES_AHEAD / 4)
        {
            let next_page = SYSTEM_PAGE - numbers.as_ptr().addr() % SYSTEM_PAGE;
            prefetch(&numbers[0]);
            (next_page..numbers.len()).step_by(SYSTEM_PAGE).for_each(|at| prefetch(&numbers[at]));
        }
        let mut ahead = Self { bytes: &[], later: runs };
        ahead.advance(BYTES_AHEAD);
        ahead
    }

    /// Asks for so many more.
    #[inline(always)]
    pub fn advance(&mut self, mut bytes: usize) {
        while let asked @ [_, ..] = self.take(bytes) {
            let mut at = 0;
            while at < asked.len() {
                prefetch(&asked[at]);
                at += CACHE_LINE;
            }
            bytes -= asked.len();
        }
    }

    /// The next bytes, for the caller to ask for: no more than `most`, and all of one run.
    #[inline(always)]
    pub fn take(&mut self, most: usize) -> &'a [u8] {
        if let ([], [next, later @ ..]) = (self.bytes, self.later) {
            (self.bytes, self.later) = (next.numbers, later);
        }
        let taken;
        (taken, self.bytes) = self.bytes.split_at(most.min(self.bytes.len()));
        taken
    }
}

#[inline]
pub fn prefetch_all<T>(values: &[T]) {
    values.iter().step_by(CACHE_LINE / size_of::<T>()).for_each(prefetch);
}

/// For a reader that goes through memory in order. What lies there may be anything.
#[inline(always)]
pub fn prefetch_past<T>(value: &T) {
    prefetch_address(std::ptr::from_ref(value).wrapping_byte_add(2 * BYTES_AHEAD));
}

#[inline(always)]
pub fn prefetch<T>(value: &T) {
    prefetch_address(value);
}

#[inline(always)]
pub fn prefetch_address<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE. A prefetch takes any address, and changes nothing that a program
    // can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}
