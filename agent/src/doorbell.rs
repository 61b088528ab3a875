//! Doorbell virtualization: a moment to look at each packet after its producer has written it, and before
//! the device can see it.
//!
//! Producers reserve slots from a shadow write index, and write into the real ring. Their doorbell comes
//! here. Each finished packet is shown to the [`Device`], in order, and then the real write index and the
//! real doorbell follow. Holding back only the doorbell would not do: the driver makes the device reload
//! the write index whenever it maps the queue.
//!
//! The rule that keeps the device safe: it is rung with the lower of the program's highest doorbell and the
//! last published packet. Nothing here waits for the device, and no index is subtracted from another.
//!
//! While the shadow is off, producers use the real index under the queue's lock, so it can be switched on and off
//! in the midst of their work. `tests/model.rs` checks this file with loom.

use crate::sync::{AtomicU64, Mutex, lock};
use gpu_trace_common::link::{Indices, SHADOW_OFF as OFF};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The real queue.
pub trait Device {
    fn slots(&self) -> u64;
    fn read_index(&self) -> u64;
    fn write_index(&self) -> u64;
    fn set_write_index(&self, index: u64);
    fn ring(&self, value: u64);
    fn is_written(&self, index: u64) -> bool;
    /// Whether a written packet may be published now. If not, it and all behind it wait for [`Doorbell::resume`].
    fn admits(&mut self, _index: u64) -> bool {
        true
    }
    /// Called once for every packet, just before it is published.
    fn prepare(&mut self, index: u64);
    /// Called when a producer turns out to go around the runtime. The queue has been handed back.
    fn bypassed(&mut self);
    /// Called when the program rings for a slot that it has not reserved. The device is not told.
    fn over_advanced(&mut self, value: u64, reserved: u64);
}

/// Starts as [`Indices`], which is read from outside.
#[repr(C)]
pub struct Doorbell<D> {
    /// Every access is acquire and release, and pairs with every other, as the program may ask of the real one.
    /// Having [`OFF`] in the same word lets one operation both reserve a slot and prove that the shadow was in force.
    shadow: AtomicU64,
    /// Ordered by the lock on `state`.
    requested: AtomicU64,
    state: Mutex<Option<State<D>>>,
}

const _: () = assert!(std::mem::offset_of!(Doorbell<()>, requested) == std::mem::offset_of!(Indices, requested));

struct State<D> {
    device: D,
    /// Slots below this belong to the device.
    published: u64,
    /// Slots below this were reserved before the shadow came into force. Nothing waits for them.
    first: u64,
    /// One more than the highest real doorbell.
    rung: u64,
    /// The shadow index at the last [`Doorbell::nudge`].
    reserved_earlier: u64,
    /// And at the one before. Slots below this go without a doorbell.
    overdue: u64,
}

impl<D> Default for Doorbell<D> {
    fn default() -> Self {
        Self { shadow: AtomicU64::new(OFF), requested: AtomicU64::new(0), state: Mutex::new(None) }
    }
}

impl<D: Device> Doorbell<D> {
    /// The shadow stays off until [`Self::take_over`].
    pub fn attach(&self, device: D) {
        let mut state = lock(&self.state);
        *state = Some(State { device, published: 0, first: 0, rung: 0, reserved_earlier: 0, overdue: 0 });
        // It may have served another queue.
        self.shadow.swap(OFF, AcqRel);
    }

    /// Puts the shadow in force. Every producer must by now reserve its slots through here.
    pub fn take_over(&self) {
        let mut state = lock(&self.state);
        let Some(state) = state.as_mut().filter(|_| self.shadow.load(Acquire) & OFF != 0) else { return };
        let first = state.device.write_index();
        (state.published, state.first, state.rung, state.reserved_earlier, state.overdue) = (first, first, 0, 0, 0);
        self.requested.store(0, Relaxed);
        // A swap, as loom does not order a plain store among the producers' additions.
        self.shadow.swap(first, AcqRel);
    }

    /// Hands the queue back, and lets go of it.
    pub fn detach(&self) -> Option<D> {
        let mut state = lock(&self.state);
        self.switch_off(state.as_mut()?);
        state.take().map(|state| state.device)
    }

    /// Lets producers use the real write index and doorbell again. Returns false if they already do.
    pub fn hand_back(&self) -> bool {
        lock(&self.state).as_mut().is_some_and(|state| self.switch_off(state))
    }

    pub fn with_device<R>(&self, action: impl FnOnce(&mut D) -> R) -> Option<R> {
        lock(&self.state).as_mut().map(|state| action(&mut state.device))
    }

    /// Hands the queue back before a stale shadow gives out a slot that a producer has taken behind our back. The real
    /// indices must be loaded in this order.
    #[inline(always)]
    pub fn look_for_bypass(&self, read_index: u64, write_index: u64) {
        let reserved = self.shadow.load(Acquire);
        if reserved & OFF == 0 && (write_index > reserved || read_index > write_index) {
            self.is_in_force();
        }
    }

