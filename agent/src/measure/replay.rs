//! One selected dispatch on a quiet GPU: its passes, and the one completion that the program sees.
//!
//! Memory is restored only after a pass has ended with the GPU still closed. So whenever a replay is cut short, the pass
//! under way simply becomes the kernel's one run.

use super::{
    counting::Counters,
    gate::Candidate,
    host::{HostMemory, Sieve},
    lane::Lane,
    schedule::{Pass, Schedule},
    snapshot::{Snapshot, Store},
    station::{Closed, Station},
};
use crate::{
    hsa::{self, Signal},
    queues::Traced,
    sampling::{Run, Turn},
    sync::lock,
};
use gpu_trace_common::counters::{Measured, Shortfall};
use std::time::Instant;
use zerocopy::IntoBytes;

/// What one GPU's measurements share.
pub struct Kit {
    lane: Lane,
    counters: Counters,
    copied: Signal,
    sieve: Sieve,
}

impl Kit {
    fn new(Station { campaign, gpu, .. }: &Station) -> Result<Self, Shortfall> {
        let link = &campaign.agent.link;
        let kit = Counters::new(campaign.library, *gpu, campaign.settings.events(), link).and_then(|counters| {
            let (lane, copied) = Lane::new(*gpu).zip(Signal::quiet(*gpu)).ok_or("its runtime has no queue to spare")?;
            Ok(Self { lane, counters, copied, sieve: Sieve::new() })
        });
        kit.inspect_err(|reason| link.report_inability(reason)).map_err(|_| Shortfall::RuntimeFailed)
    }
}

impl Drop for Kit {
    fn drop(&mut self) {
        self.copied.destroy();
    }
}

pub struct Measurement<'a> {
    station: &'a Station,
    /// `None` once a pass has overrun.
    closed: Option<Closed<'a>>,
    traced: &'static Traced,
    candidate: Candidate,
    shortfall: Shortfall,
    durations: Vec<u64>,
}

impl<'a> Measurement<'a> {
    pub fn begin(station: &'a Station, closed: Closed<'a>, traced: &'static Traced, candidate: Candidate) -> Self {
        let measurement = Self {
            station,
            closed: Some(closed),
            traced,
            candidate,
            shortfall: Shortfall::None,
            durations: Vec::new(),
        };
        measurement.pause_clock(hsa::timestamp());
        measurement
    }

    /// After an error the dispatch has not run, and is still in its queue.
    pub fn run(mut self, kit: &mut Option<Result<Kit, Shortfall>>) -> Result<Shortfall, Shortfall> {
        let (station, index) = (self.station, self.candidate.index);
        let (campaign, agent) = (&station.campaign, station.campaign.agent);
        let kit = kit.get_or_insert_with(|| Kit::new(station)).as_mut().map_err(|shortfall| *shortfall)?;
        let queue = self.traced.doorbell.with_device(|tracer| tracer.queue.id()).ok_or(Shortfall::Stopped)?;
        let mut turn = agent.sampling.take_turn(agent, station.gpu, Instant::now() + campaign.patience())?;

        let mut schedule = Schedule::new(&campaign.settings, kit.counters.groups.len(), campaign.is_sampling);
        let mut store = lock(&station.store);
        let saved = match schedule.replays.then(|| self.save(kit, &mut store)).transpose() {
            Ok(saved) => saved,
            Err(shortfall) if kit.counters.groups.is_empty() => return Err(shortfall),
            Err(shortfall) => {
                (schedule, self.shortfall) = (schedule.once(), shortfall);
                None
            }
        };
        let [saved_on_device, saved_on_host] = saved.as_ref().map_or([0; 2], |(snapshot, _)| snapshot.size());
        let first = schedule.next(false);
        turn.prepare(first.wants_samples)?;

        let withdrawn = self.traced.doorbell.with_device(|tracer| tracer.withdraw(index));
        let signals = withdrawn.flatten().ok_or(Shortfall::Stopped)?;
        let run = Run { queue, index, pass: 0 };
        let Some(ticks) = self.run_passes(kit, &mut turn, schedule, first, saved, run) else {
            return Ok(Shortfall::Stopped);
        };

        let shortfall = self.shortfall as u64;
        let measured = Measured { queue, index, shortfall, saved_on_device, saved_on_host };
        agent.link.send(&measured, self.durations.as_bytes());
        drop(turn);
        self.traced.doorbell.with_device(|tracer| tracer.complete(signals, ticks));
        Ok(self.shortfall)
    }

