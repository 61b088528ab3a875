//! Reads a trial's recording through its views, as a user would.

use std::{ops::Range, path::Path};

use anyhow::Result;
use gpu_trace_common::counters::Shortfall;
use gpu_trace_workload::{BUFFER_BYTES, ITEMS, kernel::NAME};
use rusqlite::{Connection, OpenFlags, Row};
use zerocopy::TryFromBytes;

/// Holds what a recording has of the workload.
#[derive(Default)]
pub struct Recorded {
    /// Those that have times, in order, like the copies.
    pub kernels: Vec<Range<u64>>,
    pub copies: Vec<Range<u64>>,
    /// With times or without.
    pub launches: usize,
    pub has_ebpf: bool,
    pub launches_seen_by_ebpf: usize,
    /// `SQ_WAVES` for each launch that has it.
    pub waves: Vec<f64>,
    /// The passes of each launch that was selected, and why it had too few.
    pub passes: Vec<(u32, Option<String>)>,
}

impl Recorded {
    pub fn read(file: &Path) -> Result<Self> {
        let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let span = |row: &Row| Ok(row.get::<_, i64>(0)? as u64..row.get::<_, i64>(1)? as u64);
        let kernels = format!(
            "SELECT start, end FROM kernels WHERE name = '{NAME}' AND grid_x = {ITEMS} AND end > start ORDER BY start"
        );
        let copies = format!(
            "SELECT start, end FROM memory_copies WHERE size = {BUFFER_BYTES} AND end > start ORDER BY start"
        );
        let ebpf =
            "SELECT 1 FROM rocpd_metadata WHERE tag = 'gpu_trace_sources' AND value LIKE '%ebpf%'";
        let launches = "SELECT stack_id FROM kernels UNION SELECT stack_id FROM samples WHERE category = 'GPU_TRACE_LAUNCH'";
        let seen = format!(
            "SELECT 1 FROM samples WHERE name = '{NAME}' AND extdata ->> 'seen_by' LIKE '%ebpf%'"
        );
        let waves = format!(
            "SELECT value FROM counters_collection WHERE kernel_name = '{NAME}' AND counter_name = 'SQ_WAVES'"
        );
        let passes = "SELECT extdata ->> 'passes', extdata ->> 'shortfall' FROM rocpd_event WHERE extdata ->> 'passes' NOTNULL";
        Ok(Self {
            kernels: rows(&database, &kernels, span)?,
            copies: rows(&database, &copies, span)?,
            launches: rows(&database, launches, |_| Ok(()))?.len(),
            has_ebpf: !rows(&database, ebpf, |_| Ok(()))?.is_empty(),
            launches_seen_by_ebpf: rows(&database, &seen, |_| Ok(()))?.len(),
            waves: rows(&database, &waves, |row| row.get(0))?,
            passes: rows(&database, passes, |row| Ok((row.get(0)?, row.get(1)?)))?,
        })
    }

    pub fn shortfall(&self) -> Option<Shortfall> {
        // A recording stores only the words.
        let words = self.passes.iter().find_map(|(_, why)| why.as_deref())?;
        let mut all =
            (0u64..).map_while(|number| Shortfall::try_read_from_bytes(&number.to_ne_bytes()).ok());
        all.find(|shortfall| shortfall.reason() == Some(words))
    }
}

fn rows<T>(
    database: &Connection,
    query: &str,
    read: impl Fn(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    database.prepare(query)?.query_map((), read)?.collect()
}