    /// Adds to the shadow index or, if that is off, calls `real`. Returns the old value.
    pub fn reserve(&self, slots: u64, real: impl FnOnce() -> u64) -> u64 {
        self.on_index(|| self.shadow.fetch_add(slots, AcqRel), real)
    }

    /// Like [`Self::reserve`], for any other operation on the index.
    pub fn update(&self, change: impl Fn(u64) -> Option<u64>, real: impl FnOnce() -> u64) -> u64 {
        let change = |index| if index & OFF == 0 { change(index).map(|index| index & !OFF) } else { None };
        self.on_index(|| self.shadow.fetch_update(AcqRel, Acquire, change).unwrap_or_else(|index| index), real)
    }

    fn on_index(&self, shadow: impl Fn() -> u64, real: impl FnOnce() -> u64) -> u64 {
        let is_on = |index: &u64| index & OFF == 0;
        // A shadow that is off must not run ahead of the real index: see `SHADOW_OFF`.
        let in_force = || is_on(&self.shadow.load(Acquire)).then(&shadow).filter(is_on);
        in_force().unwrap_or_else(|| {
            // The bit changes only under the lock, together with the index that takes over.
            let _state = lock(&self.state);
            in_force().unwrap_or_else(real)
        })
    }

    /// The program's doorbell. Returns false if the caller must ring the real one.
    #[inline(always)]
    pub fn ring(&self, value: u64) -> bool {
        let mut state = lock(&self.state);
        let Some((state, reserved)) = self.in_force(&mut state) else { return false };
        if value.wrapping_add(1) > reserved {
            state.device.over_advanced(value, reserved);
        }
        let requested = self.requested.load(Relaxed).max(value.wrapping_add(1));
        self.requested.store(requested, Relaxed);
        let rung = state.rung;
        state.publish(reserved.min(requested), requested);
        // We never looked at this slot. A tool beneath us may have stopped at it, and must hear that it is written.
        if value < state.first && state.rung == rung {
            state.device.ring(rung.saturating_sub(1));
        }
        true
    }

    /// Publishes what the device would not admit when it was rung for.
    pub fn resume(&self) {
        let mut state = lock(&self.state);
        let Some((state, reserved)) = self.in_force(&mut state) else { return };
        let requested = self.requested.load(Relaxed);
        state.publish(reserved.min(requested.max(state.overdue)), requested);
    }

    #[inline(never)]
    pub fn is_in_force(&self) -> bool {
        self.in_force(&mut lock(&self.state)).is_some()
    }

    /// Does, now and then, what the hardware does for programs that are careless with their doorbell: it
    /// waits for a header that was written after the ring, and finds packets that were never rung for.
    pub fn nudge(&self) {
        if let Some((state, reserved)) = self.in_force(&mut lock(&self.state)) {
            // A slot reserved only just now may have its header already, and not yet its body.
            state.overdue = std::mem::replace(&mut state.reserved_earlier, reserved);
        }
        self.resume();
    }

    /// The state and the shadow index, unless the queue has been handed back or now must be.
    #[inline(always)]
    fn in_force<'a>(&self, state: &'a mut Option<State<D>>) -> Option<(&'a mut State<D>, u64)> {
        let reserved = self.shadow.load(Acquire);
        let state = state.as_mut().filter(|_| reserved & OFF == 0)?;
        if state.device.write_index() != state.published || state.device.read_index() > state.published {
            self.switch_off(state);
            state.device.bypassed();
            return None;
        }
        Some((state, reserved))
    }

    #[cold]
    fn switch_off(&self, state: &mut State<D>) -> bool {
        let reserved = self.shadow.fetch_or(OFF, AcqRel);
        if reserved & OFF != 0 {
            return false;
        }
        if reserved > state.device.write_index() {
            state.device.set_write_index(reserved);
        }
        // A producer behind an unwritten slot has already rung, and will not ring again.
        state.ring_up_to(self.requested.load(Relaxed).min(reserved));
        true
    }
}

impl<D: Device> State<D> {
    #[inline(always)]
    fn publish(&mut self, end: u64, requested: u64) {
        // Until the device has consumed it, a slot still shows the valid header of the previous lap.
        let end = end.min(self.device.read_index().saturating_add(self.device.slots()));
        let start = self.published;
        while self.published < end && self.device.is_written(self.published) && self.device.admits(self.published) {
            self.device.prepare(self.published);
            self.published += 1;
        }
        if self.published > start {
            // First, as the runtime's scratch handler searches the ring up to this index.
            self.device.set_write_index(self.published);
        }
        self.ring_up_to(requested.min(self.published));
    }

    fn ring_up_to(&mut self, end: u64) {
        if end > self.rung {
            self.rung = end;
            self.device.ring(end - 1);
        }
    }
}
