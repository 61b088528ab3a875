//! Why a GPU was idle.

use serde::{Serialize, Serializer};
use strum::VariantArray;

/// Says what the next kernel waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    LaunchBound,
    Host,
    AfterSync,
    Copy,
    OtherGpu,
    CodeLoading,
    Tracer,
    Unknown,
}

/// Is a cause, or else says why that is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    LaunchBound,
    Host,
    AfterSync,
    Copy,
    OtherGpu,
    CodeLoading,
    Tracer,
    /// The kernel, or its thread, waited behind a function that the host runs in the order of a stream.
    Callback,
    /// The kernel was queued, and the GPU took its usual while to start it.
    Queued,
    /// The kernel was queued, and waited for something that is not recorded.
    Held,
    /// Its thread waited for something that is not recorded.
    UnexplainedWait,
    NoLaunchTime,
}

/// Holds the idle time of each cause.
#[derive(Clone, Copy, Debug, Default)]
pub struct IdleByCause([u64; Cause::VARIANTS.len()]);

impl Cause {
    pub fn text(self) -> &'static str {
        match self {
            Self::LaunchBound => "launch-bound",
            Self::Host => "the host was busy",
            Self::AfterSync => "after a sync",
            Self::Copy => "behind a copy",
            Self::OtherGpu => "waiting for another GPU",
            Self::CodeLoading => "loading code",
            Self::Tracer => "gpu-trace read counters",
            Self::Unknown => "unknown",
        }
    }
}

impl Reason {
    pub fn cause(self) -> Cause {
        match self {
            Self::LaunchBound => Cause::LaunchBound,
            Self::Host | Self::Callback => Cause::Host,
            Self::AfterSync => Cause::AfterSync,
            Self::Copy => Cause::Copy,
            Self::OtherGpu => Cause::OtherGpu,
            Self::CodeLoading => Cause::CodeLoading,
            Self::Tracer => Cause::Tracer,
            Self::Queued | Self::Held | Self::UnexplainedWait | Self::NoLaunchTime => {
                Cause::Unknown
            }
        }
    }

    /// `detail` is the call, range or copy.
    pub fn text(self, detail: Option<&str>) -> String {
        let cause = self.cause().text();
        let why = match self {
            Self::Queued => ": short gaps between queued kernels",
            Self::Held => ": a queued kernel did not start",
            Self::UnexplainedWait => ": the host waited",
            Self::NoLaunchTime => ": the file has no launch times",
            _ => "",
        };
        match detail.map(|detail| gpu_trace_text::fit(detail, 40)) {
            Some(detail) if self == Self::Copy => format!("{cause}: {detail}"),
            Some(detail) if self == Self::Callback => format!("{cause} in a callback of {detail}"),
            Some(detail) => format!("{cause}{why} in {detail}"),
            None => format!("{cause}{why}"),
        }
    }
}

impl IdleByCause {
    pub fn add(&mut self, cause: Cause, time: u64) {
        self.0[cause as usize] = self.0[cause as usize].saturating_add(time);
    }

    pub fn of(&self, cause: Cause) -> u64 {
        self.0[cause as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = (Cause, u64)> {
        Cause::VARIANTS.iter().copied().zip(self.0)
    }
}

impl Serialize for IdleByCause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
