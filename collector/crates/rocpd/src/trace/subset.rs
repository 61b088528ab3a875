//! Hides the events of a table set that are not selected, from every query.
//!
//! Each table of events gets a temporary view of the same name, which SQLite finds first. A query that needs the whole
//! table puts `main.` before its name.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
};

use anyhow::Result;

use super::{
    Part, Span,
    events::{CALL, EVENT, SAMPLES, SPAN, unsigned},
    integer,
};
use crate::TableSet;

/// The tables whose rows happened at some time, without `rocpd_`.
pub const EVENT_TABLES: [(&str, EventKind); 7] = [
    ("kernel_dispatch", EventKind::Kernel),
    ("memory_copy", EventKind::Copy),
    ("memory_allocate", EventKind::Moment),
    ("graph_launch", EventKind::Moment),
    ("sample", EventKind::Moment),
    ("hip_event", EventKind::Call),
    ("region", EventKind::Call),
];

/// Sorts events by how they are selected.
#[derive(Clone, Copy, PartialEq)]
pub enum EventKind {
    Kernel,
    Copy,
    /// A short act of the host, which belongs to the time at which it began.
    Moment,
    /// A call, range or finding, which may last through much else.
    Call,
}

/// Describes any event, as far as selecting it needs.
pub struct Event {
    pub kind: EventKind,
    pub span: Span,
    /// When the host asked for it, or its start if that is not known.
    pub launched: u64,
    /// The device and the symbol of a kernel.
    pub agent: i64,
    pub kernel: i64,
    /// The string of the range that a kernel or a copy was launched in.
    pub region: i64,
}

/// Says which events of one table set are selected.
#[derive(Clone, Default)]
pub struct Subset {
    /// The first and last id of each run of selected rows, by table.
    runs: BTreeMap<&'static str, Vec<(i64, i64)>>,
    /// From the first selected time to the last.
    pub times: Range<u64>,
    /// The start of each kernel with which the selection begins or goes on after a break, and the end of that break.
    /// No GPU was idle in a break.
    pub resumptions: BTreeMap<u64, u64>,
    /// The end of each selected range's last kernel, and until when its GPU then stayed idle within that range.
    pub rests: BTreeMap<u64, u64>,
    /// The end of each GPU's last selected kernel, and the next one there, if the selected time ends before that.
    pub successors: BTreeMap<u64, Successor>,
    /// The code objects whose first kernel is hidden.
    pub loaded_before: BTreeSet<i64>,
    /// It was selected by ranges, so it may have only a part of each step.
    pub is_by_ranges: bool,
    /// The numbers that its steps have in the whole trace, if it was selected by them.
    pub steps: Option<RangeInclusive<u64>>,
}

/// Describes the first kernel of a GPU after a selected time.
#[derive(Clone, Copy)]
pub struct Successor {
    pub launched: u64,
    pub start: u64,
    /// It is the first from a code object of the program's.
    pub needs_new_code: bool,
}

impl Subset {
    /// Holds the events of `part` for which `is_selected` is true.
    pub fn of(part: &Part, mut is_selected: impl FnMut(&Event) -> Result<bool>) -> Result<Self> {
        let mut subset = Self::default();
        for (table, kind) in EVENT_TABLES {
            if !part.set.has_column(table, "id")? {
                continue;
            }
            let runs = subset.runs.entry(table).or_default();
            let mut is_in_run = false;
            part.set.for_each(&query(part, table, kind)?, |row| {
                let span = Span::read(row);
                let launched = row.get::<_, i64>(7).ok().map(i64::cast_unsigned);
                let event = Event {
                    kind,
                    span,
                    launched: launched.unwrap_or(span.start).min(span.start),
                    agent: integer(row, 8),
                    kernel: integer(row, 9),
                    region: integer(row, 10),
                };
                let id = integer(row, 6);
                let was_in_run = std::mem::replace(&mut is_in_run, is_selected(&event)?);
                match runs.last_mut() {
                    _ if !is_in_run => {}
                    Some((_, last)) if was_in_run => *last = id,
                    _ => runs.push((id, id)),
                }
                Ok(())
            })?;
        }
        Ok(subset)
    }

