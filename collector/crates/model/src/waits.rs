//! The evidence of waits that a ring does not show: for locks, events, values, the host and completions.
//!
//! It is part of a saved dump, so fields and variants are only ever added. It holds numbers and no text.

use serde::{Deserialize, Serialize};

/// Holds what one process waits for, beyond what its packets name.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Waits {
    pub events: Vec<InterprocessEvent>,
    pub value_accesses: Vec<ValueAccess>,
    pub hostcalls: Vec<Hostcalls>,
    pub unset_signals: Vec<UnsetSignal>,
}

impl Waits {
    /// Replaces what was known of the signal.
    pub fn set_unset_signal(&mut self, signal: UnsetSignal) {
        self.unset_signals.retain(|it| it.handle != signal.handle);
        self.unset_signals.push(signal);
    }
}

/// Names who is to release a lock or to complete an event that processes share.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Thread {
        pid: u32,
        tid: u32,
    },
    /// No thread that shares the memory has the id that it holds.
    Ended {
        /// The id in the owner's own pid namespace, if that is known.
        id: Option<u32>,
        /// The same in our namespace, if that is known.
        pid: Option<u32>,
        /// It could also be in a pid namespace that is hidden from us.
        may_be_hidden: bool,
    },
    /// It was not looked for, or several threads could be meant.
    Unknown {
        id: u32,
    },
}

/// Names a place in shared memory in a way that is the same for all processes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct SharedPlace {
    pub device: u64,
    pub inode: u64,
    pub offset: u64,
}

/// Describes an interprocess event of HIP that has been recorded and has not completed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct InterprocessEvent {
    /// Where the process has mapped the event's page.
    pub address: u64,
    pub place: SharedPlace,
    /// Where in the page the words are that a GPU has yet to clear, the oldest first.
    pub pending_offsets: Vec<u64>,
    /// For how long none of its records has completed.
    pub still_ms: u64,
    /// This process made it.
    pub is_own: bool,
    /// The process that made it, or another that has it open if this one did.
    pub peer: Owner,
}

/// Describes a packet that waits for a word of memory, or may write it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct ValueAccess {
    /// The address of the queue that has the packet.
    pub queue: u64,
    pub index: u64,
    /// The word's address for the GPU.
    pub address: u64,
    pub place: Option<SharedPlace>,
    /// The CPU has the word at another address, or at none.
    pub is_hidden: bool,
    pub action: ValueAction,
}

/// Says what a packet does with a word.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueAction {
    Wait(ValueWait),
    Write {
        value: u64,
    },
    /// A kernel has the address among its arguments.
    Argument,
}

/// Holds what a stream needs of a word, and what the word holds.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct ValueWait {
    pub condition: ValueCondition,
    pub value: u64,
    pub mask: u64,
    pub holds: Option<u64>,
    pub last_change: Option<ValueChange>,
}

/// Says how a masked word is compared with a value.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueCondition {
    AtLeast,
    Equal,
    NotEqual,
    /// The two have a set bit in common.
    And,
    /// The two have a clear bit in common.
    Nor,
}

/// Says what a word held before, and when it was seen to change.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct ValueChange {
    pub from: u64,
    pub ago_ms: u64,
}

/// Counts the calls that the waves of one dispatch have made to the host, and that have had no answer.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Hostcalls {
    pub queue: u64,
    pub index: u64,
    pub unanswered: u64,
    pub service: HostService,
}

/// Says what a wave has asked of the host.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HostService {
    Printf,
    Malloc,
    Other,
}

/// Describes a signal that is not set, although no work in a queue is still to set it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct UnsetSignal {
    pub handle: u64,
    /// For how long it has had its value at every look.
    pub still_ms: u64,
    /// HIP has asked the HSA runtime to be told when it is set.
    pub is_awaited_by_hip: bool,
    /// Other work goes on, but none that is unfinished names it, and nothing wrote it while it was watched.
    #[serde(default)]
    pub is_abandoned: bool,
    /// Whether a thread that polls has read it, if that was watched.
    #[serde(default)]
    pub is_polled: Option<bool>,
}

/// Says about what a thread asks the runtime again and again.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Event,
    Stream,
    Signal,
}

/// Says where a thread's output goes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sink {
    /// The reader is a process that has the other end open. It is another than the writer, if there is one.
    Pipe {
        reader: Option<u32>,
    },
    Socket,
    Terminal,
    File,
}
