//! Numbers, names and hardware, written for people.

use crate::{Gpu, wgpu};
use std::fmt::Display;

/// Four decimals, or an exponent where those would say too little or too much.
pub fn number(value: f64) -> String {
    if value == 0.0 {
        "0.0000".into()
    } else if (5e-5..1e7).contains(&value.abs()) {
        format!("{value:.4}")
    } else {
        format!("{value:.1e}")
    }
}

/// An amount with its noun, as in "1 key" or "2 keys".
pub fn count(amount: usize, one: &str, many: &str) -> String {
    format!("{amount} {}", if amount == 1 { one } else { many })
}

/// Spells out control characters, so that text from a file cannot drive the terminal or reverse
/// the words after it.
pub fn escape(text: impl Display) -> String {
    let controls =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let spell = |c: char| if controls(c) { c.escape_default().to_string() } else { c.into() };
    text.to_string().chars().map(spell).collect()
}

/// [`escape`], cut to `most` characters.
#[cfg(feature = "files")]
pub(crate) fn abridge(text: &str, most: usize) -> String {
    let start = escape(text.chars().take(most + 1).collect::<String>());
    match start.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &start[..end]),
        None => start,
    }
}

/// The CPU backend, with its number of threads.
pub fn describe_cpu() -> String {
    format!("the CPU with {}", count(rayon::current_num_threads(), "thread", "threads"))
}

/// An adapter, with its API and driver.
pub fn describe_adapter(gpu: &Gpu) -> String {
    let info = gpu.info();
    let kind = if gpu.is_software() { ", a software driver" } else { "" };
    format!("{} [{}, {}{kind}]", info.name, info.backend, driver(info))
}

/// The driver's name and version. Some backends fill in only one of the two.
pub fn driver(info: &wgpu::AdapterInfo) -> String {
    match format!("{} {}", info.driver, info.driver_info).trim() {
        "" => "unnamed driver".into(),
        driver => driver.into(),
    }
}
