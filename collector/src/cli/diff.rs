//! `gpu-trace diff`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::terminal;
use crate::diff::Comparison;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 passed, 1 a kernel is slower than --fail-above allows, 2 error or an empty trace."
)]
pub struct Options {
    /// The recording to compare with
    #[arg(value_name = "A.db")]
    before: PathBuf,
    /// The newer recording
    #[arg(value_name = "B.db")]
    after: PathBuf,
    /// Fail if a kernel's time per call has grown by more than this, such as 5%, and by more than its noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let compare = || Comparison::of(&options.before, &options.after, options.fail_above);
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
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
    number.filter(|number: &f64| number.is_finite() && *number >= 0.0).ok_or("give a percentage, such as 5%")
}
