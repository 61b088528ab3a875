//! Creating and destroying queues, and their write index.

use crate::{
    agent,
    doorbell::Doorbell,
    hsa::{
        Gpu, Queue, SUCCESS, Status, Tables,
        table::{ADD_WRITE_INDEX, CAS_WRITE_INDEX, LOAD_WRITE_INDEX, QUEUE_CREATE, QUEUE_DESTROY, STORE_WRITE_INDEX},
    },
    tracer::Tracer,
};
use std::ffi::c_void;

pub fn install(tables: &Tables) {
    tables.replace(QUEUE_CREATE, create);
    tables.replace(QUEUE_DESTROY, destroy);
    ADD_WRITE_INDEX.into_iter().for_each(|entry| tables.replace(entry, add_write_index));
    CAS_WRITE_INDEX.into_iter().for_each(|entry| tables.replace(entry, cas_write_index));
    LOAD_WRITE_INDEX.into_iter().for_each(|entry| tables.replace(entry, load_write_index));
    STORE_WRITE_INDEX.into_iter().for_each(|entry| tables.replace(entry, store_write_index));
}

unsafe extern "C" fn create(
    gpu: Gpu,
    slots: u32,
    kind: u32,
    on_error: *mut c_void,
    data: *mut c_void,
    scratch_bytes: u32,
    lds_bytes: u32,
    queue: *mut Queue,
) -> Status {
    // SAFETY: the program's own arguments.
    let status = unsafe { QUEUE_CREATE.original()(gpu, slots, kind, on_error, data, scratch_bytes, lds_bytes, queue) };
    if status == SUCCESS {
        // SAFETY: the runtime has just written it.
        let queue = unsafe { queue.read() };
        agent::with(|agent| agent.queue_created(queue, gpu));
    }
    status
}

extern "C" fn destroy(queue: Option<Queue>) -> Status {
    let in_flight = agent::with(|agent| agent.queues.release(queue?)).flatten();
    let status = QUEUE_DESTROY.original()(queue);
    if let Some(in_flight) = in_flight {
        agent::with(|_| in_flight.close());
    }
    status
}

/// Applies `operation` to the queue's shadow index, and notes the caller as the owner of the slots from the
/// index's old value up to `new` of it. `None` if the real index is in force.
fn on_shadow(
    queue: Queue,
    operation: impl FnOnce(&Doorbell<Tracer>) -> Option<u64>,
    new: impl FnOnce(u64) -> Option<u64>,
) -> Option<u64> {
    agent::with(|agent| {
        let traced = agent.queues.find(queue)?;
        let old = operation(&traced.doorbell)?;
        if let Some(new) = new(old) {
            traced.owners.claim(old..new, agent.thread_id());
        }
        Some(old)
    })?
}

fn update_shadow(queue: Queue, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
    on_shadow(queue, |doorbell| doorbell.update(&change), &change)
}

extern "C" fn add_write_index(queue: Queue, slots: u64) -> u64 {
    on_shadow(queue, |doorbell| doorbell.reserve(slots), |old| old.checked_add(slots))
        .unwrap_or_else(|| ADD_WRITE_INDEX[0].original()(queue, slots))
}

extern "C" fn cas_write_index(queue: Queue, expected: u64, new: u64) -> u64 {
    update_shadow(queue, |old| (old == expected).then_some(new))
        .unwrap_or_else(|| CAS_WRITE_INDEX[0].original()(queue, expected, new))
}

extern "C" fn load_write_index(queue: Queue) -> u64 {
    update_shadow(queue, |_| None).unwrap_or_else(|| queue.write_index())
}

extern "C" fn store_write_index(queue: Queue, new: u64) {
    if update_shadow(queue, |_| Some(new)).is_none() {
        queue.set_write_index(new);
    }
}
