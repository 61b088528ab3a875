//! What was seen, with no judgement. This is also the file that `dump -o` saves.
//!
//! Every later release must open such a file, so fields and variants are only ever added, each with a default.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::aql::Condition;
use serde::{Deserialize, Serialize};

use crate::{
    container::Container,
    rccl::Rccl,
    waits::{Owner, Query, Sink, Waits},
    waves::Waves,
};

pub const FORMAT: u32 = 1;

/// Declares structures that are saved, and whose missing fields take their defaults.
macro_rules! saved {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
        #[serde(default)]
        $item
    )*};
}
pub(crate) use saved;

saved! {
    /// Holds the evidence from one node.
    pub struct Dump {
        #[serde(rename = "gpu_trace_dump")]
        pub format: u32,
        pub host: String,
        /// When the dump was taken, in the form of RFC 3339.
        pub time: String,
        /// What has not moved for this long has made no progress.
        pub window_ms: u64,
        pub processes: Vec<Process>,
        /// The peers of `processes` that a watcher saw end, in the order in which they did.
        pub departed: Vec<Departed>,
        pub crashes: Vec<crate::crash::Crash>,
        /// Why nothing can be said, if there are no processes and yet there might be.
        pub blind: Option<String>,
        pub not_seen: Vec<String>,
    }

    /// Holds the evidence from one process.
    pub struct Process {
        pub pid: u32,
        /// Its pid in its own namespace, if that differs.
        pub inner_pid: Option<u32>,
        pub container: Option<Container>,
        pub command: String,
        pub job: Job,
        /// The processes beside it that have a rank or have died, and that were not inspected.
        pub siblings: Vec<Sibling>,
        /// What has stopped the process, if it is stopped.
        pub stopped: Option<String>,
        /// Why its memory could not be read.
        pub unreadable: Option<String>,
        /// It has its parent's runtime, without the threads and queues.
        pub forked: bool,
        pub lacks_runtime: bool,
        pub queues: Vec<Queue>,
        pub copy_queues: Vec<CopyQueue>,
        /// The value of each signal that is named elsewhere, by its handle.
        pub signals: BTreeMap<u64, i64>,
        /// The kernels that its packets name, by `kernel_object`.
        pub kernels: BTreeMap<u64, Kernel>,
        pub threads: Vec<Thread>,
        pub waits: Waits,
        #[serde(skip_serializing_if = "Rccl::is_empty")]
        pub rccl: Rccl,
        #[serde(skip_serializing_if = "Waves::is_empty")]
        pub waves: Waves,
        /// One look at the other processes that it waits for, with only the threads that hold its locks.
        pub outsiders: Vec<Process>,
        pub driver: Driver,
        /// What a watcher knew of it, if it had ended before it could be inspected.
        pub ended: Option<Departed>,
        /// The first doorbell that was seen to go past the published packets.
        pub over_advance: Option<OverAdvance>,
        /// What a watcher has an open incident for already.
        pub reported: Vec<Subject>,
        pub not_seen: Vec<String>,
    }

    /// Holds what ties a process to its peers.
    pub struct Job {
        pub rank: Option<u32>,
        pub world_size: Option<u32>,
        /// How many of the ranks are on this node.
        pub local_size: Option<u32>,
        /// A digest of the variables in which the launcher names the job.
        pub id: Option<u64>,
        /// The inode of its program.
        pub program: u64,
        /// The device and inode of memory that it may share with other processes.
        pub shared_memory: Vec<(u64, u64)>,
    }

    /// Describes a process that a watcher saw end.
    pub struct Departed {
        pub pid: u32,
        pub command: String,
        pub job: Job,
        pub ago_ms: u64,
        /// Its signal or exit status, if that was seen.
        pub ending: Option<String>,
        /// The last that were seen, oldest first, like its calls to the driver.
        pub launches: Vec<String>,
        pub calls: Vec<String>,
    }

    /// Describes a process that runs beside an inspected one, and was not inspected itself.
    pub struct Sibling {
        pub pid: u32,
        pub rank: Option<u32>,
        pub uses_gpu: bool,
        /// It has ended, and its parent has not noticed.
        pub dead: bool,
    }

    /// Holds the indices and packets of an AQL queue.
    pub struct Queue {
        pub address: u64,
        pub id: u64,
        /// Its GPU's place in the node.
        pub gpu: Option<u32>,
        pub size: u64,
        pub read_index: u64,
        /// The write index that the program sees.
        pub write_index: u64,
        /// How far our agent has passed packets on to the device.
        pub published: Option<u64>,
        /// One more than the program's highest doorbell. It is 0 if the queue is known never to have been rung.
        pub announced: Option<u64>,
        /// Our agent has seen the dispatches below this index end.
        pub ended: Option<u64>,
        /// Our agent keeps the queue's work back, for a measurement.
        pub is_held: bool,
        /// What the device has asked of the runtime, such as scratch memory, without an answer. 0 is nothing.
        pub request: i64,
        pub still_ms: u64,
        /// The last that were consumed and the first that are pending, in order. Of the others, those with signals.
        pub slots: Vec<Slot>,
    }

    /// Holds one place in a queue's ring, and the packet in it.
    pub struct Slot {
        pub index: u64,
        /// A packet that is not valid has been consumed, or is unfinished, or is left from the lap before.
        pub valid: bool,
        /// It need not wait for the packets before it.
        pub overlaps: bool,
        pub packet: Packet,
        pub signal: Option<u64>,
    }

    /// Describes a kernel that a packet names.
    pub struct Kernel {
        pub name: String,
        /// False if its machine code has neither a backward branch nor a call. Known only where it matters.
        pub can_loop: Option<bool>,
    }

    /// Holds the indices and commands of an SDMA queue. Its indices count bytes.
    pub struct CopyQueue {
        pub address: u64,
        pub read_index: u64,
        pub write_index: u64,
        pub still_ms: u64,
        /// The last that were done and the first that are pending, each with its index.
        pub commands: Vec<(u64, CopyCommand)>,
    }

    /// Holds the state and the stacks of one thread.
    pub struct Thread {
        pub tid: u32,
        pub name: String,
        /// The letter by which Linux gives the thread's state.
        pub state: char,
        /// For how long it has not run.
        pub still_ms: u64,
        /// For how long it was running at every look.
        pub busy_ms: u64,
        pub wait: Option<Wait>,
        /// Nothing shows that it wakes by itself: it is running, or its wait in the driver would outlast the window.
        pub has_no_timeout: bool,
        pub holds_gil: bool,
        /// For how long it was at every look in a wait for one owner's lock, or in one loop of naps.
        pub waited_ms: Option<u64>,
        /// The native frames. All three stacks have their innermost frame first.
        pub frames: Vec<Frame>,
        pub python: Vec<PythonFrame>,
        pub kernel_stack: Vec<String>,
    }

    /// Describes one frame of a native stack.
    pub struct Frame {
        pub function: Option<String>,
        pub module: String,
        /// The address in the module's file.
        pub address: u64,
        pub layer: Layer,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub source: Option<SourceLine>,
        /// The calls that were inlined into it, innermost first.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub inlined: Vec<InlinedCall>,
    }

    /// Names a line of a source file.
    pub struct SourceLine {
        pub file: String,
        pub line: u32,
    }

    /// Describes a call that has no frame of its own.
    pub struct InlinedCall {
        pub function: String,
        pub source: Option<SourceLine>,
    }

    /// Describes one frame of a Python stack.
    pub struct PythonFrame {
        pub function: String,
        pub file: String,
        pub line: u32,
        /// Its package was seen to be installed, though its path does not show that.
        pub is_installed: bool,
    }

    /// Holds what the kernel's driver says about a process.
    pub struct Driver {
        /// The GPUs on which it has queues, by their place in the node.
        pub gpus: Vec<u32>,
        /// How many compute units its waves occupy, on all GPUs. It is 0 only if the driver would have counted any wave.
        pub occupancy: Option<u64>,
        /// Those of its GPUs on which waves were counted. This is read only if it has several.
        pub gpus_with_waves: Vec<u32>,
        pub evicted_ms: Option<u64>,
        /// The events that may concern the process, oldest first.
        pub events: Vec<DriverEvent>,
        /// The page of its last memory fault, as the kernel log gives it.
        pub fault_page: Option<u64>,
    }

    /// Describes a doorbell that went past the published packets of its queue.
    pub struct OverAdvance {
        /// The address of the `amd_queue_t`.
        pub queue: u64,
        pub doorbell: u64,
        pub write_index: u64,
        pub tid: Option<u32>,
        /// The stack that rang, innermost first.
        pub frames: Vec<String>,
    }
}

