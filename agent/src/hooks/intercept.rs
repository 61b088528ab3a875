//! Queues that another tool intercepts, as PyTorch's profiler does.
//!
//! The runtime passes such a queue's packets down a chain of handlers. A tool may move the program's signal to a barrier
//! of its own, so only the end of the chain shows which signal a kernel will stamp. The agent takes that place.

use crate::{
    agent,
    hsa::{Interception, LastHandler, Signal},
    queue::Traced,
    sync::lock,
};
use gpu_trace_common::aql::Packet;
use std::sync::{Mutex, OnceLock};

/// The runtime's function that writes to the real ring.
static SUBMIT: OnceLock<LastHandler> = OnceLock::new();
static QUEUES: Mutex<Vec<Intercepted>> = Mutex::new(Vec::new());

struct Intercepted {
    /// The argument of its last handler.
    object: usize,
    traced: &'static Traced,
    next_index: u64,
}

pub fn join(interception: &Interception, traced: &'static Traced) {
    lock(&QUEUES).push(Intercepted {
        object: interception.object,
        traced,
        next_index: 0,
    });
    // The handler is ours already if the queue was adopted before.
    SUBMIT.get_or_init(|| interception.handler());
    interception.set_handler(submit);
}

/// The handler stays, and passes the packets on.
pub fn leave(traced: &Traced) {
    lock(&QUEUES).retain(|queue| !std::ptr::eq(queue.traced, traced));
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
    let traced = agent::with(|_| trace(given?, slot, object)).flatten();
    let packets = traced.as_ref().map_or(packets, Vec::as_ptr);
    if let Some(submit) = SUBMIT.get() {
        // SAFETY: the same packets, or as many. It takes them in one call only.
        unsafe { submit(packets, count, slot, object, writer) };
    }
}

fn trace(packets: &[Packet], slot: u64, object: usize) -> Option<Vec<Packet>> {
    let mut queues = lock(&QUEUES);
    let queue = queues.iter_mut().find(|queue| queue.object == object)?;
    queue.traced.doorbell.with_device(|tracer| {
        // The index is one too low if the ring is full and the runtime puts a barrier in front. It must still be
        // unique.
        queue.next_index = queue.next_index.max(tracer.queue.write_index());
        let trace = |packet: &Packet| {
            if is_marker(packet) {
                return *packet;
            }
            let signal = tracer.trace(packet, slot, queue.next_index);
            queue.next_index += 1;
            Packet {
                completion_signal: signal.map_or(0, Signal::handle),
                ..*packet
            }
        };
        packets.iter().map(trace).collect()
    })
}

/// A marker packet holds a callback for the runtime, and takes no slot.
fn is_marker(packet: &Packet) -> bool {
    packet.kind() == gpu_trace_common::aql::VENDOR && packet.setup as u8 == 0xfe
}
