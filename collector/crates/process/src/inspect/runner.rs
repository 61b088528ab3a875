//! Gets the registers and stack of a running thread, which `/proc` does not show.
//!
//! It is sampled where the host allows that. Elsewhere it is stopped for a moment, but only if it just spins.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    sampler::{GeneralRegisters, Sampler},
    sleep::Sleep,
    stack::Stack,
};
use crate::outside::{Memory, ProcessHandle, Spinners, Stopped};

/// A sample comes only when the thread gets a CPU.
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a thread that must not be stopped has, to be found asleep.
const SLEEP_TIMEOUT: Duration = Duration::from_millis(20);
/// A stopped thread goes on after this long, even if reading its stack blocks.
const LONGEST_STOP: Duration = Duration::from_millis(5);
const POLL: Duration = Duration::from_micros(200);

/// A snapshot is the state in which a thread that was running has been caught.
pub enum Snapshot<'a> {
    Running(GeneralRegisters, Stack<'a>),
    /// It has fallen asleep since.
    Asleep(Sleep),
}

/// This takes snapshots of the running threads of one process.
pub struct Runners<'a> {
    target: &'a ProcessHandle,
    memory: &'a Memory,
    /// The spinning threads are looked for only once a thread cannot be sampled.
    spinners: Option<Spinners>,
    /// Its own stop has made this thread look like one that sleeps.
    last_stopped: Option<u32>,
    may_stop: bool,
}

impl<'a> Runners<'a> {
    pub fn new(target: &'a ProcessHandle, memory: &'a Memory) -> Self {
        Self {
            target,
            memory,
            spinners: None,
            last_stopped: None,
            may_stop: true,
        }
    }

    pub fn without_stops(self) -> Self {
        Self {
            may_stop: false,
            ..self
        }
    }

    pub fn snapshot(&mut self, tid: u32) -> Result<Snapshot<'a>> {
        let Ok(sampler) = Sampler::start(tid) else {
            ensure!(self.may_stop, "it may not be sampled here");
            return self.snapshot_by_stop(tid);
        };
        let attempt = || match sampler.sample() {
            Some(sample) => {
                let stack = Stack::with_copy(self.memory, sample.registers.sp, sample.stack);
                Some(Snapshot::Running(sample.registers, stack))
            }
            None => self.asleep(tid),
        };
        poll(SAMPLE_TIMEOUT, attempt).context("it got no CPU, or stayed in the kernel")
    }

    fn snapshot_by_stop(&mut self, tid: u32) -> Result<Snapshot<'a>> {
        let spinners = self
            .spinners
            .get_or_insert_with(|| Spinners::find(self.target));
        if self.last_stopped != Some(tid) && !spinners.include(self.target, tid) {
            return self
                .next_sleep(tid)
                .map(Snapshot::Asleep)
                .context("a stop could disturb its system calls, and it may not be sampled here");
        }
        if let Some(asleep) = self.asleep(tid) {
            return Ok(asleep);
        }
        let thread = Stopped::new(tid, LONGEST_STOP)?;
        self.last_stopped = Some(tid);
        Ok(Snapshot::Running(
            thread.registers.into(),
            Stack::copy(self.memory, thread.registers.rsp),
        ))
    }

    /// Gives the thread a moment to fall asleep.
    pub fn next_sleep(&self, tid: u32) -> Option<Sleep> {
        poll(SLEEP_TIMEOUT, || Sleep::of(self.target, tid))
    }

    fn asleep(&self, tid: u32) -> Option<Snapshot<'a>> {
        Sleep::of(self.target, tid).map(Snapshot::Asleep)
    }
}

fn poll<T>(limit: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        thread::sleep(POLL);
        let found = attempt();
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
    }
}
