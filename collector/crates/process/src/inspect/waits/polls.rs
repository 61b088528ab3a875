//! Finds the signal about which a thread that polls is asking.
//!
//! A packet's signal may have been destroyed, and its address given to one that the program keeps unset. It then looks
//! lost, but only a signal that is really polled is read again and again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use gpu_trace_model::evidence::{Process, Thread, Wait};

use super::watch_signals;
use crate::{outside::Memory, perf_event::Access};

/// A thread that polls asks at least this often.
const LONGEST_NAP: Duration = Duration::from_secs(1);

pub fn is_polling(thread: &Thread) -> bool {
    matches!(thread.wait, Some(Wait::Poll { .. }))
}

/// Whether any of the threads polls a signal in vain, for each that could be watched.
pub fn polled_signals(
    memory: &Memory,
    handles: &BTreeSet<u64>,
    threads: &[&Thread],
) -> BTreeMap<u64, bool> {
    let pollers = Vec::from_iter(threads.iter().copied().filter(|it| is_polling(it)));
    let handles = handles.iter().copied();
    let watched = watch_signals(memory, handles, &pollers, Access::ReadOrWrite, LONGEST_NAP);
    let read = watched.accessed.into_iter().map(|handle| (handle, true));
    let others = watched.unused.into_iter().chain(watched.changed);
    read.chain(others.map(|handle| (handle, false))).collect()
}

/// Notes which are polled, of the signals that have been unset for long and that HIP does not wait for.
pub fn note_polled_signals(process: &mut Process, memory: &Memory, long_ms: u64) {
    let signals = &mut process.waits.unset_signals;
    let lasting = (signals.iter()).filter(|it| it.still_ms >= long_ms && !it.is_awaited_by_hip);
    let handles = lasting.map(|it| it.handle).collect();
    let polls = polled_signals(memory, &handles, &Vec::from_iter(&process.threads));
    for signal in signals {
        signal.is_polled = polls.get(&signal.handle).copied();
    }
}
