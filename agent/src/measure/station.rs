//! The thread that measures one GPU's selected dispatches, one at a time, and moves its held queues on.

use super::{
    Campaign,
    gate::{Candidate, Gate},
    replay::{Kit, Measurement},
    snapshot::Store,
    traffic::Closure,
};
use crate::{agent, hsa::Gpu, os, queues::Traced, sync::lock, timing::InFlight};
use gpu_trace_common::counters::{Shortfall, THREAD_NAME};
use rustc_hash::FxHashSet;
use std::{
    cell::Cell,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

const IDLE_PAUSE: Duration = Duration::from_millis(20);
/// For a kernel that has waited in vain before. It would otherwise cost the full patience at every launch.
const SHORT_PATIENCE: Duration = Duration::from_millis(20);

pub struct Station {
    pub campaign: Arc<Campaign>,
    pub gpu: Gpu,
    pub store: Mutex<Option<Store>>,
    thread: OnceLock<Thread>,
    /// A gate reads it under its queue's lock, which the thread takes after setting it.
    is_closed: AtomicBool,
    has_ended: AtomicBool,
}

/// Nothing new starts on the GPU while this lives.
pub struct Closed<'a> {
    station: &'a Station,
    _traffic: Closure,
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.station.is_closed.store(false, SeqCst);
    }
}

impl Station {
    pub fn start(campaign: Arc<Campaign>, gpu: Gpu) -> Option<Arc<Self>> {
        let [is_closed, has_ended] = Default::default();
        let (store, thread) = Default::default();
        let station = Arc::new(Self { campaign, gpu, store, thread, is_closed, has_ended });
        let own = station.clone();
        let work = move || {
            let _ = own.thread.set(thread::current());
            agent::with(|_| Worker::new(&own).run());
            own.has_ended.store(true, SeqCst);
        };
        os::spawn_deaf(THREAD_NAME, work).ok().map(|()| station)
    }

    pub fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    fn queues(&self) -> Vec<&'static Traced> {
        self.campaign.agent.queues.on(self.gpu)
    }

    fn any_gate(&self, test: impl Fn(&mut Gate, &mut InFlight) -> bool) -> bool {
        self.queues().into_iter().any(|traced| traced.with_gate(&test) == Some(true))
    }

    /// Whether any of the program's work waits for nothing but us.
    pub fn is_keeping_work(&self) -> bool {
        self.any_gate(|gate, _| gate.is_keeping_work()) || self.campaign.traffic.is_keeping_anyone()
    }

    /// Publishes and starts what may go. Returns whether anything is still held.
    pub fn resume(&self) -> bool {
        self.queues().into_iter().for_each(|traced| traced.doorbell.resume());
        self.campaign.resume_copies() | self.any_gate(|gate, _| gate.is_holding())
    }

    /// The one that has waited longest.
    fn candidate(&self) -> Option<(&'static Traced, Candidate)> {
        let candidate = |traced: &'static Traced| Some((traced, traced.with_gate(Gate::candidate)??));
        self.queues().into_iter().filter_map(candidate).min_by_key(|(_, candidate)| candidate.since)
    }

    /// For while the GPU is taken up by a kernel that has overrun.
    pub fn wave_through(&self) {
        while let Some((traced, _)) = self.candidate() {
            traced.with_gate(|gate, _| gate.release(Shortfall::GpuBusy));
        }
        self.resume();
    }

    /// Polls, ever more slowly, until there is a result. `None` if the runtime is about to close.
    pub fn wait_for<R>(&self, mut poll: impl FnMut() -> Option<R>) -> Option<R> {
        let start = Instant::now();
        while !self.campaign.is_abandoned() {
            match poll() {
                None => pause(start),
                result => return result,
            }
        }
        None
    }

    fn close(&self, deadline: Instant) -> Result<Closed<'_>, Shortfall> {
        let Campaign { traffic, uses, .. } = &*self.campaign;
        let or_give_up = |is_done: bool| match is_done {
            _ if self.campaign.is_stopping() => Some(Err(Shortfall::Stopped)),
            true => Some(Ok(())),
            false => (Instant::now() >= deadline).then_some(Err(Shortfall::GpuBusy)),
        };
        let mut closure = None;
        let mut try_to_close = || {
            self.campaign.resume_copies();
            closure = traffic.close();
            or_give_up(closure.is_some())
        };
        self.wait_for(&mut try_to_close).unwrap_or(Err(Shortfall::Stopped))?;
        let closed = Closed { station: self, _traffic: closure.ok_or(Shortfall::Stopped)? };
        self.is_closed.store(true, SeqCst);
        let is_quiet = || !self.any_gate(|gate, in_flight| !gate.is_idle(in_flight)) && traffic.is_quiet(uses);
        self.wait_for(|| or_give_up(is_quiet())).unwrap_or(Err(Shortfall::Stopped))?;
        Ok(closed)
    }

    /// Why other work could run in the midst of a replay.
    pub fn leak(&self) -> Option<Shortfall> {
        let is_unguarded = |traced: &Traced| traced.with_gate(|_, _| ()).is_none() || !traced.doorbell.is_in_force();
        (self.queues().into_iter().any(is_unguarded) || self.any_gate(|gate, _| gate.is_blind()))
            .then_some(Shortfall::UncontrolledQueue)
    }
}

