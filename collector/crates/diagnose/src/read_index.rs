//! Works out whether the GPUs of a job move the read index as a kernel starts.
//!
//! AMD's GPUs are said to move it as a kernel ends, so the oldest valid packet is taken to be the one that runs. The
//! specification allows either, and a job's rings can show that this reading is impossible.

use gpu_trace_model::evidence::{Packet, Slot};

use crate::{
    process_view::ProcessView,
    ring::{Ring, shut_dependencies},
};

/// `members` are the ranks or the GPUs of a job. `lacks_member` says that another is dead, or has not opened its GPU.
pub fn moves_early(members: &[&ProcessView], lacks_member: bool) -> bool {
    let mut just_past_collective = 0;
    let mut at_collective = 0;
    for view in members {
        for ring in still_rings(view) {
            let Some(head) = ring.pending.first() else {
                continue;
            };
            at_collective += usize::from(view.is_collective(head));
            let Some(&last) = ring.launched.first() else {
                continue;
            };
            let is_unjoined = || {
                members
                    .iter()
                    .any(|other| has_not_joined(other, view, last))
            };
            if waits_at_open_barrier(view, ring) || view.is_collective(last) && is_unjoined() {
                return true;
            }
            just_past_collective += usize::from(view.is_collective(last));
        }
    }
    // The others must be waiting for it in a collective. It may well have joined the one before.
    lacks_member && just_past_collective > at_collective
}

fn still_rings<'a>(view: &'a ProcessView) -> impl Iterator<Item = &'a Ring<'a>> {
    (view.rings.iter()).filter(|ring| view.is_whole_window(ring.queue.still_ms))
}

/// The collectives that were the last kernels to leave the rings that stand still.
fn last_collectives<'a>(view: &'a ProcessView) -> impl Iterator<Item = &'a Slot> {
    let last = still_rings(view).filter_map(|ring| ring.launched.first().copied());
    last.filter(|slot| view.is_collective(slot))
}

/// Whether `view` has consumed a collective that `other` has not begun.
pub fn is_ahead_of(view: &ProcessView, other: &ProcessView) -> bool {
    last_collectives(view).any(|it| has_not_joined(other, view, it))
}

/// Only a kernel that has left the ring can keep the device from passing such a barrier.
fn waits_at_open_barrier(view: &ProcessView, ring: &Ring) -> bool {
    view.has_waves()
        && ring.pending.first().is_some_and(|head| {
            head.valid
                && ring.is_published(head)
                && matches!(head.packet, Packet::Barrier { .. })
                && shut_dependencies(view.process, head).is_empty()
        })
}

/// Whether `other` has begun a collective less often than `view` has consumed it. It then cannot have ended.
fn has_not_joined(other: &ProcessView, view: &ProcessView, collective: &Slot) -> bool {
    let is_whole = |ring: &Ring| ring.queue.slots.first().is_none_or(|it| it.index == 0);
    seems_behind(other, view, collective)
        && other.process.unreadable.is_none()
        && other.rings.iter().all(is_whole)
}

/// Whether `view` stands just past a collective that may still run, as nothing shows that `other` has begun it.
pub fn may_wait_for(view: &ProcessView, other: &ProcessView) -> bool {
    last_collectives(view).any(|it| seems_behind(other, view, it))
}

/// The same as [`has_not_joined`], by the packets that were kept, which may be only the latest.
fn seems_behind(other: &ProcessView, view: &ProcessView, collective: &Slot) -> bool {
    let name = view.full_name(collective);
    let mut consumed = 0;
    for ring in &view.rings {
        consumed += launches(view, ring.consumed, name);
    }
    let mut begun = 0;
    for ring in &other.rings {
        begun += launches(other, ring.consumed, name);
        begun += launches(other, &ring.pending[..ring.pending.len().min(1)], name);
    }
    begun < consumed
}

fn launches(view: &ProcessView, slots: &[Slot], name: &str) -> usize {
    slots
        .iter()
        .filter(|slot| view.full_name(slot) == name)
        .count()
}
