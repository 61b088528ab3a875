//! What the workload tells the process that started it. Only the runtime's version is text from elsewhere.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A failure is why a scenario could not be played to its end.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum Failure {
    #[error("the HSA runtime cannot be loaded; ROCM_PATH names another ROCm")]
    CannotLoad,
    #[error("the HSA runtime lacks {0}")]
    Lacks(String),
    #[error("{call} failed with the status {status:#x}")]
    Refused { call: String, status: u32 },
    #[error("the runtime no longer lists the GPU")]
    NoGpu,
    #[error("the runtime has no pool of the memory that is needed")]
    NoPool,
    #[error("{0} in time")]
    Stalled(Task),
}

/// A task is what the workload waits for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum Task {
    #[error("a kernel did not end")]
    Kernel,
    #[error("a copy did not end")]
    Copy,
    #[error("the queue had no free slot")]
    Slot,
    #[error("the barrier did not let its kernel run")]
    Barrier,
}

/// A survey says what the runtime is, and which GPUs it sees.
#[derive(Debug, Deserialize, Serialize)]
pub struct Survey {
    pub runtime_version: Option<String>,
    pub can_count: bool,
    /// The name of each, and its node in the driver's topology.
    pub gpus: Vec<(String, u32)>,
}

/// A sum is what the kernels left in the first word of their buffer.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Sum {
    pub expected: u32,
    pub found: u32,
    /// How many of the other words are not as they were uploaded.
    pub damaged_words: usize,
}

/// Says how the device treated packets and signals, with no tracer in between.
#[derive(Debug, Deserialize, Serialize)]
pub struct Packets {
    pub sum: Sum,
    pub waits_for_doorbell: bool,
    pub takes_late_edit: bool,
    pub keeps_consumed_packet: bool,
    /// Each signal's start and end, as soon as it was done and again later.
    pub ticks: Vec<([u64; 2], [u64; 2])>,
}

/// Says from when until when the host saw each kernel and each copy under way, on `CLOCK_BOOTTIME`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Work {
    pub sum: Sum,
    pub kernels: Vec<Range<u64>>,
    pub copies: Vec<Range<u64>>,
}

/// Says how a scenario went that lasted until it was released.
#[derive(Debug, Deserialize, Serialize)]
pub struct Released {
    pub sum: Sum,
    /// A thread's sleep in the driver ended before the release.
    pub woke_early: bool,
}
