//! The steps of a chain that are about locks, events, values and the host, and their words.

use std::{
    fmt::{self, Display, Formatter},
    mem::discriminant,
};

use gpu_trace_model::waits::{HostService, Owner, Query, Sink, ValueCondition, ValueWait};
use gpu_trace_text::counted;

use crate::{next_steps::resume, phrases::QueueIndices, stacks::Headline};

/// Holds what one such step says.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitStep {
    LockOfProcess {
        address: u64,
        pid: u32,
        owner: Headline,
    },
    LockOfAbsent {
        address: u64,
        owner: Absence,
    },
    AwaitsEvent {
        address: u64,
    },
    EventOfAbsent(Absence),
    AwaitsValue {
        index: u64,
        word: AwaitedWord,
    },
    /// The packet that is to write a word or complete an event. It has a pid if it is another process's.
    WrittenBy {
        index: u64,
        queue: QueueIndices,
        pid: Option<u32>,
    },
    GivenTo {
        index: u64,
        name: String,
        queue: QueueIndices,
    },
    PresumablyCompletedBy {
        queue: QueueIndices,
        pid: u32,
    },
    /// No write is queued. This is the last that a stream has made, if any has.
    NoWriter(Option<LastWrite>),
    AwaitsHost {
        index: u64,
        name: String,
        unanswered: u64,
        service: HostService,
    },
    Writes {
        descriptor: u32,
        sink: Sink,
    },
    Polls(Query),
    MayPollSignal(u64),
    HipAwaitsSignal {
        handle: u64,
    },
}

/// Says why the owner of a lock, or the producer of an event, does not act.
#[derive(Clone, Debug, PartialEq)]
pub enum Absence {
    Ended {
        id: Option<u32>,
        pid: Option<u32>,
        may_be_hidden: bool,
    },
    Stopped {
        pid: u32,
        by: String,
    },
    NotInspected {
        pid: u32,
    },
    HasNothingQueued {
        pid: u32,
    },
    Unidentified,
}

/// Gives a word of memory with what is needed of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AwaitedWord {
    pub address: u64,
    pub wait: ValueWait,
}

/// Describes a write that a stream has made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LastWrite {
    pub index: u64,
    pub queue_id: u64,
    pub value: u64,
}

impl WaitStep {
    /// Whether two steps say the same but for ids, addresses and indices.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::LockOfAbsent { owner: a, .. }, Self::LockOfAbsent { owner: b, .. })
            | (Self::EventOfAbsent(a), Self::EventOfAbsent(b)) => a == b,
            (Self::LockOfProcess { pid: a, .. }, Self::LockOfProcess { pid: b, .. }) => a == b,
            (Self::AwaitsValue { word: a, .. }, Self::AwaitsValue { word: b, .. }) => {
                a.wait.value == b.wait.value && a.wait.holds == b.wait.holds
            }
            (Self::AwaitsHost { name: a, .. }, Self::AwaitsHost { name: b, .. }) => a == b,
            _ => discriminant(self) == discriminant(other),
        }
    }
}

impl Absence {
    /// The absence of an owner that is no living thread.
    pub fn of(owner: Owner) -> Self {
        match owner {
            Owner::Ended {
                id,
                pid,
                may_be_hidden,
            } => Self::Ended {
                id,
                pid,
                may_be_hidden,
            },
            Owner::Thread { pid, .. } => Self::NotInspected { pid },
            Owner::Unknown { .. } => Self::Unidentified,
        }
    }

    pub fn pid(&self) -> Option<u32> {
        match *self {
            Self::Ended { pid, .. } => pid,
            Self::Stopped { pid, .. }
            | Self::NotInspected { pid }
            | Self::HasNothingQueued { pid } => Some(pid),
            Self::Unidentified => None,
        }
    }

    pub fn has_surely_ended(&self) -> bool {
        matches!(
            self,
            Self::Ended {
                may_be_hidden: false,
                ..
            }
        )
    }

    /// What to do about it. `waiter` is the process that waits.
    pub fn next_steps(&self, waiter: u32) -> Vec<String> {
        let mut steps = Vec::new();
        match self {
            Self::Ended { may_be_hidden, .. } => {
                if *may_be_hidden {
                    steps.push(
                        "To look for it in every container, run `sudo gpu-trace dump` on the host."
                            .into(),
                    );
                }
                steps.push("Find out why it ended. If Linux killed it, `sudo dmesg | grep -i 'killed process'` says so.".into());
            }
            Self::Stopped { pid, .. } => steps.push(resume(*pid)),
            Self::NotInspected { pid } => steps.push(format!(
                "Look at both processes: `gpu-trace dump -p {waiter} -p {pid}`."
            )),
            Self::HasNothingQueued { pid } => steps.push(format!(
                "See what pid {pid} is doing: `gpu-trace dump -p {pid} -v`."
            )),
            Self::Unidentified => {
                steps.push("Look at all processes: `sudo gpu-trace dump`.".into());
            }
        }
        steps
    }
}

