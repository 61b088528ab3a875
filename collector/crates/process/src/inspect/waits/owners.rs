//! Finds the thread that an id in shared memory means.
//!
//! A lock holds its owner's id in the owner's own pid namespace, and the same id can be in use in several. So the owner
//! is the thread that has that id in its namespace, and whose process has the memory mapped.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt};

use gpu_trace_model::{
    evidence::{Thread, Wait},
    waits::{InterprocessEvent, Owner, SharedPlace},
};
use procfs::process::{Process, Status, all_processes};

use super::{locks::HeldLock, shared_place};
use crate::{
    inspect::{job, sleep::Sleep},
    outside::{Memory, ProcessHandle, has_driver_open},
};

/// The inode of the pid namespace from which all processes can be seen.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// This finds the owners of what one process waits for.
pub struct Owners<'a> {
    target: &'a ProcessHandle,
    memory: &'a Memory,
    /// The threads of other pid namespaces than ours, by their ids there. They are listed when first needed.
    nested: Option<HashMap<u32, Vec<Task>>>,
    gpu_users: Option<Vec<u32>>,
    /// The files that each process has mapped, or `None` for one whose mappings we may not read.
    mapped: HashMap<u32, Option<Vec<(u64, u64)>>>,
}

/// A task is a thread, by its ids in our namespace.
#[derive(Clone, Copy, PartialEq)]
struct Task {
    pid: u32,
    tid: u32,
}

impl<'a> Owners<'a> {
    pub fn new(target: &'a ProcessHandle, memory: &'a Memory) -> Self {
        Self {
            target,
            memory,
            nested: None,
            gpu_users: None,
            mapped: HashMap::new(),
        }
    }

    /// Names the owner of the shared lock that a thread waits for.
    pub fn resolve(&mut self, thread: &mut Thread) {
        let Some(Wait::SharedLock {
            address,
            owner: Owner::Unknown { id },
            timed,
        }) = thread.wait
        else {
            return;
        };
        let Some(place) = shared_place(self.memory, address) else {
            return;
        };
        let mut tasks = self.sharers_with_id(id, place);
        if tasks.len() > 1 {
            tasks.retain(|task| !waits_for_lock_at(*task, place));
        }
        thread.wait = Some(match self.owner_among(&tasks, id) {
            Owner::Thread { pid, tid } if pid == self.target.pid() => Wait::Lock {
                address,
                owner: Some(tid),
                timed,
            },
            Owner::Ended { .. } if self.sleeps_on_private_lock(thread.tid) => Wait::Lock {
                address,
                owner: None,
                timed,
            },
            owner => Wait::SharedLock {
                address,
                owner,
                timed,
            },
        });
    }

    /// A lock may lie in shared memory and yet be for one process. Its owner's id was then that of a thread, and no pid.
    fn sleeps_on_private_lock(&self, tid: u32) -> bool {
        let futex = Sleep::of(self.target, tid).and_then(|sleep| sleep.futex());
        futex.is_some_and(|it| it.is_private && shared_place(self.memory, it.address).is_some())
    }

    /// Names the process that made an event or, for the one that did, another that has the event open.
    pub fn resolve_peer(&mut self, event: &mut InterprocessEvent) {
        let Owner::Unknown { id } = event.peer else {
            return;
        };
        let own = self.target.pid();
        let creators = self.sharers_with_id(id, event.place);
        event.is_own = creators.iter().any(|task| task.pid == own);
        if !event.is_own {
            event.peer = self.owner_among(&creators, id);
            return;
        }
        // Processes in two containers can have one pid, so the other may be the creator after all.
        let others = creators.iter().map(|task| task.pid);
        let users = self.gpu_users.get_or_insert_with(gpu_users).clone();
        let mut others = others.chain(users).filter(|&pid| pid != own);
        event.peer = match others.find(|&pid| self.shares(pid, event.place) == Some(true)) {
            Some(pid) => Owner::Thread { pid, tid: pid },
            None => Owner::Ended {
                id: None,
                pid: None,
                may_be_hidden: true,
            },
        };
    }

