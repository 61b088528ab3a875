//! What only a whole file can tell. This is part of `gpu-trace report --json`: add fields, but never change one.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::category::Category;
pub use super::cause::{Cause, IdleByCause, Reason};
use crate::{
    collectives::Collectives,
    report::{
        model::{Calls, GpuTime},
        sites::LaunchSite,
    },
    stacks::Site,
    steps::Source,
};

/// Holds the parts of a report that need a whole file.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Profile {
    pub gpus: Vec<Gpu>,
    /// Only what some ranges launched is selected.
    #[serde(skip)]
    pub is_by_ranges: bool,
    /// One for each process that has steps, the one with the most GPU time first.
    pub step_summaries: Vec<StepSummary>,
    /// The steps of that first process, in order.
    pub steps: Vec<Step>,
    /// The slowest of them comes first.
    pub slow_steps: Vec<SlowStep>,
    pub categories: Vec<CategorySums>,
    /// The kernel that computes the longest after the warm-up, and its time.
    #[serde(skip)]
    pub heaviest_kernel: Option<(String, u64)>,
    /// By name. The report moves them to its kernels.
    #[serde(skip)]
    pub kernel_details: FxHashMap<String, KernelDetails>,
    /// The longest gap comes first.
    pub idle_gaps: Vec<IdleGap>,
    /// From each launch to the start of its kernel.
    pub launch_delay: Option<LaunchDelay>,
    pub copies: Vec<Copies>,
    #[serde(flatten)]
    pub memory: crate::memory::Memory,
    /// API calls, markers and the driver's events.
    pub calls: Vec<NamedCalls>,
    /// The range with the most GPU time comes first.
    pub ranges: Vec<Range>,
    /// The lists that reached their limit.
    #[serde(skip)]
    pub truncated: Vec<&'static str>,
    pub ranks: Vec<Rank>,
    pub skew: Option<Skew>,
    pub straggler: Option<Straggler>,
    #[serde(flatten)]
    pub collectives: Collectives,
    #[serde(skip)]
    pub overview: Vec<Overview>,
    /// The kernels that have a color of their own in the overview.
    #[serde(skip)]
    pub named_kernels: Vec<String>,
}

impl Profile {
    /// Adds up a part of the time of all GPUs.
    pub fn sum_after_warm_up(&self, part: impl Fn(&Usage) -> u64) -> u64 {
        let parts = self.gpus.iter().map(|gpu| part(gpu.after_warm_up()));
        parts.fold(0, u64::saturating_add)
    }
}

/// Says how busy one GPU was.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Gpu {
    pub host: Option<String>,
    pub gpu: Option<u32>,
    pub name: String,
    pub product_name: Option<String>,
    pub kernels: u64,
    /// The sum of its kernels' times.
    pub gpu_time_ns: u64,
    #[serde(flatten)]
    pub usage: Usage,
    /// The same for the steps after the warm-up, if the process that uses it most has steps.
    pub steady: Option<Usage>,
}

impl Gpu {
    /// Without steps, nothing is known to be warm-up.
    pub fn after_warm_up(&self) -> &Usage {
        self.steady.as_ref().unwrap_or(&self.usage)
    }
}

/// Says where the time of a GPU went.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Usage {
    /// The time in which at least one kernel ran.
    pub busy_ns: u64,
    /// The time in which no kernel ran, from a recording's first kernel on this GPU to its last.
    pub idle_ns: u64,
    /// These two divide `busy_ns` into the time with a kernel other than a collective, and that with collectives alone.
    pub compute_ns: u64,
    pub exposed_collective_ns: u64,
    pub idle_by_cause: IdleByCause,
    /// The largest parts of the idle time, the largest first.
    pub idle_reasons: Vec<IdleReason>,
    /// The largest parts of the idle time after syncs, the largest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sync_sites: Vec<SyncSite>,
}

