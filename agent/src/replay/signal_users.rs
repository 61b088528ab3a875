//! Tells from the program's own signals whether the work that will decrement them has ended.

use crate::{hsa::Signal, sync::lock};
use rustc_hash::FxHashMap;
use std::sync::Mutex;

/// Counts the packets and copies that will yet decrement each of the program's signals.
#[derive(Default)]
pub struct SignalUsers(Mutex<FxHashMap<Signal, Use>>);

#[derive(Clone, Copy)]
struct Use {
    first_value: i64,
    /// Several packets and copies may count one signal down.
    count: i64,
    old_end: u64,
}

impl Use {
    fn has_ended(self, signal: Signal) -> bool {
        let last_value = self.first_value.saturating_sub(self.count);
        signal.value() <= if self.first_value > 0 { last_value.max(0) } else { last_value }
            // The program may have reset the value in a way that no hook sees.
            || self.count == 1 && signal.ticks()[1] != self.old_end
    }
}

impl SignalUsers {
    /// Before the device can see the work.
    pub fn add(&self, signal: Signal) {
        let mut signal_users = lock(&self.0);
        let earlier = signal_users
            .get(&signal)
            .copied()
            .filter(|earlier| !earlier.has_ended(signal));
        let first = || Use {
            first_value: signal.value(),
            count: 1,
            old_end: signal.ticks()[1],
        };
        signal_users.insert(
            signal,
            earlier.map_or_else(first, |earlier| Use {
                count: earlier.count + 1,
                ..earlier
            }),
        );
    }

    pub fn have_ended(&self, signal: Signal) -> bool {
        let mut signal_users = lock(&self.0);
        let have_ended = signal_users
            .get(&signal)
            .is_none_or(|its| its.has_ended(signal));
        if have_ended {
            signal_users.remove(&signal);
        }
        have_ended
    }

    pub fn forget(&self, signal: Signal) {
        lock(&self.0).remove(&signal);
    }
}
