//! `gpu-trace report`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use gpu_trace_analyze::report::Summary;
use gpu_trace_model::evidence::Dump;
use gpu_trace_text::Layout;

use super::dump::View;
use crate::terminal;

#[derive(clap::Args)]
pub struct Options {
    /// Recordings or saved dumps, from one node or many
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "For findings and saved dumps")]
    view: View,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (dumps, recordings): (Vec<_>, Vec<_>) =
        options.files.iter().partition(|path| Dump::is_in(path));
    if let ([dump, ..], [other, ..]) = (&dumps[..], &recordings[..]) {
        bail!(
            "{} is a saved dump and {} is not; report on one kind at a time",
            dump.display(),
            other.display()
        );
    }
    if !dumps.is_empty() {
        let dumps = dumps
            .into_iter()
            .map(|path| Dump::load(path))
            .collect::<Result<Vec<_>>>()?;
        return options.view.show(&dumps, options.json);
    }
    let summary = terminal::with_progress("Reading", || match options.view.verbose {
        true => Summary::load_with_evidence(&options.files),
        false => Summary::load(&options.files),
    })?;
    if options.json {
        terminal::print_json(&summary)?;
    } else {
        terminal::print(&summary.render(Layout {
            width: terminal::width(),
            max_rows: None,
        }))?;
    }
    Ok(ExitCode::SUCCESS)
}
