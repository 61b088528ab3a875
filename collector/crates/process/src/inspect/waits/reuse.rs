//! Tells a signal that is never set from one that threads set and arm again.
//!
//! A thread that spins on such a signal arms it again within nanoseconds, so no look finds it set, and the thread never
//! sleeps. But a watchpoint counts the writes to it.

use std::{collections::BTreeSet, time::Duration};

use gpu_trace_model::{
    evidence::{Layer, Process, Thread, Wait},
    waits::{Query, UnsetSignal},
};

use super::watch_signals;
use crate::{outside::Memory, perf_event::Access};

/// Notes as just changed each signal that a thread is awake for, and that is written within another window.
pub fn note_rewritten_signals(process: &mut Process, memory: &Memory, window: Duration) {
    let threads: Vec<_> = process
        .threads
        .iter()
        .filter(|it| it.has_program())
        .collect();
    if threads.len() < 2 {
        return;
    }
    let handles = awaited_awake(process, &threads, window);
    let watched = watch_signals(memory, handles, &threads, Access::Write, window);
    for handle in [watched.changed, watched.accessed].concat() {
        process.waits.set_unset_signal(UnsetSignal {
            handle,
            ..UnsetSignal::default()
        });
    }
}

/// The signals for which threads spin, nap or poll. A program cannot set those that HIP waits for.
fn awaited_awake(process: &Process, threads: &[&Thread], window: Duration) -> BTreeSet<u64> {
    let mut handles = BTreeSet::new();
    for thread in threads {
        if thread.has_layer(Layer::Hip) || Duration::from_millis(thread.still_ms) >= window {
            continue;
        }
        match thread.wait {
            Some(Wait::Signal { handle, .. }) => _ = handles.insert(handle),
            Some(Wait::Poll {
                query: Query::Signal,
            }) => handles.extend(process.waits.unset_signals.iter().map(|it| it.handle)),
            _ => {}
        }
    }
    handles
}
