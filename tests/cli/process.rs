//! Runs that need more than a line of words: arguments with spaces, limits, and streams of their own.

use crate::sandbox::{Printed, Sandbox, assert_mentions};
use std::process::Command;

/// The binary in the sandbox, with the words of `line` so far.
pub fn attnscope(sandbox: &Sandbox, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_attnscope"));
    command.args(line.split_whitespace()).current_dir(sandbox.path(""));
    command
}

/// The same, after the shell has run `setup`.
#[cfg(unix)]
pub fn attnscope_after(setup: &str, sandbox: &Sandbox, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{setup}; exec "$0" "$@""#), env!("CARGO_BIN_EXE_attnscope")]);
    command.args(line.split_whitespace()).current_dir(sandbox.path(""));
    command
}

#[track_caller]
pub fn exits(status: i32, command: &mut Command) -> Printed {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|x| String::from_utf8(x).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout}\n{stderr}");
    Printed { stdout, stderr }
}

/// Requires status 2, and nothing on standard error but one error with each of `phrases`.
#[track_caller]
pub fn fails(command: &mut Command, phrases: &[&str]) {
    let stderr = exits(2, command).stderr;
    assert!(stderr.starts_with("error: ") && stderr.lines().count() == 1, "{stderr}");
    assert_mentions(&stderr, phrases);
}
