//! Sums up a recording, for the live table and for `gpu-trace report`.
//!
//! Rows (`live`) or a file (`load`) fill one `tally`. That gives a `model`, which is the JSON, and from which
//! `text` makes the page.

mod counters;
mod format;
mod histogram;
mod live;
mod load;
mod model;
mod names;
mod page;
mod tally;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Serialize, Serializer};

pub use format::{count, counted, duration};
pub use model::Totals;
pub use names::{fit, fit_kernel, printable};
pub use page::Layout;

use crate::row::Row;

/// Serializes as the JSON of `gpu-trace report --json`.
#[derive(Default)]
pub struct Summary {
    tally: tally::Tally,
    live: live::Live,
}

impl Summary {
    /// Reads recordings, or rocprofv3's databases, and changes nothing on disk.
    pub fn load(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut summary = Self::default();
        for path in paths {
            let path = path.as_ref();
            load::file(&mut summary.tally, path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(summary)
    }

    pub fn add(&mut self, row: &Row) {
        self.live.add(&mut self.tally, row);
    }

    pub fn totals(&self) -> Totals {
        self.live.with_unfinished(&self.tally).totals
    }

    /// How many of the kernels have GPU times.
    pub fn timed_kernels(&self) -> u64 {
        self.report().kernels.iter().map(|kernel| kernel.counts.timed).sum()
    }

    pub fn has_counters(&self) -> bool {
        !self.tally.counters.is_empty()
    }

    /// Whether the rows so far have a counter in a pass after the first.
    pub fn has_replayed_counters(&self) -> bool {
        self.tally.counters.has_tagged_rows
    }

    pub fn render(&self, layout: Layout) -> String {
        text::render(&self.report(), layout)
    }

    fn report(&self) -> model::Report {
        self.live.with_unfinished(&self.tally).into_report()
    }
}

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.report().serialize(serializer)
    }
}
