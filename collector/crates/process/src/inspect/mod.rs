//! Reads the present state of processes into [`evidence`]. Nothing is put into them, and nothing is judged here.
//!
//! [`dump`] does that once. A [`Monitor`] stays on, and does it when something has stalled. Both keep an `observer` for
//! each process, which times its threads with a `clock` and sends a `reader` on errands into its memory.

mod agent;
mod clock;
mod compute;
mod copy;
pub mod departures;
mod discover;
pub mod driver;
mod errand;
mod glimpse;
mod isolate;
mod job;
mod kernels;
mod memento;
pub mod observer;
mod python;
mod reader;
mod runner;
mod sampler;
mod signals;
mod sleep;
mod stack;
mod threads;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use copy::CopyRing;
pub use departures::Farewell;
pub use glimpse::{agent_table, compute_queues, name_stack};
pub use isolate::isolated;
pub use memento::{LAST_LAUNCHES, launch_text};

use gpu_trace_model::evidence::{Dump, OverAdvance};

use self::observer::Observer;
use crate::select::Member;

const TICK: Duration = Duration::from_millis(50);
/// The window grows by at most this, for what came to a halt just after it began.
const GRACE: Duration = Duration::from_millis(750);

/// What only eBPF can see. A queue is the address of its `amd_queue_t`.
#[derive(Clone, Debug)]
pub enum Hint {
    /// It has just been made. The address is that of its write index, less 56.
    ComputeQueue {
        address: u64,
    },
    CopyQueue(CopyRing),
    /// A value written to the real doorbell. The highest of a queue is kept, so others may be left out.
    Doorbell {
        queue: u64,
        value: u64,
    },
    OverAdvance(OverAdvance),
}

pub struct DumpOptions {
    /// How long to watch for progress.
    pub window: Duration,
    /// How long after the window to give up on a process that does not answer.
    pub timeout: Duration,
    pub may_pause: bool,
}

pub fn dump(members: &[Member], options: &DumpOptions) -> Dump {
    let mut observers: Vec<_> = members.iter().copied().map(Observer::new).collect();
    let (start, window) = (Instant::now(), options.window);
    // Half of the time is kept for those that do answer.
    let is_late = || start.elapsed() >= window.saturating_add(options.timeout / 2);
    loop {
        let next = Instant::now() + TICK;
        for observer in &mut observers {
            observer.clock.tick();
            observer.start(|reader| reader.search_if_due(TICK, GRACE / 3));
        }
        let unfinished = observers.iter_mut().map(|observer| needs_more_time(observer, start, window, next));
        if unfinished.filter(|&it| it).count() == 0 || is_late() {
            break;
        }
        thread::sleep(next.saturating_duration_since(Instant::now()));
    }
    let deadline = Instant::now() + options.timeout / 2;
    observer::look(&mut Vec::from_iter(&mut observers), window, options.may_pause, deadline)
}

fn needs_more_time(observer: &mut Observer, start: Instant, window: Duration, deadline: Instant) -> bool {
    let known = observer.finish(deadline, |reader| (reader.since, reader.stalls()));
    let Some((start, stalls)) = known.or_else(|| observer.blocked_since().is_none().then(|| (start, Vec::new())))
    else {
        return true;
    };
    let blocked = observer.clock.marks.values().filter(|mark| mark.state == 'D').map(|mark| mark.since);
    let halts =
        stalls.into_iter().map(|(_, since)| since).chain(blocked).filter(|&since| since <= start + GRACE.min(window));
    halts.chain([start]).any(|since| since.elapsed() < window)
}
