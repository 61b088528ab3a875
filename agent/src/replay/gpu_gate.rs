//! What the gates of one GPU's queues share with the thread that measures there: whether kernels may start.

use super::{
    ReplaySession,
    copy_gate::ExclusiveGuard,
    gate::{Candidate, Gate},
    turns::Turns,
    worker::ReplayWorker,
};
use crate::{
    agent,
    hsa::Gpu,
    os,
    queue::{Traced, completion::InFlight, doorbell::Device},
    sampling::Suspension,
    sync::lock,
};
use gpu_trace_common::counters::{Shortfall, THREAD_NAME};
use std::{
    cell::Cell,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// Says whether the process may start kernels on one GPU.
pub struct GpuGate {
    pub session: Arc<ReplaySession>,
    pub gpu: Gpu,
    thread: OnceLock<Thread>,
    /// Only the thread uses it.
    turns: Mutex<Turns>,
    /// Only the thread uses it.
    suspension: Mutex<Option<Suspension>>,
    /// A gate reads these three under its queue's lock, which the thread takes after changing any.
    is_sampling_suspended: AtomicBool,
    is_closed: AtomicBool,
    has_turn: AtomicBool,
    has_ended: AtomicBool,
}

/// Nothing new starts on the GPU while this lives.
pub struct Closed<'a> {
    gpu_gate: &'a GpuGate,
    _copies: ExclusiveGuard,
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.gpu_gate.with_turns(Turns::share_again);
        self.gpu_gate.is_closed.store(false, SeqCst);
    }
}

impl GpuGate {
    pub fn start(session: Arc<ReplaySession>, gpu: Gpu) -> Option<Arc<Self>> {
        let turns = Turns::new(gpu, session.driver.clone(), session.patience());
        let gpu_gate = Arc::new(Self {
            session,
            gpu,
            thread: OnceLock::new(),
            turns: turns.into(),
            suspension: Mutex::default(),
            is_sampling_suspended: false.into(),
            is_closed: false.into(),
            has_turn: false.into(),
            has_ended: false.into(),
        });
        let own = gpu_gate.clone();
        let work = move || {
            let _ = own.thread.set(thread::current());
            agent::with(|_| ReplayWorker::new(&own).run());
            own.has_ended.store(true, SeqCst);
        };
        os::spawn_with_signals_blocked(THREAD_NAME, work)
            .ok()
            .map(|()| gpu_gate)
    }

    pub fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Whether a kernel that is not measured may start.
    pub fn is_open(&self) -> bool {
        !self.is_closed.load(SeqCst)
            && self.has_turn.load(SeqCst)
            && !self.is_sampling_suspended.load(SeqCst)
    }

    /// Called while the GPU is closed. A kernel that is not measured waits until [`Self::resume`] has lifted the
    /// suspension. `None` is for a turn that takes it over.
    pub fn keep_suspension(&self, suspension: Option<Suspension>) {
        self.is_sampling_suspended
            .store(suspension.is_some(), SeqCst);
        *lock(&self.suspension) = suspension;
    }

