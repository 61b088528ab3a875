//! One run of a kernel on the agent's own queue, with or without counters.

use super::{
    company::{Company, CompanyCheck},
    counting::{Counters, Counts},
    gpu_gate::GpuGate,
    replay_queue::ReplayQueue,
};
use crate::sampling::Run;
use gpu_trace_common::aql::Packet;
use std::time::{Duration, Instant};

/// A wave that begins between the probe's end and the counters' start escapes both checks. So once work that cannot be
/// held back has shown itself, no pass is believed for this long.
const DISTRUST: Duration = Duration::from_secs(1);

/// What the passes on one GPU share.
pub struct Runner {
    /// It goes first, as its packets refer to the counters.
    pub replay_queue: ReplayQueue,
    pub counters: Counters,
    company_check: CompanyCheck,
    /// When a check last failed.
    disturbed: Option<Instant>,
}

/// A pass with counters that is under way.
#[derive(Clone, Copy)]
pub struct Counting {
    group: usize,
    /// As it was at the start.
    company: Company,
}

impl Runner {
    pub fn new(gpu_gate: &GpuGate) -> Result<Self, String> {
        let counters = Counters::new(&gpu_gate.session, gpu_gate.gpu)?;
        let replay_queue =
            ReplayQueue::new(gpu_gate.gpu).ok_or("its runtime has no queue to spare")?;
        Ok(Self {
            replay_queue,
            counters,
            company_check: CompanyCheck::default(),
            disturbed: None,
        })
    }

    /// For a command other than a kernel. `None` if the runtime is about to close.
    pub fn wait(&self, gpu_gate: &GpuGate) -> Option<()> {
        gpu_gate.wait_for(|| self.replay_queue.is_done().then_some(()))
    }

    /// The replay queue has the result once the kernel has ended. `None` if the runtime is about to close.
    pub fn start(
        &mut self,
        gpu_gate: &GpuGate,
        kernel: &Packet,
        group: Option<usize>,
        run: Run,
    ) -> Option<Option<Counting>> {
        let counting = group.map(|group| Counting {
            group,
            company: self.company_check.company(gpu_gate),
        });
        let has_company = counting.is_some_and(|counting| counting.company != Company::Nobody);
        let probe = self.counters.probe.as_ref().filter(|_| has_company);
        if let Some(probe) = probe {
            self.replay_queue.start_probe(probe);
            self.wait(gpu_gate)?;
        }
        let agent = gpu_gate.session.agent;
        let packets = group.map(|group| &self.counters.groups[group].packets);
        self.replay_queue
            .run(kernel, probe, packets, |queue, index| {
                agent.sampling.publishing(agent, queue, index, run)
            });
        Some(counting)
    }

    /// After the kernel has ended with the GPU still closed.
    pub fn report(
        &mut self,
        gpu_gate: &GpuGate,
        kernel: &Packet,
        counting: Counting,
        run: Run,
    ) -> Counts {
        if counting.company != Company::Nobody && !self.counters.was_idle() {
            self.disturbed = Some(Instant::now());
            return Counts::none();
        }
        let company = counting.company.max(self.company_check.company(gpu_gate));
        let is_recent = |time: Instant| time.elapsed() < DISTRUST;
        if company == Company::Unknown && self.disturbed.is_some_and(is_recent) {
            return Counts::none();
        }
        let link = &gpu_gate.session.agent.link;
        let counts = self
            .counters
            .report(counting.group, kernel, company, run, link);
        if counts.sums.is_empty() {
            self.disturbed = Some(Instant::now());
        }
        counts
    }

    /// Ends the kernel wherever it is. `None` if that cannot be done.
    pub fn cut_off(&mut self, gpu_gate: &GpuGate, counting: Option<Counting>) -> Option<()> {
        self.replay_queue = ReplayQueue::new(gpu_gate.gpu)?;
        if let Some(Counting { group, .. }) = counting {
            self.replay_queue
                .stop_counters(&self.counters.groups[group].packets);
            self.wait(gpu_gate)?;
        }
        self.replay_queue.flush_caches();
        self.wait(gpu_gate)
    }
}
