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
    members.iter().any(|view| {
        let is_still = |ring: &&Ring| view.is_whole_window(ring.queue.still_ms);
        view.rings.iter().filter(is_still).any(|ring| {
            let Some(&last) = ring.launched.first() else {
                return false;
            };
            let is_unjoined = || {
                lacks_member
                    || members
                        .iter()
                        .any(|other| has_not_joined(other, view, last))
            };
            !ring.pending.is_empty()
                && (waits_at_open_barrier(view, ring) || view.is_collective(last) && is_unjoined())
        })
    })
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
    let is_whole = |ring: &Ring| ring.queue.slots.first().is_none_or(|it| it.index == 0);
    begun < consumed && other.process.unreadable.is_none() && other.rings.iter().all(is_whole)
}

fn launches(view: &ProcessView, slots: &[Slot], name: &str) -> usize {
    slots
        .iter()
        .filter(|slot| view.full_name(slot) == name)
        .count()
}