/// Holds what the diagnosis needs of an AQL packet.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Packet {
    /// The slot is still as the runtime made it.
    #[default]
    Blank,
    Dispatch {
        kernel_object: u64,
        grid: [u32; 3],
    },
    /// Waits for all, or for `any`, of its dependencies.
    Barrier {
        dependencies: Vec<Dependency>,
        any: bool,
    },
    /// A command buffer, or a format that we do not know.
    Other,
}

/// Gives a condition that a barrier waits for. It holds when the signal's value, masked, compares so with `value`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Dependency {
    pub signal: u64,
    pub comparison: Comparison,
    pub value: i64,
    pub mask: i64,
}

/// Says how a barrier compares a signal's value with its own. The order is that of `hsa_signal_condition_t`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    AtLeast,
}

/// Holds what the diagnosis needs of an SDMA command.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyCommand {
    Copy { bytes: u64 },
    Fill { bytes: u64 },
    Await { signal: u64 },
    Complete { signal: u64 },
}

/// Says what a thread waits for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    Signal {
        handle: u64,
        /// The thread sleeps in the driver, rather than spinning.
        asleep: bool,
    },
    Lock {
        address: u64,
        /// None if that thread does not exist.
        owner: Option<u32>,
        /// The wait will give up by itself.
        timed: bool,
    },
    /// The lock is in shared memory, and its owner is not known to be in this process.
    SharedLock {
        address: u64,
        owner: Owner,
        timed: bool,
    },
    /// The thread naps in HIP for the interprocess event at this address.
    Event {
        address: u64,
    },
    /// The thread is in a loop that asks the runtime whether work has completed.
    Poll {
        query: Query,
    },
    Write {
        descriptor: u32,
        /// This is looked up only if a kernel may be waiting for the write.
        sink: Option<Sink>,
    },
    Gil {
        owner: u32,
    },
    Join {
        tid: u32,
        timed: bool,
    },
}

