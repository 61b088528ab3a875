//! Stands in for the completion signals that another tool puts on an intercepted queue's packets.
//!
//! The problem: such a tool resets or destroys a signal as soon as it has fired, and a tool beneath the agent does that
//! past every hook. The ticks would be gone before the agent had read them.
//!
//! The method: the packet carries a signal of the agent's instead. Once that has fired, the tool's own is completed with
//! the same ticks, on the runtime's thread for handlers or by the first thread that polls.
//!
//! The invariant: each of the tool's signals is completed once, and never before an earlier one that has fired.

use crate::{agent, hsa::Signal, sync::lock};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

/// These are the stand-in signals of one queue. Their handlers keep them alive beyond it.
#[derive(Default)]
pub struct Relays(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The relays whose tool has yet to hear of them, oldest first.
    pending: VecDeque<Relay>,
    spare: Vec<Signal>,
    begun: u64,
}

#[derive(Clone, Copy)]
struct Relay {
    number: u64,
    ours: Signal,
    theirs: Signal,
}

impl Relays {
    /// Returns the signal for a packet to carry in place of `theirs`.
    pub fn stand_in_for(&self, theirs: Signal) -> Option<Signal> {
        let mut state = lock(&self.0);
        let ours = state.spare.pop().or_else(Signal::with_interrupt)?;
        let number = state.begun;
        let shared = self.0.clone();
        let finish = move || {
            lock(&shared).forward_up_to(number);
            agent::with(|agent| agent.before_signal_changes(ours));
            ours.rearm();
            lock(&shared).spare.push(ours);
        };
        if !ours.on_completion(finish) {
            state.spare.push(ours);
            return None;
        }
        state.begun += 1;
        state.pending.push_back(Relay {
            number,
            ours,
            theirs,
        });
        Some(ours)
    }

    /// Completes the oldest of the tool's signals, so that it hears of them no later than the program does.
    pub fn forward_ended(&self) {
        let mut state = lock(&self.0);
        while state.pending.front().is_some_and(Relay::forward) {
            state.pending.pop_front();
        }
    }
}

impl State {
    fn forward_up_to(&mut self, number: u64) {
        let mut position = 0;
        while let Some(relay) = self.pending.get(position)
            && relay.number <= number
        {
            if relay.forward() {
                self.pending.remove(position);
            } else {
                position += 1;
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for signal in &self.spare {
            signal.destroy();
        }
    }
}

impl Relay {
    /// Returns false if the packet has yet to end.
    fn forward(&self) -> bool {
        let has_ended = self.ours.value() <= 0;
        if has_ended {
            self.theirs.complete(self.ours.ticks());
        }
        has_ended
    }
}
