//! The driver's own evidence about a process.

pub mod claimants;
pub mod folder;
mod log;
mod log_clock;
mod log_line;
mod occupancy;
mod smi;
pub mod smi_line;

use std::{cmp::Reverse, collections::BTreeSet, thread, time::Duration};

use gpu_trace_model::evidence::{Driver, DriverEventKind};

use self::{
    folder::Folder,
    occupancy::{Occupancy, Reading},
};
use crate::outside::{Memory, ProcessHandle, topology::Gpu};

/// Processes on an oversubscribed GPU take turns of a few milliseconds.
const READING_PERIOD: Duration = Duration::from_millis(7);
/// A process that ends this soon after a fault or a reset is taken to have died of it. It may write a core dump first.
const CRASH_TAKES_MS: u64 = 60_000;

/// This is the source of what the driver says about one process: its files in sysfs, its events and
/// its log.
pub struct DriverState {
    folder: Option<Folder>,
    /// The GPUs that we may know of. A device cgroup can hide from us some that the process uses.
    gpus: Vec<Gpu>,
    listener: smi::Listener,
    /// How many queues it had at the last poll.
    queues: usize,
    /// Since when it can have used a GPU, and which ones it has. Neither can be read once it has ended.
    first_use: Duration,
    used: BTreeSet<u32>,
}

impl DriverState {
    pub fn new(target: &ProcessHandle) -> Self {
        Self {
            folder: None,
            gpus: target.gpus(),
            listener: smi::Listener::default(),
            queues: 0,
            first_use: log::first_use(target).unwrap_or(Duration::MAX),
            used: BTreeSet::new(),
        }
    }

    /// Looks for the process's folder, by the bytes of its compute queues' rings, unless that has been found.
    pub fn locate(&mut self, target: &ProcessHandle, memory: &Memory, rings: Vec<u64>) {
        self.folder = self.folder.or_else(|| Folder::of(target, memory, rings));
    }

    /// Takes the driver's events. Listening takes a GPU process of our own, so it lasts only while the target has
    /// queues. A monitoring tool, which has none, then does not keep that process alive.
    pub fn listen(&mut self, target: &ProcessHandle, queues: usize) {
        if queues > std::mem::replace(&mut self.queues, queues) {
            self.first_use = log::first_use(target).unwrap_or(self.first_use);
            self.used.extend(self.gpu_ids(target));
        }
        self.listener
            .drain(target, self.folder.map(|folder| folder.host_pid));
        if queues > 0 && !self.gpus.is_empty() {
            let gpu_ids: Vec<_> = self.gpus.iter().map(|gpu| gpu.gpu_id).collect();
            self.listener.start(target, &gpu_ids);
        } else {
            self.listener.stop();
        }
    }

    pub fn note_use(&mut self, gpu_id: u32) {
        self.used.insert(gpu_id);
    }

    /// The GPUs on which it has queues.
    fn gpu_ids(&self, target: &ProcessHandle) -> BTreeSet<u32> {
        self.folder
            .map(|folder| folder.gpu_ids(target))
            .unwrap_or_default()
    }

    /// The place in the node of the GPU that has the queue with this id.
    pub fn gpu_of_queue(&self, target: &ProcessHandle, queue: u64) -> Option<u32> {
        let id = self
            .folder?
            .number(target, &format!("queues/{queue}/gpuid"))?;
        let gpu = self.gpus.iter().find(|gpu| id == u64::from(gpu.gpu_id))?;
        Some(gpu.info.index)
    }

    /// Whether one reading finds a wave of the process.
    pub fn shows_waves(&self, target: &ProcessHandle) -> bool {
        let mut gpu_ids = self.gpu_ids(target).into_iter();
        gpu_ids.any(|gpu_id| self.read_occupancy(target, gpu_id).has_waves())
    }

