//! Who may sample or count on a GPU. The two must never overlap, and one process's counting must not overlap another's.
//!
//! An agent has a [`Claim`] for each GPU, in the memory that it shares with the collector. All of a claim's state is one
//! word. The collector sets and clears the `MAY_` bits. The agent begins something only by an exchange that sees the bit
//! for it, so once the collector has cleared that bit, the word says for certain whether the agent is still at it. A
//! grant stays until somebody else wants the GPU, so a lone process waits for the collector only once.

use crate::{link::LEASE_WORDS, record::GpuAddress};
use core::sync::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};

pub const WANTS_SAMPLES: u64 = 1;
pub const WANTS_COUNTERS: u64 = 2;
pub const MAY_SAMPLE: u64 = 4;
pub const MAY_COUNT: u64 = 8;
pub const SAMPLING: u64 = 16;
/// This stays set for all the passes of a dispatch. Its holder alone has the GPU, and may sample
/// between its counter passes.
pub const COUNTING: u64 = 32;

const CLAIM_WORDS: usize = 3;
/// Keeps a slot of 0 apart from an unused claim.
const IN_USE: u64 = 1 << 63;

/// This is a view of the words of [`crate::link::Link::leases`], which hold an agent's claims.
#[derive(Clone, Copy)]
pub struct Leases<'a>(pub &'a [AtomicU64]);

/// A claim is one agent's state on one GPU: what it wants, what it may do, and what it is doing.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    device: &'a AtomicU64,
    state: &'a AtomicU64,
    /// The pid of a process outside the recording that uses the GPU. Nothing is granted once it is set.
    pub other_user: &'a AtomicU64,
}

/// Names a physical GPU. Its partitions differ only in their PCI function.
pub fn device_at(address: GpuAddress) -> u64 {
    IN_USE | u64::from(address.pci_domain) << 16 | u64::from(address.pci_location & 0xfff8)
}

impl<'a> Leases<'a> {
    pub fn is_paused(self) -> bool {
        self.0[0].load(Relaxed) != 0
    }

    pub fn set_paused(self, is_paused: bool) {
        self.0[0].store(is_paused.into(), Relaxed);
    }

    fn all(self) -> impl Iterator<Item = Claim<'a>> {
        let claims = self.0[1..LEASE_WORDS].as_chunks::<CLAIM_WORDS>().0.iter();
        claims.map(|[device, state, other_user]| Claim {
            device,
            state,
            other_user,
        })
    }

    pub fn claims(self) -> impl Iterator<Item = Claim<'a>> {
        self.all().take_while(|claim| claim.device() != 0)
    }

    /// Only an agent that is neither sampling nor counting may call this.
    pub fn forget_claims(self) {
        for word in &self.0[1..] {
            word.store(0, Relaxed);
        }
    }

    /// Finds or makes the claim for a GPU. Only one thread of the agent may call this at a time.
    pub fn claim(self, address: GpuAddress) -> Option<Claim<'a>> {
        let claim = self.all().find(|claim| claim.device() == 0)?;
        // Release: pairs with the load in `device`.
        claim.device.store(device_at(address), Release);
        Some(claim)
    }
}

impl Claim<'_> {
    pub fn device(self) -> u64 {
        // Acquire: pairs with the store in `claim`.
        self.device.load(Acquire)
    }

    pub fn has(self, any_of: u64) -> bool {
        // Acquire: pairs with the exchange in `clear`, which follows the end of what a bit stood for.
        self.state.load(Acquire) & any_of != 0
    }

    pub fn set(self, bits: u64) {
        // AcqRel: pairs with the exchange in `begin`.
        self.state.fetch_or(bits, AcqRel);
    }

    pub fn clear(self, bits: u64) {
        // AcqRel: pairs with the load in `has`, and with the exchange in `begin`.
        self.state.fetch_and(!bits, AcqRel);
    }

    /// Sets `activity`, if one of the bits that allow it is set.
    pub fn begin(self, activity: u64, allowed_by: u64) -> bool {
        // AcqRel: pairs with the exchanges in `set` and `clear`.
        self.state
            .fetch_update(AcqRel, Acquire, |state| {
                (state & allowed_by != 0).then_some(state | activity)
            })
            .is_ok()
    }
}
