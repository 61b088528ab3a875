//! The collector's end of the memory that it shares with an agent: see [`gpu_trace_common::link`].

mod mapping;
mod preload;

use std::{fs::File, sync::atomic::Ordering::Release};

use anyhow::{Context, Result};
use gpu_trace_common::{
    link::{RECORD, RECORD_WAITS},
    record::Kind,
    ring::{Corrupt, MAX_RECORD_BYTES, Reader},
};
use nix::fcntl::{FcntlArg, fcntl};

pub use preload::{Arrival, Preload};

use self::mapping::Mapping;
use crate::{
    event::{Events, Loss, Source},
    target::path_of,
};

/// Bounds one drain, and with it a batch. A launch takes two records here, and one in eBPF's ring.
const MAX_RECORDS_PER_DRAIN: usize = 1 << 15;

pub enum Drained {
    Fully,
    Partly,
    /// The link is of no further use.
    Broken,
}

pub struct Link {
    mapping: Mapping,
    /// Holds the lock that tells the agent that we are alive.
    _locked: File,
    reader: Reader,
    buffer: Box<[u8; MAX_RECORD_BYTES + 1]>,
    dropped: u64,
}

impl Link {
    /// Takes charge of an agent's memory, and asks it to record.
    pub fn open(memory: &File, record_waits: bool) -> Result<Self> {
        let mapping = Mapping::new(memory)?;
        // A lock belongs to one opening of a file, and the agent shares the one that it sent.
        let locked = File::options().read(true).write(true).open(path_of(memory))?;
        let lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        fcntl(&locked, FcntlArg::F_OFD_SETLK(&lock)).context("another gpu-trace is recording it")?;
        // Release: pairs with the agent's load in `Link::wishes`, after which it expects the lock.
        mapping.link().wishes.store(if record_waits { RECORD | RECORD_WAITS } else { RECORD }, Release);
        Ok(Self { mapping, _locked: locked, reader: Reader::default(), buffer: Box::new([0; _]), dropped: 0 })
    }

    pub fn drain(&mut self, pid: u32, events: &mut Events) -> Drained {
        let ring = self.mapping.link().ring;
        let drained = self.reader.catch_up(ring).and_then(|()| self.read(pid, MAX_RECORDS_PER_DRAIN, events));
        self.account(pid, drained, events)
    }

    /// Reads all that is left, even behind a record whose writer was killed.
    pub fn close(mut self, pid: u32, events: &mut Events) {
        let mut read_all = || {
            self.reader.catch_up(self.mapping.link().ring)?;
            self.read(pid, usize::MAX, events)?;
            while self.reader.skip_unfinished(self.mapping.link().ring) {
                events.lose(Loss::AgentRecordBroken { pid }, 1);
                self.read(pid, usize::MAX, events)?;
            }
            Ok(Drained::Fully)
        };
        let drained = read_all();
        self.account(pid, drained, events);
    }

    fn read(&mut self, pid: u32, limit: usize, events: &mut Events) -> Result<Drained, Corrupt> {
        let ring = self.mapping.link().ring;
        for _ in 0..limit {
            let Some((kind, bytes)) = self.reader.next(ring, &mut self.buffer)? else { return Ok(Drained::Fully) };
            events.record_bytes(Source::Agent, pid, Kind::from_byte(kind).ok_or(Corrupt)?, bytes);
        }
        Ok(Drained::Partly)
    }

    fn account(&mut self, pid: u32, drained: Result<Drained, Corrupt>, events: &mut Events) -> Drained {
        let Ok(drained) = drained else {
            events.lose(Loss::AgentRecordBroken { pid }, 1);
            events.remark(format!("Process {pid} overwrote its agent's records, so it has no more GPU times."));
            return Drained::Broken;
        };
        let dropped = self.mapping.link().ring.dropped().max(self.dropped);
        events.lose(Loss::AgentRingFull { pid }, dropped - std::mem::replace(&mut self.dropped, dropped));
        drained
    }
}