    fn owner_among(&self, tasks: &[Task], id: u32) -> Owner {
        match *tasks {
            [Task { pid, tid }] => Owner::Thread { pid, tid },
            [] => {
                let status = self.target.process().status();
                let is_in_our_namespace = status.is_ok_and(|status| inner_id(&status).is_none());
                // What has the id now is not the owner, and must not be named for it.
                let status = Process::new(id.cast_signed()).and_then(|it| it.status());
                let is_in_use = status.is_ok_and(|it| !it.state.starts_with(['Z', 'X']));
                let namespace = fs::metadata("/proc/self/ns/pid").map(|file| file.ino());
                // With `hidepid`, other users' processes are hidden, and the first process is among them.
                let sees_all = namespace.is_ok_and(|inode| inode == FIRST_PID_NAMESPACE)
                    && fs::metadata("/proc/1/status").is_ok();
                Owner::Ended {
                    id: Some(id),
                    pid: (is_in_our_namespace && !is_in_use).then_some(id),
                    may_be_hidden: !sees_all,
                }
            }
            _ => Owner::Unknown { id },
        }
    }

    /// Those whose mappings cannot be read count only if no other does.
    fn sharers_with_id(&mut self, id: u32, place: SharedPlace) -> Vec<Task> {
        let nested = self.nested.get_or_insert_with(nested_tasks);
        let mut tasks = nested.get(&id).cloned().unwrap_or_default();
        let status = Process::new(id.cast_signed()).and_then(|process| process.status());
        if let Ok(status) = status
            && has_memory(&status)
            && inner_id(&status).is_none()
        {
            tasks.push(Task {
                pid: status.tgid.cast_unsigned(),
                tid: id,
            });
        }
        let mut certain = Vec::new();
        let mut possible = Vec::new();
        for task in tasks {
            match self.shares(task.pid, place) {
                Some(true) => certain.push(task),
                Some(false) => {}
                None => possible.push(task),
            }
        }
        if certain.is_empty() {
            possible
        } else {
            certain
        }
    }

    fn shares(&mut self, pid: u32, place: SharedPlace) -> Option<bool> {
        let files = self.mapped.entry(pid).or_insert_with(|| {
            let memory = ProcessHandle::open(pid).ok()?.memory().ok()?;
            Some(memory.maps().iter().map(job::identify).collect())
        });
        Some(files.as_ref()?.contains(&(place.device, place.inode)))
    }
}

/// A thread's id in its own pid namespace, if that is not ours.
fn inner_id(status: &Status) -> Option<u32> {
    match status.nspid.as_deref()? {
        [_, .., inner] => Some(inner.cast_unsigned()),
        _ => None,
    }
}

/// A thread that has ended has no memory, and neither has one of the kernel's.
fn has_memory(status: &Status) -> bool {
    status.vmsize.is_some()
}

fn gpu_users() -> Vec<u32> {
    let all = all_processes().into_iter().flatten().flatten();
    let users = all.filter(|process| has_driver_open(process).unwrap_or(false));
    users.map(|process| process.pid.cast_unsigned()).collect()
}

fn nested_tasks() -> HashMap<u32, Vec<Task>> {
    let mut tasks: HashMap<_, Vec<_>> = HashMap::new();
    for process in all_processes().into_iter().flatten().flatten() {
        if !process.status().is_ok_and(|it| inner_id(&it).is_some()) {
            continue;
        }
        for task in process.tasks().into_iter().flatten().flatten() {
            if let Ok(status) = task.status()
                && has_memory(&status)
                && let Some(id) = inner_id(&status)
            {
                tasks.entry(id).or_default().push(Task {
                    pid: task.pid.cast_unsigned(),
                    tid: task.tid.cast_unsigned(),
                });
            }
        }
    }
    tasks
}

fn waits_for_lock_at(task: Task, place: SharedPlace) -> bool {
    let awaited = || {
        let target = ProcessHandle::open(task.pid).ok()?;
        let memory = target.memory().ok()?;
        let futex = Sleep::of(&target, task.tid)?.futex()?;
        shared_place(&memory, HeldLock::awaited_in(&futex, &memory)?.address)
    };
    awaited() == Some(place)
}
