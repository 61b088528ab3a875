//! What our agent knows of the queues, and they themselves do not show. With it, a hang gets the verdict that it would
//! get without the agent.

use std::collections::BTreeMap;

use gpu_trace_common::link::{
    FORMAT, FORMAT_OFFSET, Indices, MAX_QUEUES, QUEUES_OFFSET, QueueState, SHADOW_OFF,
    STATES_OFFSET, TracedQueue,
};
use gpu_trace_model::evidence::Queue;

use super::discover::file_name;
use crate::outside::Memory;

const LINK: &str = "memfd:gpu-trace (deleted)";

/// A shadow holds the indices of a traced queue as the program believes them to be.
#[derive(Clone, Copy)]
pub struct Shadow {
    /// The write index that the program sees.
    pub reserved: u64,
    /// One more than the program's highest doorbell. Those before the agent took over are not known.
    pub announced: Option<u64>,
}

/// The table tells where the agent keeps the indices of each queue that it traces, by the queue's
/// address.
#[derive(Default)]
pub struct Table(BTreeMap<u64, Entry>);

/// An entry holds the addresses of a queue's `Indices` and of its `QueueState`.
struct Entry {
    indices: u64,
    state: u64,
}

/// The address of the table of queues, in a process that has an agent.
pub fn agent_table(memory: &Memory) -> Option<u64> {
    let link = memory
        .maps()
        .iter()
        .find(|map| map.offset == 0 && file_name(map) == Some(LINK))?;
    // The agent of another release lays its memory out in another way.
    let format: u64 = memory.get(link.address.0 + FORMAT_OFFSET).ok()?;
    (format == FORMAT).then_some(link.address.0 + QUEUES_OFFSET)
}

impl Table {
    pub fn read(memory: &Memory, address: Option<u64>) -> Self {
        let entries =
            address.and_then(|address| memory.get::<[TracedQueue; MAX_QUEUES]>(address).ok());
        let mut table = Self::default();
        let mut state = address.unwrap_or(0) + (STATES_OFFSET - QUEUES_OFFSET);
        for &TracedQueue { address, indices } in entries.iter().flatten() {
            if address != 0 {
                table.0.insert(address, Entry { indices, state });
            }
            state += size_of::<QueueState>() as u64;
        }
        table
    }

    pub fn queues(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    /// Adds what the agent has published about a queue.
    pub fn add_state(&self, memory: &Memory, queue: &mut Queue) {
        let entry = self.0.get(&queue.address);
        let Some(QueueState { ended, flags }) = entry.and_then(|it| memory.get(it.state).ok())
        else {
            return;
        };
        queue.ended = Some(ended);
        queue.is_held = flags & QueueState::HELD != 0;
        if flags & QueueState::NEVER_RUNG != 0 {
            queue.announced.get_or_insert(0);
        }
    }

    pub fn shadow(&self, memory: &Memory, queue: u64) -> Option<Shadow> {
        let Indices { shadow, requested } = memory.get(self.0.get(&queue)?.indices).ok()?;
        (shadow & SHADOW_OFF == 0).then_some(Shadow {
            reserved: shadow,
            announced: (requested > 0).then_some(requested),
        })
    }
}
