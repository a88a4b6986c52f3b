//! Turns the errors of wgpu calls, which would otherwise panic, into values.

use super::Gpu;
use crate::backend::Pending;
use crate::error::{Error, Result};
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use wgpu::ErrorFilter;

/// Bounds the memory of a program that never reads a result. Such a program loses older errors.
const MOST_LATE: usize = 4096;

/// wgpu panics on catching a browser's internal error. Left uncaught, that still ends in a
/// validation error, once the pipeline that failed is used.
const FILTERS: &[ErrorFilter] = if cfg!(target_family = "wasm") {
    &[ErrorFilter::Validation, ErrorFilter::OutOfMemory]
} else {
    &[ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory]
};

/// The verdicts that a browser has yet to give. Natively every verdict is there at once.
#[derive(Default)]
pub struct Late(Mutex<VecDeque<Pending<()>>>);

impl Late {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Pending<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Gpu {
    pub(crate) fn catching<T>(&self, what: &str, calls: impl FnOnce() -> T) -> Result<T> {
        let scopes: Vec<_> =
            FILTERS.iter().map(|&filter| self.device().push_error_scope(filter)).collect();
        let value = calls();
        // Running out of memory causes further errors, so it is looked at first.
        let popped: Vec<_> = scopes.into_iter().rev().map(|scope| scope.pop()).collect();
        let what = what.to_owned();
        let mut verdict: Pending<()> = Box::pin(async move {
            for error in popped {
                error.await.map_or(Ok(()), |error| Err(describe(&what, error)))?;
            }
            Ok(())
        });
        if let Poll::Ready(verdict) = verdict.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            return verdict.map(|()| value);
        }
        let mut late = self.shared.late.lock();
        if late.len() == MOST_LATE {
            late.pop_front();
        }
        late.push_back(verdict);
        Ok(value)
    }

    /// The first error that a browser reports for the calls so far. Reading results waits for it,
    /// since commands that failed leave zeros behind.
    #[cfg(target_family = "wasm")]
    pub(crate) fn late_errors(&self) -> Pending<()> {
        let (verdicts, gpu) = (std::mem::take(&mut *self.shared.late.lock()), self.clone());
        Box::pin(async move {
            for verdict in verdicts {
                verdict.await.inspect_err(|_| {
                    // The pipeline that failed must fail again, and say why, when it is next needed.
                    gpu.shared.pipelines.clear();
                    gpu.shared.ledger.get().inspect(|ledger| ledger.excuse());
                })?;
            }
            Ok(())
        })
    }
}

fn describe(what: &str, error: wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => {
            Error::OutOfMemory { what: format!("the device has no room for {what}") }
        }
        error => Error::device(format_args!("{what}: {error}")),
    }
}
