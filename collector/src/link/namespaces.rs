//! An agent knows only the thread ids and the clock of its own namespaces.

use gpu_trace_common::record::{CallEnter, CallExit, Kind, Launch, OverAdvance, ThreadName};
use procfs::process::Process;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::event::clock_offset;

/// Far more threads than a process has at once.
const MAX_REMEMBERED: usize = 1 << 16;

pub struct Namespaces {
    /// `None` if it has our pids.
    process: Option<Process>,
    /// Ours, by the agent's.
    tids: FxHashMap<u32, u32>,
    clock_offset: i64,
}

impl Namespaces {
    /// `None` if there is nothing to translate.
    pub fn of(pid: u32) -> Option<Self> {
        let is_nested =
            |process: &Process| process.status().is_ok_and(|status| status.nspid.is_some_and(|pids| pids.len() > 1));
        let (process, clock_offset) = (Process::new(pid as i32).ok().filter(is_nested), clock_offset(pid));
        let mut namespaces = Self { process, tids: FxHashMap::default(), clock_offset };
        namespaces.list_threads();
        (namespaces.process.is_some() || clock_offset != 0).then_some(namespaces)
    }

    pub fn translate(&mut self, kind: Kind, bytes: &mut [u8]) {
        match kind {
            Kind::ThreadName => self.edit(bytes, |record: &mut ThreadName| (&mut record.tid, None)),
            Kind::Launch => self.edit(bytes, |record: &mut Launch| (&mut record.tid, Some(&mut record.time))),
            Kind::CallEnter => self.edit(bytes, |record: &mut CallEnter| (&mut record.tid, Some(&mut record.time))),
            Kind::CallExit => self.edit(bytes, |record: &mut CallExit| (&mut record.tid, Some(&mut record.time))),
            Kind::OverAdvance => self.edit(bytes, |record: &mut OverAdvance| (&mut record.tid, Some(&mut record.time))),
            _ => {}
        }
    }

    fn edit<R: FromBytes + IntoBytes + zerocopy::Immutable>(
        &mut self,
        bytes: &mut [u8],
        fields: impl FnOnce(&mut R) -> (&mut u32, Option<&mut u64>),
    ) {
        let Ok((mut record, _)) = R::read_from_prefix(bytes) else { return };
        let (tid, time) = fields(&mut record);
        *tid = self.tid(*tid);
        time.into_iter().for_each(|time| *time = time.saturating_sub_signed(self.clock_offset));
        let _ = record.write_to_prefix(bytes);
    }

    /// A thread that ended within a few milliseconds keeps the id that it knew.
    fn tid(&mut self, inner: u32) -> u32 {
        if !self.tids.contains_key(&inner) {
            self.list_threads();
        }
        *self.tids.entry(inner).or_insert(inner)
    }

    fn list_threads(&mut self) {
        if self.tids.len() > MAX_REMEMBERED {
            self.tids.clear();
        }
        let tasks = self.process.iter().filter_map(|process| process.tasks().ok()).flatten().flatten();
        self.tids.extend(tasks.filter_map(|task| Some((*task.status().ok()?.nspid?.last()? as u32, task.tid as u32))));
    }
}
