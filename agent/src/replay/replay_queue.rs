//! The agent's own queue on one GPU. It has one producer, and is empty before each submission.

use crate::hsa::{Gpu, Queue, Signal, aqlprofile::Packets};
use gpu_trace_common::aql::{self, Packet};
use zerocopy::FromZeros;

/// Runs passes, and the packets that program counters.
pub struct ReplayQueue {
    pub queue: Queue,
    next: u64,
    /// Stamped by the kernel.
    timer: Signal,
    /// Fired by the last packet.
    done: Signal,
}

impl ReplayQueue {
    pub fn new(gpu: Gpu) -> Option<Self> {
        let timer = Signal::quiet(gpu)?;
        let done = Signal::quiet(gpu)?;
        Some(Self {
            queue: Queue::create(gpu)?,
            next: 0,
            timer,
            done,
        })
    }

    /// Makes what earlier kernels wrote visible to the copy engines and the CPU.
    pub fn flush_caches(&mut self) {
        self.submit_with_signal(vec![Packet {
            header: aql::BARRIER_AND.into(),
            ..Packet::new_zeroed()
        }]);
    }

    /// Starts counters, and leaves them running.
    pub fn start_probe(&mut self, probe: &Packets) {
        self.submit_with_signal(vec![for_counters(probe.start)]);
    }

    /// For counters that were started on another queue, which is gone.
    pub fn stop_counters(&mut self, counters: &Packets) {
        self.submit_with_signal(vec![for_counters(counters.stop)]);
    }

    /// Reads and stops a probe, if one is running. Then runs a kernel, between the packets that start, read and stop
    /// `counters`. `announce` gets the kernel's index first.
    pub fn run(
        &mut self,
        kernel: &Packet,
        probe: Option<&Packets>,
        counters: Option<&Packets>,
        announce: impl FnOnce(u64),
    ) {
        self.timer.rearm();
        let kernel = Packet {
            completion_signal: self.timer.handle(),
            ..*kernel
        };
        let Some(counters) = counters else {
            announce(self.next);
            self.done.set(0);
            return self.submit(&[kernel]);
        };
        let mut packets = Vec::new();
        if let Some(probe) = probe {
            packets.extend([probe.read, probe.stop].map(for_counters));
        }
        packets.push(for_counters(counters.start));
        announce(self.next + packets.len() as u64);
        packets.extend([
            kernel,
            for_counters(counters.read),
            for_counters(counters.stop),
        ]);
        self.submit_with_signal(packets);
    }

    fn submit_with_signal(&mut self, mut packets: Vec<Packet>) {
        self.done.rearm();
        if let Some(last) = packets.last_mut() {
            last.completion_signal = self.done.handle();
        }
        self.submit(&packets);
    }

    fn submit(&mut self, packets: &[Packet]) {
        for packet in packets {
            self.queue.write(self.next, packet.isolated());
            self.next += 1;
        }
        self.queue.set_write_index(self.next);
        self.queue.ring(self.next - 1);
    }

    /// Whether a flush, or a command to the counters, has ended.
    pub fn is_done(&self) -> bool {
        self.done.value() <= 0
    }

    /// The kernel's ticks, once all has ended.
    pub fn result(&self) -> Option<[u64; 2]> {
        (self.done.value() <= 0 && self.timer.value() <= 0).then(|| self.timer.ticks())
    }
}

fn for_counters(packet: Packet) -> Packet {
    Packet {
        header: aql::VENDOR.into(),
        ..packet
    }
}

/// A kernel that is still running ends with its queue.
impl Drop for ReplayQueue {
    fn drop(&mut self) {
        self.queue.destroy();
        self.timer.destroy();
        self.done.destroy();
    }
}
