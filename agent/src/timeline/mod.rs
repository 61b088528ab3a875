//! Copies, allocations, HIP calls and markers.

use crate::agent::Agent;
use gpu_trace_common::timeline::Settings;

#[derive(Default)]
pub struct Timeline {}

impl Timeline {
    /// May be called inside `hsa_init`, and again if the runtime is reopened.
    pub fn begin(&self, _agent: &'static Agent, _settings: &Settings) {}

    /// Reports what has ended. Returns whether anything had, or is left.
    pub fn harvest(&self, _agent: &Agent) -> bool {
        false
    }

    pub fn end(&self, _agent: &Agent) {}
}
