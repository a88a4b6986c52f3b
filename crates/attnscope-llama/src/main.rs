//! Runs Llama-family language models with all attention through [`attnscope::Stream`].

mod flags;
mod generate;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod policy;
mod sampler;
mod score;
mod serve;
mod source;
mod terminal;
mod text;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// Runs a Llama-family language model on attnscope's streaming cache
#[derive(Parser)]
#[command(version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 done, 1 a comparison failed, 2 bad input or no device.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Score(score::Score),
    Generate(generate::Generate),
    Serve(serve::Serve),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Score(command) => command.execute(),
        Command::Generate(command) => command.execute().map(|()| ExitCode::SUCCESS),
        Command::Serve(command) => command.execute(),
    };
    outcome.unwrap_or_else(|error| {
        terminal::remark("error", format_args!("{error:#}"));
        ExitCode::from(2)
    })
}
