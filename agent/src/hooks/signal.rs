//! Doorbells, and the uses of a signal that would overwrite a dispatch's ticks.

use crate::{
    agent,
    hsa::{
        Gpu, Signal, Status, Tables,
        table::{ASYNC_COPY, ASYNC_COPY_ON_ENGINE, SIGNAL_DESTROY, SIGNAL_STORE},
    },
};
use gpu_trace_common::record::Outcome;
use std::ffi::c_void;

pub fn install(tables: &mut Tables) {
    for (entry, hook) in SIGNAL_STORE.into_iter().zip([store::<0>, store::<1>, store::<2>, store::<3>]) {
        tables.replace(entry, hook);
    }
    tables.replace(SIGNAL_DESTROY, destroy);
    tables.replace(ASYNC_COPY, copy);
    tables.replace(ASYNC_COPY_ON_ENGINE, copy_on_engine);
}

extern "C" fn store<const VARIANT: usize>(signal: Signal, value: i64) {
    let rung = agent::with(|agent| match signal.queue() {
        Some(queue) => agent.queues.find(queue).is_some_and(|traced| traced.doorbell.ring(value as u64)),
        None => {
            agent.watches.settle(signal, None);
            false
        }
    });
    if rung != Some(true) {
        SIGNAL_STORE[VARIANT].original()(signal, value);
    }
}

fn stop_watching(signal: Option<Signal>, why: Outcome) {
    if let Some(signal) = signal {
        agent::with(|agent| agent.watches.settle(signal, Some(why)));
    }
}

extern "C" fn destroy(signal: Option<Signal>) -> Status {
    stop_watching(signal, Outcome::Abandoned);
    SIGNAL_DESTROY.original()(signal)
}

unsafe extern "C" fn copy(
    to: *mut c_void,
    to_agent: Gpu,
    from: *mut c_void,
    from_agent: Gpu,
    bytes: usize,
    count: u32,
    after: *mut c_void,
    done: Option<Signal>,
) -> Status {
    stop_watching(done, Outcome::SharedSignal);
    // SAFETY: the program's own arguments.
    unsafe { ASYNC_COPY.original()(to, to_agent, from, from_agent, bytes, count, after, done) }
}

unsafe extern "C" fn copy_on_engine(
    to: *mut c_void,
    to_agent: Gpu,
    from: *mut c_void,
    from_agent: Gpu,
    bytes: usize,
    count: u32,
    after: *mut c_void,
    done: Option<Signal>,
    engine: u32,
    force: bool,
) -> Status {
    stop_watching(done, Outcome::SharedSignal);
    // SAFETY: the program's own arguments.
    unsafe { ASYNC_COPY_ON_ENGINE.original()(to, to_agent, from, from_agent, bytes, count, after, done, engine, force) }
}
