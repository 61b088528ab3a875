//! Signals, which start at 1 and are done at 0.

use std::{
    ptr::null,
    thread,
    time::{Duration, Instant},
};

use gpu_trace_common::hsa;

use super::{Handle, Runtime, call};
use crate::{Failure, Task};

/// A signal tells that a packet or a copy is done, or lets a barrier pass.
#[derive(Clone, Copy)]
pub struct Signal {
    runtime: &'static Runtime,
    pub handle: Handle,
}

impl Signal {
    pub fn new(runtime: &'static Runtime) -> Result<Self, Failure> {
        let mut handle = 0;
        // SAFETY: the list of consumers is empty.
        unsafe { call!(runtime.api, hsa_signal_create(1, 0, null(), &mut handle))? };
        Ok(Self { runtime, handle })
    }

    pub fn is_done(self) -> bool {
        // SAFETY: the signal is never destroyed.
        unsafe { (self.runtime.api.hsa_signal_load_scacquire)(self.handle) == 0 }
    }

    pub fn set(self, value: i64) {
        // SAFETY: the signal is never destroyed.
        unsafe { (self.runtime.api.hsa_signal_store_screlease)(self.handle, value) }
    }

    /// Polls until it is done, or the patience is over.
    pub fn wait(self, task: Task) -> Result<(), Failure> {
        self.runtime.poll(task, || self.is_done())
    }

    /// Sleeps in the driver for as long as the runtime does, and says whether the signal was done by then.
    pub fn sleep(self) -> bool {
        const EQUAL: u32 = 0;
        const BLOCKED: u32 = 0;
        let wait = self.runtime.api.hsa_signal_wait_scacquire;
        // SAFETY: the signal is never destroyed.
        unsafe { wait(self.handle, EQUAL, 0, u64::MAX, BLOCKED) == 0 }
    }

    /// The start and the end that the device has stamped on it.
    pub fn ticks(self) -> [u64; 2] {
        // SAFETY: a signal's handle is its address. The device may write there, so the read is volatile.
        let signal = unsafe { (self.handle as *const hsa::Signal).read_volatile() };
        [signal.start_tick, signal.end_tick]
    }
}

impl Runtime {
    /// Spins at first, so that what comes at once is seen at once.
    pub(super) fn poll(&self, task: Task, is_over: impl Fn() -> bool) -> Result<(), Failure> {
        const SPINNING: Duration = Duration::from_micros(200);
        let start = Instant::now();
        loop {
            // The time is taken first, as this thread may be held up for longer than the patience.
            let waited = start.elapsed();
            if is_over() {
                return Ok(());
            } else if waited > self.patience {
                return Err(Failure::Stalled(task));
            } else if waited > SPINNING {
                thread::sleep(SPINNING);
            }
        }
    }
}
