//! The beginnings and ends of queues, and the runtime's end. These hooks stay while the agent is dormant.

use crate::{
    agent, crash,
    hsa::{
        Gpu, Queue, SUCCESS, Status, Tables,
        table::{QUEUE_CREATE, QUEUE_DESTROY, SET_CU_MASK, SHUT_DOWN},
    },
};
use std::ffi::c_void;

pub fn watch_new_queues(tables: &mut Tables) {
    tables.replace_for_good(QUEUE_CREATE, create);
}

pub fn watch_queues(tables: &mut Tables) {
    watch_new_queues(tables);
    tables.replace_for_good(QUEUE_DESTROY, destroy);
    tables.replace_for_good(SET_CU_MASK, set_cu_mask);
}

/// An injected agent needs this hook, as the runtime announces its end only to the tools that it has loaded itself.
pub fn watch_shut_down(tables: &mut Tables) {
    tables.replace_for_good(SHUT_DOWN, shut_down);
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
    let status = unsafe {
        QUEUE_CREATE.original()(
            gpu,
            slots,
            kind,
            crash::listen_to_queue(on_error),
            data,
            scratch_bytes,
            lds_bytes,
            queue,
        )
    };
    if status == SUCCESS {
        // SAFETY: the runtime has just written it.
        let queue = unsafe { queue.read() };
        agent::with(|agent| agent.queue_created(queue, gpu));
    }
    status
}

/// The runtime does not remember a mask, so it cannot be asked later.
unsafe extern "C" fn set_cu_mask(queue: Option<Queue>, bits: u32, mask: *mut c_void) -> Status {
    agent::with(|agent| {
        agent
            .queues
            .find(queue?)?
            .doorbell
            .with_device(|tracer| tracer.is_special = true)
    });
    // SAFETY: the program's own arguments.
    unsafe { SET_CU_MASK.original()(queue, bits, mask) }
}

extern "C" fn destroy(queue: Option<Queue>) -> Status {
    let _guard = agent::with(|agent| agent.measuring.between_replays());
    let in_flight = agent::with(|agent| agent.queues.release(agent, queue?)).flatten();
    if let Some(queue) = queue {
        agent::with(|_| super::intercept::forget(queue));
    }
    // The runtime keeps its cooperative queue for the next user.
    let is_kept = in_flight.is_some() && queue.is_some_and(Queue::is_cooperative);
    let status = QUEUE_DESTROY.original()(queue);
    if let Some(in_flight) = in_flight {
        agent::with(|_| in_flight.close(is_kept || status != SUCCESS));
    }
    status
}

/// Only the last call closes the runtime, and nothing says which that is. So each is taken for the last.
extern "C" fn shut_down() -> Status {
    let entry = agent::with(|agent| agent.session().runtime_may_close(agent));
    let status = SHUT_DOWN.original()();
    if let Some(entry) = entry {
        agent::with(|agent| agent.session().runtime_may_have_closed(agent, entry));
    }
    status
}
