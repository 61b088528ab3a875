//! Feeds the tally and the profile from one table set.

use anyhow::Result;
use gpu_trace_rocpd::{
    category, extdata, span, text,
    trace::{Call, Part, Scan},
};
use rusqlite::Row;

use super::{
    model::{Process, Recording},
    profile::Profiler,
    sites::FindingSites,
    tally::{ProcessKey, Tally},
};

/// Reads one table set into the tally and the profile.
pub struct Loader<'a> {
    pub tally: &'a mut Tally,
    pub profiler: &'a mut Profiler,
    pub finding_sites: &'a FindingSites,
    pub part: &'a Part<'a>,
}

impl Loader<'_> {
    pub fn load(&mut self, host: &Option<String>) -> Result<()> {
        let part = self.part;
        self.processes(host)?;
        part.calls(Scan::Plain, |call| self.call(call))?;
        part.dispatches(Scan::Plain, |dispatch| {
            let gpu = part.catalog.agents[dispatch.agent].index;
            let kernel = &part.catalog.kernels[dispatch.kernel];
            let process = self.key(dispatch.span.process);
            let queue = dispatch.queue.cast_unsigned();
            if let Some(depth) = dispatch.queue_depth {
                self.tally.queue_depth(process, queue, depth);
            }
            self.tally
                .dispatch(process, queue, gpu, &kernel.name, dispatch.span.duration());
            self.profiler.dispatch(part, dispatch)
        })?;
        self.tally.counters.load(part)?;
        self.profiler.counters(part)?;

        self.profiler.copies(part)?;
        self.profiler.rccl.add(part)?;

        let metadata = part.set.metadata;
        for (cause, &count) in metadata.lost.iter() {
            self.tally.lose(cause, count);
        }
        for remark in metadata.remarks.iter() {
            self.tally.remark(remark);
        }
        self.tally.recordings.push(Recording {
            file: part.file.display().to_string(),
            guid: metadata.guid.clone(),
            host: host.clone(),
            schema_version: metadata.schema_version.clone(),
            gpu_trace_version: metadata.gpu_trace_version.clone(),
            imported_from: metadata.imported_from.clone(),
            sources: metadata.sources.clone(),
            complete: !metadata.incomplete,
            duration_ns: metadata
                .start
                .zip(metadata.end)
                .map(|(start, end)| end.saturating_sub(start)),
        });
        Ok(())
    }

    fn key(&self, process: i64) -> ProcessKey {
        ProcessKey {
            recording: self.part.number,
            id: process.cast_unsigned(),
        }
    }

    /// The first column of `sql` is the row id of a process.
    fn scan(
        &mut self,
        sql: &str,
        mut visit: impl FnMut(&mut Tally, ProcessKey, &Row) -> Result<()>,
    ) -> Result<()> {
        self.part.set.for_each(sql, |row| {
            let process = self.key(row.get(0)?);
            visit(self.tally, process, row)
        })
    }

    fn processes(&mut self, host: &Option<String>) -> Result<()> {
        self.scan(
            "SELECT id, pid, command, start, extdata FROM rocpd_info_process{set}",
            |tally, key, row| {
                let process = Process {
                    host: host.clone(),
                    pid: row.get(1)?,
                    command: text(row, 2)?.into_owned(),
                    start_ns: row
                        .get::<_, Option<i64>>(3)?
                        .unwrap_or_default()
                        .cast_unsigned(),
                    ending: serde_json::from_str(&text(row, 4)?).ok(),
                    namespace_info: serde_json::from_str(&text(row, 4)?).unwrap_or_default(),
                    ..Process::default()
                };
                tally.process(key, process);
                Ok(())
            },
        )?;
        self.scan(
            "SELECT pid, tid, name FROM rocpd_info_thread{set} WHERE name NOT NULL",
            |tally, process, row| {
                tally.thread_name(process, row.get(1)?, &text(row, 2)?);
                Ok(())
            },
        )?;
        self.scan(
            "SELECT pid, id, extdata FROM rocpd_info_queue{set} WHERE id != 0",
            |tally, process, row| {
                tally.queue(
                    process,
                    row.get::<_, i64>(1)?.cast_unsigned(),
                    serde_json::from_str(&text(row, 2)?).unwrap_or_default(),
                );
                Ok(())
            },
        )
    }

    fn call(&mut self, call: &Call) -> Result<()> {
        let &Call {
            span: at,
            category,
            name,
            extdata,
            ..
        } = call;
        let process = self.key(at.process);
        let tid = self.part.catalog.threads[at.thread].tid as u32;
        match category {
            category::LAUNCH => self
                .tally
                .launch(process, name, &serde_json::from_str(extdata)?),
            category::FINDING => {
                let stack_id = at.stack_id.cast_unsigned();
                let span = span(at.start, at.end);
                self.tally
                    .finding(process, stack_id, tid, span, serde_json::from_str(extdata)?);
                let sites = self.finding_sites.get(self.part, at.stack_id);
                self.tally.finding_sites(process, stack_id, sites);
            }
            _ => {
                let ours = self.part.is_ours();
                let duration = at.duration();
                let mut extdata: extdata::Call = serde_json::from_str(extdata).unwrap_or_default();
                extdata.signal_wait |= !ours && super::profile::is_signal_wait(call);
                if extdata.signal_wait {
                    self.tally.signal_wait(process, tid, duration, &extdata);
                }
                match category {
                    category::KFD_IOCTL => self.tally.ioctl(name, duration, &extdata),
                    _ => self.profiler.call(self.part, call, &extdata)?,
                }
            }
        }
        Ok(())
    }
}
