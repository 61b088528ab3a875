//! Remembers what the host was doing lately, while a pass goes through the kernels in order.

use std::{cmp::Reverse, collections::VecDeque};

use gpu_trace_rocpd::trace::Call;
use strum::VariantArray;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    spill::{Record, Text},
    timeline::{Names, Run},
};

/// So many spans of each kind are remembered for a thread, and so many copies for a process.
const MAX_RECENT: usize = 64;
/// A thread can be this many callbacks ahead of its GPU. Later ones are not remembered.
const MAX_CALLBACKS: usize = 1024;
/// Calls that are shorter than this explain no idle time, and most calls are.
const SHORT_CALL_NS: u64 = 5000;

/// Describes a call, a range or a copy.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub label: Text,
    /// The number of the site that made a call, or 0 for none.
    pub site: u64,
    pub node: u32,
    pub process: u32,
    pub thread: u32,
    /// The position of its kind in `Kind::VARIANTS`.
    pub kind: u32,
}

/// Says what a [`Span`] is.
#[derive(Clone, Copy, PartialEq, Eq, VariantArray)]
pub enum Kind {
    Range,
    Call,
    /// These three are HIP's calls that wait for the GPU, that wait for a copy, and that load code.
    SyncCall,
    CopyCall,
    LoadCall,
    /// A call that queues a function of the host's on a stream.
    CallbackCall,
    SignalWait,
    Copy,
    /// A copy that is too small to take longer than any round trip to the GPU.
    SmallCopy,
}

/// Holds the recent spans of all threads and processes.
pub struct Host {
    pub threads: Vec<Thread>,
    pub processes: Vec<Process>,
}

/// Holds the recent spans of one thread, in order of their starts.
#[derive(Clone, Default)]
pub struct Thread {
    ranges: VecDeque<Span>,
    calls: VecDeque<Span>,
    pub waits: VecDeque<Span>,
    /// The callbacks that it queued after the launch of its last kernel so far.
    callbacks: VecDeque<Span>,
}

/// Holds the recent work of one process that a kernel or a thread could wait for.
#[derive(Clone, Default)]
pub struct Process {
    pub copies: VecDeque<Span>,
    /// Each of its GPUs, with the ends of the last two kernels that began there.
    pub kernel_ends: Vec<(u32, [u64; 2])>,
    pub last_load_end: u64,
}

impl Record for Span {
    type Key = (u32, u64, Reverse<u64>);

    fn key(&self) -> Self::Key {
        (self.node, self.start, Reverse(self.end))
    }
}

impl Span {
    pub fn kind(&self) -> Kind {
        Kind::VARIANTS[self.kind as usize]
    }

    pub fn overlap(&self, from: u64, to: u64) -> u64 {
        self.end.min(to).saturating_sub(self.start.max(from))
    }
}

impl Kind {
    pub fn is_copy(self) -> bool {
        matches!(self, Self::Copy | Self::SmallCopy)
    }

    pub fn is_wait(self) -> bool {
        matches!(self, Self::SyncCall | Self::CopyCall | Self::SignalWait)
    }

    /// Returns `None` for a call that says nothing of why a GPU is idle.
    pub fn of_call(call: &Call, is_signal_wait: bool) -> Option<Self> {
        let name = call.name;
        if is_signal_wait {
            Some(Self::SignalWait)
        } else if !["HIP_", "RCCL_"]
            .iter()
            .any(|it| call.category.starts_with(it))
        {
            None
        } else if name.ends_with("Synchronize") {
            Some(Self::SyncCall)
        } else if name.starts_with("hipMemcpy") && !name.contains("Async") {
            Some(Self::CopyCall)
        } else if name.starts_with("hipModuleLoad") || name.starts_with("hipLibraryLoad") {
            Some(Self::LoadCall)
        } else if name.starts_with("hipLaunchHostFunc") || name.starts_with("hipStreamAddCallback")
        {
            Some(Self::CallbackCall)
        } else {
            (call.span.duration() >= SHORT_CALL_NS).then_some(Self::Call)
        }
    }
}

/// Whether a thread waits for the GPU in this call.
pub fn is_wait(call: &Call) -> bool {
    Kind::of_call(call, is_signal_wait(call)).is_some_and(Kind::is_wait)
}

