//! One process: hands each of its records to the part that it concerns.

use gpu_trace_common::record::{self, GpuAddress, Kind, Outcome, UntracedReason};
use gpu_trace_model::row::{
    self, Ending, GpuId, GpuInfo, LossCause, ProcessEnd, ProcessId, ProcessInfo, Row,
};
use gpu_trace_process::{kfd::NewQueue, outside::topology::Gpu};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::{
    activity::{Activities, Surroundings},
    calls::Calls,
    findings::Findings,
    kernels::Kernels,
    launch::{Coverage, End},
    output::MergeOutput,
    queue::Queue,
    replay_threads::ReplayThreads,
    samples::Samples,
};
use crate::event::Source::{self, Agent, Ebpf};

/// Holds all that is still being joined for one traced process.
pub struct Process {
    pub id: ProcessId,
    pid: u32,
    gpus: Vec<Gpu>,
    coverage: Coverage,
    pub kernels: Kernels,
    pub findings: Findings,
    calls: Calls,
    replay_threads: ReplayThreads,
    samples: Samples,
    activities: Activities,
    queues: FxHashMap<u64, Queue>,
    /// The driver's id for the GPU of each queue that has been created and not yet rung, by the queue's address.
    new_queues: FxHashMap<u64, u32>,
    has_rung: bool,
}

impl Process {
    pub fn new(
        info: ProcessInfo,
        gpus: Vec<Gpu>,
        has_ebpf: bool,
        output: &mut MergeOutput,
    ) -> Self {
        let id = ProcessId(output.ids.process.take());
        let pid = info.pid;
        output.push(Row::Process(row::Process { id, info }));
        Self {
            id,
            pid,
            gpus,
            coverage: Coverage {
                ebpf: has_ebpf,
                agent: false,
                agent_lost_records: false,
            },
            kernels: Kernels::new(id),
            findings: Findings::default(),
            calls: Calls::new(id),
            replay_threads: ReplayThreads::default(),
            samples: Samples::new(id, pid),
            activities: Activities::new(id, pid),
            queues: FxHashMap::default(),
            new_queues: FxHashMap::default(),
            has_rung: false,
        }
    }

    pub fn set_agent(&mut self, is_present: bool) {
        self.coverage.agent = is_present;
    }

    pub fn lost_agent_records(&mut self) {
        self.coverage.agent_lost_records = true;
    }

