//! Runs long work without the GIL, where Ctrl-C can stop it.

use crate::errors::exception;
use attnscope::front_end;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{OnceLock, mpsc};

/// A forked process has its parent's global pool, but none of its threads. So it gets another.
static POOL_OF_FORK: AtomicPtr<OnceLock<Result<ThreadPool, String>>> =
    AtomicPtr::new(std::ptr::null_mut());

/// Python calls this in each child.
#[pyfunction]
pub fn note_fork() {
    POOL_OF_FORK.store(Box::leak(Box::default()), Ordering::Release);
}

pub fn run<T: Send, E: Into<front_end::Error> + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    py.detach(|| {
        // SAFETY: it is null, or was leaked above.
        if let Some(pool) = unsafe { POOL_OF_FORK.load(Ordering::Acquire).as_ref() } {
            let build = || ThreadPoolBuilder::new().build().map_err(|error| error.to_string());
            let pool = pool.get_or_init(build).as_ref();
            return pool
                .map_err(|x| PyRuntimeError::new_err(x.clone()))?
                .install(work)
                .map_err(exception);
        }
        let (sender, raised) = mpsc::channel();
        let is_interrupted = move || {
            let signals = Python::try_attach(|py| py.check_signals());
            signals.and_then(Result::err).is_some_and(|error| sender.send(error).is_ok())
        };
        match attnscope::stoppable(is_interrupted, work) {
            Some(outcome) => outcome.map_err(exception),
            None => Err(raised.recv().expect("only an exception stops it")),
        }
    })
}
