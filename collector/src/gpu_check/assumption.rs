//! What is assumed of hardware, and why an assumption did not hold or was not tried.

use gpu_trace_common::counters::Shortfall;
use gpu_trace_text::duration;
use gpu_trace_workload::Failure;
use serde::Serialize;

/// An assumption is a row of `docs/hardware.md` that can be tried without risk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assumption {
    Kernel,
    Doorbell,
    LateEdit,
    ConsumedPacket,
    Ticks,
    Dump,
    ReadIndex,
    Release,
    Timing,
    Clock,
    Copies,
    Attach,
    Sleep,
    Ebpf,
    Replay,
    Counters,
}

impl Assumption {
    /// Its name, on which scripts rely, and its claim.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Kernel => ("kernel", "the built-in kernel runs, and its sum is right"),
            Self::Doorbell => (
                "doorbell",
                "no packet starts beyond the doorbell and the write index",
            ),
            Self::LateEdit => ("late_edit", "a packet can be edited until its doorbell"),
            Self::ConsumedPacket => ("consumed_packet", "a consumed packet loses only its type"),
            Self::Ticks => (
                "ticks",
                "a signal has its final times before its value changes",
            ),
            Self::Dump => ("dump", "`dump` reads queues, signals and code from outside"),
            Self::ReadIndex => ("read_index", "the read index lags by at most eight packets"),
            Self::Release => (
                "release",
                "a signal that the host sets wakes barriers and threads",
            ),
            Self::Timing => (
                "timing",
                "`record` loads the agent, which times every kernel",
            ),
            Self::Clock => ("clock", "the GPU's times are on CLOCK_BOOTTIME"),
            Self::Copies => ("copies", "copies are timed"),
            Self::Attach => (
                "attach",
                "`record -p` times a running process, and leaves it unharmed",
            ),
            Self::Sleep => ("sleep", "attaching cuts no wait in the driver short"),
            Self::Ebpf => ("ebpf", "eBPF sees launches, and reads their packets"),
            Self::Replay => ("replay", "a replayed kernel takes effect once"),
            Self::Counters => ("counters", "SQ_WAVES counts each wave of a kernel once"),
        }
    }
}

/// Says how an assumption fared, or all of them together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Holds,
    Fails,
    NotTried,
}

/// A reason says why an assumption is not known to hold. It may be handed on, so it has no path and nobody's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error(transparent)]
    Workload(#[from] Failure),
    #[error("{0} ended with {1}")]
    Ended(&'static str, std::process::ExitStatus),
    #[error("the sum is {found} and not {expected}")]
    WrongSum { expected: u32, found: u32 },
    #[error("{0} words came back changed")]
    Damaged(usize),
    #[error("a packet ran that the device had not been told of")]
    RanAhead,
    #[error("the device used the packet as it was before the edit")]
    EditIgnored,
    #[error("the body of a consumed packet has changed")]
    PacketChanged,
    #[error("a signal that was done had the ticks {0:?}, and later {1:?}")]
    WrongTicks([u64; 2], [u64; 2]),
    #[error("it did not find {0}")]
    NotFound(Sought),
    #[error("the read index is {found} while packet {held} waits")]
    ReadIndexAt { found: u64, held: u64 },
    #[error("a thread's wait returned too soon")]
    WokeEarly,
    #[error("{found} of {expected} have times")]
    Untimed { expected: usize, found: usize },
    #[error("{found} of {expected} launches were replayed")]
    Unreplayed { expected: usize, found: usize },
    #[error("one lies {} outside the time for which the host waited", duration(*.0))]
    Shifted(u64),
    #[error("only {0} launches of the kernel were seen")]
    Unseen(usize),
    #[error("it counted {found:?} for launches of {expected} waves each")]
    WrongCounts { expected: u32, found: Vec<f64> },

    #[error("the kernel was not measured, as {}", .0.reason().unwrap_or_default())]
    Unmeasured(Shortfall),

    #[error("another process uses this GPU, and the counts may have included its work")]
    SharedGpu,
    #[error("`{}` was not shown to hold", .0.words().0)]
    Needs(Assumption),
    #[error("earlier work on this GPU did not end well, so it was given no more")]
    GpuSpared,
    #[error("it needs root")]
    NoRoot,
    #[error("eBPF cannot be loaded here; `gpu-trace check` says why")]
    NoEbpf,
    #[error("kernel.yama.ptrace_scope forbids it")]
    NoPtrace,
    #[error("this ROCm has no libhsa-amd-aqlprofile64")]
    NoAqlprofile,
    #[error("gpu-trace has no kernel for this GPU; it has for {0}")]
    UnknownGpu(String),
    #[error("no HSA runtime was found; install ROCm, or name it with ROCM_PATH")]
    NoRuntime,
    #[error("the driver lists no AMD GPU; `gpu-trace check` says more")]
    NoGpu,
    #[error(
        "the runtime sees no GPU; `gpu-trace check` says more, and ROCR_VISIBLE_DEVICES may hide them"
    )]
    NoVisibleGpu,
    #[error("the time ran out; --timeout gives more")]
    OutOfTime,
}

/// Names what a dump should have shown.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Sought {
    #[error("the queue")]
    Queue,
    #[error("the barrier and its signal's value")]
    Barrier,
    #[error("the name of the kernel behind the barrier")]
    Name,
    #[error("that the kernel's code has no loop")]
    Code,
    #[error("that the process is stuck")]
    Stuck,
}

impl Reason {
    pub fn status(&self) -> Status {
        match self {
            // These come from the machine or its settings. The workload gives no cause for any other.
            Self::Unmeasured(
                Shortfall::SharedWithCpu
                | Shortfall::ManagedMemory
                | Shortfall::NetworkLibrary
                | Shortfall::NoRoom
                | Shortfall::NoLease,
            )
            | Self::SharedGpu
            | Self::Needs(_)
            | Self::GpuSpared
            | Self::NoRoot
            | Self::NoEbpf
            | Self::NoPtrace
            | Self::NoAqlprofile
            | Self::UnknownGpu(_)
            | Self::NoRuntime
            | Self::NoGpu
            | Self::NoVisibleGpu
            | Self::OutOfTime => Status::NotTried,
            _ => Status::Fails,
        }
    }
}

/// An outcome says that an assumption holds, or why it is not known to.
pub type Outcome = Result<(), Reason>;

pub fn holds_if(condition: bool, otherwise: Reason) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise) }
}
