//! Doorbells, and the uses of a signal that would overwrite a dispatch's ticks.

use crate::{
    agent,
    hsa::{
        Signal, Status, Tables,
        table::{SIGNAL_DESTROY, SIGNAL_STORE},
    },
    os,
};
use gpu_trace_common::record::Outcome;

pub fn install(tables: &mut Tables) {
    for (entry, hook) in SIGNAL_STORE
        .into_iter()
        .zip([store::<0>, store::<1>, store::<2>, store::<3>])
    {
        tables.replace(entry, hook);
    }
    tables.replace(SIGNAL_DESTROY, destroy);
}

extern "C" fn store<const VARIANT: usize>(signal: Signal, value: i64) {
    if !take_store(signal, value) {
        SIGNAL_STORE[VARIANT].original()(signal, value);
    }
}

/// Returns whether it has rung a doorbell in the caller's place.
#[inline(never)]
fn take_store(signal: Signal, value: i64) -> bool {
    let rung = agent::with(|agent| match signal.queue() {
        Some(queue) => agent.queues.find(queue).is_some_and(|traced| {
            // HIP leaves this to the runtime's doorbell, which now comes only after the packet has been read.
            os::flush_stores();
            traced.doorbell.ring(value as u64)
        }),
        None => {
            agent.before_signal_changes(signal);
            false
        }
    });
    rung == Some(true)
}

extern "C" fn destroy(signal: Option<Signal>) -> Status {
    if let Some(signal) = signal {
        agent::with(|agent| {
            agent
                .watches
                .report_dispatch(signal, Some(Outcome::Abandoned));
            agent
                .timeline
                .copies
                .report_copy(&agent.link, signal, Some(Outcome::Abandoned));
            agent.measuring.before_signal_changes(signal, true);
        });
    }
    SIGNAL_DESTROY.original()(signal)
}
