//! Queues that another tool intercepts, as PyTorch's profiler does.
//!
//! The program writes into a proxy, and the runtime passes its packets down a chain of handlers. A tool may move the
//! program's signal to a barrier of its own, so only the end of the chain shows which signal a kernel will stamp. The agent
//! takes that place. So the tool has seen each launch once, on the thread that made it, whatever the agent then does with it.

use crate::{
    agent,
    hsa::{Interception, LastHandler, Queue, Signal, is_marker},
    queue::{Traced, backlog::Backlog, owners::Owner, relay::Relays},
    sync::lock,
};
use gpu_trace_common::aql::Packet;
use rustc_hash::FxHashSet;
use std::{
    ptr,
    sync::{Mutex, OnceLock},
};

/// The runtime's function that writes to the real ring.
static SUBMIT: OnceLock<LastHandler> = OnceLock::new();
static QUEUES: Mutex<Vec<Intercepted>> = Mutex::new(Vec::new());

struct Intercepted {
    /// The argument of its last handler.
    object: usize,
    proxy: Queue,
    /// `None` if the agent has let go of the queue, and only its backlog is left.
    traced: Option<&'static Traced>,
    next_index: u64,
    relays: Relays,
    backlog: Backlog,
}

/// This says how a handler's packets get to the device.
enum Route {
    Runtime(Vec<Packet>),
    Backlog,
}

pub fn join(proxy: Queue, interception: &Interception, traced: &'static Traced) {
    let mut queues = lock(&QUEUES);
    let runtimes = *SUBMIT.get_or_init(|| interception.handler());
    if ptr::fn_addr_eq(runtimes, interception.handler()) {
        // The queue is new to us, so any other at its address ended with its runtime.
        queues.retain(|queue| queue.object != interception.object);
    }
    match queues
        .iter_mut()
        .find(|queue| queue.object == interception.object)
    {
        Some(queue) => queue.traced = Some(traced),
        None => queues.push(Intercepted {
            object: interception.object,
            proxy,
            traced: Some(traced),
            next_index: 0,
            relays: Relays::default(),
            backlog: Backlog::new(interception.hardware),
        }),
    }
    interception.set_handler(submit);
}

/// Takes a gated queue over, if it has never been used. Any other must wait for its next packet: the runtime may still
/// have some that it found no room for, and only the call of a handler shows that it has not.
pub fn take_over_if_unused(traced: &Traced) {
    for queue in lock(&QUEUES).iter().filter(|queue| queue.is(traced)) {
        if queue.proxy.write_index() == 0 {
            traced.doorbell.take_over();
        }
    }
}

/// Lets the other tool hear of the packets that have ended.
pub fn forward_ended(traced: &Traced) {
    for queue in lock(&QUEUES).iter().filter(|queue| queue.is(traced)) {
        queue.relays.forward_ended();
    }
}

/// The handler stays, and passes the packets on.
pub fn leave(traced: &Traced) {
    let mut queues = lock(&QUEUES);
    for queue in queues.iter_mut().filter(|queue| queue.is(traced)) {
        // The backlog is about to use the real write index.
        traced.doorbell.hand_back();
        queue.traced = None;
        queue.relays = Relays::default();
    }
}

/// Called before any queue is destroyed.
pub fn forget(proxy: Queue) {
    lock(&QUEUES).retain(|queue| queue.proxy != proxy || queue.traced.is_some());
}

/// The runtime holds the queue's lock meanwhile.
unsafe extern "C" fn submit(
    packets: *const Packet,
    count: u64,
    slot: u64,
    object: usize,
    writer: usize,
) {
    // SAFETY: the tool's own arguments.
    let given = (count > 0).then(|| unsafe { std::slice::from_raw_parts(packets, count as usize) });
    let route = agent::with(|_| {
        let mut queues = lock(&QUEUES);
        let queue = queues.iter_mut().find(|queue| queue.object == object)?;
        queue.route(given?, slot)
    });
    let packets = match &route {
        Some(Some(Route::Backlog)) => return,
        Some(Some(Route::Runtime(traced))) => traced.as_ptr(),
        _ => packets,
    };
    if let Some(submit) = SUBMIT.get() {
        // SAFETY: the same packets, or as many. It takes them in one call only.
        unsafe { submit(packets, count, slot, object, writer) };
    }
}

