//! Tells the running threads that only spin or compute from those that are between system calls, or inside one. A stop
//! could cut a transfer of the latter short, or make a timeout begin anew.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use procfs::process::Task;

use super::ProcessHandle;

/// A thread must run for this many ticks of CPU time, which is at least 10 ms.
const TICKS: u64 = 2;
/// A thread that yields a crowded CPU gets next to no time, and is watched for this long instead.
const LONGEST_WATCH: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(5);

/// Spinners are the threads that have been running for a while without sleeping, reading or
/// writing.
pub struct Spinners(BTreeMap<u32, Calls>);

/// What the kernel counts of a thread's system calls.
#[derive(PartialEq)]
struct Calls {
    sleeps: Option<u64>,
    transfers: Option<u64>,
}

impl Calls {
    fn of(task: &Task) -> Self {
        let sleeps = task
            .status()
            .ok()
            .and_then(|status| status.voluntary_ctxt_switches);
        let transfers = task.io().ok().map(|io| io.syscr + io.syscw);
        Self { sleeps, transfers }
    }
}

impl Spinners {
    /// Watches the threads that are running now, for some 20 ms.
    pub fn find(target: &ProcessHandle) -> Self {
        let mut calls = BTreeMap::new();
        let mut watched = Vec::new();
        for task in target.process().tasks().into_iter().flatten().flatten() {
            if let Some(ticks) = ticks_if_running(&task) {
                calls.insert(task.tid.cast_unsigned(), Calls::of(&task));
                watched.push((task.tid, ticks));
            }
        }
        let deadline = Instant::now() + LONGEST_WATCH;
        while !watched.is_empty() && Instant::now() < deadline {
            thread::sleep(POLL);
            watched.retain(|&(tid, first)| {
                let ticks = target
                    .process()
                    .task_from_tid(tid)
                    .ok()
                    .and_then(|task| ticks_if_running(&task));
                ticks.is_some_and(|ticks| ticks < first + TICKS)
            });
        }
        Self(calls)
    }

    /// Whether the thread has done nothing but run, up to now. A stop counts as a sleep.
    pub fn include(&self, target: &ProcessHandle, tid: u32) -> bool {
        let task = target.process().task_from_tid(tid.cast_signed());
        task.is_ok_and(|task| self.0.get(&tid) == Some(&Calls::of(&task)))
    }
}

fn ticks_if_running(task: &Task) -> Option<u64> {
    let stat = task.stat().ok().filter(|stat| stat.state == 'R')?;
    Some(stat.utime + stat.stime)
}
