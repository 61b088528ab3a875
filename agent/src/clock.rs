//! `CLOCK_BOOTTIME`, for a fifth of the price: within a burst of calls, a thread counts on from its last reading with
//! the processor's cycle counter.

use crate::os;
use std::cell::Cell;

/// The longest that a thread counts on: some 200 µs. No error outlasts that, even if the counter jumps.
const SPAN_CYCLES: u64 = 1 << 19;
/// A reading that took longer was interrupted, and does not say when it was made.
const PROMPT_CYCLES: u64 = 512;
const FRACTION_BITS: u32 = 32;

thread_local!(static WATCH: Stopwatch = const { Stopwatch::new() });

/// Returns the time, which never goes back on one thread. It is right to a few hundred nanoseconds, or to some
/// microseconds at the moment that the clock's rate is changed.
#[inline(always)]
pub fn now() -> u64 {
    WATCH.with(|watch| watch.now(os::cycles, os::boot_time))
}

struct Stopwatch {
    /// The last prompt reading.
    cycles: Cell<u64>,
    time: Cell<u64>,
    /// Nanoseconds in a cycle, between that reading and the one before.
    rate: Cell<u64>,
    /// [`SPAN_CYCLES`] if the rate was the same twice, or else 0.
    span: Cell<u64>,
    last_told: Cell<u64>,
}

impl Stopwatch {
    const fn new() -> Self {
        const fn zero() -> Cell<u64> {
            Cell::new(0)
        }
        Self {
            cycles: zero(),
            time: zero(),
            rate: zero(),
            span: zero(),
            last_told: zero(),
        }
    }

    #[inline(always)]
    fn now(&self, cycles: impl Fn() -> u64, clock: impl Fn() -> u64) -> u64 {
        let elapsed = cycles().wrapping_sub(self.cycles.get());
        let time = match elapsed < self.span.get() {
            true => self.time.get() + ((elapsed * self.rate.get()) >> FRACTION_BITS),
            false => self.read(cycles, clock),
        };
        self.last_told.update(|last| last.max(time));
        self.last_told.get()
    }

    #[cold]
    #[inline(never)]
    fn read(&self, cycles: impl Fn() -> u64, clock: impl Fn() -> u64) -> u64 {
        let before = cycles();
        let time = clock();
        let after = cycles();
        let elapsed = after.wrapping_sub(self.cycles.get());
        if after.wrapping_sub(before) <= PROMPT_CYCLES && elapsed >= SPAN_CYCLES {
            let rate = (u128::from(time.wrapping_sub(self.time.get())) << FRACTION_BITS)
                / u128::from(elapsed);
            // No counter is slower than the clock. One that stood still while the machine slept would seem so.
            let rate = u32::try_from(rate).map_or(0, u64::from);
            let is_steady = rate.abs_diff(self.rate.replace(rate)) < rate / 2048;
            self.span.set(if is_steady { SPAN_CYCLES } else { 0 });
            self.cycles.set(after);
            self.time.set(time);
        }
        time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A counter of 2.5 GHz, beside a clock that takes 30 ns to read.
    struct Machine {
        time: Cell<u64>,
        cycles: Cell<u64>,
        readings: Cell<u32>,
        /// An interruption of this length strikes at the end of the next reading.
        interruption: Cell<u64>,
        watch: Stopwatch,
    }

    impl Machine {
        fn warm() -> Self {
            let time = 5_000_000_000.into();
            let cycles = 77_000_000_000.into();
            let watch = Stopwatch::new();
            let machine = Self {
                time,
                cycles,
                readings: 0.into(),
                interruption: 0.into(),
                watch,
            };
            machine.worst_error(1000);
            machine
        }

        fn pass(&self, ns: u64) {
            self.time.update(|time| time + ns);
            self.cycles.update(|cycles| cycles + ns * 5 / 2);
        }

        fn now(&self) -> u64 {
            let clock = || {
                let time = self.time.get();
                self.readings.update(|readings| readings + 1);
                self.pass(30 + self.interruption.take());
                time
            };
            self.watch.now(|| self.cycles.get(), clock)
        }

        /// Returns the worst error of calls that are a microsecond apart.
        fn worst_error(&self, calls: u32) -> u64 {
            let error = |_| {
                self.pass(1000);
                self.time.get().abs_diff(self.now())
            };
            (0..calls).map(error).max().unwrap()
        }
    }

    #[test]
    fn a_burst_seldom_reads_the_clock() {
        let machine = Machine::warm();
        machine.readings.set(0);
        assert!(machine.worst_error(10_000) <= 32);
        assert!(
            (40..60).contains(&machine.readings.get()),
            "{}",
            machine.readings.get()
        );
    }

    #[test]
    fn an_interrupted_reading_is_not_counted_from() {
        let machine = Machine::warm();
        // After so long, it hardly changes the rate.
        machine.pass(10_000_000_000);
        machine.interruption.set(2_000_000);
        assert!(machine.worst_error(1000) <= 32);
    }

    #[test]
    fn a_sleep_of_the_machine_spoils_no_time() {
        for (counted, kept) in [(SPAN_CYCLES, 1), (0, 0)] {
            let machine = Machine::warm();
            machine.time.update(|time| time + 60_000_000_000);
            machine.cycles.update(|cycles| cycles * kept + counted);
            assert!(machine.worst_error(1000) <= 32);
        }
    }

    #[test]
    fn time_does_not_go_back_when_the_clock_is_slowed() {
        let machine = Machine::warm();
        let slowly = |_| {
            machine.pass(100);
            machine.time.update(|time| time - 10);
            machine.now()
        };
        assert!((0..10_000).map(slowly).is_sorted());
    }

    #[test]
    fn it_keeps_to_the_real_clock() {
        let error = |_| {
            let before = os::boot_time();
            let time = now();
            let after = os::boot_time();
            time.abs_diff(time.clamp(before, after))
        };
        let mut errors: Vec<_> = (0..100_000).map(error).collect();
        errors.sort_unstable();
        // The rest leaves room for a daemon that steers the clock.
        assert!(
            errors[90_000] < 500 && errors[99_999] < 50_000,
            "{:?}",
            [errors[90_000], errors[99_999]]
        );
    }
}
