//! The agent's own queue on one GPU. It has one producer, and is empty before each submission.

use crate::hsa::{Gpu, Queue, Signal};
use gpu_trace_common::aql::{self, Packet};
use zerocopy::FromZeros;

pub struct Lane {
    pub queue: Queue,
    next: u64,
    /// Stamped by the kernel.
    timer: Signal,
    /// Fired by the last packet.
    done: Signal,
}

impl Lane {
    pub fn new(gpu: Gpu) -> Option<Self> {
        let (timer, done) = (Signal::quiet(gpu)?, Signal::quiet(gpu)?);
        Some(Self { queue: Queue::create(gpu)?, next: 0, timer, done })
    }

    /// Makes what earlier kernels wrote visible to the copy engines and the CPU.
    pub fn flush_caches(&mut self) {
        self.done.rearm();
        let header = aql::BARRIER_AND.into();
        self.submit(&[Packet { header, completion_signal: self.done.handle(), ..Packet::new_zeroed() }]);
    }

    /// Runs a kernel, between the packets that start, read and stop counters. `announce` gets the kernel's index first.
    pub fn run(&mut self, kernel: &Packet, counting: Option<[Packet; 3]>, announce: impl FnOnce(u64)) {
        self.timer.rearm();
        self.done.rearm();
        let kernel = Packet { completion_signal: self.timer.handle(), ..*kernel };
        announce(self.next + u64::from(counting.is_some()));
        match counting.map(|packets| packets.map(|packet| Packet { header: aql::VENDOR.into(), ..packet })) {
            Some([start, read, stop]) => {
                self.submit(&[start, kernel, read, Packet { completion_signal: self.done.handle(), ..stop }]);
            }
            None => {
                self.done.set(0);
                self.submit(&[kernel]);
            }
        }
    }

    fn submit(&mut self, packets: &[Packet]) {
        for packet in packets {
            self.queue.write(self.next, packet.isolated());
            self.next += 1;
        }
        self.queue.set_write_index(self.next);
        self.queue.ring(self.next - 1);
    }

    pub fn has_flushed(&self) -> bool {
        self.done.value() <= 0
    }

    /// The kernel's ticks, once all has ended.
    pub fn result(&self) -> Option<[u64; 2]> {
        (self.done.value() <= 0 && self.timer.value() <= 0).then(|| self.timer.ticks())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.queue.destroy();
        self.timer.destroy();
        self.done.destroy();
    }
}
