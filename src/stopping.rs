//! Lets a caller give up on a long call, as Ctrl-C asks.
//!
//! The calling thread asks the caller now and then, and unwinds if told to stop. So no code in
//! between ever sees half a result.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use web_time::{Duration, Instant};

/// How often the caller is asked.
pub const PERIOD: Duration = Duration::from_millis(100);

struct Watch {
    should_stop: Box<dyn FnMut() -> bool>,
    asked: Instant,
}

struct Stopped;

thread_local!(static WATCH: Cell<Option<Watch>> = const { Cell::new(None) });

/// Runs `work`, whose blocking calls ask `should_stop` on this thread about ten times a second. If it
/// says yes, they end at once and this returns `None`.
///
/// A GPU still finishes what was submitted to it. A [`Stream`](crate::Stream) whose step was stopped
/// must be dropped. Stopping unwinds, so it ends a program that is built with `panic = "abort"`.
///
/// ```
/// use attnscope::{Attention, Cpu, ndarray::Array2, stoppable};
/// use std::time::{Duration, Instant};
///
/// let (x, deadline) = (Array2::<f32>::ones((500_000, 16)), Instant::now() + Duration::from_millis(1));
/// let result = stoppable(move || Instant::now() > deadline, || Attention::new().forward(&Cpu, &x, &x, &x));
/// assert!(result.is_none());
/// ```
pub fn stoppable<T>(
    should_stop: impl FnMut() -> bool + 'static,
    work: impl FnOnce() -> T,
) -> Option<T> {
    let watch = Watch { should_stop: Box::new(should_stop), asked: Instant::now() };
    let outer = WATCH.replace(Some(watch));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    WATCH.set(outer);
    match outcome {
        Ok(result) => Some(result),
        Err(payload) if payload.is::<Stopped>() => None,
        Err(panic) => resume_unwind(panic),
    }
}

/// A point at which a call may stop. Long loops on the calling thread pass one in each turn.
pub fn check() {
    let Some(mut watch) = WATCH.take() else { return };
    if watch.asked.elapsed() >= PERIOD {
        if (watch.should_stop)() {
            resume_unwind(Box::new(Stopped));
        }
        watch.asked = Instant::now();
    }
    WATCH.set(Some(watch));
}
