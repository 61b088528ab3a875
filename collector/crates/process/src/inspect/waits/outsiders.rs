//! Takes one look at the other processes that a process waits for, which need not be among those that are inspected.
//!
//! Only the threads that are waited for are read, and none that runs is sampled or stopped.

use std::{collections::BTreeSet, time::Duration};

use gpu_trace_model::{
    evidence::{Process, Thread, Wait},
    waits::{Owner, Sink},
};

use super::{WaitTracker, owners::Owners};
use crate::{
    inspect::{stack::Unwinder, thread_states::ThreadStates, threads::ThreadInspector},
    outside::ProcessHandle,
    select::container_of,
};

/// A chain of locks is followed through at most this many threads of other processes.
const MAX_THREADS: usize = 16;

pub fn awaited_by(process: &Process) -> Vec<Process> {
    let mut outsiders = Vec::new();
    let mut pending = Vec::new();
    for thread in &process.threads {
        match thread.wait {
            Some(Wait::SharedLock {
                owner: Owner::Thread { pid, tid },
                ..
            }) => pending.push((pid, Some(tid))),
            Some(Wait::Write {
                sink: Some(Sink::Pipe { reader: Some(pid) }),
                ..
            }) => pending.push((pid, None)),
            _ => {}
        }
    }
    for event in &process.waits.events {
        if let Owner::Thread { pid, .. } = event.peer {
            pending.push((pid, None));
        }
    }
    let mut seen = BTreeSet::new();
    while let Some((pid, tid)) = pending.pop() {
        if pid == process.pid || seen.len() == MAX_THREADS || !seen.insert((pid, tid)) {
            continue;
        }
        let mut states = ThreadStates::new(pid);
        states.tick();
        let position = outsiders.iter().position(|it: &Process| it.pid == pid);
        let position = position.unwrap_or_else(|| {
            outsiders.push(outline(pid, &states));
            outsiders.len() - 1
        });
        let Some(mut thread) = states.threads().into_iter().find(|it| Some(it.tid) == tid) else {
            continue;
        };
        if look_at(pid, &states, &mut thread).is_none() {
            outsiders[position].unreadable = Some("its memory could not be read".into());
        }
        match thread.wait {
            Some(Wait::SharedLock {
                owner: Owner::Thread { pid, tid },
                ..
            }) => pending.push((pid, Some(tid))),
            Some(Wait::Lock {
                owner: Some(tid), ..
            }) => pending.push((pid, Some(tid))),
            Some(Wait::Join { tid, .. }) => pending.push((pid, Some(tid))),
            _ => {}
        }
        outsiders[position].threads.push(thread);
    }
    outsiders
}

fn outline(pid: u32, states: &ThreadStates) -> Process {
    let info = ProcessHandle::open(pid).and_then(|target| target.info());
    Process {
        pid,
        container: container_of(pid),
        command: info.map(|info| info.command).unwrap_or_default(),
        stopped: states.stopped_by(),
        ..Process::default()
    }
}

fn look_at(pid: u32, states: &ThreadStates, thread: &mut Thread) -> Option<()> {
    let target = ProcessHandle::open(pid).ok()?;
    let memory = target.memory().ok()?;
    let mut inspector = ThreadInspector {
        target: &target,
        memory: &memory,
        unwinder: Unwinder::new(&target, &memory),
        tids: &states.tids(),
        known_signals: &BTreeSet::new(),
        waits: &Default::default(),
        tracker: &WaitTracker::default(),
        has_work: false,
        window: Duration::MAX,
        no_pause: Some("it is not inspected"),
    };
    inspector.snapshot(std::slice::from_mut(thread));
    Owners::new(&target, &memory).resolve(thread);
    Some(())
}
