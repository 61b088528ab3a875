//! Reads the waits that a ring does not show. `tracker` times them from look to look, and the rest know a layout each.

mod blocked;
mod events;
mod hostcalls;
pub mod locks;
mod outsiders;
mod owners;
mod pipes;
mod polls;
mod reuse;
mod spins;
mod tracker;
mod values;
mod watchpoints;

use gpu_trace_model::{
    evidence::{Process, Subject, Wait},
    waits::SharedPlace,
};
use procfs::process::MMPermissions;

pub use self::{
    events::awaited_event,
    polls::{is_polling, note_polled_signals, polled_signals},
    reuse::note_rewritten_signals,
    spins::SpinTracker,
    tracker::{Look, ThreadActivity, WaitTracker},
    watchpoints::watch_signals,
};
use super::{compute::Ring, job};
use crate::outside::{Memory, ProcessHandle};

/// This inspector adds to the snapshot of one process what it waits for.
pub struct WaitInspector<'a> {
    pub target: &'a ProcessHandle,
    pub memory: &'a Memory,
    pub rings: Vec<Ring>,
    pub tracker: &'a WaitTracker,
    /// Other processes are looked into only for what has lasted this long.
    pub long_ms: u64,
}

impl WaitInspector<'_> {
    /// This needs the queues and the kernels' names, and comes before the threads are looked at.
    pub fn add_gpu_waits(&self, process: &mut Process) {
        process.waits.unset_signals = self.tracker.unset_signals(&process.signals);
        process.waits.value_accesses = values::accesses(self, process);
        for page in events::pending(self.memory) {
            let still_ms = self
                .tracker
                .still_ms(Subject::Event(page.address), page.completed());
            process.waits.events.push(page.describe(still_ms));
        }
    }

    /// This needs the threads. It reads other processes, any of which can block.
    pub fn add_host_waits(&self, process: &mut Process) {
        process.waits.hostcalls = hostcalls::unanswered(self, process);
        let mut owners = owners::Owners::new(self.target, self.memory);
        for event in &mut process.waits.events {
            if event.still_ms >= self.long_ms {
                owners.resolve_peer(event);
            }
        }
        let has_hostcalls = !process.waits.hostcalls.is_empty();
        for thread in &mut process.threads {
            if thread.waited_ms >= Some(self.long_ms) {
                owners.resolve(thread);
            }
            if let Some(Wait::Write { descriptor, sink }) = &mut thread.wait
                && has_hostcalls
            {
                *sink = Some(pipes::sink(self.target, *descriptor));
            }
        }
        process.outsiders = outsiders::awaited_by(process);
    }

    fn ring(&self, address: u64) -> Option<&Ring> {
        self.rings.iter().find(|ring| ring.address == address)
    }
}

/// Where an address lies in memory that other processes may have mapped too.
pub fn shared_place(memory: &Memory, address: u64) -> Option<SharedPlace> {
    let map = memory
        .mapping(address)
        .filter(|map| map.perms.contains(MMPermissions::SHARED))?;
    let (device, inode) = job::identify(map);
    Some(SharedPlace {
        device,
        inode,
        offset: map.offset.wrapping_add(address - map.address.0),
    })
}