    /// `None` for a record that makes no sense, which is then ignored.
    pub fn record(
        &mut self,
        source: Source,
        kind: Kind,
        bytes: &[u8],
        output: &mut MergeOutput,
    ) -> Option<()> {
        let coverage = self.coverage;
        match (source, kind) {
            (_, Kind::CallEnter) => {
                let enter: record::CallEnter = body(bytes)?;
                self.replay_threads
                    .is_programs_call(&enter)
                    .then(|| self.calls.enter(enter, output));
            }
            (_, Kind::CallExit) => {
                let exit = body(bytes)
                    .filter(|exit: &record::CallExit| !self.replay_threads.include(exit.tid))?;
                self.new_queues
                    .extend(NewQueue::of(&exit).map(|queue| (queue.address, queue.gpu_id)));
                self.calls.exit(exit, output);
            }
            (Ebpf, Kind::Doorbell) => {
                self.doorbell(&self.replay_threads.without_passes(body(bytes)?), output)
            }
            (Agent, Kind::ThreadName) => {
                let record::ThreadName { tid, name } = body(bytes)?;
                self.calls.name_thread(tid, name, output);
            }
            (Agent, Kind::QueueCreated) => {
                let record::QueueCreated { queue, slots, gpu } = body(bytes)?;
                let gpu = self.gpu_at(gpu, output);
                self.replay_threads.adopted(queue);
                self.queues
                    .entry(queue)
                    .or_insert_with(|| Queue::new(self.id, queue, slots))
                    .adopted(gpu, output);
            }
            (Agent, Kind::CodeObject) => {
                let (code, uri) = record::CodeObject::read_from_prefix(bytes).ok()?;
                let gpu = self.gpu_at(code.gpu, output);
                let id = self.kernels.loaded(&code, uri, gpu, output);
                self.samples.loaded(id, &code, uri, output.target(gpu));
            }
            (Agent, Kind::CodeImage) => self.samples.piece_of_code(bytes)?,
            (Agent, Kind::Published) => {
                let published: gpu_trace_common::sampling::Published = body(bytes)?;
                let queue = self.queues.get_mut(&published.queue)?;
                self.samples
                    .published(&published, queue.gpu?, queue.launch(published.index)?)?;
            }
            (Agent, Kind::Samples | Kind::Flushed) => {
                let gpu = self.gpu_at(GpuAddress::read_from_prefix(bytes).ok()?.0, output);
                self.samples.record(kind, bytes, gpu, output)?;
            }
            (Agent, Kind::Kernel) => {
                let (kernel, symbol) = record::Kernel::read_from_prefix(bytes).ok()?;
                self.kernels.described(&kernel, symbol, output);
            }
            (Agent, Kind::Launch) => {
                let (launch, cause) = record::Launch::read_from_prefix(bytes).ok()?;
                let queue = self.queues.get_mut(&launch.queue)?;
                let cause = body(cause).unwrap_or_default();
                let place = queue.place(launch.index, output);
                let source = self
                    .activities
                    .trace_back(cause, launch.tid, Some(place), output);
                let kernel = self.kernels.launched(launch.dispatch.kernel_object, output);
                output.counters.launched(self.id, &launch, &kernel.1);
                queue.launched(&launch, kernel, source, output);
            }
            (Agent, Kind::Counted) => output
                .counters
                .counted(self.id, bytes)
                .unwrap_or_else(|| unused(output)),
            (Agent, Kind::Measured) => output
                .counters
                .measured(self.id, bytes)
                .unwrap_or_else(|| unused(output)),
            (Agent, Kind::Finish) => {
                let finish: record::Finish = body(bytes)?;
                let end = End::of(
                    Outcome::try_read_from_bytes(finish.outcome.as_bytes()).ok()?,
                    &finish,
                );
                self.samples.finished(&finish, end);
                self.queues
                    .get_mut(&finish.queue)?
                    .finished(finish.index, end, coverage, output);
            }
            (Agent, Kind::Clock) => {
                let clock: record::Clock = body(bytes)?;
                self.samples.convert(&clock);
                self.queues
                    .get_mut(&clock.queue)?
                    .convert(&clock, coverage, output);
            }
            (Agent, Kind::UnknownPacket) => {
                let record::UnknownPacket { queue, format } = body(bytes)?;
                self.queues
                    .get_mut(&queue)?
                    .unknown
                    .add(Agent, format as u8);
            }
            (Agent, Kind::Unseen) => {
                let record::Unseen {
                    queue, start, end, ..
                } = body(bytes)?;
                self.queues.get_mut(&queue)?.passed_agent_by(start..end);
            }
            (Agent, Kind::HandedBack) => {
                let record::HandedBack { queue, doubt } = body(bytes)?;
                self.handed_back(
                    queue,
                    UntracedReason::try_read_from_bytes(doubt.as_bytes()).ok()?,
                    output,
                );
            }
            (Agent, Kind::DriverEvent) => return None,
            _ => {
                let gpu_at =
                    &|address, output: &mut _| gpu_at(&self.gpus, self.id, address, output);
                let around = Surroundings {
                    nesting: &mut self.calls.nesting,
                    gpus: &self.gpus,
                    gpu_at,
                };
                self.activities.record(kind, bytes, around, output)?;
            }
        }
        Some(())
    }

