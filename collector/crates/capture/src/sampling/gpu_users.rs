//! Who has queues on a physical GPU, as the driver lists them.

use std::collections::BTreeSet;

use gpu_trace_common::lease::device_at;
use gpu_trace_process::{
    inspect::driver::folder::Folder,
    life::{Life, life_of},
    outside::ProcessHandle,
};
use procfs::process::Process;

/// The pids on the host of the processes that use a GPU.
pub fn users(viewer: &ProcessHandle, device: u64) -> BTreeSet<u32> {
    let partitions: BTreeSet<_> = viewer
        .gpus()
        .into_iter()
        .filter(|gpu| device_at(gpu.address) == device)
        .map(|gpu| gpu.gpu_id)
        .collect();
    Folder::all(viewer)
        .filter(|folder| !folder.gpu_ids(viewer).is_disjoint(&partitions))
        .map(|folder| folder.host_pid)
        .collect()
}

/// The driver lets go of a process a moment after its end.
pub fn is_alive(pid: u32) -> bool {
    Process::new(pid as i32).is_ok_and(|process| life_of(&process) != Life::Over)
}