/// Completes a sentence whose subject is an owner or a producer, as in `whose owner, pid 7, has ended`.
impl Display for Absence {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Ended {
                id,
                pid,
                may_be_hidden,
            } => {
                match (pid, id) {
                    (Some(pid), _) => write!(f, ", {pid},")?,
                    (None, Some(id)) => write!(f, ", {id} in its pid namespace,")?,
                    (None, None) => {}
                }
                write!(f, " has ended")?;
                if *may_be_hidden {
                    write!(f, " or cannot be seen from here")?;
                }
                Ok(())
            }
            Self::Stopped { pid, by } => write!(f, ", in pid {pid}, is stopped by {by}"),
            Self::NotInspected { pid } => write!(f, ", pid {pid}, was not inspected"),
            Self::HasNothingQueued { pid } => write!(f, ", pid {pid}, has no work queued"),
            Self::Unidentified => write!(f, " could not be identified"),
        }
    }
}

/// Writes, for example, `the word at 0x1000 to equal 1, and it holds 2`.
impl Display for AwaitedWord {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let ValueWait { value, mask, .. } = self.wait;
        write!(f, "the word at {:#x} to ", self.address)?;
        match self.wait.condition {
            ValueCondition::AtLeast => write!(f, "be at least {value}")?,
            ValueCondition::Equal => write!(f, "equal {value}")?,
            ValueCondition::NotEqual => write!(f, "differ from {value}")?,
            ValueCondition::And => write!(f, "have a bit of {value:#x} set")?,
            ValueCondition::Nor => write!(f, "have a bit outside {value:#x} clear")?,
        }
        if mask != u64::MAX && mask != u64::from(u32::MAX) {
            write!(f, " under the mask {mask:#x}")?;
        }
        match self.wait.holds {
            Some(holds) => write!(f, ", and it holds {holds}"),
            None => write!(f, ", and it cannot be read at that address"),
        }
    }
}

pub fn service(service: HostService) -> &'static str {
    match service {
        HostService::Printf => "printf",
        HostService::Malloc => "malloc",
        HostService::Other => "call",
    }
}

impl Display for WaitStep {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::LockOfProcess {
                address,
                pid,
                owner,
            } => write!(
                f,
                "waits for lock {address:#x}, held by pid {pid}'s {owner}"
            ),
            Self::LockOfAbsent { address, owner } => {
                write!(f, "waits for lock {address:#x}, whose owner{owner}")
            }
            Self::AwaitsEvent { address } => {
                write!(f, "waits for the interprocess event at {address:#x}")
            }
            Self::EventOfAbsent(producer) => write!(f, "whose producer{producer}"),
            Self::AwaitsValue { index, word } => {
                write!(f, "held up by packet {index}, which waits for {word}")
            }
            Self::WrittenBy { index, queue, pid } => {
                write!(f, "set by packet {index} of {queue}")?;
                pid.map_or(Ok(()), |pid| write!(f, " in pid {pid}"))
            }
            Self::GivenTo { index, name, queue } => write!(
                f,
                "perhaps set by {name}, packet {index} of {queue}, which is given its address"
            ),
            Self::PresumablyCompletedBy { queue, pid } => {
                write!(f, "presumably set by {queue} in pid {pid}")
            }
            Self::NoWriter(None) => write!(
                f,
                "which no queued write will satisfy, so a kernel or a thread would have to"
            ),
            Self::NoWriter(Some(last)) => write!(
                f,
                "which no queued write will satisfy; packet {} of queue {} has written {}",
                last.index, last.queue_id, last.value
            ),
            Self::AwaitsHost {
                index,
                name,
                unanswered,
                service: asked,
            } => write!(
                f,
                "held up by packet {index}: {name}, with {} waiting for the host to serve a {}",
                counted(*unanswered, "wave"),
                service(*asked)
            ),
            Self::Writes { descriptor, sink } => {
                write!(f, "writes to descriptor {descriptor}, ")?;
                match sink {
                    Sink::Pipe { reader: Some(pid) } => {
                        write!(f, "a full pipe, which pid {pid} does not read")
                    }
                    Sink::Pipe { reader: None } => write!(f, "a full pipe"),
                    Sink::Socket => write!(f, "a socket"),
                    Sink::Terminal => write!(f, "a terminal"),
                    Sink::File => write!(f, "a file"),
                }
            }
            Self::Polls(Query::Event) => write!(f, "polls with hipEventQuery"),
            Self::Polls(Query::Stream) => write!(f, "polls with hipStreamQuery"),
            Self::Polls(Query::Signal) => write!(f, "polls with hsa_signal_load"),
            Self::MayPollSignal(handle) => write!(
                f,
                "perhaps for signal {handle:#x}, whose packet has retired without setting it"
            ),
            Self::HipAwaitsSignal { handle } => write!(f, "HIP waits for signal {handle:#x}"),
        }
    }
}
