//! Times the waits of one process.
//!
//! One look cannot tell a wait that lasts from one of many short ones: a lock may change hands while a thread sleeps on
//! it, and a thread may wake again and again without getting any further. So each look notes a number for each wait,
//! which changes with any progress, and a wait has lasted for as long as its number has stayed the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use gpu_trace_model::{
    evidence::{Kernel, Packet, Queue, Subject},
    waits::{UnsetSignal, ValueAction, ValueChange},
};

use super::{
    blocked::may_be_blocked,
    events,
    locks::HeldLock,
    values::{self, Word},
};
use crate::{
    inspect::{
        compute::Ring, discover::file_name, kernels, signals, sleep::Sleep,
        thread_states::milliseconds,
    },
    outside::{Memory, ProcessHandle, Runtime},
};

/// The names of kernels are forgotten when there are more, as their addresses are used again.
const MAX_KERNELS: usize = 1024;

/// This says whether a thread runs or sleeps, and since when.
#[derive(Clone, Copy)]
pub struct ThreadActivity {
    pub tid: u32,
    pub is_running: bool,
    pub since: Instant,
}

/// This is what a tracker needs for one look at a process.
pub struct Look<'a> {
    pub target: &'a ProcessHandle,
    pub memory: &'a Memory,
    pub runtimes: &'a [Runtime],
    pub threads: &'a [ThreadActivity],
    /// The rings that have work and stand still, each with the packets that it may have reached.
    pub stalled: Vec<(Ring, Queue)>,
    /// The completion signals of the last work of the rings that are empty.
    pub last_signals: Vec<u64>,
}

/// A tracker remembers the waits of one process from one look to the next.
#[derive(Default)]
pub struct WaitTracker {
    /// Each wait's number, and since when it has had it.
    timers: BTreeMap<Subject, (u64, Instant)>,
    /// Each sleeping thread's call, and when it fell asleep. It is not read again until the thread has woken.
    sleeps: BTreeMap<u32, (Sleep, Instant)>,
    /// The events of the driver on which the HSA runtime waits for HIP.
    handled_events: BTreeSet<u32>,
    /// The events for which a thread waits alone, and since when it has slept.
    lone_events: BTreeMap<u32, Instant>,
    /// Whether each long sleep, or loop of naps, may be a hang. That is found out once.
    long_sleeps: BTreeMap<(Subject, Instant), bool>,
    awaited_by_hip: BTreeSet<u64>,
    words: BTreeMap<Word, WordHistory>,
    kernels: BTreeMap<u64, Kernel>,
}

/// A history holds a word's value at the last look, and what it was before it last changed.
#[derive(Clone, Copy)]
struct WordHistory {
    value: u64,
    before: Option<(u64, Instant)>,
}

impl WaitTracker {
    pub fn look(&mut self, look: &Look) {
        let mut positions = self.look_at_threads(look);
        positions.extend(self.look_at_signals(look));
        for page in events::pending(look.memory) {
            positions.push((Subject::Event(page.address), page.completed()));
        }
        let now = Instant::now();
        let timed = positions.into_iter().map(|(subject, position)| {
            let since = self.since(subject, position).unwrap_or(now);
            (subject, (position, since))
        });
        self.timers = timed.collect();
        self.look_at_words(look);
    }

    fn look_at_threads(&mut self, look: &Look) -> Vec<(Subject, u64)> {
        let mut earlier = std::mem::take(&mut self.sleeps);
        let mut positions = Vec::new();
        self.handled_events.clear();
        self.lone_events.clear();
        for thread in look.threads {
            let subject = Subject::Wait(thread.tid);
            let sleep = match earlier.remove(&thread.tid) {
                Some((sleep, since)) if since == thread.since => Some(sleep),
                _ if thread.is_running => None,
                _ => Sleep::of(look.target, thread.tid),
            };
            let Some(sleep) = sleep else {
                // A thread that tries again and again is at times found between two tries.
                positions.extend(self.position(subject).map(|same| (subject, same)));
                continue;
            };
            positions.extend(Self::position_of(&sleep, look.memory).map(|it| (subject, it)));
            // The runtime's own thread waits for several events at once, one of which is for waking it.
            match sleep.events(look.memory)[..] {
                [only] => _ = self.lone_events.entry(only).or_insert(thread.since),
                ref several => self.handled_events.extend(several),
            }
            self.sleeps.insert(thread.tid, (sleep, thread.since));
        }
        positions
    }

    /// The number of a thread's wait. Naps are one wait for as long as they are taken at one depth of the stack.
    fn position_of(sleep: &Sleep, memory: &Memory) -> Option<u64> {
        if sleep.is_nap() {
            return Some(sleep.sp);
        }
        Some(HeldLock::awaited_in(&sleep.futex()?, memory)?.position())
    }

    fn look_at_signals(&mut self, look: &Look) -> Vec<(Subject, u64)> {
        let mut positions = Vec::new();
        self.awaited_by_hip.clear();
        for &handle in &look.last_signals {
            let Some(signal) = signals::read(look.memory, handle).filter(|it| it.value > 0) else {
                continue;
            };
            positions.push((Subject::Signal(handle), signal.value.cast_unsigned()));
            if self.is_awaited_by_hip(look.memory, handle) {
                self.awaited_by_hip.insert(handle);
            }
        }
        positions
    }

    /// Whether the HSA runtime was to tell HIP of a signal, at the last look.
    pub fn is_awaited_by_hip(&self, memory: &Memory, handle: u64) -> bool {
        let is_handled = signals::read(memory, handle)
            .is_some_and(|it| it.event_mailbox != 0 && self.handled_events.contains(&it.event_id));
        is_handled && has_hip(memory)
    }

