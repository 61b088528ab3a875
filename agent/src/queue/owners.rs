//! Which thread reserved each slot, and in which call. The thread whose doorbell publishes a packet may be another.

use crate::os;
use gpu_trace_common::timeline::CallContext;
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use zerocopy::{FromZeros, transmute};

/// An entry is needed only from its slot's reservation until it is published. That may be a ringful of HIP's later.
const ENTRIES: usize = 16_384;
/// This bit shares a word with a thread's id, which is far smaller.
const HAS_CAUSE: u32 = 1 << 31;

/// An owner is the id of the thread that reserved a slot, and what that thread was in the middle of.
pub type Owner = (u32, Option<CallContext>);

/// This table holds the thread and the call that reserved each recent slot of one queue. The packet's header orders
/// each entry: see [`crate::hsa::Queue::is_written`].
pub struct Owners {
    /// Each word holds the low half of the slot's index, and the thread's id.
    threads: Box<[AtomicU64; ENTRIES]>,
    /// Its pages cost nothing unless calls or markers are traced.
    causes: Box<[[AtomicU64; 3]; ENTRIES]>,
}

impl Owners {
    pub fn new() -> Self {
        fn zeros<T: FromZeros>() -> Box<T> {
            T::new_box_zeroed().expect("there is memory")
        }
        Self {
            threads: zeros(),
            causes: zeros(),
        }
    }

    #[inline(always)]
    pub fn claim(&self, slots: Range<u64>, tid: u32, cause: CallContext) {
        let has_cause = cause.call | cause.marker != 0;
        let words: [u64; 3] = transmute!(cause);
        let owner = if has_cause { tid | HAS_CAUSE } else { tid };
        for index in slots.start..slots.end.min(slots.start.saturating_add(ENTRIES as u64)) {
            let entry = index as usize % ENTRIES;
            os::prefetch(&self.threads[(entry + 16) % ENTRIES]);
            self.threads[entry].store(index << 32 | u64::from(owner), Relaxed);
            if has_cause {
                os::prefetch(&self.causes[(entry + 8) % ENTRIES][0]);
                for (place, word) in self.causes[entry].iter().zip(words) {
                    place.store(word, Relaxed);
                }
            }
        }
    }

    /// Claims a slot for a packet that has come from another ring.
    pub fn note(&self, index: u64, (tid, cause): Owner) {
        self.claim(index..index + 1, tid, cause.unwrap_or_default());
    }

    #[inline(always)]
    pub fn of(&self, index: u64) -> Option<Owner> {
        let entry = index as usize % ENTRIES;
        let word = self.threads[entry].load(Relaxed);
        let is_its = word >> 32 == index & 0xffff_ffff;
        let owner = word as u32;
        let cause = || transmute!(self.causes[entry].each_ref().map(|word| word.load(Relaxed)));
        (is_its && owner != 0).then(|| (owner & !HAS_CAUSE, (owner & HAS_CAUSE != 0).then(cause)))
    }
}
