//! The verdict, which is also the JSON of `gpu-trace dump --json`. Scripts rely on its names.

use gpu_trace_model::evidence::{CopyCommand, Packet, Slot, Subject, Thread, Wait};
use gpu_trace_model::waits::Owner;
use serde::Serialize;
use strum::VariantArray;

use crate::{
    UnknownWait,
    communicators::summary::{self, Communicator},
    grouping,
    process_view::{ProcessView, pending_copies},
    stacks,
    step::{Step, StepKind},
    waves::listing::{self, WaveGroup},
};

pub const SCHEMA: u32 = 1;
const RECENT_KERNELS: usize = 16;

/// Holds all that the diagnosis concludes from one or more dumps.
#[derive(Debug, Serialize)]
pub struct Verdict {
    pub schema: u32,
    pub status: Status,
    /// The most probable cause first.
    pub findings: Vec<Finding>,
    pub processes: Vec<Process>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub unknown_waits: Vec<UnknownWait>,
    pub window_ms: u64,
    pub not_seen: Vec<String>,
}

/// Says whether anything is stuck. It is unknown if nothing was found and something could not be judged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Stuck,
    Unknown,
}

/// Says whether the evidence proves a finding, or only fits it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Certainty {
    Proven,
    Suspected,
}

/// Says what a process is doing as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Idle,
    Running,
    Stuck,
    Stopped,
    Unreadable,
}

/// Names what is wrong. A kind comes before those that it can bring about.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, VariantArray)]
#[serde(into = "&str")]
pub enum Kind {
    DoorbellOverAdvance,
    MemoryFault,
    KernelTrap,
    OutOfMemory,
    GpuReset,
    QueueEvicted,
    HostDeadlock,
    LockOwnerGone,
    BlockedInKernel,
    DoorbellShort,
    SlotNeverPublished,
    CallbackBlocked,
    HostcallBlocked,
    QueueNotFetching,
    CopyStuck,
    WakeupLost,
    CollectiveMismatch,
    CollectiveOrder,
    CollectiveLinkStalled,
    PeerAbsent,
    LockHeldAcrossWait,
    StuckExiting,
    KernelNotFinishing,
    StreamWaitUnsatisfied,
    BarrierUnsatisfied,
    SignalStuck,
}

/// Describes one problem, for all the processes that have it.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub certainty: Certainty,
    pub alternatives: Vec<Kind>,
    /// All that are involved, the odd ones first.
    pub pids: Vec<u32>,
    pub suspect_pids: Vec<u32>,
    pub kernels: Vec<String>,
    pub summary: String,
    pub chain: Vec<Link>,
    /// What to do about it, in whole sentences.
    pub next_steps: Vec<String>,
    /// The things whose moving would end the finding, each with its pid.
    #[serde(skip)]
    pub subjects: Vec<(u32, Subject)>,
    /// Another finding explains it.
    #[serde(skip)]
    pub is_consequence: bool,
    /// A watcher has an incident for it already.
    #[serde(skip)]
    pub is_reported: bool,
    /// The wait may only be for work on some host, whose progress cannot be measured.
    #[serde(skip)]
    pub may_be_slow: bool,
    /// The advice for its kind does not fit it.
    #[serde(skip)]
    pub(super) has_own_steps: bool,
    /// The step that offers a look at the waves. It has a risk, so it comes after the others.
    #[serde(skip)]
    pub(super) wave_offer: Option<String>,
}

/// Holds one line of a chain. Depth 0 names a process, and each further depth is what the line before it waits for.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Link {
    pub pid: u32,
    pub depth: usize,
    pub text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    /// What `text` was made from, if the line is a step of a wait chain.
    #[serde(skip)]
    pub(super) step: Option<StepKind>,
}

/// Describes one inspected process, whether or not it is stuck.
#[derive(Debug, Serialize)]
pub struct Process {
    pub pid: u32,
    pub state: State,
    pub host: String,
    pub inner_pid: Option<u32>,
    pub container: Option<String>,
    pub container_id: Option<String>,
    pub rank: Option<u32>,
    pub command: String,
    pub gpus: Vec<u32>,
    pub evicted_ms: Option<u64>,
    pub communicators: Vec<Communicator>,
    pub queues: Vec<Queue>,
    pub waves: Vec<WaveGroup>,
    pub threads: Vec<ThreadState>,
    /// What is shown of it when no finding is.
    #[serde(skip)]
    pub(super) outline: Vec<Link>,
}

