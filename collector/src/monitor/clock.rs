//! The monitor's source of time, which tests replace with one that they advance by hand.

use std::time::{Duration, Instant};

/// A clock tells the time by which the monitor decides that something has stalled.
pub trait Clock {
    fn now(&self) -> Instant;

    fn elapsed(&self, since: Instant) -> Duration {
        self.now().saturating_duration_since(since)
    }
}

/// The system clock is the host's monotonic clock.
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }
}
