//! Finds the processes that the pid in one of the driver's events may mean.
//!
//! Older drivers give the pid on the host. Linux 7.2 gives the one in the process's own namespace, which other
//! containers use too. An event does not say which of the two it is.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use procfs::process::Process;

use super::folder::Folder;
use crate::outside::ProcessHandle;

/// Page faults come in their thousands, and no process starts to use a GPU in so short a time.
const ANSWERS_LAST: Duration = Duration::from_millis(100);

/// This holds the latest answers, by pid and GPU.
#[derive(Default)]
pub struct Claimants {
    answers: HashMap<(u32, u32), Vec<u32>>,
    since: Option<Instant>,
}

impl Claimants {
    /// The host's pids of the processes that may use the GPU, and have this pid on the host or in their container.
    pub fn of(&mut self, viewer: &ProcessHandle, pid: u32, gpu_id: u32) -> &[u32] {
        if self
            .since
            .is_none_or(|since| since.elapsed() >= ANSWERS_LAST)
        {
            self.answers.clear();
            self.since = Some(Instant::now());
        }
        self.answers.entry((pid, gpu_id)).or_insert_with(|| {
            Folder::all(viewer)
                .filter(|folder| folder.host_pid == pid || inner_pid(folder.host_pid) == Some(pid))
                .filter(|folder| folder.statistic(viewer, gpu_id, "evicted_ms").is_some())
                .map(|folder| folder.host_pid)
                .collect()
        })
    }
}

/// A process's pid in its own namespace.
pub fn inner_pid(pid: u32) -> Option<u32> {
    let status = Process::new(pid.try_into().ok()?).ok()?.status().ok()?;
    status.nspid?.last()?.cast_unsigned().into()
}
