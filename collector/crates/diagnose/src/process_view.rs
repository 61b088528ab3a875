//! One process's evidence, with the questions that are asked of it.

use std::sync::LazyLock;

use gpu_trace_model::evidence::{
    CopyCommand, CopyQueue, Dump, Kernel, Layer, Packet, Process, Slot, Thread, Wait,
};
use regex::Regex;

use crate::{
    Rules,
    ring::{Ring, may_loop},
};

/// Answers questions about the evidence of one process.
pub struct ProcessView<'a> {
    pub dump: &'a Dump,
    pub process: &'a Process,
    pub rings: Vec<Ring<'a>>,
    pub rules: &'a Rules,
    /// The dumps are of several hosts, so a pid alone does not name the process.
    pub needs_host: bool,
}

/// Whether a kernel's name is that of one which waits for other GPUs.
pub fn is_collective(kernel: &str) -> bool {
    const NAMES: &str = "(?i-u)[nr]ccl|msccl|collective|all_?(reduce|gather|to_?all|2all)|reduce_?scatter|broadcast|\
                         send_?recv|cross_device";
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(NAMES).expect("a pattern"));
    PATTERN.is_match(kernel)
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
        let rings = process
            .queues
            .iter()
            .map(|queue| Ring::new(process, queue))
            .collect();
        Self {
            dump,
            process,
            rings,
            rules,
            needs_host,
        }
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
        compute.chain(
            self.process
                .copy_queues
                .iter()
                .map(|queue| (queue.still_ms, queue.read_index < queue.write_index)),
        )
    }

    pub fn is_moving(&self) -> bool {
        self.stillness()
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
            let has = |layer| thread.frames.iter().any(|frame| frame.layer == layer);
            let root = self.runtime_of(thread).filter(|&root| root != Layer::Agent);
            // A callback that ends in a jump leaves no frame of its own.
            let is_in_handler = root == Some(Layer::Hsa) && has(Layer::Hip)
                || matches!(thread.wait, Some(Wait::Lock { .. }));
            root.is_some()
                && (has(Layer::Program)
                    || has(Layer::Python)
                    || is_in_handler && self.is_held(thread))
        })
    }

    pub fn kernel(&self, slot: &Slot) -> Option<&'a Kernel> {
        self.process.kernels.get(&slot.kernel_object()?)
    }

    /// The name of a dispatch's kernel, or what other packet it is.
    pub fn name(&self, slot: &Slot) -> String {
        match slot.packet {
            Packet::Dispatch { .. } => self
                .kernel(slot)
                .map_or("(unnamed kernel)".into(), |it| it.name.clone()),
            Packet::Barrier { .. } => "(barrier)".into(),
            Packet::Other => "(vendor packet)".into(),
            Packet::Blank => "(unwritten)".into(),
        }
    }

    /// The dispatches that may be running, likeliest first.
    pub fn candidates(&self, ring: &Ring<'a>) -> Vec<&'a Slot> {
        let head = ring
            .pending
            .first()
            .filter(|slot| slot.valid && slot.kernel_object().is_some());
        let mut candidates: Vec<_> = head
            .into_iter()
            .chain(ring.launched.iter().copied())
            .collect();
        let oldest = candidates.last().map_or(0, |slot| slot.index);
        candidates.sort_by_key(|slot| {
            let has_ended_before = ring
                .consumed
                .iter()
                .any(|it| it.index < oldest && it.kernel_object() == slot.kernel_object());
            let name = self.name(slot);
            let is_runtimes = name.starts_with("__amd_rocclr_")
                && name != "__amd_rocclr_streamOpsWait"
                || name.starts_with('(');
            (
                !may_loop(self.process, slot),
                is_runtimes,
                !is_collective(&name),
                has_ended_before,
            )
        });
        candidates
    }

    pub fn is_persistent(&self, slot: &Slot) -> bool {
        self.rules
            .persistent_kernels
            .iter()
            .any(|pattern| pattern.is_match(&self.name(slot)))
    }
}