/// Describes one compute or copy queue, with its pending and its recent work.
#[derive(Debug, Serialize)]
pub struct Queue {
    /// `compute`, or `copy`, whose indices count bytes.
    pub kind: &'static str,
    pub id: u64,
    /// Its GPU's place in the node, if that is known.
    pub gpu: Option<u32>,
    pub read_index: u64,
    pub write_index: u64,
    pub still_ms: u64,
    pub pending: Vec<Entry>,
    /// The last kernels that were launched, oldest first. The newest may still be running.
    pub recent: Vec<Entry>,
}

/// Describes one packet of a compute queue, or one command of a copy queue.
#[derive(Debug, Default, Serialize)]
pub struct Entry {
    pub index: u64,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub kernel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grid: Option<[u32; 3]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<Signal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<Signal>,
}

/// Gives a signal's handle, and its value if that could be read.
#[derive(Debug, Serialize)]
pub struct Signal {
    pub handle: String,
    pub value: Option<i64>,
}

/// Describes one thread: its state, its frames and what it waits for.
#[derive(Debug, Serialize)]
pub struct ThreadState {
    pub tid: u32,
    pub name: String,
    pub state: char,
    /// The runtime started the thread.
    pub runtime: bool,
    pub holds_gil: bool,
    pub frames: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernel_frames: Vec<String>,
    pub waits_for_signal: Option<Signal>,
    /// The owner of its lock or of the GIL, or the thread that it joins.
    pub waits_for_thread: Option<u32>,
}

impl Status {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Ok => 0,
            Self::Stuck => 1,
            Self::Unknown => 3,
        }
    }
}

impl From<Kind> for &'static str {
    fn from(kind: Kind) -> Self {
        kind.name()
    }
}

impl Kind {
    /// Whether it is of a process that has failed, rather than of one that hangs.
    pub fn is_crash(self) -> bool {
        matches!(
            self,
            Self::MemoryFault | Self::KernelTrap | Self::GpuReset | Self::OutOfMemory
        )
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::DoorbellOverAdvance => "doorbell_over_advance",
            Self::MemoryFault => "memory_fault",
            Self::KernelTrap => "kernel_trap",
            Self::OutOfMemory => "out_of_memory",
            Self::GpuReset => "gpu_reset",
            Self::QueueEvicted => "queue_evicted",
            Self::HostDeadlock => "host_deadlock",
            Self::LockOwnerGone => "lock_owner_gone",
            Self::BlockedInKernel => "blocked_in_kernel",
            Self::DoorbellShort => "doorbell_short",
            Self::SlotNeverPublished => "slot_never_published",
            Self::CallbackBlocked => "callback_blocked",
            Self::HostcallBlocked => "hostcall_blocked",
            Self::QueueNotFetching => "queue_not_fetching",
            Self::CopyStuck => "copy_stuck",
            Self::WakeupLost => "wakeup_lost",
            Self::CollectiveMismatch => "collective_mismatch",
            Self::CollectiveOrder => "collective_order",
            Self::CollectiveLinkStalled => "collective_link_stalled",
            Self::PeerAbsent => "peer_absent",
            Self::LockHeldAcrossWait => "lock_held_across_wait",
            Self::StuckExiting => "stuck_exiting",
            Self::KernelNotFinishing => "kernel_not_finishing",
            Self::StreamWaitUnsatisfied => "stream_wait_unsatisfied",
            Self::BarrierUnsatisfied => "barrier_unsatisfied",
            Self::SignalStuck => "signal_stuck",
        }
    }
}

impl Finding {
    pub(super) fn precedence(&self) -> impl Ord + use<> {
        (
            self.is_reported,
            self.is_consequence,
            self.certainty != Certainty::Proven,
            self.kind,
        )
    }
}

