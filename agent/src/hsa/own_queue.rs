//! A queue that the agent makes for itself.

use super::{
    Gpu, Queue,
    table::{self, Audience},
};
use gpu_trace_common::aql::Packet;
use std::ptr;

/// This queue has one producer. The runtime gives it scratch memory as its kernels need it, and a kernel that is still
/// running ends with it.
pub struct OwnQueue {
    pub queue: Queue,
    /// The index of the next packet.
    pub next: u64,
    audience: Audience,
}

impl OwnQueue {
    pub fn new(gpu: Gpu, audience: Audience) -> Option<Self> {
        const SLOTS: u32 = 64;
        const MULTI_PRODUCER: u32 = 0;
        let mut queue = None::<Queue>;
        let none = ptr::null_mut();
        let create = table::QUEUE_CREATE.seen_by(audience);
        // SAFETY: the pointer is to a local, of the same layout.
        unsafe {
            create(
                gpu,
                SLOTS,
                MULTI_PRODUCER,
                crate::crash::listen_to_queue(none),
                none,
                u32::MAX,
                u32::MAX,
                (&raw mut queue).cast(),
            )
        };
        let own = Self {
            queue: queue?,
            next: 0,
            audience,
        };
        (own.queue.is_hardware() && own.queue.enable_profiling()).then_some(own)
    }

    /// The ring must have room for the packets.
    pub fn submit(&mut self, packets: impl Iterator<Item = Packet>) {
        for packet in packets {
            self.queue.write(self.next, packet);
            self.next += 1;
        }
        table::STORE_WRITE_INDEX[0].seen_by(self.audience)(self.queue, self.next);
        if let Some(doorbell) = self.queue.doorbell() {
            table::SIGNAL_STORE[0].seen_by(self.audience)(doorbell, self.next as i64 - 1);
        }
    }
}

impl Drop for OwnQueue {
    fn drop(&mut self) {
        table::QUEUE_DESTROY.seen_by(self.audience)(Some(self.queue));
    }
}
