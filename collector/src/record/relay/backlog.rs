//! The signals that gpu-trace has received, while it is still open whether the command has got them too.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use nix::unistd::Pid;

/// How long a sender that goes through a job's processes one by one may take from gpu-trace to the witness. It is short,
/// as a later signal to the group, even SIGKILL, overtakes one that is held.
const GRACE: Duration = Duration::from_millis(50);
/// The same for a sender that still runs or waits for a CPU, or that has come to the witness first.
const LONG_GRACE: Duration = Duration::from_millis(200);
/// How often to look whether a sender has come to rest.
const SENDER_POLL_PERIOD: Duration = Duration::from_millis(5);
/// The kernel merges a standard signal with one that is pending. `timeout` relies on that: it signals its child, and
/// then its whole group.
const MERGE_WINDOW: Duration = Duration::from_millis(20);
/// The longest that a signal from before the command's start waits after it.
const MAX_START_DELAY: Duration = Duration::from_secs(2);
const FIRST_REAL_TIME_SIGNAL: i32 = 32;
pub const STOP_SIGNALS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Received {
    pub number: i32,
    /// What `sigqueue` sent with it.
    pub value: Option<u64>,
    /// Such as Ctrl-C, which a terminal sends to the whole process group.
    pub is_from_terminal: bool,
    /// 0 for the kernel, or a process outside our pid namespace.
    pub sender: Pid,
}

#[derive(Debug)]
pub struct Held {
    pub signal: Received,
    /// Whether it was sent to our whole process group, which the command has left.
    pub is_for_group: bool,
    /// Whether it came before the command was there to get it.
    is_early: bool,
    arrival: Instant,
    due: Instant,
}

#[derive(Default)]
pub struct Backlog {
    held: VecDeque<Held>,
    /// What the witness has got and gpu-trace has not yet, and when.
    sightings: Vec<(i32, Instant)>,
}

impl Backlog {
    pub fn receive(&mut self, signal: Received, now: Instant) {
        // As in the kernel, stopping and continuing cancel each other.
        if signal.number == libc::SIGCONT {
            self.held
                .retain(|held| !STOP_SIGNALS.contains(&held.signal.number));
        } else if STOP_SIGNALS.contains(&signal.number) {
            self.held.retain(|held| held.signal.number != libc::SIGCONT);
        }
        self.sightings.retain(|&(_, time)| now < time + LONG_GRACE);
        if let Some(position) = self
            .sightings
            .iter()
            .position(|&(number, _)| number == signal.number)
        {
            self.sightings.remove(position);
            return;
        }
        self.held.push_back(Held {
            signal,
            is_for_group: false,
            is_early: false,
            arrival: now,
            due: now + GRACE,
        });
    }

    /// The command starts `now`, later than it would have without gpu-trace, which `began` then. Each signal so far is
    /// put off by as much, so that it finds the command as far on, and with its handlers. A key acts at once.
    pub fn start_command(&mut self, began: Instant, now: Instant) {
        for held in &mut self.held {
            let delay = if held.signal.is_from_terminal {
                Duration::ZERO
            } else {
                held.arrival - began
            };
            held.due = now + delay.min(MAX_START_DELAY);
            held.is_early = true;
        }
    }

    /// The witness has got this signal, and so the command has.
    pub fn cancel(&mut self, number: i32, now: Instant) {
        let is_same = |held: &Held| held.signal.number == number && !held.is_early;
        let Some(newest) = self.held.iter().rposition(is_same) else {
            self.sightings.push((number, now));
            return;
        };
        self.held.remove(newest);
        if number < FIRST_REAL_TIME_SIGNAL {
            self.held
                .retain(|held| !is_same(held) || now >= held.arrival + MERGE_WINDOW);
        }
    }

    pub fn mark_for_group(&mut self, number: i32) {
        if let Some(held) = self
            .held
            .iter_mut()
            .rfind(|held| held.signal.number == number && !held.is_for_group)
        {
            held.is_for_group = true;
        }
    }

