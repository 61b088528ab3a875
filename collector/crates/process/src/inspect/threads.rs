//! Finds where each thread is, and what it waits for.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use anyhow::Result;
use gpu_trace_model::{
    evidence::{Frame, Layer, Thread, Wait},
    waits::Waits,
};

use super::{
    python,
    runner::{Runners, Snapshot},
    signals,
    sleep::{Sleep, Tids},
    stack::{Stack, Unwinder, query_of},
    waits::{
        WaitTracker, awaited_event,
        locks::{self, HeldLock},
    },
};
use crate::outside::{Memory, ProcessHandle};

/// How often a thread is given the chance to fall asleep, before it counts as running.
const SLEEP_TRIES: usize = 3;
/// A spinning thread is not always where its signal is at hand.
const RUNNER_TRIES: usize = 3;
/// Between its waits, a thread does our agent's work, and then has the agent's signals at hand.
const AGENT_TRIES: usize = 7;
/// How much of the innermost frames is searched for a signal.
const WAIT_FRAME_BYTES: u64 = 2 << 10;
/// A loop that polls is looked for in so many of the program's innermost frames.
const POLLING_FRAMES: usize = 3;

/// This inspector fills in the stack and the wait of each thread of one process.
pub struct ThreadInspector<'a> {
    pub target: &'a ProcessHandle,
    pub memory: &'a Memory,
    pub unwinder: Unwinder<'a>,
    pub tids: &'a Tids,
    /// The signals that packets in the rings name.
    pub known_signals: &'a BTreeSet<u64>,
    pub waits: &'a Waits,
    pub tracker: &'a WaitTracker,
    /// Something has stood still for the whole window, or a queue has moved in it.
    pub has_work: bool,
    /// Why running threads are left alone, if they are.
    pub no_pause: Option<&'static str>,
    pub window: Duration,
}