    fn doorbell(&mut self, doorbell: &record::Doorbell, output: &mut MergeOutput) {
        self.has_rung = true;
        let id = doorbell.queue;
        let queue = self
            .queues
            .entry(id)
            .or_insert_with(|| Queue::new(self.id, id, doorbell.slots));
        if !queue.is_observed {
            let gpu_id = self.new_queues.remove(&doorbell.queue_address);
            let only_gpu = self.gpus.first().filter(|_| self.gpus.len() == 1);
            let gpu = self
                .gpus
                .iter()
                .find(|gpu| Some(gpu.gpu_id) == gpu_id)
                .or(only_gpu);
            // What an older queue held before the recording is no loss.
            let first_index = if gpu_id.is_some() { 0 } else { doorbell.index };
            queue.observed(gpu.map(|gpu| output.gpu(&gpu.info, self.id)), first_index);
        }
        queue.rung(doorbell, &mut self.kernels, self.coverage, output);
    }

    fn gpu_at(&self, address: GpuAddress, output: &mut MergeOutput) -> GpuId {
        gpu_at(&self.gpus, self.id, address, output)
    }

    fn handed_back(&mut self, id: u64, doubt: UntracedReason, output: &mut MergeOutput) {
        let why = match doubt {
            UntracedReason::NotHardware => {
                "another tool intercepts it, in a way that the agent cannot follow"
            }
            UntracedReason::Bypassed => "a producer uses it without calling the runtime",
            UntracedReason::NoResources => "the agent could not get the memory or signals for it",
            UntracedReason::AgentFault => "the agent met a fault of its own",
        };
        output.push(Row::Remark(format!(
            "Queue {id} of process {} gets no GPU times: {why}.",
            self.pid
        )));
        self.queues.entry(id).and_modify(Queue::handed_back);
    }

    pub fn tick(&mut self, output: &mut MergeOutput) {
        self.calls.tick(output);
        self.samples.tick(output);
        self.activities.tick(output);
        for queue in self.queues.values_mut() {
            queue.tick(self.coverage, output);
        }
    }

    pub fn end(self, time: u64, ending: Ending, output: &mut MergeOutput) {
        if !self.has_rung && !self.new_queues.is_empty() && self.calls.has_waited() {
            output.push(Row::Remark(format!(
                "Process {} made queues and waited for signals, yet eBPF saw it ring no doorbell. \
                 If it launched kernels, it did so without the runtime's help.",
                self.pid
            )));
        }
        let finished_at = self
            .calls
            .all_satisfied_at()
            .filter(|_| matches!(ending, Ending::Exited(_)));
        self.findings.end(time, finished_at, output);
        self.calls.end(time, ending, output);
        self.activities.end(time, output);
        for mut queue in self.queues.into_values() {
            if matches!(ending, Ending::Exited(_)) && !self.coverage.agent {
                queue.expect_all_before_the_last();
            }
            queue.end(self.pid, self.coverage, output);
        }
        self.samples.end(output);
        output.push(Row::ProcessEnd(ProcessEnd {
            id: self.id,
            time,
            ending,
        }));
    }
}

fn unused(output: &mut MergeOutput) {
    output.push(Row::Lost {
        cause: LossCause::CounterRecordDropped,
        count: 1,
    });
}

fn gpu_at(gpus: &[Gpu], user: ProcessId, address: GpuAddress, output: &mut MergeOutput) -> GpuId {
    let slot = |address: GpuAddress| (address.pci_domain, address.pci_location);
    // The partitions of one GPU may share its slot.
    let likeness = |gpu: &&Gpu| {
        (
            slot(gpu.address) == slot(address),
            gpu.address.node == address.node,
        )
    };
    let listed = gpus
        .iter()
        .max_by_key(likeness)
        .filter(|gpu| likeness(gpu) != (false, false));
    // Each stays for the whole recording, and a process can name any number of them.
    let node = address.node.min(u8::MAX.into());
    let unlisted = GpuInfo {
        node,
        index: node,
        target: "unknown".into(),
        pci_device_id: 0,
    };
    let id = output.gpu(listed.map_or(&unlisted, |gpu| &gpu.info), user);
    if let Some(gpu) = listed {
        output.counters.describe(id, &gpu.properties);
    }
    id
}

fn body<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_bytes(bytes).ok()
}
