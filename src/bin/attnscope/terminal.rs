//! Standard output and standard error. `println!` panics on a closed pipe, so all text goes here.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

/// Prints a line of results. A reader that has left is no error: the exit status still counts.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn note(text: impl Display) {
    remark("note", &escape(text));
}

pub fn error(error: &anyhow::Error) {
    let text = format!("{error:#}");
    match error.downcast_ref() {
        // A shader compiler's account has many lines.
        Some(attnscope::Error::Device { .. }) => {
            remark("error", &text.lines().map(escape).collect::<Vec<_>>().join("\n"));
        }
        _ => remark("error", &escape(text)),
    }
}

fn remark(kind: &str, text: &str) {
    // There is nowhere left to report that standard error is broken.
    let _ = writeln!(io::stderr(), "{kind}: {text}");
}

/// Spells out control characters, so that a name from a file cannot drive the terminal.
pub fn escape(text: impl Display) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.to_string().chars().map(spell).collect()
}

/// Shows a spinner while `work` runs, if standard error is a terminal.
pub fn while_busy<T>(message: &'static str, work: impl FnOnce() -> T) -> T {
    let _spinner =
        start(ProgressBar::new_spinner().with_message(message), "{spinner} {msg} {elapsed}");
    work()
}

/// A bar that shows if standard error is a terminal, and clears itself when dropped.
pub fn progress_bar(steps: usize) -> ProgressBar {
    start(ProgressBar::new(steps as u64), "{bar:24} {pos}/{len} {elapsed} {wide_msg}")
}

fn start(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}
