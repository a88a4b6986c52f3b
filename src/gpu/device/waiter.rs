//! Natively a mapping completes only while someone polls. One thread does, so no executor blocks.

use crate::backend::Pending;
use crate::error::{Error, Result};
use futures_intrusive::channel::shared::{OneshotSender, oneshot_channel};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError, mpsc};

type Wait = Box<dyn FnOnce() -> Result<()> + Send>;
type Errand = (Wait, OneshotSender<Result<()>>);

/// Its thread starts with the first wait, and ends when it is dropped.
#[derive(Default)]
pub struct Waiter(Mutex<Option<mpsc::Sender<Errand>>>);

impl Waiter {
    /// Runs `wait` after those before it. All that it owns is dropped before its result is sent:
    /// the process may exit as soon as it is, so a device must not be freed later.
    pub fn run(&self, wait: impl FnOnce() -> Result<()> + Send + 'static) -> Pending<()> {
        let (sender, receiver) = oneshot_channel();
        let sent = self.send((Box::new(wait), sender));
        Box::pin(async move {
            sent?;
            receiver.receive().await.unwrap_or_else(|| Err(Error::device("the device was lost")))
        })
    }

    fn send(&self, errand: Errand) -> Result<()> {
        let mut errands = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if errands.is_none() {
            let (sender, receiver) = mpsc::channel();
            let thread = std::thread::Builder::new().name("attnscope-wait".into());
            thread.spawn(move || receiver.into_iter().for_each(serve)).map_err(Error::device)?;
            *errands = Some(sender);
        }
        errands.as_ref().expect("just started").send(errand).map_err(Error::device)
    }
}

/// wgpu panics if the driver dies during a wait. That drops the sender, which tells the receiver.
fn serve((wait, sender): Errand) {
    drop(catch_unwind(AssertUnwindSafe(move || drop(sender.send(wait())))));
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollster::block_on;
    use std::cell::RefCell;
    use std::collections::HashSet;
    use std::sync::Arc;

    #[test]
    fn one_thread_serves_every_wait_and_outlives_a_panic() {
        let (waiter, threads) = (Waiter::default(), Arc::new(Mutex::new(HashSet::new())));
        for panics in [false, true, false, false] {
            let seen = threads.clone();
            let result = block_on(waiter.run(move || {
                seen.lock().unwrap().insert(std::thread::current().id());
                assert!(!panics, "the driver died");
                Ok(())
            }));
            assert_eq!(matches!(result, Err(Error::Device { .. })), panics);
            assert_eq!(Arc::strong_count(&threads), 1, "what the wait owned is still alive");
        }
        let threads = threads.lock().unwrap();
        assert_eq!(threads.len(), 1);
        assert!(!threads.contains(&std::thread::current().id()));
    }

    #[test]
    fn the_thread_ends_with_its_waiter() {
        thread_local!(static HELD: RefCell<Option<mpsc::Sender<()>>> = const { RefCell::new(None) });
        let (waiter, (alive, ended)) = (Waiter::default(), mpsc::channel());
        let hold = move || {
            HELD.set(Some(alive));
            Ok(())
        };
        block_on(waiter.run(hold)).unwrap();
        assert_eq!(ended.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(waiter);
        assert_eq!(ended.recv(), Err(mpsc::RecvError));
    }
}