/// A short kernel is noticed at once, and a long one costs little.
fn pause(since: Instant) {
    const SLOW: Duration = Duration::from_millis(1);
    // On a crowded CPU a yield loses a whole time slice, while a sleeper is let back in at once.
    thread_local!(static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });
    let (now, waited) = (Instant::now(), since.elapsed());
    if waited >= Duration::from_micros(200) || CROWDED_UNTIL.get() > Some(now) {
        return thread::park_timeout((waited / 16).clamp(Duration::from_micros(10), SLOW));
    }
    thread::yield_now();
    if now.elapsed() >= SLOW {
        CROWDED_UNTIL.set(Some(now + 100 * SLOW));
    }
}

struct Worker<'a> {
    station: &'a Station,
    /// Made for the first selected dispatch.
    kit: Option<Result<Kit, Shortfall>>,
    /// Kernels, by address, that found the GPU busy, and those that kept others waiting.
    thwarted: FxHashSet<u64>,
    overran: FxHashSet<u64>,
    was_busy: bool,
}

impl<'a> Worker<'a> {
    fn new(station: &'a Station) -> Self {
        Self { station, kit: None, thwarted: FxHashSet::default(), overran: FxHashSet::default(), was_busy: false }
    }

    fn run(mut self) {
        let station = self.station;
        let campaign = &station.campaign;
        let mut active = Instant::now();
        while !campaign.is_stopping() {
            let is_holding = station.resume();
            if let Some((traced, candidate)) = station.candidate() {
                if let Err(shortfall) = self.measure(traced, candidate) {
                    traced.with_gate(|gate, _| gate.release(shortfall));
                }
                active = Instant::now();
            } else if is_holding {
                pause(active);
            } else {
                thread::park_timeout(IDLE_PAUSE);
                active = Instant::now();
            }
        }
        station.resume();
        let store = lock(&station.store).take();
        if campaign.is_abandoned() {
            // The device may still be using them.
            std::mem::forget((self.kit, store));
        }
    }

    /// After an error the dispatch has not run.
    fn measure(&mut self, traced: &'static Traced, candidate: Candidate) -> Result<(), Shortfall> {
        let (station, kernel) = (self.station, candidate.packet.kernel_object);
        if self.overran.contains(&kernel) {
            return Err(Shortfall::Overran);
        }
        if traced.doorbell.with_device(|tracer| tracer.is_special) == Some(true) {
            return Err(Shortfall::SpecialQueue);
        }
        if traced.with_gate(|gate, _| gate.is_blind()) == Some(true) {
            return Err(Shortfall::LateAttach);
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
