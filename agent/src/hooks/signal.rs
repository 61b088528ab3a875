//! Doorbells, and the uses of a signal that would overwrite a dispatch's ticks.

use crate::{
    agent,
    hsa::{
        Signal, Status, Tables,
        table::{SIGNAL_DESTROY, SIGNAL_STORE},
    },
};
use gpu_trace_common::record::Outcome;

pub fn install(tables: &mut Tables) {
    for (entry, hook) in SIGNAL_STORE.into_iter().zip([store::<0>, store::<1>, store::<2>, store::<3>]) {
        tables.replace(entry, hook);
    }
    tables.replace(SIGNAL_DESTROY, destroy);
}

extern "C" fn store<const VARIANT: usize>(signal: Signal, value: i64) {
    let rung = agent::with(|agent| match signal.queue() {
        Some(queue) => agent.queues.find(queue).is_some_and(|traced| traced.doorbell.ring(value as u64)),
        None => {
            agent.watches.settle(signal, None);
            agent.timeline.copies.settle(&agent.link, signal, None);
            agent.measuring.settle(signal, false);
            false
        }
    });
    if rung != Some(true) {
        SIGNAL_STORE[VARIANT].original()(signal, value);
    }
}

extern "C" fn destroy(signal: Option<Signal>) -> Status {
    if let Some(signal) = signal {
        agent::with(|agent| {
            agent.watches.settle(signal, Some(Outcome::Abandoned));
            agent.timeline.copies.settle(&agent.link, signal, Some(Outcome::Abandoned));
            agent.measuring.settle(signal, true);
        });
    }
    SIGNAL_DESTROY.original()(signal)
}