/// Goes by the name, which is all that rocprofv3's files have.
pub fn is_signal_wait(call: &Call) -> bool {
    call.category.starts_with("HSA_") && call.name.contains("_signal_wait_")
}

impl Host {
    pub fn new(names: &Names) -> Self {
        Self {
            threads: vec![Thread::default(); names.tids.len()],
            processes: vec![Process::default(); names.processes.len()],
        }
    }

    pub fn add(&mut self, span: Span) {
        let thread = &mut self.threads[span.thread as usize];
        let process = &mut self.processes[span.process as usize];
        match span.kind() {
            Kind::Range => remember(&mut thread.ranges, span),
            Kind::Call => remember(&mut thread.calls, span),
            Kind::SyncCall | Kind::CopyCall => {
                remember(&mut thread.calls, span);
                remember(&mut thread.waits, span);
            }
            Kind::LoadCall => {
                remember(&mut thread.calls, span);
                process.last_load_end = process.last_load_end.max(span.end);
            }
            Kind::CallbackCall => {
                remember(&mut thread.calls, span);
                if thread.callbacks.len() < MAX_CALLBACKS {
                    thread.callbacks.push_back(span);
                }
            }
            Kind::SignalWait => {
                // eBPF sees a wait without its stack, which the call around it may have.
                let call = thread.calls.back().filter(|call| call.end >= span.end);
                let site = match (span.site, call) {
                    (0, Some(call)) => call.site,
                    (site, _) => site,
                };
                remember(&mut thread.waits, Span { site, ..span });
            }
            Kind::Copy | Kind::SmallCopy => remember(&mut process.copies, span),
        }
    }

    pub fn add_run(&mut self, run: &Run) {
        let callbacks = &mut self.threads[run.thread as usize].callbacks;
        let launched = run.launched().unwrap_or(run.start);
        while callbacks.pop_front_if(|it| it.start < launched).is_some() {}
        let gpus = &mut self.processes[run.process as usize].kernel_ends;
        match gpus.iter_mut().find(|(gpu, _)| *gpu == run.gpu) {
            Some((_, ends)) => *ends = [ends[1], run.end],
            None => gpus.push((run.gpu, [run.end; 2])),
        }
    }
}

impl Thread {
    /// The innermost call that fills most of the time, with others of its name.
    pub fn call_during(&self, from: u64, to: u64) -> Option<Span> {
        filling(&self.calls, from, to)
    }

    /// The last callback that was queued before a time, unless a wait for it had ended by `now`.
    pub fn callback_before(&self, time: u64, now: u64) -> Option<&Span> {
        let earlier = self.callbacks.partition_point(|it| it.start < time);
        let callback = self.callbacks.get(earlier.checked_sub(1)?)?;
        let has_run = (self.waits.iter()).any(|it| it.start >= callback.end && it.end <= now);
        (!has_run).then_some(callback)
    }

    pub fn range_during(&self, from: u64, to: u64) -> Option<Span> {
        filling(&self.ranges, from, to)
    }
}

/// An outer span that is still open outlives the many that come and go inside it.
fn remember(recent: &mut VecDeque<Span>, span: Span) {
    if recent.len() == MAX_RECENT {
        let ended = recent.iter().position(|old| old.end <= span.start);
        recent.remove(ended.unwrap_or(0));
    }
    recent.push_back(span);
}

/// The longest span of a name says how far out that name is, as a short step may follow the long phase of a slow one.
fn filling(recent: &VecDeque<Span>, from: u64, to: u64) -> Option<Span> {
    let overlapping = || recent.iter().filter(|span| span.overlap(from, to) > 0);
    let filling = overlapping().filter_map(|span| {
        let mut covered = 0_u64;
        let mut longest = 0_u64;
        for other in overlapping().filter(|other| other.label.hash == span.label.hash) {
            covered = covered.saturating_add(other.overlap(from, to));
            longest = longest.max(other.end - other.start);
        }
        (covered > (to - from) / 2).then_some((longest, *span))
    });
    let innermost = filling.min_by_key(|&(longest, span)| (longest, span.end - span.start));
    innermost.map(|(_, span)| span)
}
