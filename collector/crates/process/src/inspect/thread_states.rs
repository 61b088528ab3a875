//! Times how long each thread has slept, or run. It reads only files that need no lock of the process.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use gpu_trace_model::evidence::Thread;

use super::{sleep::Tids, waits::ThreadActivity};
use crate::select::cgroups;

const MAX_THREADS: usize = 8192;

/// These are the states of all the threads of one process, by their ids.
pub struct ThreadStates {
    pid: u32,
    pub states: BTreeMap<u32, ThreadState>,
}

/// A state says whether one thread runs or sleeps, and since when.
pub struct ThreadState {
    name: String,
    pub state: char,
    /// Its id in its own namespace, which is what locks hold.
    pub inner_tid: u32,
    tracer: u32,
    /// While this stays the same, a sleeping thread has not woken.
    pub switches: u64,
    /// Since when it has slept, or else has been found running at every tick.
    pub since: Instant,
}

impl ThreadState {
    fn read(pid: u32, tid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/task/{tid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"))
        };
        let last_number = |name| field(name)?.split_whitespace().last()?.parse::<u64>().ok();
        Some(Self {
            name: field("Name")?.into(),
            state: field("State")?.chars().next()?,
            inner_tid: last_number("NSpid").map_or(tid, |tid| tid as u32),
            tracer: last_number("TracerPid")? as u32,
            switches: last_number("voluntary_ctxt_switches")?
                + last_number("nonvoluntary_ctxt_switches")?,
            since: Instant::now(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.state == 'R'
    }
}

impl ThreadStates {
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            states: BTreeMap::new(),
        }
    }

    pub fn tick(&mut self) {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid))
            .into_iter()
            .flatten()
            .flatten();
        let tids = tasks.filter_map(|task| task.file_name().to_str()?.parse().ok());
        let states = tids.take(MAX_THREADS).filter_map(|tid| {
            let mut now = ThreadState::read(self.pid, tid)
                .filter(|thread_state| !matches!(thread_state.state, 'Z' | 'X'))?;
            let is_same = |old: &&ThreadState| {
                old.state == now.state && (now.is_running() || old.switches == now.switches)
            };
            now.since = self
                .states
                .get(&tid)
                .filter(is_same)
                .map_or(now.since, |old| old.since);
            Some((tid, now))
        });
        self.states = states.collect();
    }

    pub fn tids(&self) -> Tids {
        let states = self.states.iter();
        states.map(|(&tid, it)| (it.inner_tid, tid)).collect()
    }

    pub fn activity(&self) -> Vec<ThreadActivity> {
        let activity = |(&tid, state): (&u32, &ThreadState)| ThreadActivity {
            tid,
            is_running: state.is_running(),
            since: state.since,
        };
        self.states.iter().map(activity).collect()
    }

    pub fn threads(&self) -> Vec<Thread> {
        let thread = |(&tid, thread_state): (&u32, &ThreadState)| {
            let time = |counts: bool| {
                if counts {
                    milliseconds(thread_state.since.elapsed())
                } else {
                    0
                }
            };
            let still_ms = time(!thread_state.is_running());
            let busy_ms = time(thread_state.is_running());
            Thread {
                tid,
                name: thread_state.name.clone(),
                state: thread_state.state,
                still_ms,
                busy_ms,
                ..Thread::default()
            }
        };
        let mut threads = Vec::from_iter(self.states.iter().map(thread));
        // Ids wrap around, so a later thread can have a lower one than the main thread.
        threads.sort_by_key(|thread| thread.tid.wrapping_sub(self.pid));
        threads
    }

    /// What keeps the whole process from running.
    pub fn stopped_by(&self) -> Option<String> {
        let first = self.states.values().next()?;
        if self
            .states
            .values()
            .all(|thread_state| matches!(thread_state.state, 'T' | 't'))
        {
            return Some(if first.tracer == 0 {
                "a signal".into()
            } else {
                format!("a debugger, pid {}", first.tracer)
            });
        }
        cgroups(self.pid)
            .iter()
            .any(|cgroup| is_frozen(cgroup))
            .then(|| "the freezer of its cgroup".into())
    }
}

fn is_frozen(cgroup: &Path) -> bool {
    let files = [
        ("", "cgroup.events", "frozen 1"),
        ("/unified", "cgroup.events", "frozen 1"),
        ("/freezer", "freezer.state", "FROZEN"),
    ];
    files.iter().any(|(hierarchy, file, frozen)| {
        let path = format!("/sys/fs/cgroup{hierarchy}{}/{file}", cgroup.display());
        fs::read_to_string(path).is_ok_and(|text| text.lines().any(|line| line == *frozen))
    })
}

pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Where a thread is in the kernel. The whole stack is shown only to root.
pub fn kernel_stack(pid: u32, tid: u32) -> Vec<String> {
    let read =
        |file| fs::read_to_string(format!("/proc/{pid}/task/{tid}/{file}")).unwrap_or_default();
    let stack = read("stack");
    let functions: Vec<_> = stack
        .lines()
        .filter_map(|line| line.split([' ', '+']).nth(1))
        .map(String::from)
        .collect();
    if !functions.is_empty() {
        return functions;
    }
    Some(read("wchan"))
        .filter(|function| function.len() > 1)
        .into_iter()
        .collect()
}
