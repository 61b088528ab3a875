//! What a ring says about its queue.
//!
//! The read index does not name the running kernel. A device may move it as a kernel starts, as it ends, or only every
//! eighth packet. So the kernel that runs is the first valid packet, or else the last one that was consumed.

use gpu_trace_model::evidence::{
    COARSE_STEP, Comparison, Dependency, Packet, Process, Queue, Slot,
};

const MAX_LAUNCHED: usize = 8;

/// Divides the packets of a queue into those that the device has taken and those that are pending.
pub struct Ring<'a> {
    pub queue: &'a Queue,
    /// The packets that the device has taken, oldest first.
    pub consumed: &'a [Slot],
    /// The packets that the device has not taken. If the first is not valid, it was never published.
    pub pending: &'a [Slot],
    /// Consumed dispatches that may still be running, newest first.
    pub launched: Vec<&'a Slot>,
    /// An invalid slot was taken for consumed and could be unpublished, or the other way round.
    pub is_ambiguous: bool,
}

impl<'a> Ring<'a> {
    pub fn new(process: &Process, queue: &'a Queue) -> Self {
        let (history, rest) = queue.slots.split_at(
            queue
                .slots
                .iter()
                .take_while(|it| it.index < queue.read_index)
                .count(),
        );
        let (count, is_ambiguous) = consumed_past_read_index(process, queue, history.last(), rest);
        let (consumed, pending) = queue.slots.split_at(history.len() + count);
        let mut launched = Vec::new();
        for slot in consumed.iter().rev().take(MAX_LAUNCHED) {
            let has_fired = slot
                .signal
                .and_then(|signal| process.signals.get(&signal))
                .is_some_and(|&value| value <= 0);
            launched.extend(slot.kernel_object().filter(|_| !has_fired).map(|_| slot));
            if !slot.overlaps {
                break;
            }
        }
        Self {
            queue,
            consumed,
            pending,
            launched,
            is_ambiguous,
        }
    }

    /// Whether the device has gone past all that was written.
    pub fn is_overrun(&self) -> bool {
        self.queue.read_index > self.queue.write_index
    }

    /// How many packets are pending, also those that were not kept.
    pub fn pending_count(&self) -> u64 {
        self.pending.first().map_or(0, |first| {
            self.queue.write_index.saturating_sub(first.index)
        })
    }
}

/// Invalid slots at the read index have been consumed, if that index lags, or else have not been written yet. After the
/// first lap both look the same. Returns how many were consumed, and whether that is in doubt.
fn consumed_past_read_index(
    process: &Process,
    queue: &Queue,
    previous: Option<&Slot>,
    rest: &[Slot],
) -> (usize, bool) {
    let invalid = rest
        .iter()
        .take_while(|slot| !slot.valid && slot.packet != Packet::Blank);
    if let Some(published) = queue.published {
        return (invalid.filter(|slot| slot.index < published).count(), false);
    }
    let written = invalid.count();
    let Some(last) = rest[..written].last() else {
        return (0, false);
    };
    let next = rest.get(written);
    if next.is_some_and(|next| !next.valid) {
        return (written, false);
    }
    // A command buffer is waited for by the read index, so even a coarse one must pass it.
    let may_be_coarse = queue.read_index.is_multiple_of(COARSE_STEP)
        || previous.is_some_and(|it| it.packet == Packet::Other);
    let may_lag = may_be_coarse
        && last.index.saturating_add(1) / COARSE_STEP == queue.read_index / COARSE_STEP;
    let is_running = process.driver.occupancy > Some(0);
    let has_reason_to_wait = |next: &Slot| match next.kernel_object() {
        Some(_) => process.driver.occupancy.is_none() && may_loop(process, next) || is_running,
        None => !shut_dependencies(process, next).is_empty(),
    };
    match (may_lag, next) {
        (true, Some(next)) if has_reason_to_wait(next) => (written, false),
        (true, Some(_)) if written == 1 && last.index >= queue.size => (0, true),
        (true, _) => (written, next.is_some()),
        // A device may also erase a header as it launches, and move the index only at the end.
        (false, _) if is_running && last.kernel_object().is_some() && may_loop(process, last) => {
            (written, true)
        }
        (false, _) => (0, false),
    }
}

pub fn may_loop(process: &Process, slot: &Slot) -> bool {
    let kernel = slot
        .kernel_object()
        .and_then(|address| process.kernels.get(&address));
    kernel.and_then(|kernel| kernel.can_loop) != Some(false)
}

/// What a barrier still waits for: nothing, if it is open or is no barrier.
pub fn shut_dependencies<'a>(process: &Process, slot: &'a Slot) -> Vec<&'a Dependency> {
    let is_shut = |dependency: &&Dependency| {
        process.signals.get(&dependency.signal).is_none_or(|value| {
            let value = value & dependency.mask;
            let wanted = dependency.value;
            match dependency.comparison {
                Comparison::Equal => value != wanted,
                Comparison::NotEqual => value == wanted,
                Comparison::Less => value >= wanted,
                Comparison::AtLeast => value < wanted,
            }
        })
    };
    let shut: Vec<_> = slot.dependencies().iter().filter(is_shut).collect();
    let is_open = matches!(slot.packet, Packet::Barrier { any: true, .. })
        && shut.len() < slot.dependencies().len();
    if is_open { Vec::new() } else { shut }
}
