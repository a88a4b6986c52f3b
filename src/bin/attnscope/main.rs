//! The `attnscope` command. It uses the library's public API alone.

mod backend;
mod capture;
mod chunks;
mod commands;
mod files;
mod foreign_mask;
mod gradients;
mod heads;
mod inputs;
mod interrupt;
mod names;
mod options;
mod random;
mod rows;
mod table;
mod target;
mod terminal;
mod tuning;
mod whole_file;
mod workload;

use anyhow::Result;
use clap::{Parser, Subcommand};
use commands::{Verdict, bench, demo, devices, report, run, softmax, stream, tune, validate};
use std::process::ExitCode;

/// Fused attention kernels on any GPU or the CPU, with each row's entropy and other statistics
#[derive(Parser)]
#[command(version, max_term_width = 100)]
#[command(after_help = "Start with `attnscope demo`. wgpu's WGPU_BACKEND and WGPU_ADAPTER_NAME \
    choose among adapters, and RAYON_NUM_THREADS sets the CPU's threads.\n\n\
    Exit status: 0 done, 1 a validation failed, 2 bad input or no usable device.")]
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
