//! Lets the processes that count on a GPU take turns, also when each has a collector of its own.
//!
//! The problem: counters belong to a whole GPU, so no other process may run a kernel there while one counts.
//!
//! The method: a readers-writer lock, made of record locks on `/dev/kfd`, which every such process can open. A process
//! shares the lock while its kernels may run, and holds it alone while it counts. Whoever wants it first takes the
//! entrance, and keeps that until it is in. So a taken entrance tells those inside to finish their work and leave.
//!
//! The invariant: a process that holds its seat starts no kernel without the lock. One that has waited for too long gives
//! up its seat and goes on, and so whoever counts then knows that it is not alone.

use crate::hsa::Gpu;
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
};
use std::{
    fs::File,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

/// Offsets among the bytes that stand for one GPU. Each process has the seat of its pid.
const ENTRANCE: Range<i64> = 0..1;
const INSIDE: Range<i64> = 1..2;
const SEATS: Range<i64> = 2..1 << 24;
/// After a wait in vain, waits are short for this many times as long. So a job loses little time to them.
const WARY_FACTOR: u32 = 30;
const SHORT_TIMEOUT: Duration = Duration::from_millis(10);

/// One process's place in the lock of one GPU.
pub struct Turns {
    /// `None` if nothing is counted, or the driver cannot be opened. Every lock is then free.
    driver: Option<Arc<File>>,
    first_byte: i64,
    patience: Duration,
    wary_until: Instant,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Outside,
    /// It has kernels to run, and has waited since then.
    Entering(Instant),
    Sharing,
    /// It starts no more kernels, and leaves when the others have ended.
    Leaving,
    Alone,
    /// It counts beside a process that would not leave. It keeps the entrance, so nobody else counts.
    Crowded,
    /// It runs kernels without the lock, and so has no seat.
    Unseated,
}

impl Turns {
    pub fn new(gpu: Gpu, driver: Option<Arc<File>>, patience: Duration) -> Self {
        let first_byte = i64::from(gpu.driver_id()) * SEATS.end;
        let turns = Self {
            driver,
            first_byte,
            patience,
            wary_until: Instant::now(),
            state: State::Outside,
        };
        turns.take_seat();
        turns
    }

    pub fn may_start_kernels(&self) -> bool {
        matches!(self.state, State::Sharing | State::Unseated)
    }

    /// Whether another process waits for this one, or this one for another.
    pub fn is_handing_over(&self) -> bool {
        matches!(self.state, State::Entering(_) | State::Leaving)
    }

    /// Takes one step, between measurements. `is_idle` is asked only after a step that stopped new kernels. A process that
    /// `is_resting` leaves unasked, so that it is in nobody's way if it is stopped.
    pub fn advance(
        &mut self,
        is_resting: bool,
        has_work: impl Fn() -> bool,
        is_idle: impl Fn() -> bool,
    ) {
        let is_wanted = || self.holder_in(ENTRANCE).is_some();
        self.state = match self.state {
            State::Sharing if is_wanted() || is_resting => State::Leaving,
            State::Leaving if is_idle() => return self.leave(),
            State::Leaving if !is_wanted() => State::Sharing,
            State::Outside if !has_work() => State::Outside,
            State::Outside | State::Entering(_) | State::Unseated
                if self.try_enter(libc::F_RDLCK) =>
            {
                State::Sharing
            }
            State::Outside => State::Entering(Instant::now()),
            State::Entering(since) if since.elapsed() >= self.patience() => {
                self.waited_in_vain();
                return self.end();
            }
            state => state,
        };
    }

    /// Only while none of the process's kernels runs, or can start.
    pub fn leave(&mut self) {
        self.set(libc::F_UNLCK, ENTRANCE.start..INSIDE.end);
        self.state = State::Outside;
    }

    /// After [`Self::leave`]. It is to be called until it succeeds, or the caller leaves again.
    pub fn try_to_be_alone(&mut self) -> bool {
        let is_alone = self.try_enter(libc::F_WRLCK);
        if is_alone {
            self.state = State::Alone;
        }
        is_alone
    }

    /// After trying to be alone for too long. Returns whether it may count all the same, as nobody else does.
    pub fn stop_waiting(&mut self) -> bool {
        self.waited_in_vain();
        if self.set(libc::F_WRLCK, ENTRANCE) && self.set(libc::F_RDLCK, INSIDE) {
            self.state = State::Crowded;
        } else {
            self.end();
        }
        self.is_crowded()
    }

    pub fn is_crowded(&self) -> bool {
        self.state == State::Crowded
    }

    /// After a measurement, or an attempt at one.
    pub fn share_again(&mut self) {
        if matches!(self.state, State::Alone | State::Crowded) {
            self.set(libc::F_RDLCK, INSIDE);
            self.set(libc::F_UNLCK, ENTRANCE);
            self.state = State::Sharing;
        }
    }

    /// How long to wait for the lock.
    pub fn patience(&self) -> Duration {
        if Instant::now() < self.wary_until {
            self.patience.min(SHORT_TIMEOUT)
        } else {
            self.patience
        }
    }

    fn waited_in_vain(&mut self) {
        if Instant::now() >= self.wary_until {
            self.wary_until = Instant::now() + WARY_FACTOR * self.patience;
        }
    }

    /// How many other processes take turns on this GPU.
    pub fn peers(&self) -> usize {
        let mut unsearched = vec![SEATS];
        let mut peers = 0;
        while let Some(seats) = unsearched.pop() {
            if let Some(seat) = self.holder_in(seats.clone()) {
                peers += 1;
                unsearched.extend([seats.start..seat.start, seat.end..seats.end]);
            }
        }
        peers
    }

    /// Gives up the seat too. From then on the process's kernels take no turns.
    pub fn end(&mut self) {
        self.set(libc::F_UNLCK, 0..SEATS.end);
        self.state = State::Unseated;
    }

    fn try_enter(&self, kind: i32) -> bool {
        let is_in = self.set(libc::F_WRLCK, ENTRANCE) && self.set(kind, INSIDE);
        if is_in {
            self.set(libc::F_UNLCK, ENTRANCE);
            // Closing any descriptor of the file takes all of a process's locks away, so the seat may be gone.
            self.take_seat();
        }
        is_in
    }

    fn take_seat(&self) {
        let seat = SEATS.start + i64::from(std::process::id());
        // Two containers may have the same pid.
        self.set(libc::F_RDLCK, seat..seat + 1);
    }

    /// Returns false if another process is in the way.
    fn set(&self, kind: i32, bytes: Range<i64>) -> bool {
        let Some(driver) = &self.driver else {
            return true;
        };
        let result = fcntl(driver, FcntlArg::F_SETLK(&self.request(kind, bytes)));
        !matches!(result, Err(Errno::EAGAIN | Errno::EACCES))
    }

    /// The bytes of one of the locks that other processes hold among these.
    fn holder_in(&self, bytes: Range<i64>) -> Option<Range<i64>> {
        if bytes.is_empty() {
            return None;
        }
        let mut lock = self.request(libc::F_WRLCK, bytes.clone());
        fcntl(self.driver.as_ref()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        let start = lock.l_start - self.first_byte;
        // A length of 0 stands for all the rest of the file.
        let end = if lock.l_len == 0 {
            bytes.end
        } else {
            start + lock.l_len
        };
        (i32::from(lock.l_type) != libc::F_UNLCK).then_some(start..end)
    }

    fn request(&self, kind: i32, bytes: Range<i64>) -> libc::flock {
        libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: self.first_byte + bytes.start,
            l_len: bytes.end - bytes.start,
            l_pid: 0,
        }
    }
}
