//! One process's evidence, with the questions that are asked of it.

use gpu_trace_common::collective::is_collective;
use gpu_trace_model::evidence::{
    CopyCommand, CopyQueue, Dump, Kernel, Layer, Packet, Process, Slot, Thread, Wait,
};
use gpu_trace_model::waits::ValueAccess;
use gpu_trace_text::short_kernel;

use crate::{
    Rules,
    ring::{Ring, may_loop, owed_completions},
};

/// Answers questions about the evidence of one process.
#[derive(Clone)]
pub struct ProcessView<'a> {
    pub dump: &'a Dump,
    pub process: &'a Process,
    pub rings: Vec<Ring<'a>>,
    pub rules: &'a Rules,
    /// The dumps are of several hosts, so a pid alone does not name the process.
    pub needs_host: bool,
    /// The view has only this GPU's queues.
    pub gpu: Option<u32>,
    /// The job's GPUs have been seen to move the read index as a kernel starts.
    pub is_index_early: bool,
}

pub fn pending_copies(queue: &CopyQueue) -> impl Iterator<Item = CopyCommand> + Clone {
    queue
        .commands
        .iter()
        .filter(|(index, _)| *index >= queue.read_index)
        .map(|(_, command)| *command)
}

impl<'a> ProcessView<'a> {
    pub fn new(dump: &'a Dump, process: &'a Process, rules: &'a Rules, needs_host: bool) -> Self {
        let owed = owed_completions(process);
        let rings = process
            .queues
            .iter()
            .map(|queue| Ring::new(process, queue, &owed))
            .collect();
        Self {
            dump,
            process,
            rings,
            rules,
            needs_host,
            gpu: None,
            is_index_early: false,
        }
    }

    /// The part of the process that is on one GPU.
    pub fn on_gpu(&self, gpu: u32) -> Self {
        let mut part = self.clone();
        part.gpu = Some(gpu);
        part.rings.retain(|ring| ring.queue.gpu == Some(gpu));
        part
    }

    pub fn is_whole_window(&self, milliseconds: u64) -> bool {
        milliseconds >= self.dump.window_ms
    }

    /// Threads come to rest a little after the work that they wait for, so half a window will do.
    pub fn is_asleep(&self, thread: &Thread) -> bool {
        thread.still_ms > self.dump.window_ms / 2
    }

    pub fn is_spinning(&self, thread: &Thread) -> bool {
        thread.busy_ms > self.dump.window_ms / 2
    }

    pub fn is_held(&self, thread: &Thread) -> bool {
        self.is_asleep(thread) || self.is_spinning(thread)
    }

    /// For how long each queue has not moved, and whether it has work.
    pub fn stillness(&self) -> impl Iterator<Item = (u64, bool)> {
        let compute = self
            .rings
            .iter()
            .map(|ring| (ring.queue.still_ms, !ring.pending.is_empty()));
        // It is not known which GPU a copy queue is on.
        let copy = self
            .process
            .copy_queues
            .iter()
            .filter(|_| self.gpu.is_none());
        compute.chain(copy.map(|queue| (queue.still_ms, queue.read_index < queue.write_index)))
    }

    /// Whether our agent keeps work back, because it measures a kernel or another process's agent does.
    pub fn is_measured(&self) -> bool {
        self.rings.iter().any(|ring| ring.queue.is_held)
    }

    pub fn is_moving(&self) -> bool {
        self.is_measured()
            || self
                .stillness()
                .any(|(still_ms, _)| !self.is_whole_window(still_ms))
    }

    pub fn has_work(&self) -> bool {
        self.has_waves() || self.stillness().any(|(_, has_work)| has_work)
    }

    pub fn has_waves(&self) -> bool {
        self.process.driver.occupancy > Some(0)
    }

    pub fn has_no_waves(&self) -> bool {
        self.process.driver.occupancy == Some(0)
    }

    /// Whether a ring's last kernel may be what has waves. A kernel that was the last packet, and that nobody waits
    /// for, shows only in the occupancy count, and only if no other work on its GPU accounts for that.
    pub fn may_run_last_packet(&self, ring: &Ring) -> bool {
        let is_quiet = |view: &ProcessView| {
            !view.is_moving() && view.rings.iter().all(|it| it.pending.is_empty())
        };
        let with_waves = &self.process.driver.gpus_with_waves;
        let has_unexplained_waves = match ring.queue.gpu {
            Some(gpu) if !with_waves.is_empty() => {
                with_waves.contains(&gpu) && !self.is_measured() && is_quiet(&self.on_gpu(gpu))
            }
            _ => self.has_waves() && is_quiet(self),
        };
        has_unexplained_waves
            && (ring.launched.iter())
                .any(|slot| may_loop(self.process, slot) && self.kernel(slot).is_some())
    }

    /// The position of the first ring that has work and has stood still for the whole window.
    pub fn stalled_ring(&self) -> Option<usize> {
        let is_stalled =
            |ring: &Ring| !ring.pending.is_empty() && self.is_whole_window(ring.queue.still_ms);
        self.rings.iter().position(is_stalled)
    }

    /// The position of the ring in which an access is still pending.
    pub fn ring_awaiting(&self, access: &ValueAccess) -> Option<usize> {
        self.rings.iter().position(|ring| {
            let first = ring.pending.first();
            ring.queue.address == access.queue && first.is_some_and(|it| it.index <= access.index)
        })
    }