    /// On a loaded host, a sender can lose its CPU between two processes for longer than the grace.
    pub fn wait_for_busy_senders(&mut self, now: Instant, is_busy: impl Fn(Pid) -> bool) {
        for held in &mut self.held {
            let may_wait = !held.is_early && now < held.arrival + LONG_GRACE;
            if held.due <= now && may_wait && is_busy(held.signal.sender) {
                held.due = now + SENDER_POLL_PERIOD;
                // Those behind it wait anyway.
                return;
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.held.front().map(|held| held.due)
    }

    /// They leave in the order in which they came.
    pub fn take_due(&mut self, now: Instant) -> Option<Held> {
        self.held.pop_front_if(|held| held.due <= now)
    }
}

#[cfg(test)]
mod tests {
    use libc::{SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGUSR1};

    use super::*;

    const REAL_TIME: i32 = 40;

    struct Rig {
        backlog: Backlog,
        began: Instant,
    }

    impl Rig {
        fn new() -> Self {
            Self {
                backlog: Backlog::default(),
                began: Instant::now(),
            }
        }

        fn at(&self, milliseconds: u64) -> Instant {
            self.began + Duration::from_millis(milliseconds)
        }

        fn receive(&mut self, number: i32, time: u64) {
            let signal = Received {
                number,
                value: None,
                is_from_terminal: number == SIGINT,
                sender: Pid::from_raw(1),
            };
            self.backlog.receive(signal, self.at(time));
        }

        fn cancel(&mut self, number: i32, time: u64) {
            self.backlog.cancel(number, self.at(time));
        }

        fn due(&mut self, time: u64) -> Vec<i32> {
            let now = self.at(time);
            std::iter::from_fn(|| self.backlog.take_due(now))
                .map(|held| held.signal.number)
                .collect()
        }
    }

    #[test]
    fn what_the_witness_lacks_is_passed_on_in_order_after_the_grace() {
        let mut rig = Rig::new();
        rig.receive(SIGTERM, 0);
        rig.receive(SIGUSR1, 1);
        rig.receive(SIGTERM, 2);
        assert!(rig.due(49).is_empty());
        assert_eq!(rig.due(52), [SIGTERM, SIGUSR1, SIGTERM]);
    }

    #[test]
    fn a_busy_sender_is_waited_for_but_not_for_ever() {
        for (is_busy, time, is_passed_on) in
            [(false, 50, true), (true, 190, false), (true, 200, true)]
        {
            let mut rig = Rig::new();
            rig.receive(SIGTERM, 0);
            rig.backlog.wait_for_busy_senders(rig.at(time), |_| is_busy);
            assert_eq!(rig.due(time) == [SIGTERM], is_passed_on, "{time}");
        }
    }

    #[test]
    fn a_sighting_cancels_one_signal_whichever_comes_first() {
        let mut rig = Rig::new();
        rig.receive(SIGTERM, 0);
        rig.cancel(SIGTERM, 150);
        rig.cancel(SIGUSR1, 150);
        rig.receive(SIGUSR1, 160);
        rig.receive(SIGUSR1, 161);
        assert_eq!(rig.due(1000), [SIGUSR1]);
    }

    #[test]
    fn an_old_sighting_cancels_nothing() {
        let mut rig = Rig::new();
        rig.cancel(SIGTERM, 0);
        rig.receive(SIGTERM, 200);
        assert_eq!(rig.due(1000), [SIGTERM]);
    }

    #[test]
    fn only_standard_signals_merge_and_only_when_close() {
        let mut rig = Rig::new();
        for (number, first) in [(SIGUSR1, 0), (SIGTERM, 99), (REAL_TIME, 99)] {
            rig.receive(number, first);
            rig.receive(number, 100);
            rig.cancel(number, 100);
        }
        assert_eq!(rig.due(1000), [SIGUSR1, REAL_TIME]);
    }

    #[test]
    fn a_stop_is_not_passed_on_after_the_group_has_been_continued() {
        let mut rig = Rig::new();
        rig.receive(SIGTSTP, 0);
        rig.receive(SIGCONT, 50);
        rig.cancel(SIGCONT, 50);
        assert!(rig.due(1000).is_empty());
    }

    #[test]
    fn an_early_signal_finds_the_command_as_old_as_gpu_trace_was() {
        let mut rig = Rig::new();
        rig.receive(SIGINT, 100);
        rig.receive(SIGUSR1, 300);
        rig.backlog.start_command(rig.began, rig.at(500));
        assert_eq!(rig.due(500), [SIGINT]);
        rig.receive(SIGUSR1, 600);
        rig.cancel(SIGUSR1, 600);
        assert!(rig.due(799).is_empty());
        assert_eq!(rig.due(800), [SIGUSR1]);
    }
}
