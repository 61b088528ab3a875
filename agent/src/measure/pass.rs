//! One run of a kernel on the agent's own queue, with or without counters.

use super::{
    company::{Company, Lookout},
    counting::{Counters, Counts},
    lane::Lane,
    station::Station,
};
use crate::sampling::Run;
use gpu_trace_common::aql::Packet;

/// What the passes on one GPU share.
pub struct Runner {
    /// It goes first, as its packets refer to the counters.
    pub lane: Lane,
    pub counters: Counters,
    lookout: Lookout,
}

/// A pass with counters that is under way.
#[derive(Clone, Copy)]
pub struct Counting {
    group: usize,
    /// As it was at the start.
    company: Company,
}

impl Runner {
    pub fn new(station: &Station) -> Result<Self, String> {
        let counters = Counters::new(&station.campaign, station.gpu)?;
        let lane = Lane::new(station.gpu).ok_or("its runtime has no queue to spare")?;
        Ok(Self { lane, counters, lookout: Lookout::default() })
    }

    /// For a command other than a kernel. `None` if the runtime is about to close.
    pub fn wait(&self, station: &Station) -> Option<()> {
        station.wait_for(|| self.lane.is_done().then_some(()))
    }

    /// The lane has the result once the kernel has ended. `None` if the runtime is about to close.
    pub fn start(
        &mut self,
        station: &Station,
        kernel: &Packet,
        group: Option<usize>,
        run: Run,
    ) -> Option<Option<Counting>> {
        let counting = group.map(|group| Counting { group, company: self.lookout.company(station) });
        let has_company = counting.is_some_and(|counting| counting.company != Company::Nobody);
        let probe = self.counters.probe.as_ref().filter(|_| has_company);
        if let Some(probe) = probe {
            self.lane.start_probe(probe);
            self.wait(station)?;
        }
        let agent = station.campaign.agent;
        let queue = self.lane.queue;
        let packets = group.map(|group| &self.counters.groups[group].packets);
        self.lane.run(kernel, probe, packets, |index| agent.sampling.publishing(agent, queue, index, run));
        Some(counting)
    }

    /// After the kernel has ended with the GPU still closed.
    pub fn report(&mut self, station: &Station, kernel: &Packet, counting: Counting, run: Run) -> Counts {
        if counting.company != Company::Nobody && !self.counters.was_idle() {
            return Counts::none();
        }
        let company = counting.company.max(self.lookout.company(station));
        self.counters.report(counting.group, kernel, company, run, &station.campaign.agent.link)
    }

    /// Ends the kernel wherever it is. `None` if that cannot be done.
    pub fn cut_off(&mut self, station: &Station, counting: Option<Counting>) -> Option<()> {
        self.lane = Lane::new(station.gpu)?;
        if let Some(Counting { group, .. }) = counting {
            self.lane.stop_counters(&self.counters.groups[group].packets);
            self.wait(station)?;
        }
        self.lane.flush_caches();
        self.wait(station)
    }
}
