//! One selected dispatch on a quiet GPU: its passes, and the one completion that the program sees.
//!
//! A pass is [undone](super::undo) only after it has ended with the GPU still closed. So whenever a replay is cut short,
//! the last pass that ended simply becomes the kernel's one run.

use super::{
    gate::Candidate,
    host::Sieve,
    inventory::Inventory,
    pass::Runner,
    policy::Policy,
    rotation::Rotation,
    schedule::{Pass, Schedule},
    snapshot::Store,
    station::{Closed, Station},
    undo::{Review, Undo},
};
use crate::{
    hsa::{self, Signal},
    queues::Traced,
    sampling::{Run, Turn},
};
use gpu_trace_common::counters::{Measured, Shortfall};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// How many further passes may be spent to tell a kernel whose threads race from stores by the CPU.
const DECIDING_PASSES: u32 = 4;
/// A pass that takes this many times as long as the first, and the patience besides, is waiting for what was undone.
const STUCK_FACTOR: u32 = 10;

/// What one GPU's measurements share.
pub struct Kit {
    runner: Runner,
    policy: Policy,
    rotation: Rotation,
    sieve: Sieve,
    store: Option<Store>,
    copying: Signal,
}

impl Kit {
    fn new(station: &Station) -> Result<Self, Shortfall> {
        let kit = Runner::new(station).and_then(|runner| {
            let copying = Signal::quiet(station.gpu).ok_or("its runtime has no signal to spare")?;
            let sieve = Sieve::new();
            Ok(Self { runner, policy: Policy::default(), rotation: Rotation::default(), sieve, store: None, copying })
        });
        kit.inspect_err(|reason| station.campaign.agent.link.report_inability(reason))
            .map_err(|_| Shortfall::RuntimeFailed)
    }
}