impl ThreadInspector<'_> {
    /// Returns what could not be seen.
    pub fn snapshot(&mut self, threads: &mut [Thread]) -> BTreeSet<String> {
        let mut not_seen = BTreeSet::new();
        let mut runners = Runners::new(self.target, self.memory);
        for thread in &mut *threads {
            if let Some(sleep) = self.sleep_of(thread.tid) {
                self.look_at_sleeper(thread, &sleep);
            } else if let Some(why) = self.no_pause {
                not_seen.insert(format!("the stacks of running threads ({why})"));
            } else if let Err(error) = self.look_at_runner(thread, &mut runners) {
                not_seen.insert(format!("the stack of a running thread ({error})"));
            }
            restore_caller(thread);
        }
        if self.unwinder.has_python()
            && let Err(error) = self.add_python(threads)
        {
            not_seen.insert(format!("Python frames ({error})"));
        }
        not_seen
    }

    /// The threads that were left alone although they have spun for long, as a sample shows them.
    pub fn sample_spinners(&mut self, threads: &[Thread]) -> Vec<Thread> {
        let mut runners = Runners::new(self.target, self.memory).without_stops();
        let mut spinners = Vec::new();
        for thread in threads {
            if thread.frames.is_empty() && Duration::from_millis(thread.busy_ms) > self.window / 2 {
                let mut spinner = thread.clone();
                if self.look_at_runner(&mut spinner, &mut runners).is_ok() {
                    restore_caller(&mut spinner);
                    spinners.push(spinner);
                }
            }
        }
        spinners
    }

    fn sleep_of(&self, tid: u32) -> Option<Sleep> {
        (0..SLEEP_TRIES).find_map(|earlier| {
            sleep(Duration::from_micros(200) * earlier as u32);
            Sleep::of(self.target, tid)
        })
    }

    fn look_at_sleeper(&mut self, thread: &mut Thread, sleep: &Sleep) {
        let stack = Stack::copy(self.memory, sleep.sp);
        let frames = self.unwinder.frames(sleep.registers(), &stack);
        let events = sleep.events(self.memory);
        thread.has_no_timeout = sleep.event_timeout(self.memory) > Some(self.window);
        let words = runtime_words(&frames, &stack);
        thread.wait = if !events.is_empty() {
            self.signal_with_event(&events, words)
        } else if sleep.is_nap() {
            match innermost(&frames) {
                // Without interrupts, older runtimes nap between looks at a signal.
                Some(Layer::Hsa) => self.polled(words),
                Some(Layer::Hip) => awaited_event(self.memory, &self.waits.events, &words)
                    .map(|address| Wait::Event { address }),
                _ => self.poll(&frames, sleep.pc, &stack),
            }
        } else if let Some(descriptor) = sleep.written_descriptor() {
            Some(Wait::Write {
                descriptor,
                sink: None,
            })
        } else {
            self.lock_or_join(sleep, &frames)
        };
        thread.waited_ms = self.tracker.waited_ms(thread.tid, sleep, self.memory);
        thread.frames = frames.into_iter().map(|(frame, _)| frame).collect();
    }

    fn lock_or_join(&self, sleep: &Sleep, frames: &[(Frame, u64)]) -> Option<Wait> {
        let futex = sleep.futex()?;
        let has_frame = |part: &str| {
            let mut names = frames.iter().filter_map(|(it, _)| it.function.as_deref());
            names.any(|name| name.starts_with(part))
        };
        // The locks of other libraries have layouts of their own, which can pass for glibc's.
        let (innermost, _) = frames.first()?;
        let is_glibcs = innermost.layer == Layer::System && innermost.name() != "syscall";
        if !is_glibcs {
            return None;
        }
        let is_in_condition = has_frame("pthread_cond_") || has_frame("sem_");
        match HeldLock::awaited_in(&futex, self.memory) {
            Some(lock) if lock.is_inferred && is_in_condition => None,
            Some(lock) => Some(lock.wait(self.memory, self.tids)),
            None => locks::joined(&futex, self.memory, self.tids),
        }
    }

    /// What a thread that naps or runs is asking the runtime about, if anything is outstanding that it could be.
    fn poll(&mut self, frames: &[(Frame, u64)], pc: u64, stack: &Stack) -> Option<Wait> {
        if !self.has_work && self.waits.events.is_empty() && self.waits.unset_signals.is_empty() {
            return None;
        }
        let mut calls = frames
            .iter()
            .filter(|(frame, _)| frame.layer.is_runtime())
            .filter_map(|(frame, _)| frame.function.as_deref());
        if let Some(call) = calls.next_back() {
            return query_of(call).map(|query| Wait::Poll { query });
        }
        let own = frames
            .iter()
            .enumerate()
            .filter(|(_, (frame, _))| frame.layer == Layer::Program);
        let query = own.take(POLLING_FRAMES).find_map(|(depth, (_, sp))| {
            let pc = match depth {
                0 => pc,
                _ => stack.word(sp.checked_sub(8)?)?.checked_sub(1)?,
            };
            self.unwinder.query_in_loop(pc)
        })?;
        Some(Wait::Poll { query })
    }

    /// Signals can share an event, so one that is on the stack is preferred.
    fn signal_with_event(&self, events: &[u32], words: Vec<u64>) -> Option<Wait> {
        let candidates = self
            .signals_in(words)
            .chain(self.known_signals.iter().copied());
        let with_event = candidates.filter_map(|handle| {
            let signal = signals::read(self.memory, handle)?;
            (signal.event_mailbox != 0 && events.contains(&signal.event_id))
                .then_some((handle, signal.value))
        });
        let (handle, _) = with_event.min_by_key(|&(_, value)| value <= 0)?;
        Some(Wait::Signal {
            handle,
            asleep: true,
        })
    }

    fn look_at_runner(&mut self, thread: &mut Thread, runners: &mut Runners) -> Result<()> {
        for attempt in 1..=RUNNER_TRIES + AGENT_TRIES {
            let (r, stack) = match runners.snapshot(thread.tid)? {
                Snapshot::Running(registers, stack) => (registers, stack),
                Snapshot::Asleep(sleep) => {
                    self.look_at_sleeper(thread, &sleep);
                    break;
                }
            };
            let frames = self.unwinder.frames(r.into(), &stack);
            let is_in_agent = innermost(&frames) == Some(Layer::Agent);
            let is_in_runtime = matches!(innermost(&frames), Some(Layer::Hip | Layer::Hsa));
            // Outside a wait, a register or a stack may hold any signal from long ago.
            let words = if is_in_runtime {
                [r.held(), runtime_words(&frames, &stack)].concat()
            } else {
                vec![]
            };
            // A question about a signal is no wait for it.
            thread.wait = self
                .poll(&frames, r.ip, &stack)
                .or_else(|| self.polled(words));
            thread.has_no_timeout = true;
            thread.frames = frames.into_iter().map(|(frame, _)| frame).collect();
            let is_last = attempt >= RUNNER_TRIES && !is_in_agent;
            // A uprobe runs an instruction in a page of its own, from which there is no way to the caller.
            let is_outside = thread.frames.len() > 1
                && !thread.frames.iter().any(|frame| frame.layer.is_runtime());
            if is_last || is_outside || thread.wait.is_some() {
                break;
            }
            sleep(Duration::from_millis(1));
        }
        // The runtime spins before each sleep. Only the sleep shows whether a timeout wakes the thread, or its signal.
        let is_between_sleeps = matches!(thread.wait, Some(Wait::Signal { asleep: false, .. }))
            && !thread.has_layer(Layer::Hip)
            && Duration::from_millis(thread.busy_ms) <= self.window / 2;
        if is_between_sleeps
            && let Some(sleep) = runners.next_sleep(thread.tid)
            && !sleep.events(self.memory).is_empty()
        {
            self.look_at_sleeper(thread, &sleep);
        }
        Ok(())
    }

    fn polled(&self, words: Vec<u64>) -> Option<Wait> {
        let is_unfired = |&handle: &u64| {
            signals::read(self.memory, handle).is_some_and(|signal| signal.value > 0)
        };
        self.signals_in(words)
            .find(is_unfired)
            .map(|handle| Wait::Signal {
                handle,
                asleep: false,
            })
    }

    fn signals_in(&self, words: Vec<u64>) -> impl Iterator<Item = u64> {
        words
            .into_iter()
            .filter_map(|word| signals::referred_to(self.memory, word, self.known_signals))
    }

    fn add_python(&self, threads: &mut [Thread]) -> Result<()> {
        let mut gil_owner = None;
        for python in python::threads(self.target.pid(), self.memory)? {
            let tid = self.tids.get(&python.inner_tid);
            let Some(thread) = threads.iter_mut().find(|thread| Some(&thread.tid) == tid) else {
                continue;
            };
            thread.python = python.frames;
            thread.holds_gil = python.owns_gil;
            gil_owner = gil_owner.or(python.owns_gil.then_some(thread.tid));
        }
        let Some(owner) = gil_owner else {
            return Ok(());
        };
        for thread in threads
            .iter_mut()
            .filter(|thread| thread.tid != owner && waits_for_gil(&thread.frames))
        {
            thread.wait = Some(Wait::Gil { owner });
        }
        Ok(())
    }
}

