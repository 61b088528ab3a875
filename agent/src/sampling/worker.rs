//! The thread that samples one GPU: it works the runtime for the state machine, within the lease, and sends what comes.

use super::{
    GpuSampler,
    machine::{Call, Device},
    runtime::{self, Api, Inbox, Sampler},
};
use crate::{agent::Agent, sync::lock};
use gpu_trace_common::{
    lease::{COUNTING, Leases, MAY_SAMPLE, SAMPLING, WANTS_SAMPLES},
    record::GpuAddress,
    sampling::{Flushed, Samples, Settings},
};
use std::{sync::atomic::Ordering::Relaxed, time::Duration};
use zerocopy::IntoBytes;

/// A program that is killed can lose the samples of one such pause.
const PAUSE: Duration = Duration::from_millis(10);
const SMALL_BUFFER_PAUSE: Duration = Duration::from_millis(1);
const SAMPLES_PER_RECORD: usize = 1000;

struct Worker<'a> {
    agent: &'static Agent,
    gpu_sampler: &'a GpuSampler,
    address: GpuAddress,
    /// `None` if the GPU cannot be sampled, and after the last round.
    sampler: Option<Sampler>,
    is_drained: bool,
    lost: u64,
    reported: Vec<Call>,
}

pub fn run(agent: &'static Agent, gpu_sampler: &GpuSampler, api: Api, settings: &Settings) {
    let gpu = gpu_sampler.gpu;
    let handles = &agent.sampling.handles;
    let address = gpu.address();
    let kept = lock(handles).get(&gpu).copied();
    let sampler = match api.open(gpu, settings, kept) {
        Ok(sampler) => {
            lock(handles).insert(gpu, sampler.handle);
            Some(sampler)
        }
        Err(why) => {
            agent
                .link
                .report_failure(&format!("the GPU of node {} {why}", address.node));
            None
        }
    };
    let mut worker = Worker {
        agent,
        gpu_sampler,
        address,
        sampler,
        is_drained: true,
        lost: 0,
        reported: Vec::new(),
    };
    let pause = |worker: &Worker| {
        if runtime::has_small_buffer() && !worker.is_drained {
            SMALL_BUFFER_PAUSE
        } else {
            PAUSE
        }
    };
    gpu_sampler
        .machine
        .serve(&mut worker, pause, |worker| worker.sampler = None);
}

impl Worker<'_> {
    fn attempt(&mut self, call: Call, action: impl FnOnce(&mut Sampler) -> bool) -> bool {
        let is_done = self.sampler.as_mut().is_some_and(action);
        if !is_done && !self.reported.contains(&call) {
            self.reported.push(call);
            let call = format!("{call:?}").to_lowercase();
            self.agent.link.remark(&format!(
                "failed to {call} PC sampling at least once; samples may be missing"
            ));
        }
        is_done
    }

    fn send(&mut self) {
        let Some(Sampler { handle, .. }) = &self.sampler else {
            return;
        };
        let Inbox { samples, lost } = std::mem::take(&mut *lock(handle.inbox));
        self.lost += lost;
        let record = Samples {
            gpu: self.address,
            method: handle.method as u32,
        };
        for samples in samples.chunks(SAMPLES_PER_RECORD) {
            if !self.agent.link.send(&record, samples.as_bytes()) {
                self.lost += samples.len() as u64;
            }
        }
    }

    fn send_mark(&mut self) {
        if self.agent.link.send(
            &Flushed {
                lost: self.lost,
                gpu: self.address,
                padding: 0,
            },
            &[],
        ) {
            self.lost = 0;
        }
    }
}

impl Device for Worker<'_> {
    /// Also keeps the claim up to date, and lets the collector forget the dispatches that run while sampling is off.
    fn is_wanted(&mut self) -> bool {
        if self.is_drained {
            self.send_mark();
        }
        let claim = self.gpu_sampler.claim;
        let is_paused = Leases(self.agent.link.leases()).is_paused();
        self.gpu_sampler.is_refused(self.agent);
        if is_paused || self.sampler.is_none() {
            if let Some(claim) = claim {
                claim.clear(WANTS_SAMPLES);
            }
            self.gpu_sampler.awaits_lease.store(false, Relaxed);
            return false;
        }
        if let Some(claim) = claim {
            claim.set(WANTS_SAMPLES);
        }
        // The claim says that it samples from here on, so that the lease cannot go before the start.
        let may_sample = claim.is_none_or(|claim| claim.begin(SAMPLING, MAY_SAMPLE | COUNTING));
        self.gpu_sampler.awaits_lease.store(!may_sample, Relaxed);
        may_sample
    }

    fn start(&mut self) -> bool {
        self.is_drained = false;
        self.attempt(Call::Start, Sampler::start)
    }

    fn stop(&mut self) -> bool {
        self.attempt(Call::Stop, Sampler::stop)
    }

    fn flush(&mut self) -> bool {
        let is_done = self.attempt(Call::Flush, |sampler| sampler.flush());
        self.send();
        if is_done {
            self.send_mark();
        }
        is_done
    }

    fn rest(&mut self) {
        self.is_drained = true;
        if let Some(claim) = self.gpu_sampler.claim {
            claim.clear(SAMPLING);
        }
    }
}
