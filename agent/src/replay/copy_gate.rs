//! The program's copies and its other calls that touch device memory, which all wait while a kernel is measured.
//!
//! A copy is handed to its engine only once the signals that it depends on have fired. Otherwise one that waits for a
//! held kernel would keep the GPU from ever falling quiet, and block the snapshot's copies behind it.

use super::signal_users::SignalUsers;
use crate::{
    hsa::{SUCCESS, Signal, Status},
    sync::lock,
};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// Is given the signals to wait for, and whether it has been put off.
type Start = Box<dyn FnOnce(&[Signal], bool) -> Status + Send>;

/// Holds the program's copies back while any GPU is closed.
#[derive(Default)]
pub struct CopyGate {
    state: Mutex<State>,
    reopened: Condvar,
}

#[derive(Default)]
struct State {
    /// How many GPUs are closed for a measurement.
    exclusive_holders: u32,
    sharers: u32,
    /// Threads that wait to become sharers.
    queueing: u32,
    deferred: Vec<Deferred>,
    /// The completion signals of copies that have been started.
    started: Vec<Signal>,
    is_over: bool,
}

struct Deferred {
    /// Those that have not been seen to fire.
    after: Vec<Signal>,
    done: Signal,
    start: Start,
}

/// No measurement begins while this lives.
pub struct SharedGuard(Arc<CopyGate>);

/// No copy starts, and no shared guard is given out, while this lives.
pub struct ExclusiveGuard(Arc<CopyGate>);

impl CopyGate {
    pub fn share(self: &Arc<Self>) -> SharedGuard {
        let mut state = lock(&self.state);
        state.queueing += 1;
        let mut state = self
            .reopened
            .wait_while(state, |state| state.exclusive_holders > 0)
            .unwrap_or_else(PoisonError::into_inner);
        state.queueing -= 1;
        state.sharers += 1;
        SharedGuard(self.clone())
    }

    /// `None` while others still wait from the last exclusive guard, so that GPUs that take turns cannot starve them.
    pub fn close(self: &Arc<Self>) -> Option<ExclusiveGuard> {
        let mut state = lock(&self.state);
        (!state.is_keeping_anyone()).then(|| {
            state.exclusive_holders += 1;
            ExclusiveGuard(self.clone())
        })
    }

    pub fn is_keeping_anyone(&self) -> bool {
        lock(&self.state).is_keeping_anyone()
    }

    pub fn is_quiet(&self, signal_users: &SignalUsers) -> bool {
        let mut state = lock(&self.state);
        state
            .started
            .retain(|&signal| !signal_users.have_ended(signal));
        state.sharers == 0 && state.started.is_empty()
    }

    /// Starts a copy, or returns `None` after putting it off.
    pub fn copy(
        self: &Arc<Self>,
        after: &[Signal],
        done: Signal,
        start: impl FnOnce(&[Signal], bool) -> Status + Send + 'static,
        signal_users: &SignalUsers,
    ) -> Option<Status> {
        let mut state = lock(&self.state);
        if state.exclusive_holders > 0
            || !state.is_over && after.iter().any(|signal| signal.value() != 0)
        {
            state.deferred.push(Deferred {
                after: after.into(),
                done,
                start: Box::new(start),
            });
            return None;
        }
        state.sharers += 1;
        drop(state);
        Some(SharedGuard(self.clone()).start(done, || start(after, false), signal_users))
    }

    /// Starts the copies whose turn has come. Returns whether any is left.
    pub fn resume(self: &Arc<Self>, signal_users: &SignalUsers) -> bool {
        loop {
            let mut state = lock(&self.state);
            let is_over = state.is_over;
            let next = state
                .deferred
                .iter_mut()
                .position(|copy| copy.is_ready() || is_over);
            let Some(next) = next.filter(|_| state.exclusive_holders == 0) else {
                return !state.deferred.is_empty();
            };
            let Deferred { after, done, start } = state.deferred.remove(next);
            state.sharers += 1;
            drop(state);
            if SharedGuard(self.clone()).start(done, || start(&after, true), signal_users)
                != SUCCESS
            {
                // As the runtime reports a copy that fails after its call has returned.
                done.set(-1);
            }
        }
    }

    /// From now on a copy waits for its signals in its engine.
    pub fn end(&self) {
        lock(&self.state).is_over = true;
    }
}

impl State {
    fn is_keeping_anyone(&mut self) -> bool {
        self.queueing > 0 || self.deferred.iter_mut().any(Deferred::is_ready)
    }
}

impl Deferred {
    fn is_ready(&mut self) -> bool {
        self.after.retain(|signal| signal.value() != 0);
        self.after.is_empty()
    }
}

impl SharedGuard {
    fn start(
        self,
        done: Signal,
        start: impl FnOnce() -> Status,
        signal_users: &SignalUsers,
    ) -> Status {
        signal_users.add(done);
        let status = start();
        let mut state = lock(&self.0.state);
        state
            .started
            .retain(|&signal| signal != done && !signal_users.have_ended(signal));
        if status == SUCCESS {
            state.started.push(done)
        } else {
            signal_users.forget(done)
        }
        status
    }
}

impl Drop for SharedGuard {
    fn drop(&mut self) {
        lock(&self.0.state).sharers -= 1;
    }
}

impl Drop for ExclusiveGuard {
    fn drop(&mut self) {
        lock(&self.0.state).exclusive_holders -= 1;
        self.0.reopened.notify_all();
    }
}
