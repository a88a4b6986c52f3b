//! Keeps the buffers of finished host calls for later ones.

use super::Gpu;
use super::submit::Job;
use crate::backend::Pending;
use crate::error::{Error, Result};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use wgpu::{Buffer, BufferUsages};

const MOST_BYTES: u64 = 128 << 20;
const MOST_BUFFERS: usize = 256;
/// A larger one would push out most of the others, and its transfer takes longer than making it.
const LARGEST: u64 = MOST_BYTES / 2;
const SMALLEST: u64 = 4096;

/// Buffers that no call is using, longest idle first.
#[derive(Debug, Default)]
pub struct Pool(Mutex<VecDeque<Buffer>>);

impl Pool {
    fn take(&self, size: u64, usage: BufferUsages) -> Option<Buffer> {
        let mut idle = lock(&self.0);
        let index = idle.iter().rposition(|idle| idle.size() == size && idle.usage() == usage)?;
        idle.remove(index)
    }

    fn keep(&self, buffers: impl Iterator<Item = Buffer>) {
        let mut idle = lock(&self.0);
        idle.extend(buffers.filter(|buffer| buffer.size() <= LARGEST));
        let mut bytes: u64 = idle.iter().map(Buffer::size).sum();
        while bytes > MOST_BYTES || idle.len() > MOST_BUFFERS {
            let oldest = idle.pop_front().expect("it is over its bounds");
            bytes -= oldest.size();
            free(oldest);
        }
    }

    /// Frees every idle buffer, if the error is a lack of memory.
    pub fn yield_to(&self, error: &Error) {
        if matches!(error, Error::OutOfMemory { .. }) {
            std::mem::take(&mut *lock(&self.0)).into_iter().for_each(free);
        }
    }
}

fn free(buffer: Buffer) {
    // A browser would otherwise hold the memory until it collects garbage.
    if cfg!(target_family = "wasm") {
        buffer.destroy();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The buffers of one call. They join the pool only by [`repay`](Self::repay), so those of a call
/// that fails or is dropped, which the device may still be using, never reach another.
#[derive(Debug)]
pub struct Loan {
    pool: Arc<Pool>,
    buffers: Mutex<Vec<Buffer>>,
    to_clear: Mutex<Vec<Buffer>>,
}

impl Loan {
    /// Records what makes the buffers that were asked for as [`Supply::Zeroed`] hold zeros.
    /// That includes new ones, which wgpu would clear where no signature can show that it did.
    pub(crate) fn clear(&self, job: &mut Job<'_>) {
        lock(&self.to_clear)
            .drain(..)
            .for_each(|buffer| job.encoder.clear_buffer(&buffer, 0, None));
        job.sign_copies();
    }

    /// The device must have finished with its buffers, and none may be mapped.
    pub fn repay(&self) {
        self.pool.keep(lock(&self.buffers).drain(..));
    }

    /// Repays it once a read has succeeded, which shows that the device has finished.
    pub fn repay_after<T: 'static>(self: Arc<Self>, read: Pending<T>) -> Pending<T> {
        Box::pin(async move { read.await.inspect(|_| self.repay()) })
    }
}

/// Where a buffer comes from, and what it holds.
#[derive(Clone, Copy)]
pub enum Supply<'a> {
    /// A new one of zeros, for its taker to keep.
    New,
    /// Lent, and zeros once [`Loan::clear`] has run.
    Zeroed(&'a Loan),
    /// Lent as it was left, for a taker that writes every byte that will be read.
    Overwritten(&'a Loan),
}

impl Gpu {
    pub(crate) fn loan(&self) -> Arc<Loan> {
        let pool = self.shared.pool.clone();
        #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
        Arc::new(Loan { pool, buffers: Mutex::default(), to_clear: Mutex::default() })
    }

    /// A buffer of at least `bytes`.
    pub(crate) fn supply(
        &self,
        supply: Supply<'_>,
        what: &str,
        bytes: u64,
        usage: BufferUsages,
    ) -> Result<Buffer> {
        let pool = &self.shared.pool;
        let make = |size| match self.buffer(what, size, usage) {
            Err(error @ Error::OutOfMemory { .. }) => {
                pool.yield_to(&error);
                self.buffer(what, bytes, usage)
            }
            result => result,
        };
        let (Supply::Zeroed(loan) | Supply::Overwritten(loan)) = supply else { return make(bytes) };
        let size = rounded(bytes).min(self.limits().max_buffer_size / 4 * 4).max(bytes);
        let buffer = pool.take(size, usage).map_or_else(|| make(size), Ok)?;
        if matches!(supply, Supply::Zeroed(_)) {
            lock(&loan.to_clear).push(buffer.clone());
        }
        lock(&loan.buffers).push(buffer.clone());
        Ok(buffer)
    }
}

/// To one of four sizes an octave, so that calls of similar lengths share buffers.
fn rounded(bytes: u64) -> u64 {
    match bytes {
        ..=SMALLEST => SMALLEST,
        _ if bytes > LARGEST => bytes,
        _ => bytes.next_multiple_of(bytes.next_power_of_two() / 8),
    }
}

#[cfg(test)]
mod tests;
