//! PC sampling.

use crate::{
    agent::Agent,
    hsa::{Gpu, Queue},
};
use gpu_trace_common::{counters::Shortfall, sampling::Settings};
use std::time::Instant;

#[derive(Default)]
pub struct Sampling {}

/// One run of a dispatch that the program published.
#[derive(Clone, Copy)]
pub struct Run {
    pub queue: u64,
    pub index: u64,
    pub pass: u32,
}

/// The sole right to measure on a GPU. Dropping it returns sampling to what the recording wants.
pub struct Turn {}

impl Sampling {
    /// May be called inside `hsa_init`, and again if the runtime is reopened.
    pub fn begin(&self, _agent: &'static Agent, _settings: &Settings) {}

    /// Called before the queue's first packet is traced, on a thread that may block.
    pub fn queue_adopted(&self, _agent: &'static Agent, _queue: Queue, _gpu: Gpu) {}

    /// The device is about to find `run` at `index` of `queue`. This is the launch path.
    pub fn publishing(&self, _agent: &Agent, _queue: Queue, _index: u64, _run: Run) {}

    /// Called on the GPU's measuring thread, before the first pass of each measured dispatch.
    pub fn take_turn(&self, _agent: &'static Agent, _gpu: Gpu, _deadline: Instant) -> Result<Turn, Shortfall> {
        Ok(Turn {})
    }

    /// Called while the runtime still works, after the last measurement.
    pub fn end(&self, _agent: &Agent) {}
}

impl Turn {
    /// Comes before each pass. After an error, a pass with counters must not run.
    pub fn prepare(&mut self, _wants_samples: bool) -> Result<(), Shortfall> {
        Ok(())
    }
}