impl Drop for Kit {
    fn drop(&mut self) {
        self.copying.destroy();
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
    /// The numbers of the passes whose counts were not all kept.
    spoiled: Vec<u32>,
}

/// How a pass ended.
enum Ending {
    /// With the kernel's ticks, and the sums of its counters or else its duration.
    Ran([u64; 2], Vec<u64>),
    CutOff,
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
            spoiled: Vec::new(),
        };
        measurement.pause_clock(hsa::timestamp());
        measurement
    }

    /// After an error the dispatch has not run, and is still in its queue.
    pub fn run(mut self, kit: &mut Option<Result<Kit, Shortfall>>) -> Result<Shortfall, Shortfall> {
        let station = self.station;
        let campaign = &station.campaign;
        let agent = campaign.agent;
        let Candidate { index, packet, .. } = self.candidate;
        let kit = kit.get_or_insert_with(|| Kit::new(station)).as_mut().map_err(|shortfall| *shortfall)?;
        let queue = self.traced.doorbell.with_device(|tracer| tracer.queue.id()).ok_or(Shortfall::Stopped)?;
        let mut turn = agent.sampling.take_turn(agent, station.gpu, Instant::now() + campaign.patience())?;
        station.exclude_others(self.closed.as_ref().ok_or(Shortfall::Stopped)?)?;

        // Any launch may end after its first pass, so that pass has the group whose turn it is. Samples get a turn too.
        let groups = kit.runner.counters.groups.len();
        let rotated = kit.rotation.next(&packet, groups + usize::from(campaign.is_sampling));
        let group = Some(rotated).filter(|&group| group < groups);
        let mut schedule =
            Schedule::new(&campaign.settings, kit.runner.counters.order_from(group), campaign.is_sampling);
        let mut undo = None;
        if schedule.replays {
            match self.save(&mut kit.runner, &kit.policy, &mut kit.sieve, &mut kit.store, kit.copying) {
                Ok(saved) => undo = Some(saved),
                Err(shortfall) if groups == 0 => return Err(shortfall),
                Err(shortfall) => {
                    schedule = Schedule::once(group);
                    self.shortfall = shortfall;
                }
            }
        }
        let saved_on_host = undo.as_ref().map_or(0, Undo::saved_bytes);
        turn.prepare(schedule.next(false).wants_samples)?;

        let withdrawn = self.traced.doorbell.with_device(|tracer| tracer.withdraw(index));
        let signals = withdrawn.flatten().ok_or(Shortfall::Stopped)?;
        let run = Run { queue, index, pass: 0 };
        let Some(ticks) = self.run_passes(&mut kit.runner, &mut turn, schedule, undo.as_mut(), run) else {
            return Ok(Shortfall::Stopped);
        };
        self.count_as_the_run(ticks);

        if undo.is_some() {
            kit.policy.replayed(packet.kernel_object, self.shortfall);
        }
        if self.shortfall != Shortfall::None && !self.spoiled.contains(&0) {
            kit.rotation.had(&packet, rotated);
        }
        let is_spoiled = !self.spoiled.is_empty() && self.closed.is_some();
        let shortfall = if is_spoiled { Shortfall::OtherWork } else { self.shortfall } as u64;
        let measured = Measured { queue, index, shortfall, saved_on_device: 0, saved_on_host };
        agent.link.send(&measured, self.durations.as_bytes());
        drop(turn);
        self.traced.doorbell.with_device(|tracer| tracer.complete(signals, ticks));
        Ok(self.shortfall)
    }

    fn save<'s>(
        &self,
        runner: &mut Runner,
        policy: &Policy,
        sieve: &mut Sieve,
        store: &'s mut Option<Store>,
        copying: Signal,
    ) -> Result<Undo<'s>, Shortfall>
    where
        'a: 's,
    {
        let footprint = policy.footprint(self.station, &self.candidate)?;
        let arguments = self.station.campaign.arguments(&self.candidate.packet).ok_or(Shortfall::SharedWithCpu)?;
        runner.lane.flush_caches();
        runner.wait(self.station).ok_or(Shortfall::Stopped)?;
        Undo::prepare(self.station, &footprint, &arguments, sieve, store, copying)
    }

    /// Returns the ticks of the pass whose changes stay, unless the runtime is about to close.
    fn run_passes(
        &mut self,
        runner: &mut Runner,
        turn: &mut Turn,
        mut schedule: Schedule,
        mut undo: Option<&mut Undo>,
        run: Run,
    ) -> Option<[u64; 2]> {
        let campaign = &self.station.campaign;
        let mut pass = schedule.next(false);
        let mut ticks = [0; 2];
        let mut deciding_passes = 0;
        loop {
            let ending = self.run_pass(runner, pass, Run { pass: pass.number, ..run })?;
            let Ending::Ran(latest, results) = ending else {
                self.note_others_writes();
                self.shortfall = Shortfall::UnexplainedWrites;
                self.must_succeed(undo?.redo())?;
                return Some(ticks);
            };
            ticks = latest;
            let Some(undo) = undo.as_deref_mut().filter(|_| self.closed.is_some()) else { return Some(ticks) };
            match undo.review() {
                Ok(Review::Clean) if pass.is_last => return Some(ticks),
                Ok(Review::Unclear) if pass.is_last && deciding_passes == DECIDING_PASSES => {
                    self.shortfall = Shortfall::Irregular;
                    return Some(ticks);
                }
                Ok(Review::Unclear) if pass.is_last => {
                    deciding_passes += 1;
                    pass = Pass { number: pass.number + 1, wants_samples: false, ..pass };
                }
                Ok(Review::Clean | Review::Unclear) => {
                    schedule.ran(results);
                    let must_end = campaign.is_hurried();
                    pass = schedule.next(must_end);
                    if must_end && !schedule.is_complete() {
                        self.shortfall = Shortfall::Stopped;
                    }
                }
                Ok(Review::Final(shortfall)) => {
                    if shortfall == Shortfall::UnexplainedWrites {
                        self.note_others_writes();
                    }
                    if !pass.is_last {
                        self.shortfall = shortfall;
                    }
                    return Some(ticks);
                }
                Err(shortfall) => {
                    self.shortfall = shortfall;
                    return Some(ticks).filter(|_| !campaign.is_abandoned());
                }
            }
            if let Some(obstacle) = self.station.leak().or_else(|| turn.prepare(pass.wants_samples).err()) {
                self.shortfall = obstacle;
                return Some(ticks);
            }
            self.must_succeed(undo.undo())?;
        }
    }

    fn note_others_writes(&self) {
        self.station.campaign.agent.measuring.note(Inventory::written_by_others);
    }

    /// For a write to the program's memory. `None` if the runtime is about to close.
    fn must_succeed(&mut self, result: Result<(), Shortfall>) -> Option<()> {
        let campaign = &self.station.campaign;
        match result {
            Ok(()) => {}
            Err(Shortfall::Stopped) => return None,
            Err(shortfall) => {
                let complaint = "its runtime refused to restore memory, so its results may be wrong";
                campaign.agent.link.report_inability(complaint);
                self.shortfall = shortfall;
                campaign.stop();
            }
        }
        Some(())
    }

    /// `None` if the runtime is about to close.
    fn run_pass(&mut self, runner: &mut Runner, pass: Pass, run: Run) -> Option<Ending> {
        let station = self.station;
        let kernel = self.candidate.packet;
        let counting = runner.start(station, &kernel, pass.group, run)?;
        let ticks = match self.durations.first() {
            None => self.wait_for_first_pass(runner)?,
            Some(&first) => {
                let limit = station.campaign.patience() + STUCK_FACTOR * Duration::from_nanos(first);
                let deadline = Instant::now() + limit;
                station.wait_for(|| (runner.lane.result().is_some() || Instant::now() >= deadline).then_some(()))?;
                if runner.lane.result().is_none() && runner.cut_off(station, counting).is_some() {
                    return Some(Ending::CutOff);
                }
                station.wait_for(|| runner.lane.result())?
            }
        };
        let [start, end] = self.times_of(ticks);
        let duration = end.saturating_sub(start);
        self.durations.push(duration);
        let Some(counting) = counting else { return Some(Ending::Ran(ticks, vec![duration])) };
        // Once the GPU is open, they count other work too.
        let counts = self.closed.as_ref().map(|_| runner.report(station, &kernel, counting, run));
        if !counts.as_ref().is_some_and(|counts| counts.is_whole) {
            self.spoiled.push(pass.number);
        }
        Some(Ending::Ran(ticks, counts.map(|counts| counts.sums).unwrap_or_default()))
    }

    fn wait_for_first_pass(&mut self, runner: &Runner) -> Option<[u64; 2]> {
        let station = self.station;
        let campaign = &station.campaign;
        let start = Instant::now();
        station.wait_for(|| {
            let is_due = || campaign.is_stopping() || start.elapsed() >= campaign.patience();
            match runner.lane.result() {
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
        })
    }

    fn times_of(&self, [start, end]: [u64; 2]) -> [u64; 2] {
        // The later tick first: it may make the runtime recalibrate, which must not come between the two.
        let end = self.station.gpu.time_of(end).unwrap_or(0);
        [self.station.gpu.time_of(start).unwrap_or(end), end]
    }

    /// Lets the program's clock run during this pass alone.
    fn count_as_the_run(&self, ticks: [u64; 2]) {
        if self.closed.is_some() {
            let [start, end] = self.times_of(ticks);
            self.resume_clock(start);
            self.pause_clock(end);
        }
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
