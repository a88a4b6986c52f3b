//! Standard output and standard error. `println!` panics on a closed pipe, so all text goes here.

mod margin;

use crate::front_end::text::escape;
use crate::front_end::{self, ErrorKind::Call};
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, WeakProgressBar};
use margin::WithMargin;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::Mutex;
use std::time::Duration;

/// The latest progress bar or spinner, which owns the last line of standard error for as long as it lives.
static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Prints a line of results.
pub fn print(text: impl Display) -> Result<()> {
    check_printed(writeln!(io::stdout(), "{text}"))
}

/// A reader that has left is no error: the exit status still counts.
pub fn check_printed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Says a thing once, however many layers it is true of.
pub fn note(text: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let text = escape(text);
    if SAID.lock().expect("no holder panics").insert(text.clone()) {
        remark("note", &text);
    }
}

pub fn error(error: &anyhow::Error) {
    let text = format!("{error:#}");
    let of_call = match error.downcast_ref().map(front_end::Error::kind) {
        Some(Call(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    match of_call {
        // A shader compiler's account has many lines.
        Some(crate::Error::Device { .. }) => {
            remark("error", &text.lines().map(escape).collect::<Vec<_>>().join("\n"));
        }
        _ => remark("error", &escape(text)),
    }
}

fn remark(kind: &str, text: &str) {
    // There is nowhere left to report that standard error is broken.
    let write = || drop(writeln!(io::stderr(), "{kind}: {text}"));
    live_bar().map_or_else(write, |bar| bar.suspend(write));
}

/// Gives the last line back to the shell.
pub fn clear_progress() {
    if let Some(bar) = live_bar() {
        bar.finish_and_clear();
    }
}

fn live_bar() -> Option<ProgressBar> {
    BAR.lock().expect("no holder panics").as_ref()?.upgrade()
}

/// Shows a spinner while `work` runs, if standard error is a terminal with no progress bar.
pub fn while_busy<T>(message: &'static str, work: impl FnOnce() -> T) -> T {
    let _spinner = live_bar().is_none().then(|| {
        start(ProgressBar::new_spinner().with_message(message), "{spinner} {msg} {elapsed}")
    });
    work()
}

/// A bar that shows if standard error is a terminal, and clears itself when dropped.
pub fn progress_bar(steps: usize) -> ProgressBar {
    start(ProgressBar::new(steps as u64), "{bar:24} {pos}/{len} {elapsed} {wide_msg}")
}

fn start(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    *BAR.lock().expect("no holder panics") = Some(bar.downgrade());
    if !bar.is_hidden() {
        bar.set_draw_target(ProgressDrawTarget::term_like_with_hz(
            Box::new(WithMargin::stderr()),
            20,
        ));
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}