    /// Whether a kernel is being measured here, or is about to be.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn with_turns<R>(&self, action: impl FnOnce(&mut Turns) -> R) -> R {
        let mut turns = lock(&self.turns);
        let result = action(&mut turns);
        self.has_turn.store(turns.may_start_kernels(), SeqCst);
        result
    }

    /// Lets another process have the GPU, or takes it back. Returns whether that is under way.
    pub fn hand_over(&self, is_resting: bool) -> bool {
        self.with_turns(|turns| {
            turns.advance(
                is_resting,
                || self.any_gate(|gate, _| gate.is_keeping_work()),
                || self.is_idle(),
            );
            turns.is_handing_over()
        })
    }

    /// Grows with every packet that the process publishes here. `None` while any may be running.
    pub fn progress_when_idle(&self) -> Option<u64> {
        let published =
            |traced: &Traced| traced.doorbell.with_device(|tracer| tracer.write_index());
        self.is_idle()
            .then(|| self.queues().into_iter().filter_map(published).sum())
    }

    fn is_idle(&self) -> bool {
        !self.any_gate(|gate, in_flight| !gate.is_idle(in_flight))
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    fn queues(&self) -> Vec<&'static Traced> {
        self.session.agent.queues.on(self.gpu)
    }

    fn any_gate(&self, test: impl Fn(&mut Gate, &mut InFlight) -> bool) -> bool {
        self.queues()
            .into_iter()
            .any(|traced| traced.with_gate(&test) == Some(true))
    }

    /// Whether any of the program's work waits for nothing but us.
    pub fn is_keeping_work(&self) -> bool {
        self.any_gate(|gate, _| gate.is_keeping_work())
            || self.session.copy_gate.is_keeping_anyone()
    }

    /// Publishes and starts what may go. Returns whether anything is still held.
    pub fn resume(&self) -> bool {
        let is_wanted = |_: &mut Suspension| {
            self.session.is_stopping()
                || self.has_loose_queue()
                || self.any_gate(|gate, _| gate.is_holding_plain())
        };
        if let Some(suspension) = lock(&self.suspension).take_if(is_wanted) {
            // The recording's end would only stop it again.
            if !self.session.is_stopping() {
                suspension.lift();
            }
            self.is_sampling_suspended.store(false, SeqCst);
        }
        for traced in self.queues() {
            traced.doorbell.resume();
        }
        self.session.resume_copies() | self.any_gate(|gate, _| gate.is_holding())
    }

    /// The one that has waited longest.
    pub fn candidate(&self) -> Option<(&'static Traced, Candidate)> {
        let candidate =
            |traced: &'static Traced| Some((traced, traced.with_gate(Gate::candidate)??));
        self.queues()
            .into_iter()
            .filter_map(candidate)
            .min_by_key(|(_, candidate)| candidate.since)
    }

    /// For while the GPU is taken up by a kernel that has overrun.
    pub fn release_held(&self) {
        while let Some((traced, _)) = self.candidate() {
            traced.with_gate(|gate, _| gate.release(Shortfall::GpuBusy));
        }
        self.resume();
    }

    /// Polls, ever more slowly, until there is a result. `None` if the runtime is about to close.
    pub fn wait_for<R>(&self, mut poll: impl FnMut() -> Option<R>) -> Option<R> {
        let start = Instant::now();
        while !self.session.is_abandoned() {
            match poll() {
                None => pause(start),
                result => return result,
            }
        }
        None
    }

    /// Waits for the process's work on the GPU to end, and then lets other processes have it.
    pub fn close(&self, deadline: Instant) -> Result<Closed<'_>, Shortfall> {
        let ReplaySession {
            copy_gate,
            signal_users,
            ..
        } = &*self.session;
        let or_give_up = |is_done: bool| match is_done {
            _ if self.session.is_stopping() => Some(Err(Shortfall::Stopped)),
            true => Some(Ok(())),
            false => (Instant::now() >= deadline).then_some(Err(Shortfall::GpuBusy)),
        };
        let mut exclusive = None;
        let mut try_to_close = || {
            self.session.resume_copies();
            exclusive = copy_gate.close();
            or_give_up(exclusive.is_some())
        };
        self.wait_for(&mut try_to_close)
            .unwrap_or(Err(Shortfall::Stopped))?;
        let closed = Closed {
            gpu_gate: self,
            _copies: exclusive.ok_or(Shortfall::Stopped)?,
        };
        self.is_closed.store(true, SeqCst);
        let is_quiet = || self.is_idle() && copy_gate.is_quiet(signal_users);
        self.wait_for(|| or_give_up(is_quiet()))
            .unwrap_or(Err(Shortfall::Stopped))?;
        self.with_turns(Turns::leave);
        Ok(closed)
    }

    /// Keeps other processes off the closed GPU, until it is opened.
    pub fn exclude_others(&self, _: &Closed) -> Result<(), Shortfall> {
        let deadline = Instant::now() + self.with_turns(|turns| turns.patience());
        let outcome = self.wait_for(|| {
            if self.with_turns(Turns::try_to_be_alone) {
                Some(Ok(()))
            } else if self.session.is_hurried() {
                self.with_turns(Turns::leave);
                Some(Err(Shortfall::Stopped))
            } else if Instant::now() < deadline {
                None
            } else if self.with_turns(Turns::stop_waiting) {
                Some(Ok(()))
            } else {
                Some(Err(Shortfall::NoLease))
            }
        });
        outcome.unwrap_or(Err(Shortfall::Stopped))
    }

    /// Whether the process could start work here while the GPU is closed.
    pub fn has_loose_queue(&self) -> bool {
        let is_unguarded = |traced: &Traced| {
            traced.with_gate(|_, _| ()).is_none() || !traced.doorbell.is_in_force()
        };
        self.session.has_loose_queue.load(SeqCst) || self.queues().into_iter().any(is_unguarded)
    }

    /// Whether some queue has been given work whose end nothing will show.
    pub fn has_blind_queue(&self) -> bool {
        self.any_gate(|gate, _| gate.is_blind())
    }

    /// Why other work could run in the midst of a replay.
    pub fn leak(&self) -> Option<Shortfall> {
        (self.has_loose_queue() || self.has_blind_queue()).then_some(Shortfall::UncontrolledQueue)
    }
}

/// A short kernel is noticed at once, and a long one costs little.
pub fn pause(since: Instant) {
    const SLOW: Duration = Duration::from_millis(1);
    // On a crowded CPU a yield loses a whole time slice, while a sleeper is let back in at once.
    thread_local!(static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });
    let now = Instant::now();
    let waited = since.elapsed();
    if waited >= Duration::from_micros(200) || CROWDED_UNTIL.get() > Some(now) {
        return thread::park_timeout((waited / 16).clamp(Duration::from_micros(10), SLOW));
    }
    thread::yield_now();
    if now.elapsed() >= SLOW {
        CROWDED_UNTIL.set(Some(now + 100 * SLOW));
    }
}