    fn save<'s>(&self, kit: &mut Kit, store: &'s mut Option<Store>) -> Result<(Snapshot<'s>, HostMemory), Shortfall> {
        let Station { campaign, gpu, .. } = self.station;
        let footprint = campaign.footprint(*gpu)?;
        self.station.leak().map_or(Ok(()), Err)?;
        let snapshot = Snapshot::prepare(*gpu, footprint.device, store)?;
        kit.lane.flush_caches();
        let host = kit.sieve.sift(footprint.host, campaign.arguments(&self.candidate.packet));
        self.station.wait_for(|| kit.lane.has_flushed().then_some(())).ok_or(Shortfall::Stopped)?;
        let is_whole = snapshot.save(kit.copied);
        let is_saved = self.wait_for_copies(kit).ok_or(Shortfall::Stopped)? && is_whole;
        is_saved.then_some((snapshot, host)).ok_or(Shortfall::RuntimeFailed)
    }

    fn wait_for_copies(&self, kit: &Kit) -> Option<bool> {
        self.station.wait_for(|| Some(kit.copied.value()).filter(|&left| left <= 0)).map(|left| left == 0)
    }

    /// Returns the ticks of the pass whose changes stay, unless the runtime is about to close.
    fn run_passes(
        &mut self,
        kit: &mut Kit,
        turn: &mut Turn,
        mut schedule: Schedule,
        mut pass: Pass,
        saved: Option<(Snapshot, HostMemory)>,
        run: Run,
    ) -> Option<[u64; 2]> {
        let campaign = &self.station.campaign;
        let mut host_before = saved.as_ref().map(|(_, host)| host.fingerprint());
        loop {
            let (ticks, results) = self.run_pass(kit, pass, Run { pass: pass.number, ..run })?;
            let Some((snapshot, host)) = saved.as_ref().filter(|_| !pass.is_last && self.closed.is_some()) else {
                return Some(self.count_as_the_run(ticks));
            };
            schedule.ran(results);
            let must_end = campaign.is_hurried();
            pass = schedule.next(must_end);
            let obstacle = match host_before.take() {
                Some(before) if before != host.fingerprint() => Some(Shortfall::HostMemoryChanged),
                _ => self.station.leak().or_else(|| turn.prepare(pass.wants_samples).err()),
            };
            if let Some(shortfall) = obstacle {
                self.shortfall = shortfall;
                return Some(self.count_as_the_run(ticks));
            }
            if must_end && !schedule.is_complete() {
                self.shortfall = Shortfall::Stopped;
            }
            let is_whole = snapshot.restore(kit.copied);
            if !(self.wait_for_copies(kit)? && is_whole) {
                campaign
                    .agent
                    .link
                    .report_inability("its runtime refused to restore memory, so its results may be wrong");
                self.shortfall = Shortfall::RuntimeFailed;
                campaign.stop();
            }
        }
    }

    /// Returns the kernel's ticks, and the sums of its counters or else its duration.
    fn run_pass(&mut self, kit: &mut Kit, pass: Pass, run: Run) -> Option<([u64; 2], Vec<u64>)> {
        let station = self.station;
        let (campaign, agent) = (&station.campaign, station.campaign.agent);
        let group = pass.group.map(|group| &kit.counters.groups[group]);
        let counting = group.map(|group| [group.packets.start, group.packets.read, group.packets.stop]);
        let queue = kit.lane.queue;
        kit.lane.run(&self.candidate.packet, counting, |index| agent.sampling.publishing(agent, queue, index, run));

        let start = Instant::now();
        let ticks = station.wait_for(|| {
            let is_due = || campaign.is_stopping() || start.elapsed() >= campaign.patience();
            match kit.lane.result() {
                None if self.closed.is_none() => station.wave_through(),
                // The kernel may be waiting for the very work that is held.
                None if is_due() && station.is_keeping_work() => {
                    self.resume_clock(hsa::timestamp());
                    self.closed = None;
                    self.shortfall = if campaign.is_stopping() { Shortfall::Stopped } else { Shortfall::Overran };
                }
                result => return result,
            }
            None
        })?;
        let [start, end] = self.times_of(ticks);
        self.durations.push(end.saturating_sub(start));
        // Once the GPU is open, they count other work too.
        let sums = group.filter(|_| self.closed.is_some()).and_then(|group| group.report(run, &agent.link));
        Some((ticks, sums.unwrap_or_else(|| vec![end.saturating_sub(start)])))
    }

    fn times_of(&self, [start, end]: [u64; 2]) -> [u64; 2] {
        // The later tick first: it may make the runtime recalibrate, which must not come between the two.
        let end = self.station.gpu.time_of(end).unwrap_or(0);
        [self.station.gpu.time_of(start).unwrap_or(end), end]
    }

    /// Lets the program's clock run during this pass alone.
    fn count_as_the_run(&self, ticks: [u64; 2]) -> [u64; 2] {
        if self.closed.is_some() {
            let [start, end] = self.times_of(ticks);
            self.resume_clock(start);
            self.pause_clock(end);
        }
        ticks
    }

    fn pause_clock(&self, time: u64) {
        self.station.campaign.agent.measuring.clocks.with(self.station.gpu, |clock| clock.pause(time));
    }

    fn resume_clock(&self, time: u64) {
        self.station.campaign.agent.measuring.clocks.with(self.station.gpu, |clock| clock.resume(time));
    }
}

impl Drop for Measurement<'_> {
    fn drop(&mut self) {
        self.resume_clock(hsa::timestamp());
    }
}
