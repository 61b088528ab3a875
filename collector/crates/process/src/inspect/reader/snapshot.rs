//! Takes a snapshot of one process, in stages.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use gpu_trace_model::evidence::{Layer, Process, Queue, Thread, Wait};
use procfs::process::StatFlags;

use super::Reader;
use crate::{
    inspect::{
        agent,
        compute::Ring,
        job, kernels, python_packages, queue_id, signals,
        sleep::Tids,
        stack::{Unwinder, add_source_lines},
        thread_states::milliseconds,
        threads::ThreadInspector,
        waits::{WaitInspector, note_polled_signals, note_rewritten_signals},
    },
    outside::has_driver_open,
};

/// For this long, an address space of the same size is taken to have the same queues.
const SEARCH_LASTS: Duration = Duration::from_secs(10);
const NO_OCCUPANCY: &str = "the driver's occupancy count";

/// A request says how a snapshot is to be taken.
#[derive(Clone)]
pub struct SnapshotRequest {
    pub may_pause: bool,
    pub window: Duration,
    /// All the processes that are being looked at.
    pub pids: Vec<u32>,
}

impl Reader {
    /// Completes `process`, which has its threads. Each stage is passed to `keep`, as the next may never end.
    pub fn snapshot(
        &mut self,
        mut process: Process,
        tids: &Tids,
        snapshot: &SnapshotRequest,
        keep: impl Fn(&Process),
    ) -> Result<()> {
        if self.searched.when.elapsed() < SEARCH_LASTS && !self.may_have_unknown_queues() {
            self.memory = self.target.memory()?;
        } else {
            self.search()?;
        }
        let uses_gpu = self.memory.maps_the_driver();
        ensure!(
            !uses_gpu || !self.runtimes.is_empty(),
            "it drives the GPU without the HSA runtime"
        );
        process.lacks_runtime = self.runtimes.is_empty();
        process.command = self.target.info()?.command;
        self.locate_in_driver();
        (process.driver, process.not_seen) = self.driver.read(&self.target, &self.memory);
        process.not_seen.push(NO_OCCUPANCY.into());
        self.read_queues(&mut process);
        let known_signals: BTreeSet<_> = process.signals.keys().copied().collect();

        let mut unwinder = Unwinder::new(&self.target, &self.memory);
        process.job = job::describe(&self.target, &self.memory, &mut unwinder);
        self.name_kernels(&mut process);
        self.wait_inspector(snapshot.window)
            .add_gpu_waits(&mut process);
        keep(&Process {
            not_seen: [
                &process.not_seen[..],
                &["stacks (no answer in time)".into()],
            ]
            .concat(),
            ..process.clone()
        });

        let is_stalled = [self.stalls(), self.halts()]
            .concat()
            .iter()
            .any(|(_, since)| since.elapsed() >= snapshot.window);
        let has_moved = self
            .progress()
            .any(|(_, progress)| progress.since.elapsed() < snapshot.window);
        let is_moving = has_moved && !is_stalled;
        let no_pause = (!snapshot.may_pause)
            .then_some("pausing is forbidden")
            .or(is_moving.then_some("the process is moving"));
        let target = &self.target;
        let memory = &self.memory;
        let mut thread_inspector = ThreadInspector {
            target,
            memory,
            unwinder,
            tids,
            known_signals: &known_signals,
            waits: &process.waits,
            tracker: &self.waits,
            has_work: is_stalled || has_moved,
            no_pause,
            window: snapshot.window,
        };
        process
            .not_seen
            .extend(thread_inspector.snapshot(&mut process.threads));
        let mut spinners = Vec::new();
        if is_moving && snapshot.may_pause {
            spinners = thread_inspector.sample_spinners(&process.threads);
        }
        for thread in &process.threads {
            if let Some(Wait::Signal { handle, .. }) = thread.wait
                && let Some(signal) = signals::read(memory, handle)
            {
                process.signals.insert(handle, signal.value);
            }
        }
        if no_pause.is_none() && self.stalls().is_empty() {
            note_rewritten_signals(&mut process, memory, snapshot.window);
        }
        process.forked = self.is_forked(&process);
        self.time_queues(&mut process);
        keep(&process);

        let rings = self.rings();
        process.rccl = self.rccl.describe(&self.memory, &rings, &process);
        keep(&process);

        self.wait_inspector(snapshot.window)
            .add_host_waits(&mut process);
        keep(&process);

        if process.job.rank.is_some() || !process.job.shared_memory.is_empty() {
            process.siblings = job::siblings(&self.target, &snapshot.pids);
            keep(&process);
        }

        // This comes late, as it waits for the GPU's scheduler, which a queue that will not stop holds for seconds.
        let occupancy = self.driver.occupancy(&self.target);
        process.driver.occupancy = occupancy.units;
        if process.driver.occupancy.is_some() {
            process.not_seen.retain(|what| what != NO_OCCUPANCY);
        }
        if process.driver.gpus.len() > 1 {
            process.driver.gpus_with_waves = occupancy.gpus_with_waves;
        }
        self.time_queues(&mut process);
        keep(&process);

        if snapshot.may_pause {
            note_polled_signals(&mut process, &self.memory, milliseconds(snapshot.window));
            keep(&process);
        }
        if snapshot.may_pause && (has_moved || !self.stalls().is_empty()) {
            self.add_abandoned_signals(&mut process, &spinners, snapshot.window);
            keep(&process);
        }

        // A file system can block too, and this only orders frames.
        python_packages::mark_installed(&self.target, &mut process.threads);
        keep(&process);

        add_source_lines(&self.target, &self.memory, &mut process.threads);
        keep(&process);
        Ok(())
    }

