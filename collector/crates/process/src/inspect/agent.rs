//! What our agent knows of the queues, and they themselves do not show. With it, a hang gets the verdict that it would
//! get without the agent.

use std::collections::BTreeMap;

use gpu_trace_common::link::{Indices, MAX_QUEUES, QUEUES_OFFSET, SHADOW_OFF, TracedQueue};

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
pub struct Table(BTreeMap<u64, u64>);

/// The address of the table of queues, in a process that has an agent.
pub fn agent_table(memory: &Memory) -> Option<u64> {
    let link = memory
        .maps()
        .iter()
        .find(|map| map.offset == 0 && file_name(map) == Some(LINK))?;
    Some(link.address.0 + QUEUES_OFFSET)
}

impl Table {
    pub fn read(memory: &Memory, address: Option<u64>) -> Self {
        let entries =
            address.and_then(|address| memory.get::<[TracedQueue; MAX_QUEUES]>(address).ok());
        let used = entries.iter().flatten().filter(|entry| entry.address != 0);
        Self(used.map(|entry| (entry.address, entry.indices)).collect())
    }

    pub fn queues(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    pub fn shadow(&self, memory: &Memory, queue: u64) -> Option<Shadow> {
        let Indices { shadow, requested } = memory.get(*self.0.get(&queue)?).ok()?;
        (shadow & SHADOW_OFF == 0).then_some(Shadow {
            reserved: shadow,
            announced: (requested > 0).then_some(requested),
        })
    }
}
