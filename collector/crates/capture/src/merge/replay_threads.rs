//! Keeps what eBPF sees of the agent's measuring threads from being taken for the program's.

use gpu_trace_common::{
    aql::BARRIER_AND,
    counters::{THREAD_NAME, unpadded},
    record::{CallEnter, Doorbell},
};
use rustc_hash::FxHashSet;

/// Knows which threads of a process are the agent's replay threads.
#[derive(Default)]
pub struct ReplayThreads {
    /// A replay thread shows its name in an ioctl, as it makes its queue before any pass.
    tids: FxHashSet<u32>,
    /// The program's own queues, for which the replay threads ring too.
    queues: FxHashSet<u64>,
}

impl ReplayThreads {
    pub fn adopted(&mut self, queue: u64) {
        self.queues.insert(queue);
    }

    pub fn include(&self, tid: u32) -> bool {
        self.tids.contains(&tid)
    }

    pub fn is_programs_call(&mut self, call: &CallEnter) -> bool {
        let is_programs = unpadded(&call.thread_name) != THREAD_NAME;
        // A thread's id may be reused.
        if is_programs {
            self.tids.remove(&call.tid);
        } else {
            self.tids.insert(call.tid);
        }
        is_programs
    }

    /// A pass, or a snapshot's copy, still fills its slot.
    pub fn without_passes(&self, mut doorbell: Doorbell) -> Doorbell {
        if self.include(doorbell.tid) && !self.queues.contains(&doorbell.queue) {
            doorbell.packet.header = BARRIER_AND.into();
        }
        doorbell
    }
}