    /// Whether a queue that stands still more likely runs one of its `candidates` than is not being fetched.
    pub fn may_be_running(&self, ring: &Ring, candidates: &[&Slot]) -> bool {
        if candidates.is_empty() {
            return false;
        }
        if let Some(has_waves) = ring.has_waves() {
            return has_waves;
        }
        match self.process.driver.occupancy {
            Some(1..) => true,
            // The driver misses the waves of processes that take turns on a GPU. Ranks wait in a collective far more
            // often than their queues stop just before one, so there it is believed only if it finds a peer's waves.
            Some(0) => {
                let job = &self.process.job;
                let shows_waves = |other: &Process| {
                    other.driver.occupancy > Some(0) && other.job.is_peer_of(job, true)
                };
                job.rank.is_some()
                    && candidates
                        .iter()
                        .any(|slot| is_collective(&self.name(slot)))
                    && !self.dump.processes.iter().any(shows_waves)
            }
            // A kernel that has no loop ends, unless it is the one before, whose slot has been used again.
            None => {
                candidates.iter().any(|slot| may_loop(self.process, slot))
                    || ring.consumed.is_empty() && ring.queue.read_index > 0
            }
        }
    }

    pub fn thread(&self, tid: u32) -> Option<&'a Thread> {
        self.process.threads.iter().find(|thread| thread.tid == tid)
    }

    /// The layer that started a thread, if the runtime did.
    pub fn runtime_of(&self, thread: &Thread) -> Option<Layer> {
        let is_whole =
            thread.frames.last()?.layer == Layer::System && thread.tid != self.process.pid;
        let root = thread
            .frames
            .iter()
            .map(|frame| frame.layer)
            .rfind(|&layer| layer != Layer::System)?;
        (is_whole && root.is_runtime()).then_some(root)
    }

    /// The threads that the runtime did not start, the main thread first.
    pub fn program_threads(&self) -> Vec<&'a Thread> {
        let mut threads: Vec<_> = self
            .process
            .threads
            .iter()
            .filter(|it| self.runtime_of(it).is_none())
            .collect();
        threads.sort_by_key(|thread| thread.tid != self.process.pid);
        threads
    }

    /// A thread of the runtime that is held up in a handler.
    pub fn callback_thread(&self) -> Option<&'a Thread> {
        self.process.threads.iter().find(|thread| {
            let root = self
                .runtime_of(thread)
                .filter(|&root| !matches!(root, Layer::Agent | Layer::Rccl));
            // A callback that ends in a jump leaves no frame of its own.
            let is_in_handler = root == Some(Layer::Hsa) && thread.has_layer(Layer::Hip)
                || matches!(thread.wait, Some(Wait::Lock { .. }));
            root.is_some() && (thread.has_program() || is_in_handler && self.is_held(thread))
        })
    }

    pub fn kernel(&self, slot: &Slot) -> Option<&'a Kernel> {
        self.process.kernels.get(&slot.kernel_object()?)
    }

    /// The name of a dispatch's kernel, or what other packet it is.
    pub fn full_name(&self, slot: &Slot) -> &'a str {
        match slot.packet {
            Packet::Dispatch { .. } => self.kernel(slot).map_or("(unnamed kernel)", |it| &it.name),
            Packet::Barrier { .. } => "(barrier)",
            Packet::Other => "(vendor packet)",
            Packet::Blank => "(unwritten)",
        }
    }

    /// The same, as a sentence has it.
    pub fn name(&self, slot: &Slot) -> String {
        short_kernel(self.full_name(slot))
    }

    pub fn is_collective(&self, slot: &Slot) -> bool {
        is_collective(self.full_name(slot))
    }

    /// The dispatches that may be running, likeliest first. That is the oldest valid packet, unless something shows
    /// that a consumed one has not ended. Waves that were seen rule out those that they cannot belong to.
    pub fn candidates(&self, ring: &Ring<'a>) -> Vec<&'a Slot> {
        let head = ring
            .pending
            .first()
            .filter(|slot| slot.valid && slot.kernel_object().is_some() && ring.is_published(slot));
        let mut candidates = ring.launched.clone();
        candidates.sort_by_key(|slot| {
            let is_unfinished = ring.unfinished.iter().any(|it| it.index == slot.index);
            (!is_unfinished, !may_loop(self.process, slot))
        });
        if let Some(head) = head {
            let is_next = self.is_index_early || !ring.unfinished.is_empty();
            candidates.insert(if is_next { candidates.len() } else { 0 }, head);
        }
        if let Some(seen) = ring.waves.as_ref().filter(|seen| !seen.is_empty()) {
            candidates.retain(|slot| seen.may_run(slot));
            // A packet without the barrier bit can run beside those before it.
            for slot in ring.pending.iter().skip(1).take_while(|slot| slot.overlaps) {
                if seen.surely_runs(slot) || candidates.is_empty() && seen.runs_kernel_of(slot) {
                    candidates.push(slot);
                }
            }
        }
        candidates
    }

    pub fn is_persistent(&self, slot: &Slot) -> bool {
        self.rules
            .persistent_kernels
            .iter()
            .any(|pattern| pattern.is_match(self.full_name(slot)))
    }
}