/// Says whose code a frame is in.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    #[default]
    Program,
    Python,
    Rccl,
    Hip,
    Hsa,
    /// Ours, or any other tool that the HSA runtime has loaded.
    Agent,
    System,
}

/// Holds one event that the driver reported.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct DriverEvent {
    pub kind: DriverEventKind,
    pub ago_ms: u64,
    /// The event names the process. One that does not only fits it in time and place.
    pub names_process: bool,
    pub text: String,
}

/// Says what the driver reported.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DriverEventKind {
    Eviction,
    Restore,
    MemoryFault,
    Reset,
    /// One queue of the process was reset, and the GPU went on.
    QueueReset,
    /// The GPU's scheduler did not answer, or could not stop a queue.
    SchedulerHang,
    /// A wave of some process on its GPU hit an illegal instruction or address.
    WaveError,
    /// Any other warning or error in the kernel log.
    Message,
}

impl Dump {
    pub fn load(path: &Path) -> Result<Self> {
        const MAX_BYTES: u64 = 1 << 30;
        let load = || {
            ensure!(
                path.metadata()?.len() <= MAX_BYTES,
                "it has more than 1 GiB, which no saved dump has"
            );
            Self::parse(&std::fs::read(path)?)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            gpu_trace_dump: Option<u32>,
        }
        let version: Version =
            serde_json::from_slice(json).context("it is damaged or cut short")?;
        let format = version
            .gpu_trace_dump
            .context("it is not a saved dump; `gpu-trace dump -o FILE` makes one")?;
        ensure!(
            format <= FORMAT,
            "it has format {format}, and this gpu-trace knows up to {FORMAT}; use a newer one"
        );
        serde_json::from_slice(json).context("it is damaged")
    }
}