    /// This can block for as long as the GPU's scheduler hangs.
    pub fn occupancy(&self, target: &ProcessHandle) -> Occupancy {
        let readings = occupancy::read_until_waves(
            &self.gpu_ids(target),
            |gpu_id| self.read_occupancy(target, gpu_id),
            || thread::sleep(READING_PERIOD),
        );
        let with_waves = (self.gpus.iter())
            .filter(|gpu| readings.get(&gpu.gpu_id).is_some_and(Reading::has_waves));
        Occupancy {
            gpus_with_waves: with_waves.map(|gpu| gpu.info.index).collect(),
            units: occupancy::total(readings.into_values()),
        }
    }

    fn read_occupancy(&self, target: &ProcessHandle, gpu_id: u32) -> Reading {
        Reading {
            units: (self.folder).and_then(|it| it.statistic(target, gpu_id, "cu_occupancy")),
            is_whole: (self.gpus.iter())
                .any(|gpu| gpu.gpu_id == gpu_id && occupancy::is_whole(gpu)),
        }
    }

    /// Returns the driver's evidence, but for the occupancy, and what could not be seen.
    pub fn read(&self, target: &ProcessHandle, memory: &Memory) -> (Driver, Vec<String>) {
        let gpu_ids = self.gpu_ids(target);
        let used = self.among(&gpu_ids);
        let maybe_used = if gpu_ids.is_empty() {
            self.gpus.iter().collect()
        } else {
            used.clone()
        };
        let (reports, not_seen) = self.reports(target, memory, &maybe_used);
        let evicted_ms = gpu_ids
            .iter()
            .map(|&gpu_id| self.folder?.statistic(target, gpu_id, "evicted_ms"))
            .reduce(|sum, next| Some(sum?.saturating_add(next?)))
            .flatten();
        let driver = Driver {
            gpus: used.iter().map(|gpu| gpu.info.index).collect(),
            evicted_ms,
            ..reports
        };
        (driver, not_seen)
    }

    /// Whether the log shows that a GPU has not answered: any that the process can see, also one that it does not use.
    pub fn reports_trouble(&self, target: &ProcessHandle, memory: &Memory) -> bool {
        let (reports, _) = self.reports(target, memory, &Vec::from_iter(&self.gpus));
        (reports.events.iter()).any(|event| event.kind.is_wedge_sign())
    }

    /// The evidence about a process that has ended, if the driver has just reported what can end one.
    pub fn read_crash(&mut self, target: &ProcessHandle, memory: &Memory) -> Option<Driver> {
        self.listen(target, 0);
        let used = self.among(&self.used);
        let (reports, _) = self.reports(target, memory, &used);
        let mut recent = reports
            .events
            .iter()
            .filter(|event| event.ago_ms < CRASH_TAKES_MS);
        let has_crashed =
            recent.any(|event| event.kind.is_fatal() || event.kind == DriverEventKind::WaveError);
        has_crashed.then(|| Driver {
            gpus: used.iter().map(|gpu| gpu.info.index).collect(),
            ..reports
        })
    }

    fn among(&self, gpu_ids: &BTreeSet<u32>) -> Vec<&Gpu> {
        self.gpus
            .iter()
            .filter(|gpu| gpu_ids.contains(&gpu.gpu_id))
            .collect()
    }

    /// What the log and the stream of events say of the process and of these GPUs.
    fn reports(
        &self,
        target: &ProcessHandle,
        memory: &Memory,
        gpus: &[&Gpu],
    ) -> (Driver, Vec<String>) {
        let mut not_seen = Vec::new();
        let mut events = log::events(target, memory, self.folder, gpus, self.first_use)
            .unwrap_or_else(|_| {
                not_seen.push("the kernel log (needs root)".into());
                Vec::new()
            });
        let fault_page = log::fault_page(&events);
        let ids: Vec<_> = gpus.iter().map(|gpu| gpu.gpu_id).collect();
        events.extend(self.listener.events(&ids));
        events.sort_by_key(|event| Reverse(event.ago_ms));
        let driver = Driver {
            events,
            fault_page,
            ..Driver::default()
        };
        (driver, not_seen)
    }
}