    pub fn is_empty(&self) -> bool {
        self.runs.values().all(Vec::is_empty)
    }

    pub(super) fn contains(&self, table: &str, id: i64) -> bool {
        let runs = self.runs.get(table).map_or(&[][..], Vec::as_slice);
        let next = runs.partition_point(|&(_, last)| last < id);
        runs.get(next).is_some_and(|&(first, _)| first <= id)
    }

    /// Hides all else, for as long as the file is open.
    pub(super) fn apply(&self, set: &TableSet) -> Result<()> {
        let tables = set.tables;
        for (table, runs) in &self.runs {
            let selected = format!("selected_{table}{{set}}");
            tables.execute(
                &format!("CREATE TEMP TABLE {selected} (first INTEGER PRIMARY KEY, last)"),
                (),
            )?;
            let mut insert =
                tables.prepare(&format!("INSERT OR IGNORE INTO {selected} VALUES (?, ?)"))?;
            for &run in runs {
                insert.execute(run)?;
            }
            let view = format!(
                "CREATE TEMP VIEW rocpd_{table}{{set}} AS SELECT x.* FROM {selected} run
                 CROSS JOIN main.rocpd_{table}{{set}} x ON x.id BETWEEN run.first AND run.last"
            );
            tables.execute(&view, ())?;
        }
        if set.has_column("gpu_pc_sample", "id")? {
            let Range { start, end } = self.times;
            let view = format!(
                "CREATE TEMP VIEW rocpd_gpu_pc_sample{{set}} AS SELECT * FROM main.rocpd_gpu_pc_sample{{set}}
                 WHERE iif(dispatch_id, dispatch_id IN (SELECT dispatch_id FROM rocpd_kernel_dispatch{{set}}),
                   timestamp >= {start} AND timestamp < {end})"
            );
            tables.execute(&view, ())?;
        }
        Ok(())
    }
}

impl Part<'_> {
    /// From about the first kernel, call or allocation to the last, within what is selected. Rows are stored roughly in
    /// order of time, so only the first and last of the large tables are read.
    pub fn times(&self) -> Result<Range<u64>> {
        let ends = |table| {
            let table = format!("main.rocpd_{table}{{set}}");
            format!(
                "UNION ALL SELECT start, end FROM {table}
                 WHERE id IN ((SELECT min(id) FROM {table}), (SELECT max(id) FROM {table}))"
            )
        };
        let sql = &format!(
            "SELECT min(start), max(end) FROM (SELECT start, end FROM main.rocpd_memory_allocate{{set}} {} {})",
            ends("kernel_dispatch"),
            ends("region")
        );
        let mut times = 0..0;
        self.set.for_each(sql, |row| {
            times = unsigned(row, 0)..unsigned(row, 1);
            Ok(())
        })?;
        if let Some(subset) = self.subset {
            times = times.start.max(subset.times.start)..times.end.min(subset.times.end);
        }
        Ok(times)
    }
}

/// Gives a span, the row's id, its launch, its agent, its kernel and its region.
fn query(part: &Part, table: &str, kind: EventKind) -> Result<String> {
    let source = match table {
        "sample" => SAMPLES.to_owned(),
        _ => format!("rocpd_{table}{{set}}"),
    };
    let region = if part.set.has_column(table, "region_name_id")? {
        "x.region_name_id"
    } else {
        "0"
    };
    let (columns, call) = match kind {
        EventKind::Kernel if part.is_ours() => (
            "iif(json_valid(e.extdata), e.extdata ->> iif(e.extdata GLOB '[[]*', '$[1]', '$.launched'), NULL),
             x.agent_id, x.kernel_id",
            "",
        ),
        EventKind::Kernel => ("c.start, x.agent_id, x.kernel_id", CALL),
        EventKind::Copy => ("c.start, 0, 0", CALL),
        EventKind::Moment | EventKind::Call => ("NULL, 0, 0", ""),
    };
    Ok(format!(
        "SELECT {SPAN}, x.id, {columns}, {region} FROM {source} x {EVENT} {call} ORDER BY x.id"
    ))
}