/// Sums up the idle time after the syncs at one place in the program.
#[derive(Clone, Debug, Serialize)]
pub struct SyncSite {
    pub frames: Site,
    pub gaps: u64,
    pub idle_ns: u64,
}

/// Sums up the idle time that has one reason and detail.
#[derive(Clone, Debug, Serialize)]
pub struct IdleReason {
    pub cause: Cause,
    pub reason: Reason,
    /// The call, range or copy.
    pub detail: Option<String>,
    pub gaps: u64,
    pub idle_ns: u64,
}

impl IdleReason {
    pub fn is_like(&self, other: &Self) -> bool {
        self.reason == other.reason && self.detail == other.detail
    }
}

/// Sums up the steps of one process.
#[derive(Clone, Debug, Serialize)]
pub struct StepSummary {
    pub host: Option<String>,
    pub pid: i64,
    pub rank: Option<u32>,
    pub source: Source,
    /// What the names of its ranges have in common.
    pub pattern: Option<String>,
    /// Nothing shows that they are steps, and not the layers of a model.
    pub may_be_layers: bool,
    /// The count includes the warm-up.
    pub steps: u64,
    pub warm_up_steps: u64,
    /// From its first kernel to the end of the warm-up.
    pub start_up_ns: u64,
    /// From the end of its last step to the end of its last kernel.
    pub after_steps_ns: u64,
    /// The rest is about the steps after the warm-up.
    pub steady_start_ns: u64,
    pub steady_end_ns: u64,
    pub wall: GpuTime,
}

/// Describes one step.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub index: u64,
    pub name: String,
    pub start_ns: u64,
    pub wall_ns: u64,
    pub kernels: u64,
    /// The sum of its kernels' times, and the part of that in collectives.
    pub gpu_time_ns: u64,
    pub collective_ns: u64,
    pub warm_up: bool,
}

/// Compares a slow step with the median one.
#[derive(Clone, Debug, Serialize)]
pub struct SlowStep {
    #[serde(flatten)]
    pub step: Step,
    pub idle_ns: u64,
    /// The largest comes first.
    pub differences: Vec<Difference>,
}

/// Says what took longer than it usually does, and by how much.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub extra_ns: u64,
    #[serde(flatten)]
    pub what: What,
}

/// Says what a [`Difference`] is in.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum What {
    /// The grids are the largest, in work-items.
    Kernel {
        kernel: String,
        launches: u64,
        usual_launches: u64,
        grid: u64,
        usual_grid: u64,
    },
    Idle {
        cause: Cause,
        reason: Reason,
        detail: Option<String>,
    },
    Compute,
}

/// Describes the rank that the others wait for.
#[derive(Clone, Debug, Serialize)]
pub struct Straggler {
    pub rank: u32,
    pub host: Option<String>,
    pub pid: i64,
    /// How long each other rank waited for it, on average.
    pub cost_ns: u64,
    /// How many collectives were compared, and how many of those it came last to.
    pub collectives: u64,
    pub last_to: u64,
    /// What it did for longer than a typical other rank, the largest first.
    pub instead: Vec<Difference>,
}

/// Sums up the kernels of one category.
#[derive(Clone, Debug, Serialize)]
pub struct CategorySums {
    pub category: Category,
    pub kernels: u64,
    pub gpu_time_ns: u64,
    /// The part of that after the warm-up.
    pub steady_gpu_time_ns: u64,
}

/// Divides the launches of the kernels that have one name.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelDetails {
    /// It is empty unless different kernels have the name.
    pub codes: Vec<Code>,
    /// The shape with the most time comes first.
    pub shapes: Vec<Shape>,
    /// The site with the most time comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub launch_sites: Vec<LaunchSite>,
}

/// Sums up one of several kernels that have one name.
#[derive(Clone, Debug, Serialize)]
pub struct Code {
    /// It counts from 1, for the one with the most time.
    pub code: u32,
    pub launches: u64,
    pub gpu_time: GpuTime,
}

