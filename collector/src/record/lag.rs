//! Says why a ring has overflowed: the writer held the sources up, gpu-trace did not run, or they were just too fast.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use gpu_trace_capture::event::{Event, Loss};
use gpu_trace_text::duration;

/// Many ticks, and less than a program needs to fill a ring.
const NOTABLE: Duration = Duration::from_millis(50);

pub struct Lag {
    last_sent: Cell<Instant>,
    /// Both count since the sources were last drained on time.
    waited: Cell<Duration>,
    absent: Cell<Duration>,
    last_late: Cell<Instant>,
    /// Each cause is told once.
    has_explained: [Cell<bool>; 3],
}

impl Lag {
    pub fn new(now: Instant) -> Self {
        let (waited, absent, has_explained) = Default::default();
        Self {
            last_sent: now.into(),
            waited,
            absent,
            last_late: now.into(),
            has_explained,
        }
    }

    /// A batch was ready at `asked`, and the writer had room for it at `sent`.
    pub fn note(&self, asked: Instant, sent: Instant) {
        /// A loss shows within a drain or two of its cause.
        const FORGOTTEN: Duration = Duration::from_secs(2);
        let previous = self.last_sent.replace(sent);
        if previous - self.last_late.get() > FORGOTTEN {
            self.waited.take();
            self.absent.take();
        }
        for (total, delay) in [
            (&self.absent, asked - previous),
            (&self.waited, sent - asked),
        ] {
            if delay > NOTABLE {
                total.set(total.get() + delay);
                self.last_late.set(sent);
            }
        }
    }

    /// A remark, if there is an overflow and its cause is news.
    pub fn explain(&self, events: &[Event]) -> Option<String> {
        let is_overflow = |event: &Event| {
            matches!(
                event,
                Event::Lost {
                    cause: Loss::EbpfPacket | Loss::EbpfOther | Loss::AgentRingFull { .. },
                    ..
                }
            )
        };
        if !events.iter().any(is_overflow) {
            return None;
        }
        let waited = self.waited.get();
        let absent = self.absent.get();
        let time = duration(waited.max(absent).as_nanos() as u64);
        let (cause, why) = match () {
            () if waited > absent => (
                0,
                format!("the disk was too slow, and held gpu-trace up for {time}"),
            ),
            () if !absent.is_zero() => (
                1,
                format!("gpu-trace was stopped, or busy elsewhere, for {time}"),
            ),
            () => (2, "they came faster than gpu-trace could read them".into()),
        };
        (!self.has_explained[cause].replace(true))
            .then(|| format!("A ring was full and records were lost, as {why}."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each delay is before a batch was ready, and then before it had room, in milliseconds.
    fn explanation(delays: &[(u64, u64)]) -> String {
        let mut now = Instant::now();
        let lag = Lag::new(now);
        for &(absent, waited) in delays {
            let asked = now + Duration::from_millis(absent);
            now = asked + Duration::from_millis(waited);
            lag.note(asked, now);
        }
        let loss = [Event::Lost {
            cause: Loss::EbpfOther,
            count: 1,
        }];
        assert_eq!(lag.explain(&[Event::Tick(0)]), None);
        let first = lag.explain(&loss).unwrap();
        assert_eq!(lag.explain(&loss), None);
        first
    }

    #[test]
    fn the_longer_recent_delay_is_blamed() {
        assert!(
            explanation(&[(3000, 0), (10, 100)]).contains("stopped, or busy elsewhere, for 3.00s")
        );
        assert!(explanation(&[(100, 900), (10, 900)]).contains("disk was too slow"));
        assert!(
            explanation(&[vec![(10, 5000)], vec![(10, 0); 300]].concat()).contains("came faster")
        );
    }
}
