//! Writes an intercepted queue's packets into the device's ring, in the runtime's place.
//!
//! The problem: the runtime gives the device each packet at once, and a measured kernel must be held back.
//!
//! The method: the agent becomes the ring's only producer, and goes through its own doorbell as a program would. What
//! does not fit waits here, since the launch that brought it must not. A barrier behind the last packet that did fit asks
//! for more when the device comes to it.
//!
//! The invariant: while any packet waits here, all later ones come here too, and such a barrier is in the ring.

use crate::{
    agent,
    hsa::{Queue, Signal},
    queue::{Traced, owners::Owner},
};
use gpu_trace_common::aql::{BARRIER_AND, Packet};
use std::collections::VecDeque;
use zerocopy::FromZeros;

/// One slot is for our barrier, and the runtime counts on another for its own.
const SPARE_SLOTS: u64 = 2;

/// A backlog holds the packets that are on their way into one ring.
pub struct Backlog {
    ring: Queue,
    packets: VecDeque<(Packet, Option<Owner>)>,
    /// A barrier that asks for more is in the ring.
    pub has_reminder: bool,
}

impl Backlog {
    pub fn new(ring: Queue) -> Self {
        Self {
            ring,
            packets: VecDeque::new(),
            has_reminder: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Whether the runtime has left room in the ring for a barrier of ours.
    pub fn can_begin(&self) -> bool {
        self.ring.write_index() <= self.end()
    }

    /// Returns the first slot that a packet must not take yet.
    fn end(&self) -> u64 {
        self.ring.read_index() + u64::from(self.ring.slots()) - SPARE_SLOTS
    }

    pub fn push(&mut self, packet: Packet, owner: Option<Owner>) {
        self.packets.push_back((packet, owner));
    }

    /// Writes what fits. If something is left, `remind` is called once there is room, unless an earlier one still will be.
    pub fn feed(&mut self, traced: Option<&Traced>, remind: impl FnOnce() + Send + 'static) {
        let ring = self.ring;
        let first = traced.map_or_else(
            || ring.write_index(),
            |traced| traced.doorbell.update(|_| None, || ring.write_index()),
        );
        let end = self.end();
        let mut next = first;
        while next < end
            && let Some((packet, owner)) = self.packets.pop_front()
        {
            if ring.call_marker(&packet, next) {
                continue;
            }
            if let Some((traced, owner)) = traced.zip(owner) {
                traced.owners.note(next, owner);
            }
            ring.write(next, packet);
            next += 1;
        }
        if !self.is_empty()
            && !self.has_reminder
            && let Some(barrier) = reminder(remind)
        {
            self.has_reminder = true;
            ring.write(next, barrier);
            next += 1;
        }
        if next == first {
            return;
        }
        let advance = || {
            ring.set_write_index(next);
            first
        };
        match traced {
            Some(traced) => traced.doorbell.reserve(next - first, advance),
            None => advance(),
        };
        if !traced.is_some_and(|traced| traced.doorbell.ring(next - 1)) {
            ring.ring(next - 1);
        }
    }
}

fn reminder(remind: impl FnOnce() + Send + 'static) -> Option<Packet> {
    let signal = Signal::with_interrupt()?;
    let finish = move || {
        agent::with(|agent| agent.before_signal_changes(signal));
        signal.destroy();
        remind();
    };
    if !signal.on_completion(finish) {
        signal.destroy();
        return None;
    }
    Some(Packet {
        header: BARRIER_AND.into(),
        completion_signal: signal.handle(),
        ..Packet::new_zeroed()
    })
}