/// The function of a `std::thread` may end in a jump to the runtime. No frame of the program is then left, and the
/// thread would pass for one of the runtime's own. So the frame that started it stands for the program.
fn restore_caller(thread: &mut Thread) {
    let frames = &mut thread.frames;
    let Some(outermost) = frames.iter().rposition(|it| it.layer != Layer::System) else {
        return;
    };
    let entry = &frames[outermost];
    let is_programs_call = match entry.layer {
        Layer::Hip => (entry.function.as_deref()).is_some_and(|name| name.starts_with("hip")),
        // This runtime has a `std::thread` of its own, and its entry points have no names without a caller.
        Layer::Hsa => matches!(thread.wait, Some(Wait::Signal { .. })),
        _ => false,
    };
    if is_programs_call
        && let Some(starter) = frames.get_mut(outermost + 1)
        && starter.module.starts_with("libstdc++")
    {
        starter.layer = Layer::Program;
    }
}

fn innermost(frames: &[(Frame, u64)]) -> Option<Layer> {
    frames
        .iter()
        .map(|(frame, _)| frame.layer)
        .find(|&layer| layer != Layer::System)
}

/// The innermost part of a stack, up to where the program called the runtime.
fn runtime_words(frames: &[(Frame, u64)], stack: &Stack) -> Vec<u64> {
    let Some(&(_, sp)) = frames.first() else {
        return Vec::new();
    };
    let caller = frames
        .iter()
        .find(|(frame, _)| matches!(frame.layer, Layer::Program | Layer::Python));
    let end = caller
        .map_or(u64::MAX, |&(_, end)| end)
        .min(sp.saturating_add(WAIT_FRAME_BYTES));
    (sp..end)
        .step_by(8)
        .map_while(|address| stack.word(address))
        .collect()
}

/// The interpreter waits on a condition for nothing else. Python's own locks are semaphores.
fn waits_for_gil(frames: &[Frame]) -> bool {
    let system = frames
        .iter()
        .take_while(|frame| frame.layer == Layer::System)
        .count();
    let is_named = |frame: &Frame, start: &str| {
        frame
            .function
            .as_ref()
            .is_some_and(|name| name.starts_with(start))
    };
    let is_taking = |frame| {
        ["take_gil", "PyGILState_Ensure"]
            .iter()
            .any(|name| is_named(frame, name))
    };
    let mut python = frames[system..]
        .iter()
        .take_while(|frame| frame.layer == Layer::Python)
        .take(3)
        .peekable();
    let is_asleep = python.peek().is_some()
        && frames[..system]
            .iter()
            .any(|frame| is_named(frame, "pthread_cond_"));
    is_asleep || python.any(is_taking)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_jumped_into_the_runtime_is_the_programs() {
        let is_programs = |layer, function: Option<&str>, starter: &str, wait| {
            let entry = Frame {
                layer,
                function: function.map(String::from),
                ..Frame::default()
            };
            let starter = Frame {
                layer: Layer::System,
                module: starter.into(),
                ..Frame::default()
            };
            let mut thread = Thread {
                frames: vec![entry, starter],
                wait,
                ..Thread::default()
            };
            restore_caller(&mut thread);
            thread.has_layer(Layer::Program)
        };
        let call = Some("hipEventSynchronize");
        let wait = Some(Wait::Signal {
            handle: 64,
            asleep: true,
        });
        assert!(is_programs(Layer::Hip, call, "libstdc++.so.6", None));
        assert!(is_programs(Layer::Hsa, None, "libstdc++.so.6", wait));
        assert!(!is_programs(Layer::Hsa, None, "libstdc++.so.6", None));
        assert!(!is_programs(Layer::Hsa, None, "libc.so.6", wait));
    }
}
