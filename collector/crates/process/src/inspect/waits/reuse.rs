//! Tells a signal that is never set from one that threads set and arm again.
//!
//! A thread that spins on such a signal arms it again within nanoseconds, so no look finds it set, and the thread never
//! sleeps. But the CPU can count the writes to it, in a debug register, and the threads notice nothing of that.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Read,
    thread,
    time::{Duration, Instant},
};

use gpu_trace_model::{
    evidence::{Layer, Process, Thread, Wait},
    waits::{Query, UnsetSignal},
};

use crate::{
    inspect::signals::{self, VALUE_OFFSET},
    outside::Memory,
    perf_event,
};

/// An x86 thread has this many debug registers for watchpoints.
const MAX_SIGNALS: usize = 4;
const MAX_THREADS: usize = 64;
const LONGEST_COUNT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// What became of the signals that could be watched.
#[derive(Default)]
pub struct Watched {
    pub written: Vec<u64>,
    pub unwritten: Vec<u64>,
}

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
    for handle in watch_signals(memory, handles, &threads, window).written {
        process.waits.set_unset_signal(UnsetSignal {
            handle,
            ..UnsetSignal::default()
        });
    }
}

/// Watches the first few signals for another window, or until each has changed or been written by one of the threads.
pub fn watch_signals(
    memory: &Memory,
    handles: impl IntoIterator<Item = u64>,
    threads: &[&Thread],
    window: Duration,
) -> Watched {
    let value = |handle| signals::read(memory, handle).map(|signal| signal.value);
    let mut watched = Watched::default();
    let mut left = Vec::new();
    for handle in handles.into_iter().take(MAX_SIGNALS) {
        let counters = counters(handle, threads);
        if !counters.is_empty() {
            left.push((handle, value(handle), counters));
        }
    }
    let deadline = Instant::now() + window.min(LONGEST_COUNT);
    while !left.is_empty() && Instant::now() < deadline {
        thread::sleep(POLL);
        // No watchpoint sees what a GPU writes.
        let written = left.extract_if(.., |(handle, first, counters)| {
            value(*handle) != *first || counters.iter().any(has_counted)
        });
        watched.written.extend(written.map(|(handle, ..)| handle));
    }
    watched.unwritten = left.into_iter().map(|(handle, ..)| handle).collect();
    watched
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

/// There are none where the host forbids them.
fn counters(handle: u64, threads: &[&Thread]) -> Vec<File> {
    let attributes = perf_event::watchpoint(handle.wrapping_add(VALUE_OFFSET));
    let open = |thread: &&Thread| perf_event::open(attributes, thread.tid.cast_signed()).ok();
    let events = threads.iter().take(MAX_THREADS).filter_map(open);
    events.map(File::from).collect()
}

fn has_counted(mut counter: &File) -> bool {
    let mut count = [0; 8];
    counter.read_exact(&mut count).is_ok() && u64::from_ne_bytes(count) > 0
}
