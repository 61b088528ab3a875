//! Feeds the tally from a file.
//!
//! Each query scans one table and looks the rest up by id. `CROSS JOIN` holds SQLite to that order, which
//! needs no sorting and no temporary index, so memory does not grow with the file.

use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::Row;

use super::{
    model::{Process, Recording},
    tally::{ProcessKey, Tally},
};
use crate::rocpd::{Reader, TableSet, category, extdata, text};

pub fn file(tally: &mut Tally, path: &Path) -> Result<()> {
    for set in Reader::open(path)?.sets() {
        let guid = &set.metadata.guid;
        if let Some(twin) = tally.recordings.iter().find(|known| !guid.is_empty() && known.guid == *guid) {
            tally.remark(&format!("{} repeats a recording in {}, which counts once.", path.display(), twin.file));
            continue;
        }
        let version = set.metadata.schema_version.escape_debug();
        Loader { recording: tally.recordings.len(), tally, set: &set }.load(path).with_context(|| {
            format!("it is damaged, or its rocpd schema ({version}) is one that gpu-trace does not know")
        })?;
    }
    Ok(())
}

struct Loader<'a> {
    tally: &'a mut Tally,
    set: &'a TableSet<'a>,
    recording: usize,
}

impl Loader<'_> {
    fn load(&mut self, path: &Path) -> Result<()> {
        let mut host = None;
        self.set.for_each("SELECT hostname FROM rocpd_info_node{set} LIMIT 1", |row| {
            host = Some(text(row, 0)?.into_owned());
            Ok(())
        })?;
        self.processes(&host)?;
        self.dispatches()?;
        self.tally.counters.load(self.set)?;
        self.launches()?;
        self.calls()?;

        let metadata = self.set.metadata;
        metadata.lost.iter().for_each(|(cause, &count)| self.tally.lose(cause, count));
        metadata.remarks.iter().for_each(|remark| self.tally.remark(remark));
        self.tally.recordings.push(Recording {
            file: path.display().to_string(),
            guid: metadata.guid.clone(),
            host,
            schema_version: metadata.schema_version.clone(),
            gpu_trace_version: metadata.gpu_trace_version.clone(),
            sources: metadata.sources.clone(),
            complete: !metadata.incomplete,
            duration_ns: metadata.start.zip(metadata.end).map(|(start, end)| end.saturating_sub(start)),
        });
        Ok(())
    }

    /// The first column of `sql` is the row id of a process.
    fn scan(&mut self, sql: &str, mut visit: impl FnMut(&mut Tally, ProcessKey, &Row) -> Result<()>) -> Result<()> {
        self.set.for_each(sql, |row| visit(self.tally, ProcessKey { recording: self.recording, id: id(row, 0)? }, row))
    }

    fn processes(&mut self, host: &Option<String>) -> Result<()> {
        self.scan("SELECT id, pid, command, start, extdata FROM rocpd_info_process{set}", |tally, key, row| {
            let process = Process {
                host: host.clone(),
                pid: row.get(1)?,
                command: text(row, 2)?.into_owned(),
                start_ns: row.get::<_, Option<i64>>(3)?.unwrap_or_default().cast_unsigned(),
                ending: serde_json::from_str(&text(row, 4)?).ok(),
                whereabouts: serde_json::from_str(&text(row, 4)?).unwrap_or_default(),
                ..Process::default()
            };
            tally.process(key, process);
            Ok(())
        })?;
        self.scan("SELECT pid, tid, name FROM rocpd_info_thread{set} WHERE name NOT NULL", |tally, process, row| {
            tally.thread_name(process, row.get(1)?, &text(row, 2)?);
            Ok(())
        })?;
        self.scan("SELECT pid, id, extdata FROM rocpd_info_queue{set}", |tally, process, row| {
            tally.queue(process, id(row, 1)?, serde_json::from_str(&text(row, 2)?).unwrap_or_default());
            Ok(())
        })
    }

    fn dispatches(&mut self) -> Result<()> {
        let sql = "SELECT d.pid, d.queue_id, a.type_index, k.display_name, d.start, d.end
            FROM rocpd_kernel_dispatch{set} d
            LEFT JOIN rocpd_info_kernel_symbol{set} k ON k.id = d.kernel_id
            LEFT JOIN rocpd_info_agent{set} a ON a.id = d.agent_id";
        self.scan(sql, |tally, process, row| {
            tally.dispatch(process, id(row, 1)?, row.get(2)?, &text(row, 3)?, duration(row, 4)?);
            Ok(())
        })
    }

    fn launches(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT t.pid, name.string, e.extdata
             FROM rocpd_sample{{set}} s
             CROSS JOIN rocpd_event{{set}} e ON e.id = s.event_id
             CROSS JOIN rocpd_track{{set}} t ON t.id = s.track_id
             CROSS JOIN rocpd_string{{set}} name ON name.id = t.name_id
             WHERE e.category_id = (SELECT id FROM rocpd_string{{set}} WHERE string = '{}')",
            category::LAUNCH
        );
        self.scan(&sql, |tally, process, row| {
            tally.launch(process, &text(row, 1)?, &serde_json::from_str(&text(row, 2)?)?);
            Ok(())
        })
    }

    fn calls(&mut self) -> Result<()> {
        let sql = "SELECT r.pid, t.tid, category.string, name.string, e.extdata, r.start, r.end, e.stack_id
            FROM rocpd_region{set} r
            CROSS JOIN rocpd_event{set} e ON e.id = r.event_id
            CROSS JOIN rocpd_info_thread{set} t ON t.id = r.tid
            CROSS JOIN rocpd_string{set} category ON category.id = e.category_id
            CROSS JOIN rocpd_string{set} name ON name.id = r.name_id";
        let ours = self.set.metadata.gpu_trace_version.is_some();
        self.scan(sql, |tally, process, row| {
            let (category, name, duration) = (text(row, 2)?, text(row, 3)?, duration(row, 5)?);
            if category == category::FINDING {
                let span = (row.get(5)?, row.get(6)?);
                tally.finding(process, id(row, 7)?, row.get(1)?, span, serde_json::from_str(&text(row, 4)?)?);
                return Ok(());
            }
            let call: extdata::Call = if ours { serde_json::from_str(&text(row, 4)?)? } else { Default::default() };
            if call.signal_wait || (!ours && category.starts_with("HSA_") && name.contains("_signal_wait_")) {
                tally.signal_wait(process, row.get(1)?, duration, &call);
            }
            if category == category::KFD_IOCTL {
                tally.ioctl(&name, duration, &call);
            }
            Ok(())
        })
    }
}

fn id(row: &Row, column: usize) -> Result<u64> {
    Ok(row.get::<_, i64>(column)?.cast_unsigned())
}

/// From a start in `column` to the end in the next.
fn duration(row: &Row, column: usize) -> Result<u64> {
    let (start, end): (i64, i64) = (row.get(column)?, row.get(column + 1)?);
    Ok(end.max(start).abs_diff(start))
}