    fn look_at_words(&mut self, look: &Look) {
        let earlier = std::mem::take(&mut self.words);
        for (ring, queue) in &look.stalled {
            self.name_lone_kernels(look, queue);
            for slot in &queue.slots {
                let operation = values::operation(look.memory, ring, slot, &self.kernels);
                if let Some((word, ValueAction::Wait(_))) = operation
                    && let Some(value) = word.read(look.memory)
                {
                    let before = earlier.get(&word).and_then(|it| it.before(value));
                    self.words.insert(word, WordHistory { value, before });
                }
            }
        }
    }

    /// A stream operation is a kernel of one work-item, so no other needs a name here.
    fn name_lone_kernels(&mut self, look: &Look, queue: &Queue) {
        let mut unnamed = queue.clone();
        unnamed.slots.retain(|slot| {
            matches!(slot.packet, Packet::Dispatch { kernel_object, grid: [1, 1, 1] }
                if !self.kernels.contains_key(&kernel_object))
        });
        if unnamed.slots.is_empty() {
            return;
        }
        if self.kernels.len() > MAX_KERNELS {
            self.kernels.clear();
        }
        for kernel_object in unnamed.slots.iter().filter_map(|it| it.kernel_object()) {
            self.kernels.insert(kernel_object, Kernel::default());
        }
        let named = kernels::describe(look.target, look.memory, look.runtimes, &[unnamed], &[]);
        self.kernels.extend(named);
    }

    fn since(&self, subject: Subject, position: u64) -> Option<Instant> {
        let &(earlier, since) = self.timers.get(&subject)?;
        (earlier == position).then_some(since)
    }

    /// The number that a wait had at the last look.
    pub fn position(&self, subject: Subject) -> Option<u64> {
        self.timers.get(&subject).map(|&(position, _)| position)
    }

    /// For how long a wait has had the number that it has now.
    pub fn still_ms(&self, subject: Subject, position: u64) -> u64 {
        self.since(subject, position)
            .map_or(0, |since| milliseconds(since.elapsed()))
    }

    /// For how long a thread has been in the wait that it sleeps in now, if that is of a kind that is timed.
    pub fn waited_ms(&self, tid: u32, sleep: &Sleep, memory: &Memory) -> Option<u64> {
        Some(self.still_ms(Subject::Wait(tid), Self::position_of(sleep, memory)?))
    }

    /// Since when a thread has slept on just this event of the driver.
    pub fn asleep_on(&self, event: u32) -> Option<Instant> {
        self.lone_events.get(&event).copied()
    }

    /// What may be stuck, and since when. A nap is not, as it ends by itself.
    pub fn halts(&self) -> Vec<(Subject, Instant)> {
        let may_be_stuck = |subject: &Subject| match subject {
            Subject::Wait(tid) => self.sleeps.get(tid).is_some_and(|(it, _)| !it.is_nap()),
            _ => true,
        };
        let timers = self.timers.iter().filter(|(it, _)| may_be_stuck(it));
        timers.map(|(&it, &(_, since))| (it, since)).collect()
    }

    /// The threads that have slept or napped for `long`, in the runtime or on a lock that shows no owner, and since when.
    pub fn blocked_threads(
        &mut self,
        target: &ProcessHandle,
        memory: &Memory,
        long: Duration,
    ) -> Vec<(Subject, Instant)> {
        let earlier = std::mem::take(&mut self.long_sleeps);
        let mut blocked = Vec::new();
        for (&tid, (sleep, asleep)) in &self.sleeps {
            let halt = match self.timers.get(&Subject::Wait(tid)) {
                Some(&(_, since)) if sleep.is_nap() => (Subject::Wait(tid), since),
                Some(_) => continue,
                None => (Subject::Thread(tid), *asleep),
            };
            if halt.1.elapsed() < long {
                continue;
            }
            let known = earlier.get(&halt).copied();
            let is_blocked = known.unwrap_or_else(|| may_be_blocked(target, memory, sleep));
            self.long_sleeps.insert(halt, is_blocked);
            if is_blocked {
                blocked.push(halt);
            }
        }
        blocked
    }

    /// Those of the signals that were unset at the last look, and still are.
    pub fn unset_signals(&self, values: &BTreeMap<u64, i64>) -> Vec<UnsetSignal> {
        let unset = values.iter().filter_map(|(&handle, value)| {
            let since = self.since(Subject::Signal(handle), value.cast_unsigned())?;
            Some(UnsetSignal {
                handle,
                still_ms: milliseconds(since.elapsed()),
                is_awaited_by_hip: self.awaited_by_hip.contains(&handle),
                ..UnsetSignal::default()
            })
        });
        unset.collect()
    }

    pub fn last_change(&self, word: Word, holds: Option<u64>) -> Option<ValueChange> {
        let (from, when) = self.words.get(&word)?.before(holds?)?;
        Some(ValueChange {
            from,
            ago_ms: milliseconds(when.elapsed()),
        })
    }
}

impl WordHistory {
    /// What the word held before the value that it has now, and when it changed.
    fn before(&self, value: u64) -> Option<(u64, Instant)> {
        if value == self.value {
            self.before
        } else {
            Some((self.value, Instant::now()))
        }
    }
}

fn has_hip(memory: &Memory) -> bool {
    let mut names = memory.maps().iter().filter_map(file_name);
    names.any(|name| name.starts_with("libamdhip64"))
}
