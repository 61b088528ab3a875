//! Which thread reserved each slot. The thread whose doorbell publishes a packet may be another.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// An entry is needed only from its slot's reservation until it is published.
const ENTRIES: u64 = 8192;

/// Each entry has the low half of its index, and the thread. The packet's header orders it: see
/// [`crate::hsa::Queue::is_written`].
pub struct Owners(Box<[AtomicU64]>);

impl Owners {
    pub fn new() -> Self {
        Self((0..ENTRIES).map(|_| AtomicU64::new(0)).collect())
    }

    pub fn claim(&self, slots: Range<u64>, tid: u32) {
        for index in slots.take(ENTRIES as usize) {
            self.entry(index).store(index << 32 | u64::from(tid), Relaxed);
        }
    }

    pub fn of(&self, index: u64) -> Option<u32> {
        let entry = self.entry(index).load(Relaxed);
        (entry >> 32 == index & 0xffff_ffff && entry as u32 != 0).then_some(entry as u32)
    }

    fn entry(&self, index: u64) -> &AtomicU64 {
        &self.0[(index % ENTRIES) as usize]
    }
}
