//! `gpu-trace report`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::terminal;
use crate::report::{Layout, Summary};

#[derive(clap::Args)]
pub struct Options {
    /// Recordings, from one node or many
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let summary = terminal::with_progress("Reading", || Summary::load(&options.files))?;
    if options.json {
        terminal::print_json(&summary)?;
    } else {
        terminal::print(&summary.render(Layout { width: terminal::width(), max_rows: None }))?;
    }
    Ok(ExitCode::SUCCESS)
}
