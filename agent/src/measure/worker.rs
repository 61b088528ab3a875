//! The thread that measures one GPU's selected dispatches, one at a time, and moves its held queues on.

use super::{
    driver,
    gate::Candidate,
    replay::{Kit, Measurement},
    station::{Station, pause},
    turns::Turns,
};
use crate::queues::Traced;
use gpu_trace_common::counters::Shortfall;
use rustc_hash::FxHashSet;
use std::{
    thread,
    time::{Duration, Instant},
};

const IDLE_PAUSE: Duration = Duration::from_millis(20);
/// Nothing wakes the thread when another process wants the GPU. So for a while after one has, it looks more often.
const ALERT_PAUSE: Duration = Duration::from_millis(1);
const ALERT_TIME: Duration = Duration::from_secs(1);
/// For a kernel that has waited in vain before. It would otherwise cost the full patience at every launch.
const SHORT_PATIENCE: Duration = Duration::from_millis(20);

pub struct Worker<'a> {
    station: &'a Station,
    /// Made for the first selected dispatch.
    kit: Option<Result<Kit, Shortfall>>,
    /// Kernels, by address, that found the GPU busy, and those that kept others waiting.
    thwarted: FxHashSet<u64>,
    overran: FxHashSet<u64>,
    was_busy: bool,
}

impl<'a> Worker<'a> {
    pub fn new(station: &'a Station) -> Self {
        Self { station, kit: None, thwarted: FxHashSet::default(), overran: FxHashSet::default(), was_busy: false }
    }

    pub fn run(mut self) {
        let station = self.station;
        let campaign = &station.campaign;
        let mut active = Instant::now();
        let mut alert_until = Instant::now();
        let mut is_resting = false;
        while !campaign.is_stopping() {
            let was_resting = std::mem::take(&mut is_resting);
            let is_handing_over = station.hand_over(was_resting);
            if is_handing_over && !was_resting {
                alert_until = Instant::now() + ALERT_TIME;
            }
            let is_holding = station.resume();
            if let Some((traced, candidate)) = station.candidate() {
                if let Err(shortfall) = self.measure(traced, candidate) {
                    traced.with_gate(|gate, _| gate.release(shortfall));
                }
                // What was held meanwhile goes before the GPU is handed over.
                station.resume();
                active = Instant::now();
            } else if is_holding || is_handing_over {
                pause(active);
            } else {
                let before = station.progress_when_idle();
                thread::park_timeout(if Instant::now() < alert_until { ALERT_PAUSE } else { IDLE_PAUSE });
                is_resting = before.is_some() && before == station.progress_when_idle();
                active = Instant::now();
            }
        }
        station.with_turns(Turns::end);
        station.resume();
        if campaign.is_abandoned() {
            // The device may still be using it.
            std::mem::forget(self.kit);
        }
    }

    /// After an error the dispatch has not run.
    fn measure(&mut self, traced: &'static Traced, candidate: Candidate) -> Result<(), Shortfall> {
        let station = self.station;
        let kernel = candidate.packet.kernel_object;
        if self.overran.contains(&kernel) {
            return Err(Shortfall::Overran);
        }
        if traced.doorbell.with_device(|tracer| tracer.is_special) == Some(true) {
            return Err(Shortfall::SpecialQueue);
        }
        if traced.with_gate(|gate, _| gate.is_blind()) == Some(true) {
            return Err(Shortfall::LateAttach);
        }
        // It may be waiting for a peer on the same GPU, which could not run while it is measured.
        if candidate.is_collective && driver::users(station.gpu) > 1 {
            return Err(Shortfall::Collective);
        }
        let patience = station.campaign.patience();
        let is_hopeful = !self.was_busy && !self.thwarted.contains(&kernel);
        let closed = station.close(Instant::now() + if is_hopeful { patience } else { patience.min(SHORT_PATIENCE) });
        self.was_busy = closed.is_err();
        if self.was_busy {
            self.thwarted.insert(kernel);
        }
        if Measurement::begin(station, closed?, traced, candidate).run(&mut self.kit)? == Shortfall::Overran {
            self.overran.insert(kernel);
        }
        Ok(())
    }
}
