//! `gpu-trace annotate`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use gpu_trace_analyze::annotate::{Annotation, Kernel, Order};
use gpu_trace_rocpd::trace::Trace;
use gpu_trace_text::counted;

use crate::terminal;

#[derive(clap::Args)]
pub struct Options {
    /// Recordings that were made with --pc-sampling
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Show the instructions of the kernel that has this name, or this in its name
    #[arg(short, long, value_name = "KERNEL")]
    kernel: Option<String>,
    /// Show only this process
    #[arg(short, long)]
    pid: Option<i64>,
    /// The order of the instructions
    #[arg(
        long,
        visible_alias = "pc-sampling-sorting-type",
        value_enum,
        default_value = "count"
    )]
    sort: Order,
    /// How many instructions of each kernel to show; 0 shows all that have samples
    #[arg(
        long,
        visible_alias = "pc-sampling-rows",
        value_name = "N",
        default_value = "10"
    )]
    rows: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let trace = Trace::open(&options.files)?;
    let mut annotation = terminal::with_progress("Reading", || Annotation::load(&trace))?;
    let files = options
        .files
        .iter()
        .map(|file| file.display().to_string())
        .collect::<Vec<_>>()
        .join(" ");
    ensure!(
        !annotation.kernels.is_empty() || annotation.unattributed_samples > 0,
        "there are no PC samples in {files}. Record with --pc-sampling --experimental; if you did, the kernels were too \
         short for the interval, so lower --pc-sampling-interval"
    );
    if let Some(pid) = options.pid {
        annotation.kernels.retain(|kernel| kernel.pid == pid);
        ensure!(
            !annotation.kernels.is_empty(),
            "process {pid} has no samples; `gpu-trace annotate {files}` lists those that do"
        );
    }
    if let Some(name) = &options.kernel {
        annotation.keep_named(name);
        ensure!(
            !annotation.kernels.is_empty(),
            "no sampled kernel is called {name}; `gpu-trace annotate {files}` lists them"
        );
    }
    let notes = notes(&annotation, options.kernel.is_some());
    annotation.keep_rows(options.sort, options.rows);
    match (options.json, &options.kernel) {
        (true, _) => terminal::print_json(&annotation)?,
        (false, Some(_)) => terminal::print(&annotation.render_rows(terminal::width()))?,
        (false, None) => terminal::print(&annotation.render_kernels(terminal::width()))?,
    }
    for note in trace.notes.iter().chain(&notes) {
        log::warn!("{note}");
    }
    Ok(ExitCode::SUCCESS)
}

/// A list has notes only on its first kernel, as it nearly always ends with some that have few samples.
fn notes(annotation: &Annotation, shows_rows: bool) -> Vec<String> {
    let mut notes = Vec::new();
    for note in annotation
        .kernels
        .iter()
        .take(if shows_rows { usize::MAX } else { 1 })
        .flat_map(Kernel::notes)
    {
        if !notes.contains(&note) {
            notes.push(note);
        }
    }
    if annotation.lost_samples > 0 {
        notes.push(format!(
            "Lost: {}. A longer interval loses fewer.",
            counted(annotation.lost_samples, "sample")
        ));
    }
    if annotation.unattributed_samples > 0 && !shows_rows {
        let samples = counted(annotation.unattributed_samples, "sample");
        notes.push(format!("Not shown: {samples} in the runtime's own kernels, or in ones older than the recording."));
    }
    notes
}
