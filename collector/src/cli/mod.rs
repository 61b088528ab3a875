//! The command line. Each command is a module with its `Options` and a `run`.

pub mod report;
pub mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// A tracer and hang diagnoser for AMD ROCm.
///
/// With no command, it traces the whole node until Ctrl-C, like `gpu-trace record -a`.
#[derive(Parser)]
#[command(name = "gpu-trace", version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Sum up recordings
    Report(report::Options),
}

/// Bad usage, or a failure. clap uses the same.
const FAILURE: u8 = 2;

pub fn main() -> ExitCode {
    terminal::log_to_stderr();
    run(Arguments::parse()).unwrap_or_else(|error| {
        log::error!("{error:#}");
        FAILURE.into()
    })
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    match arguments.command {
        Some(Command::Report(options)) => report::run(&options),
        None => anyhow::bail!("no command"),
    }
}
