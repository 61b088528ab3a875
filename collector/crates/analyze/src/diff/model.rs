//! The comparison as data. This is the JSON of `gpu-trace diff --json`: add fields, but never change one.

use serde::Serialize;

use super::{
    change::{Measure, Verdict},
    work::Size,
};

/// Holds the result of a comparison.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub(super) schema: u32,
    pub failed: bool,
    pub(super) fail_above_percent: Option<f64>,
    pub(super) before: Side,
    pub(super) after: Side,
    /// The steps that were compared, in each run. Without them, the times are those of like work.
    pub(super) steps: Option<Pair<u64>>,
    pub(super) times: Vec<Time>,
    /// The kernels that fail come first, and the rest by how much time they gained or lost.
    pub(super) kernels: Vec<Kernel>,
    pub(super) notes: Vec<String>,
}

/// Holds one figure of both runs.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pair<T> {
    pub before: T,
    pub after: T,
}

/// Sums up all kernels of one run.
#[derive(Debug, Default, Serialize)]
pub struct Side {
    /// The file's path. If a run has several files, spaces separate their paths.
    pub file: String,
    pub kernels: u64,
    pub gpu_time_ns: u64,
}

/// Names a time of a step, or of the whole run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    Compute,
    /// The compute time of the GPU that has the most, which the others wait for.
    BusiestGpu,
    /// The compute time of the launches that both runs have, also those outside steps.
    SameLaunches,
    /// The compute time of like work, where most of it is outside steps.
    WholeRun,
    Wall,
    Collectives,
    Host,
}

/// Says whether a time has changed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    pub fails: bool,
    /// What the change and the noise are of.
    pub measure: Measure,
    pub change_percent: Option<f64>,
    pub noise_percent: Option<f64>,
    pub drift_percent: Option<f64>,
}

/// Compares one [`Quantity`].
#[derive(Debug, Serialize)]
pub struct Time {
    pub name: Quantity,
    #[serde(flatten)]
    pub judgement: Judgement,
    pub before_ns: f64,
    pub after_ns: f64,
}

/// Compares the kernels that have one name.
#[derive(Debug, Serialize)]
pub struct Kernel {
    pub name: String,
    pub collective: bool,
    #[serde(flatten)]
    pub all: Calls,
    pub shapes: Vec<Shape>,
}

/// Compares the launches of a kernel that have one size, or else those of all sizes that only one run has.
#[derive(Debug, Serialize)]
pub struct Shape {
    #[serde(flatten)]
    pub size: Option<Size>,
    #[serde(flatten)]
    pub calls: Calls,
}

/// Compares some launches by their time per call.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Calls {
    #[serde(flatten)]
    pub judgement: Judgement,
    /// What they add to the compute time, also by being more or fewer.
    pub added_percent: f64,
    pub before: Option<Sample>,
    pub after: Option<Sample>,
    /// Most of that comes from more calls, or from calls of new shapes.
    #[serde(skip)]
    pub has_more_to_do: bool,
    /// The times per call that were compared.
    #[serde(skip)]
    pub per_call_ns: Pair<f64>,
}

/// Sums up some launches in one run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub calls: u64,
    pub total_ns: u64,
    /// The trimmed mean.
    pub typical_ns: f64,
}
