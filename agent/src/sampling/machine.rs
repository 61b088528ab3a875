//! The life cycle of sampling on one GPU. `tests/sampling.rs` checks this file under loom.
//!
//! ```text
//!            start               stop                 flush
//!   Off ───────────────► On ───────────────► Stopped ───────► Off
//!    │ it fails          │ it fails          ▲    │ it fails: the next round flushes again
//!    └────► Doubtful ◄───┘                   │
//!               └────────────────────────────┘ stop, in the next round
//! ```
//!
//! Sampling should be on if the recording wants it, no replay has suspended it, and it is not over. Only the GPU's own
//! thread calls the device, in rounds: each reads those wishes under the lock, and moves towards them. Any other thread
//! changes a wish, and waits for the outcome of a round that began after that. So:
//!
//! - Nothing that the recording wants can override a suspension, since no round starts without having read it.
//! - A caller that finds a transition under way gets the outcome of its own wish, and not a guess.
//! - A runtime that hangs holds up only the GPU's thread. Every caller has a deadline.
//! - Counters may run only after a suspension that returned `Ok`, which means `Off`.

use super::{Condvar, Mutex, lock};
use std::{
    collections::BTreeMap,
    sync::PoisonError,
    time::{Duration, Instant},
};

/// A device is the sampling hardware of one GPU, as the state machine drives it.
pub trait Device {
    /// Whether the recording wants samples now, and this process may take them.
    fn is_wanted(&mut self) -> bool;
    /// After a failure, samples may be being taken all the same.
    fn start(&mut self) -> bool;
    /// Succeeds only if no more samples are being taken, whatever came before.
    fn stop(&mut self) -> bool;
    /// Delivers every sample taken so far.
    fn flush(&mut self) -> bool;
    /// A round has ended in `Off`.
    fn rest(&mut self);
}

/// A phase is a state of sampling on one GPU, as drawn at the top of this file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Off,
    On,
    Doubtful,
    /// Sampling has stopped, with samples left on the device.
    Stopped,
}

/// A call is one of the device's operations that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Start,
    Stop,
    Flush,
}

/// A failure says why a caller's wish was not met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Refused(Call),
    Overdue,
}

/// An outcome is the phase in which a round ended, which is `On` or `Off` if all went well.
pub type Outcome = Result<Phase, Failure>;

/// The machine holds the wishes for one GPU's sampling, and hands each caller the outcome of a round.
#[derive(Default)]
pub struct Machine {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_suspended: bool,
    is_over: bool,
    /// How many callers there have been, which is the last one's ticket.
    asked: u64,
    /// The outcomes by ticket, for the callers that still wait.
    outcomes: BTreeMap<u64, Option<Outcome>>,
    /// The outcome of the very last round.
    ending: Option<Outcome>,
}

impl Machine {
    /// Only the thread that has the GPU's turn may call this. A suspension holds until that thread lifts it, whatever
    /// the outcome.
    pub fn suspend(&self, is_suspended: bool, deadline: Instant) -> Outcome {
        self.ask(deadline, |state| state.is_suspended = is_suspended)
    }

    /// Follows a change in what the recording wants.
    pub fn follow_recording(&self, deadline: Instant) -> Outcome {
        self.ask(deadline, |_| {})
    }

    pub fn end(&self, deadline: Instant) -> Outcome {
        self.ask(deadline, |state| state.is_over = true)
    }

    fn ask(&self, deadline: Instant, change: impl FnOnce(&mut State)) -> Outcome {
        let mut state = lock(&self.state);
        change(&mut state);
        state.asked += 1;
        let ticket = state.asked;
        let ending = state.ending;
        state.outcomes.insert(ticket, ending);
        self.changed.notify_all();
        while let (None, Some(left)) = (
            state.outcomes[&ticket],
            deadline.checked_duration_since(Instant::now()),
        ) {
            state = self
                .changed
                .wait_timeout(state, left)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        state
            .outcomes
            .remove(&ticket)
            .flatten()
            .unwrap_or(Err(Failure::Overdue))
    }

    /// The GPU's thread. After a `pause` without a caller it does a round by itself. It returns after the round that
    /// finds sampling to be over, having called `last`.
    pub fn serve<D: Device>(
        &self,
        device: &mut D,
        pause: impl Fn(&D) -> Duration,
        last: impl FnOnce(&mut D),
    ) {
        /// The runtime may go right after the last round, so that cannot be left to a later one.
        const LAST_TRIES: usize = 3;
        let mut phase = Phase::Off;
        let mut answered = 0;
        loop {
            let mut state = lock(&self.state);
            if answered == state.asked {
                state = self
                    .changed
                    .wait_timeout(state, pause(device))
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
            let State {
                asked,
                is_suspended,
                is_over,
                ..
            } = *state;
            drop(state);
            if is_over {
                let mut tries = (0..LAST_TRIES).map(|_| round(&mut phase, false, device));
                let outcome = tries
                    .find(Result::is_ok)
                    .unwrap_or(Err(Failure::Refused(Call::Stop)));
                last(device);
                lock(&self.state).ending = Some(outcome);
                return self.answer(u64::MAX, outcome);
            }
            let outcome = round(&mut phase, device.is_wanted() && !is_suspended, device);
            self.answer(asked, outcome);
            answered = asked;
        }
    }

    fn answer(&self, last_ticket: u64, outcome: Outcome) {
        let mut state = lock(&self.state);
        for (_, waiting) in state.outcomes.range_mut(..=last_ticket) {
            let _ = waiting.get_or_insert(outcome);
        }
        self.changed.notify_all();
    }
}

fn round(phase: &mut Phase, should_be_on: bool, device: &mut impl Device) -> Outcome {
    let check = |is_done: bool, call| {
        if is_done {
            Ok(())
        } else {
            Err(Failure::Refused(call))
        }
    };
    if *phase == Phase::On && should_be_on {
        // The runtime's own reader seldom survives a restart, and delivers only whole buffers.
        return check(device.flush(), Call::Flush).map(|()| Phase::On);
    }
    if matches!(*phase, Phase::On | Phase::Doubtful) {
        *phase = Phase::Doubtful;
        check(device.stop(), Call::Stop)?;
        *phase = Phase::Stopped;
    }
    if *phase == Phase::Stopped {
        check(device.flush(), Call::Flush)?;
        *phase = Phase::Off;
    }
    if should_be_on {
        *phase = Phase::Doubtful;
        check(device.start(), Call::Start)?;
        *phase = Phase::On;
    } else {
        device.rest();
    }
    Ok(*phase)
}
