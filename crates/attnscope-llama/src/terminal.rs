//! Standard output and standard error. `println!` panics on a closed pipe, so all text goes here.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

/// Writes at once, and tells whether anyone is still reading.
pub fn write(text: impl Display) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn remark(kind: &str, text: impl Display) {
    // There is nowhere left to report that standard error is broken.
    drop(writeln!(io::stderr(), "{kind}: {}", escape(&text.to_string())));
}

/// Spells out control characters but tabs and line feeds, so that text cannot drive the terminal.
pub fn escape(text: &str) -> String {
    let spell = |c: char| match c {
        '\n' | '\t' => c.into(),
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_default().to_string(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.into(),
    };
    text.chars().map(spell).collect()
}

/// A bar that shows if standard error is a terminal, and clears itself when dropped.
pub fn progress_bar(length: u64, count: &str, message: String) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{bar:24}} {count} {{eta}} {{wide_msg}}"));
    ProgressBar::new(length)
        .with_style(style.expect("the templates are valid"))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}
