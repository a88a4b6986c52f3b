//! The `attnscope` command. It parses flags and prints, and uses the library's public API alone.

mod commands;
mod flags;
mod interrupt;
mod output;
mod table;
mod terminal;
mod tuning;

use anyhow::Result;
use clap::{Parser, Subcommand};
use commands::{Verdict, bench, demo, devices, report, run, softmax, stream, tune, validate};
use std::process::ExitCode;

/// Fused attention kernels on any GPU or the CPU, with each row's entropy and other statistics
#[derive(Parser)]
#[command(version, max_term_width = 100)]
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

fn execute() -> Result<Verdict> {
    interrupt::watch()?;
    let command = match Cli::try_parse() {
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

fn main() -> ExitCode {
    let outcome = execute();
    interrupt::stop_if_asked();
    match outcome {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Failed) => ExitCode::from(1),
        Err(error) => {
            terminal::error(&error);
            ExitCode::from(2)
        }
    }
}
