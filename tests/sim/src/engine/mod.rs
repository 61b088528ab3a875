//! The silicon: what reads a queue and does its work. Each queue advances a short step at a time, in turn.

mod aql;
mod compute;
mod names;
mod pm4;
mod sdma;
mod signal;

pub use self::compute::ComputeQueue;
pub use self::names::KernelNames;
pub use self::sdma::CopyQueue;
use crate::driver::Events;
use crate::gpu::Gpu;
use crate::inject::Injector;
use crate::isa::MemoryFault;
use crate::memory::Memory;
use crate::options::Options;
use crate::truth::{Event, Truth};

/// What a queue reaches during one step.
pub struct Context<'a> {
    pub pid: u32,
    pub gpu: Gpu,
    pub kfd_queue: u32,
    /// What the process last wrote to the queue's doorbell, if it ever has.
    pub doorbell: Option<u64>,
    pub memory: Memory<'a>,
    pub events: &'a mut Events,
    pub names: &'a mut KernelNames,
    pub injector: &'a mut Injector,
    pub options: &'a Options,
    pub truth: &'a Truth,
}

impl Context<'_> {
    pub fn log(&self, event: Event) {
        self.truth.log(self.pid, self.gpu, event);
    }

    /// Now, in the GPU's own steps.
    pub fn now_ns(&self) -> u64 {
        self.gpu.ticks_to_ns(self.gpu.ticks())
    }
}

/// Where a queue's packets and its read index are.
#[derive(Clone, Copy)]
pub struct Ring {
    pub base: u64,
    pub bytes: u64,
    pub read_index_address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// There is no queue to look at.
    Off,
    /// It waits for a doorbell or a signal.
    Waiting,
    /// A kernel runs, but seems to be waiting.
    Polling,
    Busy,
}

/// Why a queue cannot go on.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    Fault(MemoryFault),
    GpuHang,
    Error(QueueError),
    /// The simulator lacks what this names.
    Unsupported(String),
}

impl From<MemoryFault> for Stop {
    fn from(fault: MemoryFault) -> Self {
        Self::Fault(fault)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueError {
    pub name: &'static str,
    /// Its `kfd_dbg_trap_exception_code`.
    pub exception: u8,
    /// What a runtime that takes no exceptions from the driver finds in `queue_inactive_signal`.
    pub legacy_code: u64,
}

impl QueueError {
    const WAVE_ABORT: Self = Self { name: "wave_abort", exception: 1, legacy_code: 0x8000_0000 };
    const WAVE_TRAP: Self = Self { name: "wave_trap", exception: 2, legacy_code: 0x8000_0000 };
    const DIMENSIONS: Self = Self { name: "invalid_dimensions", exception: 16, legacy_code: 2 };
    const GROUP_SEGMENT: Self = Self { name: "invalid_group_segment", exception: 17, legacy_code: 4 };
    const CODE: Self = Self { name: "invalid_code", exception: 18, legacy_code: 8 };
    const WORKGROUP: Self = Self { name: "invalid_workgroup", exception: 21, legacy_code: 64 };
}

#[cfg(test)]
mod tests;
