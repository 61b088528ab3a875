//! The `*_stats.csv` files.

use std::{cmp::Reverse, path::Path};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::sheet::{Sheet, cells};

const HEADER: &str = "Name Calls TotalDurationNs AverageNs Percentage MinNs MaxNs StdDev";
/// Markers can each have a text of their own. Names past these limits share a row.
const MAX_NAMES: usize = 100_000;
const MAX_NAME_BYTES: usize = 64 << 20;
const OTHERS: &str = "(others)";

/// Sums up the durations of one domain, by name.
#[derive(Default)]
pub struct Stats {
    by_name: FxHashMap<String, Moments>,
    name_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Moments {
    calls: u64,
    total: u64,
    min: u64,
    max: u64,
    mean: f64,
    /// The sum of the squared distances from the mean.
    spread: f64,
}

impl Stats {
    pub fn add(&mut self, name: &str, duration: u64) {
        if let Some(moments) = self.by_name.get_mut(name) {
            return moments.add(duration);
        }
        let name = if self.by_name.len() < MAX_NAMES && self.name_bytes < MAX_NAME_BYTES {
            name
        } else {
            OTHERS
        };
        self.name_bytes += name.len();
        self.by_name
            .entry(name.to_owned())
            .or_default()
            .add(duration);
    }

    pub fn write(&self, folder: &Path, file: &str) -> Result<()> {
        let mut rows: Vec<_> = self.by_name.iter().collect();
        rows.sort_by_key(|&(name, moments)| (Reverse(moments.total), name));
        let whole: f64 = rows.iter().map(|(_, moments)| moments.total as f64).sum();
        let mut sheet = Sheet::new(folder, file, HEADER);
        for (
            name,
            &Moments {
                calls,
                total,
                min,
                max,
                spread,
                ..
            },
        ) in rows
        {
            let mean = total as f64 / calls as f64;
            let share = 100.0 * total as f64 / whole.max(1.0);
            let deviation = (spread / (calls - 1).max(1) as f64).sqrt();
            sheet.row(cells![name, calls, total, mean, share, min, max, deviation])?;
        }
        sheet.finish()
    }
}

impl Moments {
    /// Adds a duration by Welford's method.
    fn add(&mut self, duration: u64) {
        self.min = if self.calls == 0 {
            duration
        } else {
            self.min.min(duration)
        };
        self.max = self.max.max(duration);
        self.calls += 1;
        self.total = self.total.saturating_add(duration);
        let distance = duration as f64 - self.mean;
        self.mean += distance / self.calls as f64;
        self.spread += distance * (duration as f64 - self.mean);
    }
}
