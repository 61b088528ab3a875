//! The report as data. This is the JSON of `gpu-trace report --json`: add fields, but never change one.

use std::collections::BTreeMap;

use gpu_trace_model::row::Diagnosis;
use gpu_trace_rocpd::extdata::Ending;
use serde::Serialize;
use strum::VariantArray;

use super::{
    profile::{category::Category, model::KernelDetails},
    sites::{self, FindingSite},
};

pub const SCHEMA: u32 = 1;

/// Holds all that a report says.
#[derive(Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub totals: Totals,
    /// The oldest finding comes first.
    pub findings: Vec<Finding>,
    pub kernels: Vec<Kernel>,
    pub processes: Vec<Process>,
    pub ioctls: Vec<Ioctl>,
    pub untimed_by_reason: BTreeMap<String, u64>,
    pub lost_by_cause: BTreeMap<String, u64>,
    pub remarks: Vec<String>,
    /// The lists that reached their limit. What they leave out still counts in `totals`.
    pub truncated: Vec<&'static str>,
    pub recordings: Vec<Recording>,
    /// The live table has no profile.
    #[serde(flatten)]
    pub profile: Option<super::profile::model::Profile>,
}

/// Holds the sums over all processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    pub processes: u64,
    /// Kernels launched, each once, whichever sources saw it.
    pub kernels: u64,
    pub gpu_time_ns: u64,
    pub lost: u64,
}

/// Describes one incident, and where and when it happened.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    pub host: Option<String>,
    pub pid: u32,
    pub tid: u32,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub recovered: bool,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sites: Vec<FindingSite>,
}

impl Finding {
    pub(super) fn is_crash(&self) -> bool {
        let mut kinds = gpu_trace_diagnose::Kind::VARIANTS.iter();
        kinds.any(|kind| kind.is_crash() && kind.name() == self.diagnosis.kind)
    }

    /// The lines that say where in the program it is.
    pub fn site_lines(&self) -> impl Iterator<Item = String> {
        sites::text::finding_lines(&self.sites)
    }

    pub fn outcome(&self) -> String {
        if self.recovered {
            format!(
                "recovered after {}",
                gpu_trace_text::duration(self.duration_ns)
            )
        } else {
            "no recovery seen".into()
        }
    }
}

/// Sums up all launches of the kernels that have one name.
#[derive(Debug, Serialize)]
pub struct Kernel {
    pub name: String,
    #[serde(flatten)]
    pub counts: KernelCounts,
    pub gpu_time: Option<GpuTime>,
    pub category: Category,
    /// The live table has no details.
    #[serde(flatten)]
    pub details: KernelDetails,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: super::counters::ByName,
}

/// Counts a kernel's launches by what is known of their runs.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct KernelCounts {
    /// The sum of the other four.
    pub launches: u64,
    pub timed: u64,
    pub ebpf_only: u64,
    pub untimed: u64,
    pub unfinished: u64,
}

/// Sums up some durations by their total, their extremes and two percentiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct GpuTime {
    pub total_ns: u64,
    pub min_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

/// Sums up one traced process.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Process {
    pub host: Option<String>,
    pub pid: u32,
    #[serde(flatten)]
    pub namespace_info: gpu_trace_model::row::NamespaceInfo,
    pub command: String,
    pub start_ns: u64,
    #[serde(flatten)]
    pub ending: Option<Ending>,
    pub launches: u64,
    pub gpu_time_ns: u64,
    pub queues: Vec<Queue>,
    /// The threads that waited for a signal.
    pub threads: Vec<Thread>,
}

/// Sums up the launches on one queue.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Queue {
    pub id: u64,
    pub hsa_id: Option<u64>,
    pub gpu: Option<u32>,
    pub slots: Option<u32>,
    pub launches: u64,
    pub mean_depth: Option<f64>,
    pub max_depth: Option<u64>,
}

/// Sums up one thread's waits for signals.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Thread {
    pub tid: u32,
    pub name: Option<String>,
    pub signal_waits: Calls,
}

/// Sums up the calls of one KFD ioctl.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Ioctl {
    pub name: String,
    pub failures: u64,
    #[serde(flatten)]
    pub calls: Calls,
}

/// Counts some calls, and the time that they took.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Calls {
    /// The count includes unfinished calls, as do the times.
    pub calls: u64,
    pub unfinished: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

/// Describes one table set of one file.
#[derive(Clone, Debug, Serialize)]
pub struct Recording {
    pub file: String,
    pub guid: String,
    pub host: Option<String>,
    pub schema_version: String,
    /// `None` if another tool wrote it.
    pub gpu_trace_version: Option<String>,
    /// The format of a file that is not rocpd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported_from: Option<String>,
    pub sources: Vec<String>,
    pub complete: bool,
    pub duration_ns: Option<u64>,
}