impl Intercepted {
    fn is(&self, traced: &Traced) -> bool {
        self.traced.is_some_and(|own| ptr::eq(own, traced))
    }

    /// `packets` are what the tool has made of the program's, which begin at `slot`. `None` if they go on as they are.
    fn route(&mut self, packets: &[Packet], slot: u64) -> Option<Route> {
        let state = self.traced.and_then(|traced| {
            traced
                .doorbell
                .with_device(|tracer| (tracer.is_recording, tracer.gate.is_some()))
        });
        let (is_recording, has_gate) = state.unwrap_or_default();
        let packets = match self.traced {
            Some(traced) if is_recording => self.prepare(traced, packets, slot),
            _ => packets.iter().map(|&packet| (packet, None)).collect(),
        };
        if let Some(traced) = self.traced
            && is_recording
            && has_gate
            && self.backlog.can_begin()
        {
            traced.doorbell.take_over();
        }
        let has_shadow = self
            .traced
            .is_some_and(|traced| traced.doorbell.is_in_force());
        if !has_shadow && self.backlog.is_empty() {
            return self.trace(packets).map(Route::Runtime);
        }
        for (packet, owner) in packets {
            self.backlog.push(packet, owner);
        }
        self.feed();
        Some(Route::Backlog)
    }

    /// Finds who launched each kernel, and stands in for the signals that are not the program's.
    fn prepare(
        &self,
        traced: &Traced,
        packets: &[Packet],
        slot: u64,
    ) -> Vec<(Packet, Option<Owner>)> {
        // The program's packets stay in the proxy until the handlers have returned.
        let originals: Vec<_> = (slot..)
            .take(packets.len().min(self.proxy.slots() as usize))
            .take_while(|&slot| self.proxy.is_written(slot))
            .map(|slot| self.proxy.packet(slot))
            .collect();
        let programs_signals: FxHashSet<_> =
            originals.iter().filter_map(Signal::completed_by).collect();
        let mut matched = 0;
        let mut prepared = Vec::with_capacity(packets.len());
        for mut packet in packets.iter().copied() {
            let mut owner = None;
            if packet.dispatch().is_some() {
                let is_it = |original: &Packet| {
                    original.kernel_object == packet.kernel_object
                        && original.kernarg_address == packet.kernarg_address
                };
                if let Some(position) = originals[matched..].iter().position(is_it) {
                    owner = traced.proxy_owners.of(slot + (matched + position) as u64);
                    matched += position + 1;
                }
            }
            if !is_marker(&packet)
                && let Some(signal) = Signal::completed_by(&packet)
                && !programs_signals.contains(&signal)
                && let Some(stand_in) = self.relays.stand_in_for(signal)
            {
                packet.completion_signal = stand_in.handle();
            }
            prepared.push((packet, owner));
        }
        prepared
    }

    /// Records packets that the runtime is about to give to the device.
    fn trace(&mut self, packets: Vec<(Packet, Option<Owner>)>) -> Option<Vec<Packet>> {
        self.traced?.doorbell.with_device(|tracer| {
            // The index is one too low if the ring is full and the runtime puts a barrier in front. It must still be
            // unique.
            self.next_index = self.next_index.max(tracer.queue.write_index());
            let trace = |(packet, owner): (Packet, _)| {
                if is_marker(&packet) {
                    return packet;
                }
                if let Some(owner) = owner {
                    tracer.owners.note(self.next_index, owner);
                }
                let signal = tracer.trace(&packet, self.next_index);
                self.next_index += 1;
                Packet {
                    completion_signal: signal.map_or(0, Signal::handle),
                    ..packet
                }
            };
            packets.into_iter().map(trace).collect()
        })
    }

    fn feed(&mut self) {
        let object = self.object;
        let remind = move || {
            agent::with(|_| {
                for queue in lock(&QUEUES)
                    .iter_mut()
                    .filter(|queue| queue.object == object)
                {
                    queue.backlog.has_reminder = false;
                    queue.feed();
                }
            });
        };
        self.backlog.feed(self.traced, remind);
    }
}
