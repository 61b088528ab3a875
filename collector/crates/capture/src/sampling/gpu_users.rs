//! Who has queues on a physical GPU, as the driver lists them.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read},
    path::Path,
};

use gpu_trace_common::lease::device_at;
use gpu_trace_process::{
    life::{Life, life_of},
    outside::ProcessHandle,
    select::DRIVER_PROCESSES,
};
use procfs::process::Process;

const MAX_ENTRIES: usize = 4096;

/// The pids on the host of the processes that use a GPU. A container may have a view of its own, or
/// none.
pub fn users(viewer: &ProcessHandle, device: u64) -> BTreeSet<u32> {
    let partitions: Vec<_> = viewer
        .gpus()
        .into_iter()
        .filter(|gpu| device_at(gpu.address) == device)
        .collect();
    let numbers_in = |folder: String| {
        let entries = fs::read_dir(format!("/proc/{}/root{folder}", viewer.pid()))
            .or_else(|_| fs::read_dir(folder));
        let entries = entries.into_iter().flatten().flatten().take(MAX_ENTRIES);
        entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
    };
    let gpu_of = |pid, queue| {
        let path = format!("{DRIVER_PROCESSES}/{pid}/queues/{queue}/gpuid");
        let file = viewer
            .open_file(Path::new(&path))
            .or_else(|_| fs::File::open(&path))
            .ok()?;
        io::read_to_string(file.take(64))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    };
    let is_user = |&pid: &u32| {
        let mut used = numbers_in(format!("{DRIVER_PROCESSES}/{pid}/queues"))
            .filter_map(|queue| gpu_of(pid, queue));
        used.any(|id| partitions.iter().any(|gpu| gpu.gpu_id == id))
    };
    numbers_in(DRIVER_PROCESSES.into())
        .filter(is_user)
        .collect()
}

/// The driver lets go of a process a moment after its end.
pub fn is_alive(pid: u32) -> bool {
    Process::new(pid as i32).is_ok_and(|process| life_of(&process) != Life::Over)
}
