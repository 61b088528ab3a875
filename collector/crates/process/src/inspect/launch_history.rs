//! A process's memory goes with it. So its place in its job, and its last launches, are noted while it lives.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use gpu_trace_model::evidence::{Departed, Job, Queue, Slot};

use super::{compute::Ring, job, kernels, stack::Unwinder};
use crate::outside::{Memory, ProcessHandle, Runtime, thread_cpu_time};

pub const LAST_LAUNCHES: usize = 16;
const MAX_NAMES: usize = 1024;
/// Naming a kernel reads its code object's symbols. That may take this much at once, and one part in so many of the time.
const MAX_CREDIT: Duration = Duration::from_millis(100);
const CREDIT_SHARE: u32 = 5000;

/// The history holds a process's command, job and last launches, for use after it has ended.
#[derive(Default)]
pub struct LaunchHistory {
    /// Its command, and its job.
    identity: Option<(String, Job)>,
    /// The write index of each queue, as last seen.
    noted: BTreeMap<u64, u64>,
    /// Oldest first, each with its queue's id.
    launches: VecDeque<(u64, Slot)>,
    /// The kernels' names, by `kernel_object`.
    names: BTreeMap<u64, Option<String>>,
    /// When the time that naming has taken will have been earned.
    paid_off: Option<Instant>,
}

impl LaunchHistory {
    pub fn update<'a>(
        &mut self,
        target: &ProcessHandle,
        memory: &Memory,
        runtimes: &[Runtime],
        rings: impl Iterator<Item = &'a Ring>,
    ) {
        let before = std::mem::take(&mut self.noted);
        for ring in rings {
            let from = before.get(&ring.address).copied().unwrap_or(0);
            let Some((write_index, slots)) = ring.written_since(memory, from, LAST_LAUNCHES as u64)
            else {
                continue;
            };
            self.noted.insert(ring.address, write_index);
            let launches = slots
                .into_iter()
                .filter(|slot| slot.kernel_object().is_some());
            self.launches.extend(launches.map(|slot| (ring.id(), slot)));
            self.launches
                .drain(..self.launches.len().saturating_sub(LAST_LAUNCHES));
        }
        let is_new = |slot: &&Slot| {
            slot.kernel_object()
                .is_some_and(|object| !self.names.contains_key(&object))
        };
        let unnamed: Vec<_> = self
            .launches
            .iter()
            .map(|(_, slot)| slot)
            .filter(is_new)
            .cloned()
            .collect();
        let paid_off = self.paid_off.unwrap_or(Instant::now()).max(Instant::now());
        if (self.identity.is_none() || !unnamed.is_empty())
            && paid_off < Instant::now() + MAX_CREDIT * CREDIT_SHARE
        {
            let start = thread_cpu_time();
            self.look_up(target, runtimes, unnamed);
            self.paid_off = Some(paid_off + (thread_cpu_time() - start) * CREDIT_SHARE);
        }
    }

    fn look_up(
        &mut self,
        target: &ProcessHandle,
        runtimes: &[Runtime],
        slots: Vec<Slot>,
    ) -> Option<()> {
        let memory = target.memory().ok()?;
        let objects: Vec<_> = slots.iter().filter_map(Slot::kernel_object).collect();
        // A worker may set its rank late, though hardly after its first launch.
        let identity = self.names.is_empty().then(|| {
            let job = job::describe(target, &memory, &mut Unwinder::new(target, &memory));
            Some((target.info().ok()?.command, job))
        });
        let queue = Queue {
            slots,
            read_index: u64::MAX,
            ..Queue::default()
        };
        let kernels = kernels::describe(target, &memory, runtimes, &[queue], &[]);
        // What is read of a dying process is empty, and must not replace what is known.
        target
            .process()
            .statm()
            .ok()
            .filter(|statm| statm.size > 0)?;
        self.identity = identity.flatten().or(self.identity.take());
        if self.names.len() >= MAX_NAMES {
            self.names.retain(|&object, _| {
                self.launches
                    .iter()
                    .any(|(_, slot)| slot.kernel_object() == Some(object))
            });
        }
        self.names.extend(
            objects
                .iter()
                .map(|object| (*object, kernels.get(object).map(|it| it.name.clone()))),
        );
        Some(())
    }

    pub fn departed(&self, pid: u32) -> Departed {
        let (command, job) = self.identity.clone().unwrap_or_default();
        let name = |slot: &Slot| self.names.get(&slot.kernel_object()?)?.as_deref();
        let launches = self
            .launches
            .iter()
            .map(|(queue, slot)| launch_text(name(slot), *queue, slot.index));
        Departed {
            pid,
            command,
            job,
            launches: launches.collect(),
            ..Departed::default()
        }
    }
}

pub fn launch_text(kernel: Option<&str>, queue: u64, index: u64) -> String {
    format!(
        "packet {index} of queue {queue}: {}",
        kernel.unwrap_or("(unnamed kernel)")
    )
}
