//! The clock that the program's events are timed by. It stands still while its GPU does the agent's work.

use crate::{hsa::Gpu, sync::lock};
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, sync::Mutex};

/// A program reads a time soon after it was taken.
const MAX_PAUSES: usize = 1 << 18;

/// Holds the clock of each GPU that has measured a kernel.
#[derive(Default)]
pub struct Clocks(Mutex<FxHashMap<Gpu, Clock>>);

/// Tells one GPU's time as the program is to see it, without the passes that were undone.
#[derive(Default)]
pub struct Clock {
    /// Oldest first.
    pauses: VecDeque<Pause>,
}

struct Pause {
    from: u64,
    to: u64,
    /// The length of all earlier ones.
    lag: u64,
}

impl Clocks {
    pub fn with<R>(&self, gpu: Gpu, action: impl FnOnce(&mut Clock) -> R) -> R {
        action(lock(&self.0).entry(gpu).or_default())
    }
}

impl Clock {
    pub fn pause(&mut self, time: u64) {
        let (from, lag) = self.pauses.back().map_or((time, 0), |last| {
            (time.max(last.to), last.lag + (last.to - last.from))
        });
        if self.pauses.len() == MAX_PAUSES {
            self.pauses.pop_front();
        }
        self.pauses.push_back(Pause {
            from,
            to: u64::MAX,
            lag,
        });
    }

    pub fn resume(&mut self, time: u64) {
        if let Some(last) = self.pauses.back_mut().filter(|last| last.to == u64::MAX) {
            last.to = time.max(last.from);
        }
    }

    pub fn reading_at(&self, time: u64) -> u64 {
        let begun = self.pauses.partition_point(|pause| pause.from <= time);
        let Some(&Pause { from, to, lag }) = self.pauses.get(begun.saturating_sub(1)) else {
            return time;
        };
        time.saturating_sub(lag + (time.clamp(from, to) - from))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stands_still_in_each_pause_and_never_goes_back() {
        let mut clock = Clock::default();
        clock.pause(100);
        clock.resume(150);
        clock.pause(160);
        assert_eq!(
            [90, 100, 120, 150, 155, 170].map(|time| clock.reading_at(time)),
            [90, 100, 100, 100, 105, 110]
        );
        clock.resume(200);
        assert_eq!([170, 230].map(|time| clock.reading_at(time)), [110, 140]);
    }
}
