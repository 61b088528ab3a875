//! Signals, read in place as the device writes them.

use super::{Gpu, Queue, SUCCESS, table};
use gpu_trace_common::{
    aql::{Condition, Packet},
    hsa::{DOORBELL, Signal as Layout},
};
use std::{
    mem::offset_of,
    num::NonZeroUsize,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// This is a live `hsa_signal_t`. Only the runtime and the program make these, and the agent lets go of each one before
/// it is destroyed.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signal(pub(super) NonZeroUsize);

impl Signal {
    /// Creates a signal of value 1. Naming only a GPU as its consumer spares it an interrupt and a driver event.
    pub fn quiet(gpu: Gpu) -> Option<Self> {
        let mut signal = None;
        // SAFETY: the pointers are to locals.
        let status = unsafe { table::SIGNAL_CREATE.original()(1, 1, &gpu, &mut signal) };
        signal.filter(|_| status == SUCCESS)
    }

    /// The packet must be on its way to the device, which trusts the handle too.
    pub fn completed_by(packet: &Packet) -> Option<Self> {
        NonZeroUsize::new(packet.completion_signal as usize).map(Self)
    }

    /// The condition must be that of a barrier that is on its way to the device.
    pub fn meets(condition: &Condition) -> bool {
        NonZeroUsize::new(condition.signal as usize)
            .is_none_or(|handle| condition.is_met_by(Self(handle).value()))
    }

    pub fn set(self, value: i64) {
        table::SIGNAL_STORE[0].original()(self, value);
    }

    pub fn decrement(self) {
        table::SIGNAL_SUBTRACT.original()(self, 1);
    }

    /// Does what the device does at the end of a packet.
    pub fn complete(self, [start, end]: [u64; 2]) {
        self.field(offset_of!(Layout, start_tick))
            .store(start, Relaxed);
        // Release: pairs with the load in `ticks`.
        self.field(offset_of!(Layout, end_tick)).store(end, Release);
        self.decrement();
    }

    pub fn destroy(self) {
        table::SIGNAL_DESTROY.original()(Some(self));
    }

    pub fn handle(self) -> u64 {
        self.0.get() as u64
    }

    fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: a live signal's handle is the address of its `amd_signal_t`.
        unsafe { AtomicU64::from_ptr((self.0.get() + offset) as *mut u64) }
    }

    /// The hardware queue whose doorbell this is.
    pub fn queue(self) -> Option<Queue> {
        let is_doorbell = self.field(offset_of!(Layout, kind)).load(Relaxed) as i64 == DOORBELL;
        is_doorbell
            .then(|| {
                NonZeroUsize::new(self.field(offset_of!(Layout, queue)).load(Relaxed) as usize)
            })?
            .map(Queue)
    }

    /// The signal must not be a doorbell.
    pub fn value(self) -> i64 {
        // Acquire: pairs with the device's decrement, which follows its ticks.
        self.field(offset_of!(Layout, value)).load(Acquire) as i64
    }

    /// When the last packet that used this signal started and ended.
    pub fn ticks(self) -> [u64; 2] {
        // Acquire: pairs with the device's write of the end, which follows that of the start.
        let end = self.field(offset_of!(Layout, end_tick)).load(Acquire);
        [
            self.field(offset_of!(Layout, start_tick)).load(Relaxed),
            end,
        ]
    }

    /// Readies one of the agent's own signals for another packet. The doorbell's release publishes this.
    pub fn rearm(self) {
        self.field(offset_of!(Layout, end_tick)).store(0, Relaxed);
        self.field(offset_of!(Layout, value)).store(1, Relaxed);
    }
}
