//! The `attnscope` command, for the two programs that offer it: the binary and the Python package.
//! It parses flags and prints. Nothing here is promised.

mod commands;
mod flags;
mod interrupt;
mod output;
mod table;
mod terminal;
mod tuning;

use crate::front_end::{self, AnyBackend};
use anyhow::Result;
use clap::{Parser, Subcommand};
use commands::{Verdict, bench, demo, devices, report, run, softmax, stream, tune, validate};
use std::ffi::OsString;

/// Fused attention kernels on any GPU or the CPU, with each row's entropy and other statistics
#[derive(Parser)]
#[command(name = "attnscope", version, max_term_width = 100)]
#[command(
    after_help = "Start with `attnscope demo`. `attnscope COMMAND --help` explains each flag.\n\n\
    Environment:\n  \
    RAYON_NUM_THREADS      The CPU backend's threads [default: one for each logical core]\n  \
    ATTNSCOPE_NO_MATRICES  1 turns cooperative matrices (tensor cores) off\n  \
    ATTNSCOPE_TUNING_DIR   The folder of the tables that `attnscope tune` writes\n  \
    WGPU_BACKEND           The graphics API: vulkan, metal, dx12 or gl\n  \
    WGPU_ADAPTER_NAME      Part of the name of the adapter to use, in upper or lower case\n  \
    WGPU_POWER_PREF        `low` prefers an integrated GPU to a discrete one\n\n\
    Exit status: 0 done, 1 a validation failed, 2 bad input or no usable device."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Demo),
    Devices(devices::Devices),
    Run(run::Run),
    Softmax(softmax::Softmax),
    Stream(stream::Stream),
    Report(report::Report),
    Validate(validate::Validate),
    Bench(bench::Bench),
    Tune(tune::Tune),
}

fn execute(arguments: impl IntoIterator<Item = OsString>) -> Result<Verdict> {
    interrupt::watch()?;
    let command = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command,
        Err(misuse) if misuse.use_stderr() => misuse.exit(),
        Err(help) => return terminal::check_printed(help.print()).map(|()| Verdict::Passed),
    };
    match command {
        Command::Demo(command) => command.execute(),
        Command::Devices(command) => command.execute().map(|()| Verdict::Passed),
        Command::Run(command) => command.execute().map(|()| Verdict::Passed),
        Command::Softmax(command) => command.execute().map(|()| Verdict::Passed),
        Command::Stream(command) => command.execute().map(|()| Verdict::Passed),
        Command::Report(command) => command.execute().map(|()| Verdict::Passed),
        Command::Validate(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Tune(command) => command.execute(),
    }
}

/// Runs a command line, the program's name included, and returns the exit status. It takes over the
/// process's signals.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = execute(arguments);
    interrupt::stop_if_asked();
    match outcome {
        Ok(Verdict::Passed) => 0,
        Ok(Verdict::Failed) => 1,
        Err(error) => {
            terminal::error(&error);
            2
        }
    }
}

/// The backend that such flags as `--backend=cpu` and `--kernel=rows` choose, with any saved tuning.
pub fn backend(flags: &[String]) -> front_end::Result<AnyBackend> {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Only {
        #[command(flatten)]
        flags: flags::BackendFlags,
    }
    let only = Only::try_parse_from(flags).map_err(|misuse| {
        let text = misuse.to_string();
        let problem = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        front_end::Error::input(problem.replace("\n ", ""))
    })?;
    only.flags.select().map_err(|error| match error.downcast::<crate::Error>() {
        Ok(error) => error.into(),
        Err(error) => front_end::Error::input(error),
    })
}
