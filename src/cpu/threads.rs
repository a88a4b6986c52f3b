//! Shares numbered tasks between the calling thread and the current rayon pool.

use crate::stopping;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The multiply-adds that take about as long as waking a thread does.
const WORK_FOR_A_THREAD: f64 = 1e6;
/// Each thread comes back for more tasks about this often, so that all end together.
const TURNS: usize = 64;
/// Or more often, so that no turn has more work than this and a call can stop soon.
const MOST_WORK_IN_A_TURN: f64 = 1e9;
/// How often the caller yields before it sleeps, which would cost it a wake-up too.
const PATIENCE: usize = 256;

/// The tasks that one thread starts with. It has cache lines of its own.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

struct DropsTheRest<'a>(&'a [Share]);

impl Drop for DropsTheRest<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|share| share.next.store(share.end, Relaxed));
    }
}

/// Gives `run` each of so many tasks once, some neighbours at a time. `work` is a rough count of all
/// their multiply-adds. The caller takes a share, so a small call waits for no other thread.
pub fn share(tasks: usize, work: f64, run: impl Fn(Range<usize>) + Sync) {
    let threads = rayon::current_num_threads().min(tasks).min((work / WORK_FOR_A_THREAD) as usize);
    let most_at_once =
        ((tasks as f64 * MOST_WORK_IN_A_TURN / work) as usize).clamp(1, tasks.max(1));
    let run = |first: usize, end: usize| {
        stopping::check();
        run(first..end);
    };
    if threads <= 1 {
        let turns = (0..tasks).step_by(most_at_once);
        return turns.for_each(|first| run(first, tasks.min(first + most_at_once)));
    }
    let at_once = tasks.div_ceil(threads * TURNS).min(most_at_once);
    let start = |thread: usize| (thread as u64 * tasks as u64 / threads as u64) as usize;
    let shares = Vec::from_iter(
        (0..threads)
            .map(|thread| Share { next: AtomicUsize::new(start(thread)), end: start(thread + 1) }),
    );
    let busy = AtomicUsize::new(threads);
    // Its own share first, which it reads in order, and then what is left of the others'.
    let take_turns = |thread: usize| {
        for Share { next, end } in shares[thread..].iter().chain(&shares[..thread]) {
            while let first = next.fetch_add(at_once, Relaxed)
                && first < *end
            {
                run(first, (first + at_once).min(*end));
            }
        }
        busy.fetch_sub(1, Relaxed);
    };
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|thread| scope.spawn(move |_| take_turns(thread)));
        let _even_if_it_unwinds = DropsTheRest(&shares);
        take_turns(0);
        // A thread of the pool finds other work while it waits.
        if rayon::current_thread_index().is_none() {
            let waits = (0..PATIENCE).take_while(|_| busy.load(Relaxed) > 0);
            waits.for_each(|_| std::thread::yield_now());
        }
    });
}

#[test]
fn every_task_runs_once() {
    for (tasks, work) in [(0, 1e9), (1, 1e9), (7, 0.0), (7, 1e9), (10_001, 1e9)] {
        let runs = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
        share(tasks, work, |own| own.for_each(|task| _ = runs[task].fetch_add(1, Relaxed)));
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{tasks} tasks");
    }
}
