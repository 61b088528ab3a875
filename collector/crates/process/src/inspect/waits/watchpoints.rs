//! Finds out whether threads use a signal. The CPU counts their accesses in a debug register, and they notice nothing.

use std::{
    fs::File,
    io::Read,
    thread,
    time::{Duration, Instant},
};

use gpu_trace_model::evidence::Thread;

use crate::{
    inspect::signals::{self, VALUE_OFFSET},
    outside::Memory,
    perf_event::{self, Access},
};

/// An x86 thread has this many debug registers for watchpoints.
const MAX_SIGNALS: usize = 4;
const MAX_THREADS: usize = 64;
const LONGEST_WATCH: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// This is what became of the signals that could be watched.
#[derive(Default)]
pub struct Watched {
    /// These have another value, whoever wrote it.
    pub changed: Vec<u64>,
    /// One of the threads has accessed these, and they have the value that they had.
    pub accessed: Vec<u64>,
    pub unused: Vec<u64>,
}

/// Watches the first few signals for `time`, or 2 s, or until each has been used.
pub fn watch_signals(
    memory: &Memory,
    handles: impl IntoIterator<Item = u64>,
    threads: &[&Thread],
    access: Access,
    time: Duration,
) -> Watched {
    let value = |handle| signals::read(memory, handle).map(|signal| signal.value);
    let mut watched = Watched::default();
    let mut left = Vec::new();
    for handle in handles.into_iter().take(MAX_SIGNALS) {
        let counters = counters(handle, threads, access);
        if !counters.is_empty() {
            left.push((handle, value(handle), counters));
        }
    }
    let deadline = Instant::now() + time.min(LONGEST_WATCH);
    while !left.is_empty() && Instant::now() < deadline {
        thread::sleep(POLL);
        // No watchpoint sees what a GPU writes.
        let changed = left.extract_if(.., |(handle, first, _)| value(*handle) != *first);
        watched.changed.extend(changed.map(|(handle, ..)| handle));
        let accessed = left.extract_if(.., |(.., counters)| counters.iter().any(has_counted));
        watched.accessed.extend(accessed.map(|(handle, ..)| handle));
    }
    watched.unused = left.into_iter().map(|(handle, ..)| handle).collect();
    watched
}

/// There are none where the host forbids them.
fn counters(handle: u64, threads: &[&Thread], access: Access) -> Vec<File> {
    let attributes = perf_event::watchpoint(handle.wrapping_add(VALUE_OFFSET), access);
    let open = |thread: &&Thread| perf_event::open(attributes, thread.tid.cast_signed()).ok();
    let events = threads.iter().take(MAX_THREADS).filter_map(open);
    events.map(File::from).collect()
}

fn has_counted(mut counter: &File) -> bool {
    let mut count = [0; 8];
    counter.read_exact(&mut count).is_ok() && u64::from_ne_bytes(count) > 0
}
