//! `gpu-trace diff`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use gpu_trace_analyze::diff::Comparison;

use crate::terminal;

#[derive(clap::Args)]
#[command(
    override_usage = "gpu-trace diff [OPTIONS] A.db B.db\n       gpu-trace diff [OPTIONS] FILE... --to FILE...",
    after_help = "Exit status: 0 passed, 1 a kernel is slower than --fail-above allows, 2 error or an empty trace."
)]
pub struct Options {
    /// The older recording and the newer one; with --to, the files of the older run
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The files of the newer run, where a run has one for each node or process
    #[arg(long, num_args = 1.., value_name = "FILE")]
    to: Vec<PathBuf>,
    /// Fail if a kernel's time per call has grown by more than this, such as 5%, and by more than its noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (before, after) = match (&options.files[..], &options.to[..]) {
        (files @ [_, _], []) => files.split_at(1),
        (_, []) => bail!(
            "give two recordings, as in `diff A.db B.db`, or several with `diff old/*.db --to new/*.db`"
        ),
        runs => runs,
    };
    let compare = || Comparison::of(before, after, options.fail_above);
    let comparison = terminal::with_progress("Reading", compare)?;
    if options.json {
        terminal::print_json(&comparison)?;
    } else {
        terminal::print(&comparison.render(terminal::width()))?;
    }
    Ok(u8::from(comparison.failed).into())
}

/// Without its sign, 0.05 could mean 5%.
fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text
        .strip_suffix('%')
        .and_then(|number| number.trim().parse().ok());
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("give a percentage, such as 5%")
}
