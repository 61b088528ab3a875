//! What all processes share: the rows on their way out, their ids, the GPUs and the time.

use std::collections::HashMap;

use gpu_trace_model::row::{Gpu, GpuId, GpuInfo, LossCause, ProcessId, Row};

use super::{counters::Counters, omissions::Omissions};
use crate::event::Loss;

/// Collects the rows of all processes, and holds the state that they share.
#[derive(Default)]
pub struct MergeOutput {
    /// The time of the last tick.
    pub now: u64,
    pub ids: Ids,
    pub counters: Counters,
    pub omissions: Omissions,
    pub expects_hip_calls: bool,
    /// Whether packets are found by polling, in place of eBPF.
    pub is_polling: bool,
    rows: Vec<Row>,
    gpus: HashMap<GpuInfo, GpuId>,
    /// Packets that eBPF says it dropped, and that have yet to show as gaps in a queue.
    dropped_packets: u64,
}

/// Hands out the ids of a recording, with one sequence for each kind.
#[derive(Default)]
pub struct Ids {
    pub process: Counter,
    pub queue: Counter,
    pub code_object: Counter,
    pub kernel: Counter,
    pub dispatch: Counter,
    pub stack: Counter,
    pub stream: Counter,
    pub graph: Counter,
}

/// Hands out ids, counting from 1.
#[derive(Default)]
pub struct Counter(u64);

impl Counter {
    pub fn take(&mut self) -> u64 {
        self.take_many(1)
    }

    /// Takes `count` ids in a row, and returns the first.
    pub fn take_many(&mut self, count: u64) -> u64 {
        self.0 += count;
        self.0 - count + 1
    }
}

impl MergeOutput {
    pub fn new(now: u64) -> Self {
        Self {
            now,
            ..Self::default()
        }
    }

    pub fn push(&mut self, mut row: Row) {
        self.counters.complete(&mut row, &mut self.rows);
        self.omissions.add(&row, self.now);
        self.rows.push(row);
    }

    pub fn take(&mut self) -> impl Iterator<Item = Row> {
        self.rows.drain(..)
    }

    pub fn gpu(&mut self, info: &GpuInfo, user: ProcessId) -> GpuId {
        let id = GpuId(self.gpus.len() as u64 + 1);
        *self.gpus.entry(info.clone()).or_insert_with(|| {
            self.rows.push(Row::Gpu(Gpu {
                id,
                first_user: user,
                info: info.clone(),
            }));
            id
        })
    }

    /// The architecture of a GPU, such as `gfx942`.
    pub fn target(&self, gpu: GpuId) -> &str {
        self.gpus
            .iter()
            .find(|&(_, &id)| id == gpu)
            .map_or("", |(info, _)| &info.target)
    }

    pub fn lose(&mut self, loss: Loss, count: u64) {
        if loss == Loss::EbpfPacket {
            self.dropped_packets = self.dropped_packets.saturating_add(count);
        }
        let cause = match loss {
            Loss::EbpfPacket | Loss::EbpfOther => LossCause::EbpfRingFull,
            Loss::DriverEvent => LossCause::DriverEventsTooFast,
            Loss::AgentRingFull { .. } => LossCause::AgentRingFull,
            Loss::AgentRecordBroken { .. } => LossCause::AgentRecordBroken,
        };
        self.push(Row::Lost { cause, count });
    }

    /// Counts packets that the device has passed and eBPF never reported, unless they are counted already.
    pub fn miss_packets(&mut self, missed: u64) {
        let count = missed.saturating_sub(self.dropped_packets);
        self.dropped_packets = self.dropped_packets.saturating_sub(missed);
        if count > 0 {
            self.push(Row::Lost {
                cause: if self.is_polling {
                    LossCause::PacketsMissedByPolling
                } else {
                    LossCause::PacketsMissedByEbpf
                },
                count,
            });
        }
    }
}