pub(super) fn describe(view: &ProcessView, is_stuck: bool) -> Process {
    let process = view.process;
    let state = match () {
        () if process.stopped.is_some() => State::Stopped,
        () if is_stuck => State::Stuck,
        () if process.unreadable.is_some() => State::Unreadable,
        () if view.is_moving() || view.has_work() => State::Running,
        () => State::Idle,
    };
    let compute = view.rings.iter().map(|ring| {
        let launched: Vec<_> = ring
            .consumed
            .iter()
            .filter(|slot| slot.kernel_object().is_some())
            .collect();
        let recent = launched[launched.len().saturating_sub(RECENT_KERNELS)..].iter();
        Queue {
            kind: "compute",
            id: ring.queue.id,
            gpu: ring.queue.gpu,
            read_index: ring.queue.read_index,
            write_index: ring.queue.write_index,
            still_ms: ring.queue.still_ms,
            pending: ring
                .pending
                .iter()
                .map(|slot| packet(view, slot, slot.valid))
                .collect(),
            recent: recent
                .map(|slot| Entry {
                    signal: None,
                    ..packet(view, slot, true)
                })
                .collect(),
        }
    });
    let copy = process.copy_queues.iter().zip(0..).map(|(queue, id)| {
        let pending = &queue.commands[queue.commands.len() - pending_copies(queue).count()..];
        Queue {
            kind: "copy",
            id,
            gpu: None,
            read_index: queue.read_index,
            write_index: queue.write_index,
            still_ms: queue.still_ms,
            pending: pending
                .iter()
                .map(|&(index, it)| Entry {
                    index,
                    ..command(view, it)
                })
                .collect(),
            recent: Vec::new(),
        }
    });
    let outline: Vec<_> = match state {
        State::Unreadable => process
            .threads
            .first()
            .map(Step::in_kernel)
            .into_iter()
            .map(|it| vec![it])
            .collect(),
        _ => grouping::host_side(view)
            .into_iter()
            .take(if state == State::Running {
                1
            } else {
                usize::MAX
            })
            .collect(),
    };
    Process {
        pid: process.pid,
        state,
        host: view.dump.host.clone(),
        inner_pid: process.inner_pid,
        container: process.container.as_ref().map(ToString::to_string),
        container_id: process
            .container
            .as_ref()
            .map(|container| container.id.clone()),
        rank: process.job.rank,
        command: process.command.clone(),
        gpus: process.driver.gpus.clone(),
        evicted_ms: process.driver.evicted_ms,
        communicators: summary::communicators(view),
        queues: compute.chain(copy).collect(),
        waves: listing::groups(view),
        threads: process.threads.iter().map(|it| thread(view, it)).collect(),
        outline: grouping::links(&[view], outline),
    }
}

fn signal(view: &ProcessView, handle: u64) -> Signal {
    Signal {
        handle: format!("{handle:#x}"),
        value: view.process.signals.get(&handle).copied(),
    }
}

fn packet(view: &ProcessView, slot: &Slot, is_written: bool) -> Entry {
    let entry = Entry {
        index: slot.index,
        signal: slot.signal.map(|it| signal(view, it)),
        ..Entry::default()
    };
    match &slot.packet {
        _ if !is_written => Entry {
            kind: "unpublished",
            signal: None,
            ..entry
        },
        Packet::Dispatch { grid, .. } => Entry {
            kind: "dispatch",
            kernel: Some(view.full_name(slot).into()),
            grid: Some(*grid),
            ..entry
        },
        Packet::Barrier { dependencies, .. } => Entry {
            kind: "barrier",
            waits_for: dependencies
                .iter()
                .map(|it| signal(view, it.signal))
                .collect(),
            ..entry
        },
        Packet::Other | Packet::Blank => Entry {
            kind: "other",
            ..entry
        },
    }
}

fn command(view: &ProcessView, command: CopyCommand) -> Entry {
    let entry = Entry::default();
    match command {
        CopyCommand::Copy { bytes } => Entry {
            kind: "copy",
            bytes: Some(bytes),
            ..entry
        },
        CopyCommand::Fill { bytes } => Entry {
            kind: "fill",
            bytes: Some(bytes),
            ..entry
        },
        CopyCommand::Await { signal: handle } => Entry {
            kind: "barrier",
            waits_for: vec![signal(view, handle)],
            ..entry
        },
        CopyCommand::Complete { signal: handle } => Entry {
            kind: "signal",
            signal: Some(signal(view, handle)),
            ..entry
        },
    }
}

fn thread(view: &ProcessView, thread: &Thread) -> ThreadState {
    let (waits_for_signal, waits_for_thread) = match thread.wait {
        Some(Wait::Signal { handle, .. }) => (Some(signal(view, handle)), None),
        Some(Wait::Lock { owner, .. }) => (None, owner),
        Some(Wait::Gil { owner: tid } | Wait::Join { tid, .. }) => (None, Some(tid)),
        Some(Wait::SharedLock {
            owner: Owner::Thread { tid, .. },
            ..
        }) => (None, Some(tid)),
        _ => (None, None),
    };
    ThreadState {
        tid: thread.tid,
        name: thread.name.clone(),
        state: thread.state,
        runtime: view.runtime_of(thread).is_some(),
        holds_gil: thread.holds_gil,
        frames: stacks::all(thread),
        kernel_frames: thread.kernel_stack.clone(),
        waits_for_signal,
        waits_for_thread,
    }
}
