//! Reads what `counters_collection` gives, without the sorting and the joins that make that view slow.
//!
//! Writers put a dispatch's rows close together. One scan finds out how close, and a second then needs to keep only
//! that many dispatches in memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use rusqlite::{Row, Rows, types::ValueRef};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::{TableSet, text};

/// If a row comes after one whose event's id is this much higher, SQLite sorts them all.
const MAX_DISORDER: i64 = 1 << 14;

/// Holds one counter of one dispatch: the mean, over the passes that collected it, of each pass's instance sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Mean {
    pub name: Arc<str>,
    /// A row of `rocpd_info_pmc` with that name.
    pub pmc_id: i64,
    pub is_derived: bool,
    pub value: f64,
}

impl TableSet<'_> {
    /// Visits those rows of `dispatches` that have counters. That query's first column is the dispatch's `event_id`,
    /// and it has no `ORDER BY`.
    pub fn for_each_counted(
        &self,
        dispatches: &str,
        mut visit: impl FnMut(&Row, &[Mean]) -> Result<()>,
    ) -> Result<()> {
        let counters = self.counters()?;
        if counters.is_empty() {
            return Ok(());
        }
        // Streamed counters, which older schemas lack, are not a dispatch's totals.
        let has_samples = self
            .tables
            .prepare("SELECT sample_id FROM rocpd_pmc_event{set}")
            .is_ok();
        let filter = if has_samples {
            "WHERE sample_id IS NULL"
        } else {
            ""
        };
        let (order, disorder) = self
            .disorder()?
            .map_or(("event_id", 0), |disorder| ("rowid", disorder));
        let sql = format!(
            "SELECT event_id, pmc_id, value, extdata FROM rocpd_pmc_event{{set}} {filter} ORDER BY {order}"
        );
        let mut statement = self.tables.prepare(&sql)?;
        let mut scan = Scan {
            rows: statement.query(())?,
            counters: &counters,
            disorder,
            run: None,
            open: BTreeMap::new(),
        };
        self.for_each(&format!("{dispatches} ORDER BY 1"), |row| {
            let means = row
                .get::<_, Option<i64>>(0)?
                .map(|event| scan.means_of(event))
                .transpose()?;
            means
                .filter(|means| !means.is_empty())
                .map_or(Ok(()), |means| visit(row, &means))
        })
    }

    fn counters(&self) -> Result<FxHashMap<i64, Mean>> {
        let mut counters = FxHashMap::default();
        // A file may have been cut down to the tables that it fills.
        let sql = "SELECT id, name, is_derived FROM rocpd_info_pmc{set}";
        if self.tables.prepare(sql).is_ok() {
            self.for_each(sql, |row| {
                let pmc_id = row.get(0)?;
                let is_derived = row.get(2).unwrap_or(false);
                counters.insert(
                    pmc_id,
                    Mean {
                        name: text(row, 1)?.into(),
                        pmc_id,
                        is_derived,
                        value: 0.0,
                    },
                );
                Ok(())
            })?;
        }
        Ok(counters)
    }

    /// How far an event's id can be below an earlier row's. `None` if that is too far.
    fn disorder(&self) -> Result<Option<i64>> {
        let mut highest = i64::MIN;
        let mut disorder = 0;
        let mut statement = self
            .tables
            .prepare("SELECT event_id FROM rocpd_pmc_event{set} ORDER BY rowid")?;
        let mut rows = statement.query(())?;
        while let Some(row) = rows.next()?.filter(|_| disorder <= MAX_DISORDER) {
            if let ValueRef::Integer(event) = row.get_ref(0)? {
                highest = highest.max(event);
                disorder = disorder.max(highest.saturating_sub(event));
            }
        }
        Ok(Some(disorder).filter(|&disorder| disorder <= MAX_DISORDER))
    }
}

struct Scan<'a> {
    rows: Rows<'a>,
    counters: &'a FxHashMap<i64, Mean>,
    disorder: i64,
    run: Option<Run>,
    /// The sums that are still growing, by event and counter name.
    open: BTreeMap<i64, BTreeMap<&'a str, Sum<'a>>>,
}

/// Rows that follow one another, and differ only in their value: the instances of one counter in one pass.
struct Run {
    event: i64,
    pmc_id: i64,
    tag: Vec<u8>,
    sum: f64,
}

struct Sum<'a> {
    counter: &'a Mean,
    total: f64,
    passes: BTreeSet<i64>,
}

#[derive(Default, Deserialize)]
struct Tag {
    replay_pass: Option<i64>,
}

impl Scan<'_> {
    /// Events must be asked for in order.
    fn means_of(&mut self, event: i64) -> Result<Vec<Mean>> {
        let last = event.saturating_add(self.disorder);
        while self.run.as_ref().is_none_or(|run| run.event <= last) && self.read_run()? {
            while let Some(unwanted) = self.open.first_entry().filter(|entry| *entry.key() < event)
            {
                unwanted.remove();
            }
        }
        let mean = |Sum {
                        counter,
                        total,
                        passes,
                    }| Mean {
            value: total / passes.len() as f64,
            ..counter.clone()
        };
        Ok(self
            .open
            .remove(&event)
            .unwrap_or_default()
            .into_values()
            .map(mean)
            .collect())
    }

    /// Ends the current run, and begins the next. Returns whether there is one.
    fn read_run(&mut self) -> Result<bool> {
        let mut next = None;
        while next.is_none()
            && let Some(row) = self.rows.next()?
        {
            let (ValueRef::Integer(event), ValueRef::Integer(pmc_id)) =
                (row.get_ref(0)?, row.get_ref(1)?)
            else {
                continue;
            };
            let value = row.get(2).unwrap_or(0.0);
            let tag = row.get_ref(3)?.as_bytes().unwrap_or_default();
            match &mut self.run {
                Some(run) if (run.event, run.pmc_id) == (event, pmc_id) && run.tag == tag => {
                    run.sum += value
                }
                _ => {
                    next = Some(Run {
                        event,
                        pmc_id,
                        tag: tag.into(),
                        sum: value,
                    })
                }
            }
        }
        if let Some(run) = std::mem::replace(&mut self.run, next)
            && let Some(counter) = self.counters.get(&run.pmc_id)
        {
            let new = || Sum {
                counter,
                total: 0.0,
                passes: BTreeSet::new(),
            };
            let sum = self
                .open
                .entry(run.event)
                .or_default()
                .entry(&counter.name)
                .or_insert_with(new);
            sum.total += run.sum;
            sum.passes.insert(
                serde_json::from_slice::<Tag>(&run.tag)
                    .unwrap_or_default()
                    .replay_pass
                    .unwrap_or(0),
            );
        }
        Ok(self.run.is_some())
    }
}