impl Job {
    /// Whether two processes work on one job. Without ranks, that shows only on one node.
    pub fn is_peer_of(&self, other: &Self, same_node: bool) -> bool {
        if self.rank.is_some() && other.rank.is_some() && self.rank != other.rank {
            return self.id == other.id && self.world_size == other.world_size;
        }
        let shares_memory = self
            .shared_memory
            .iter()
            .any(|memory| other.shared_memory.contains(memory));
        same_node && self.program == other.program && shares_memory
    }
}

impl DriverEventKind {
    /// Whether a process cannot go on with its GPU work after it.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::MemoryFault | Self::Reset | Self::QueueReset)
    }

    /// Whether it shows that a GPU has not answered, and so may not answer a preemption either.
    pub fn is_wedge_sign(self) -> bool {
        matches!(self, Self::SchedulerHang | Self::Reset | Self::QueueReset)
    }
}

impl Layer {
    pub fn is_runtime(self) -> bool {
        matches!(self, Self::Rccl | Self::Hip | Self::Hsa | Self::Agent)
    }
}

impl Queue {
    /// Whether a packet is so near to the read index that the device may be at it.
    pub fn may_have_reached(&self, slot: &Slot) -> bool {
        slot.index.abs_diff(self.read_index) <= COARSE_STEP
    }
}

impl Slot {
    pub fn dependencies(&self) -> &[Dependency] {
        if let Packet::Barrier { dependencies, .. } = &self.packet {
            dependencies
        } else {
            &[]
        }
    }

    pub fn kernel_object(&self) -> Option<u64> {
        if let Packet::Dispatch { kernel_object, .. } = self.packet {
            Some(kernel_object)
        } else {
            None
        }
    }
}

impl Dependency {
    pub fn is_met_by(&self, value: i64) -> bool {
        let condition = Condition {
            signal: self.signal,
            mask: self.mask,
            relation: self.comparison as u32,
            value: self.value,
        };
        condition.is_met_by(value)
    }
}

impl CopyCommand {
    pub fn signal(self) -> Option<u64> {
        if let Self::Await { signal } | Self::Complete { signal } = self {
            Some(signal)
        } else {
            None
        }
    }
}

/// The coarsest read index known moves by this many packets at a time.
pub const COARSE_STEP: u64 = 8;

/// Names something that has not moved, and whose moving would be the end of a finding.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Queue(u64),
    Signal(u64),
    Thread(u32),
    /// A thread's wait for a lock, which goes on if the thread merely wakes and tries again.
    Wait(u32),
    /// An interprocess event, by its address.
    Event(u64),
    /// The waves of a kernel that only the driver's occupancy count shows.
    Waves,
}

impl Thread {
    /// Whether any of its frames is the program's own.
    pub fn has_program(&self) -> bool {
        self.has_layer(Layer::Program) || self.has_layer(Layer::Python)
    }

    pub fn has_layer(&self, layer: Layer) -> bool {
        self.frames.iter().any(|frame| frame.layer == layer)
    }
}

impl Frame {
    /// Its function, or else its place in its library.
    pub fn name(&self) -> String {
        self.function
            .clone()
            .unwrap_or_else(|| format!("{}+{:#x}", self.module, self.address))
    }

    /// Whether it is in a shared library, rather than in the executable.
    pub fn is_in_library(&self) -> bool {
        self.module.ends_with(".so") || self.module.contains(".so.")
    }
}

impl InlinedCall {
    pub fn is_from_compilers_header(&self) -> bool {
        let source = self.source.as_ref();
        source.is_some_and(|source| is_compilers_header(&source.file))
    }
}

/// What is inlined from such a file, like `fmaf` or `std::mutex::lock`, counts for the line that uses it.
pub fn is_compilers_header(path: &str) -> bool {
    let folders = ["/include/hip/", "/lib/clang/", "/c++/"];
    folders.iter().any(|folder| path.contains(folder)) && path.contains("/include/")
}

impl PythonFrame {
    /// Whether it is in an installed package or in the standard library, rather than in the user's own files.
    pub fn is_in_library(&self) -> bool {
        let folders = [
            "site-packages/",
            "dist-packages/",
            "/lib/python3",
            "/lib64/python3",
        ];
        self.is_installed
            || self.file.starts_with("<frozen ")
            || folders.iter().any(|it| self.file.contains(it))
    }
}