    pub(super) fn name_kernels(&self, process: &mut Process) {
        process.kernels = kernels::describe(
            &self.target,
            &self.memory,
            &self.runtimes,
            &process.queues,
            &process.driver.gpus,
        );
    }

    fn rings(&self) -> Vec<Ring> {
        self.compute.values().map(|(ring, _)| *ring).collect()
    }

    fn wait_inspector(&self, window: Duration) -> WaitInspector<'_> {
        WaitInspector {
            target: &self.target,
            memory: &self.memory,
            rings: self.rings(),
            tracker: &self.waits,
            long_ms: milliseconds(window / 2),
        }
    }

    /// A runtime that has been started has a thread, which a fork leaves behind.
    fn is_forked(&self, process: &Process) -> bool {
        let is_runtimes = |thread: &Thread| {
            thread.tid != process.pid && thread.frames.iter().any(|it| it.layer == Layer::Hsa)
        };
        let own = self.target.process();
        process.queues.is_empty()
            && !process.threads.iter().any(is_runtimes)
            && own
                .stat()
                .is_ok_and(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
            && has_driver_open(own).unwrap_or(false)
    }

    pub(super) fn read_queues(&mut self, process: &mut Process) {
        self.poll();
        let memory = &self.memory;
        let with_doorbell = |queue: Queue| Queue {
            announced: queue
                .announced
                .or(self.announced.get(&queue.address).copied()),
            ..queue
        };
        let traced = agent::Table::read(memory, self.agent);
        process.queues = self
            .compute
            .values()
            .filter_map(|(ring, _)| ring.read(memory, traced.shadow(memory, ring.address)))
            .map(with_doorbell)
            .collect();
        for queue in &mut process.queues {
            traced.add_state(memory, queue);
            let id = queue_id::of(memory, queue.address);
            queue.gpu = id.and_then(|id| self.driver.gpu_of_queue(&self.target, id));
        }
        process.queues.sort_by_key(|queue| queue.id);
        process.copy_queues = self
            .copy
            .values()
            .filter_map(|(ring, _)| ring.read(memory))
            .collect();
        let slots = process.queues.iter().flat_map(|queue| &queue.slots);
        let in_slots = slots.flat_map(|slot| {
            slot.dependencies()
                .iter()
                .map(|it| it.signal)
                .chain(slot.signal)
        });
        let in_copies = process
            .copy_queues
            .iter()
            .flat_map(|queue| &queue.commands)
            .filter_map(|(_, it)| it.signal());
        let handles: BTreeSet<_> = in_slots.chain(in_copies).collect();
        process.signals = handles
            .into_iter()
            .filter_map(|handle| Some((handle, signals::read(memory, handle)?.value)))
            .collect();
        self.time_queues(process);
    }

    /// A queue that has not moved until now was as it was read.
    fn time_queues(&mut self, process: &mut Process) {
        self.poll();
        let still: BTreeMap<_, _> = self
            .progress()
            .map(|(address, progress)| (address, progress.since.elapsed()))
            .collect();
        let still_ms = |address| still.get(&address).copied().map_or(0, milliseconds);
        for queue in process.queues.iter_mut() {
            queue.still_ms = still_ms(queue.address);
        }
        for queue in process.copy_queues.iter_mut() {
            queue.still_ms = still_ms(queue.address);
        }
    }
}
