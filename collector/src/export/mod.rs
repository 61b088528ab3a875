//! Writes a trace in the formats of other tools.
//!
//! There is one place that redacts: the copy that `rocpd` makes. Each other format is redacted by being made from it.

mod csv;
mod html;
mod output;
mod perfetto;
mod redact;
mod rocpd;
mod schema;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use self::{output::Output, schema::Schema};
use self::{redact::Redactor, rocpd::Form};
use crate::{inspect::evidence::Dump, trace::Trace};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A trace for ui.perfetto.dev
    Perfetto,
    /// One web page that needs nothing else
    Html,
    /// A folder with rocprofv3's files
    Csv,
    /// A database that any of AMD's readers accepts
    Rocpd,
}

pub struct Request<'a> {
    pub files: &'a [PathBuf],
    pub format: Format,
    pub schema: Option<Schema>,
    pub redact: bool,
}

impl Format {
    /// The files that it may write, if its output is a folder.
    pub fn files(self) -> Option<Vec<String>> {
        (self == Self::Csv).then(csv::file_names)
    }
}

/// Writes to the output's draft, and leaves it to the caller to publish that.
pub fn write(request: &Request, output: &Output) -> Result<()> {
    let &Request { files, format, schema, redact } = request;
    ensure!(schema.is_none() || format == Format::Rocpd, "--schema is only for --format rocpd");
    let draft = &output.draft();
    let (dumps, recordings): (Vec<_>, Vec<_>) = files.iter().partition(|path| Dump::is_in(path));
    let mut trace = Trace::open(recordings)?;
    let load = |path: &PathBuf| {
        let dump = Dump::load(path)?;
        ensure!(format == Format::Html, "{} is a saved dump, which only --format html takes", path.display());
        Ok(dump)
    };
    let mut dumps = dumps.into_iter().map(load).collect::<Result<Vec<_>>>()?;
    for note in &trace.notes {
        log::warn!("{note}");
    }
    let redactor = redact.then(|| Redactor::of(&trace, &dumps)).transpose()?;
    if let Some(redactor) = &redactor {
        dumps = dumps.iter().map(|dump| redactor.dump(dump)).collect::<Result<_>>()?;
    }
    if redactor.is_some() && format != Format::Rocpd && !trace.nodes.is_empty() {
        let copy = output.scratch("redacted.db");
        rocpd::write(&trace, Form::WithSamples, redactor.as_ref(), &copy)?;
        trace = Trace::open([copy])?;
    }
    match format {
        Format::Perfetto => perfetto::write(&trace, draft),
        Format::Html => html::write(&trace, &dumps, draft),
        Format::Csv => csv::write(&trace, draft),
        Format::Rocpd => rocpd::write(&trace, Form::Strict(schema.unwrap_or_default()), redactor.as_ref(), draft),
    }
}

fn create(path: &Path) -> Result<std::io::BufWriter<std::fs::File>> {
    Ok(std::io::BufWriter::with_capacity(1 << 16, std::fs::File::create_new(path)?))
}