impl Code {
    pub fn label(name: &str, code: u32) -> String {
        format!("{name} #{code}")
    }
}

/// Sums up the launches of one kernel with one grid and workgroup.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Shape {
    pub code: u32,
    pub grid: [i64; 3],
    pub workgroup: [i64; 3],
    pub launches: u64,
    pub gpu_time_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    /// Architectural and accumulation registers together.
    pub vgprs: i64,
    pub sgprs: i64,
    /// These two are the most that a launch asked for.
    pub lds_bytes: i64,
    pub scratch_bytes: i64,
    #[serde(flatten)]
    pub bounds: crate::bounds::Bounds,
}

/// Describes a time between two kernels in which a GPU ran none.
#[derive(Clone, Debug, Serialize)]
pub struct IdleGap {
    pub host: Option<String>,
    pub gpu: Option<u32>,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// These three are about its longest part.
    pub cause: Cause,
    pub reason: Reason,
    pub detail: Option<String>,
    /// The pid and tid are those of the thread that launched the next kernel.
    pub pid: i64,
    pub tid: i64,
    pub previous_kernel: String,
    pub next_kernel: String,
    /// What that process was in, the most telling first. It is empty if the kernel was queued for most of the gap.
    pub host_calls: Vec<HostCall>,
}

/// Describes a call of the host that overlapped an idle gap.
#[derive(Clone, Debug, Serialize)]
pub struct HostCall {
    pub tid: i64,
    pub category: String,
    pub name: String,
    pub overlap_ns: u64,
}

/// Sums up the times from a launch to the start of its kernel.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct LaunchDelay {
    pub kernels: u64,
    #[serde(flatten)]
    pub time: GpuTime,
}

/// Sums up the copies in one direction.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Copies {
    pub direction: String,
    pub copies: u64,
    /// How many of them HIP made with kernels.
    #[serde(skip)]
    pub by_kernels: u64,
    pub bytes: u64,
    /// The bytes of the copies that a device timed.
    #[serde(skip)]
    pub timed_bytes: u64,
    /// The time of those.
    pub total_ns: u64,
}

/// Sums up the calls that have one category and name.
#[derive(Clone, Debug, Default, Serialize)]
pub struct NamedCalls {
    pub category: String,
    pub name: String,
    #[serde(flatten)]
    pub calls: Calls,
}

/// Sums up the kernels that were launched in the ranges with one text.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Range {
    pub name: String,
    /// These two leave out the ranges inside it, and the totals do not.
    pub kernels: u64,
    pub gpu_time_ns: u64,
    pub total_kernels: u64,
    pub total_gpu_time_ns: u64,
}

/// Sums up the GPU time of one rank of a job.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rank {
    pub rank: u32,
    pub host: Option<String>,
    /// If the rank has several processes, this is the one with the most GPU time.
    pub pid: i64,
    pub kernels: u64,
    /// The time in kernels other than collectives.
    pub compute_ns: u64,
    pub collective_ns: u64,
}

/// Compares the ranks by `compute_ns`. A rank that is early spends the difference waiting in collectives, so those
/// would hide it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Skew {
    pub slowest_rank: u32,
    pub fastest_rank: u32,
    pub median_ns: u64,
    pub spread_ns: u64,
}

/// Holds one node's activity, in a fixed number of slices of time.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    pub host: Option<String>,
    pub start_ns: u64,
    pub slice_ns: u64,
    pub lanes: Vec<Lane>,
}

/// Holds one row of an [`Overview`].
#[derive(Clone, Debug, Default)]
pub struct Lane {
    pub label: String,
    /// In each slice, the busy time of each of the [`Overview::COLORS`].
    pub slices: Vec<[u64; Overview::COLORS]>,
}

impl Overview {
    pub const SLICES: usize = 500;
    /// One for each of the kernels that took the most time, then one for all others, then one for copies.
    pub const COLORS: usize = Self::NAMED_KERNELS + 2;
    pub const NAMED_KERNELS: usize = 6;
}
