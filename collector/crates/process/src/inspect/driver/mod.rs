//! The driver's own evidence about a process.

mod log;
pub mod smi;
pub mod smi_line;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use gpu_trace_model::evidence::Driver;

use crate::{
    outside::{Memory, ProcessHandle, topology::Gpu},
    select::DRIVER_PROCESSES,
};

const MAX_QUEUES: usize = 4096;

/// This is the source of what the driver says about one process: its files in sysfs, its events and
/// its log.
pub struct DriverState {
    /// The process's folder in sysfs.
    folder: PathBuf,
    gpus: Vec<Gpu>,
    listener: Option<smi::Listener>,
}

impl DriverState {
    pub fn new(target: &ProcessHandle, listens: bool) -> Self {
        let pid = target.pid();
        let gpus = target.gpus();
        let listener =
            listens.then(|| smi::Listener::start(pid, gpus.iter().map(|gpu| gpu.gpu_id).collect()));
        Self {
            folder: Path::new(DRIVER_PROCESSES).join(pid.to_string()),
            gpus,
            listener,
        }
    }

    pub fn listen(&mut self) {
        if let Some(listener) = &mut self.listener {
            listener.drain();
        }
    }

    /// Reads a number from the process's folder in sysfs. A container may have a view of its own,
    /// or none.
    fn number(&self, target: &ProcessHandle, name: &str) -> Option<u64> {
        let path = self.folder.join(name);
        let file = target
            .open_system_file(&path)
            .or_else(|_| File::open(&path))
            .ok()?;
        io::read_to_string(file.take(64)).ok()?.trim().parse().ok()
    }

    /// The GPUs on which it has queues.
    fn used(&self, target: &ProcessHandle) -> Vec<&Gpu> {
        let inside = format!(
            "/proc/{}/root{}/queues",
            target.pid(),
            self.folder.display()
        );
        let queues = fs::read_dir(inside).or_else(|_| fs::read_dir(self.folder.join("queues")));
        let gpu_of = |queue: fs::DirEntry| {
            self.number(
                target,
                &format!("queues/{}/gpuid", queue.file_name().display()),
            )
        };
        let ids: BTreeSet<_> = queues
            .into_iter()
            .flatten()
            .flatten()
            .take(MAX_QUEUES)
            .filter_map(gpu_of)
            .collect();
        self.gpus
            .iter()
            .filter(|gpu| ids.contains(&gpu.gpu_id.into()))
            .collect()
    }

    /// The place in the node of the GPU that has the queue with this id.
    pub fn gpu_of_queue(&self, target: &ProcessHandle, queue: u64) -> Option<u32> {
        let id = self.number(target, &format!("queues/{queue}/gpuid"))?;
        let gpu = self.gpus.iter().find(|gpu| id == u64::from(gpu.gpu_id))?;
        Some(gpu.info.index)
    }

    /// The sum of a number over the GPUs, which is unknown unless each of them has it.
    fn total(&self, target: &ProcessHandle, gpus: &[&Gpu], name: &str) -> Option<u64> {
        let each = gpus
            .iter()
            .map(|gpu| self.number(target, &format!("stats_{}/{name}", gpu.gpu_id)));
        each.reduce(|sum, next| Some(sum?.saturating_add(next?)))?
    }

    pub fn occupancy(&self, target: &ProcessHandle) -> Option<u64> {
        self.total(target, &self.used(target), "cu_occupancy")
    }

    /// Returns the driver's evidence, and what could not be seen.
    pub fn read(&self, target: &ProcessHandle, memory: &Memory) -> (Driver, Vec<String>) {
        let used = self.used(target);
        let occupancy = self.total(target, &used, "cu_occupancy");
        let evicted_ms = self.total(target, &used, "evicted_ms");
        let maybe_used = if used.is_empty() {
            self.gpus.iter().collect()
        } else {
            used.clone()
        };
        let events = log::events(target, memory, &maybe_used);
        let not_seen = [
            occupancy
                .is_none()
                .then(|| "the driver's occupancy count".into()),
            events
                .is_err()
                .then(|| "the kernel log (needs root)".into()),
        ];
        let gpus = used.iter().map(|gpu| gpu.info.index).collect();
        let ids: Vec<_> = maybe_used.iter().map(|gpu| gpu.gpu_id).collect();
        let mut events = events.unwrap_or_default();
        events.extend(
            self.listener
                .iter()
                .flat_map(|listener| listener.events(&ids)),
        );
        events.sort_by_key(|event| std::cmp::Reverse(event.ago_ms));
        (
            Driver {
                gpus,
                occupancy,
                evicted_ms,
                events,
            },
            not_seen.into_iter().flatten().collect(),
        )
    }
}
