//! Asynchronous copies. Like a kernel's, their times come from the program's own signal, which is only watched.

use super::{call_context, device, wants};
use crate::{
    agent::Agent,
    hsa::{
        SUCCESS, Signal, Status,
        memory::End,
        table::{AMD, Entry},
    },
    link::Link,
    queue::watchlist::Watchlist,
};
use gpu_trace_common::{
    record::Outcome,
    timeline::{COPIES, CopyBegun, CopyEnded},
};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const ENABLE_TIMES: Entry<extern "C" fn(bool) -> Status> = Entry::new(AMD, 3);
const GET_TIMES: Entry<extern "C" fn(Signal, &mut [u64; 2]) -> Status> = Entry::new(AMD, 5);
/// This is the offset from a signal's handle to where a copy engine writes its last tick.
const ENGINE_TICK_OFFSET: u64 = 96;

/// A transfer is what the program asks an engine to move.
pub struct Transfer {
    pub to: End,
    pub from: End,
    pub bytes: usize,
}

/// These are the copies in flight, each under the program's signal that it will complete.
#[derive(Default)]
pub struct Copies(Watchlist<Watch>);

struct Watch {
    number: u32,
    old_ticks: [u64; 2],
}

/// The last ticks that a copy engine and a kernel wrote. They only tell whether there are times to ask for, as the
/// runtime would convert stale ones, and complain of zeros.
fn end_ticks(signal: Signal) -> [u64; 2] {
    // SAFETY: a live signal has 128 bytes.
    let by_engine =
        unsafe { AtomicU64::from_ptr((signal.handle() + ENGINE_TICK_OFFSET) as *mut u64) };
    [by_engine.load(Relaxed), signal.ticks()[1]]
}

fn report(link: &Link, number: u32, result: Result<[u64; 2], Outcome>) {
    let [start, end] = result.unwrap_or_default();
    let outcome = result.err().unwrap_or(Outcome::Timed) as u64;
    link.send(
        &CopyEnded {
            start,
            end,
            outcome,
            number,
            padding: 0,
        },
        &[],
    );
}

impl Watch {
    /// Returns the start and the end of a copy that has ended.
    fn times(&self, signal: Signal) -> Result<[u64; 2], Outcome> {
        let is_stamped = end_ticks(signal)
            .into_iter()
            .zip(self.old_ticks)
            .any(|(new, old)| new != 0 && new != old);
        let mut times = [0; 2];
        let is_timed =
            is_stamped && GET_TIMES.original()(signal, &mut times) == SUCCESS && times.is_sorted();
        if is_timed {
            Ok(times)
        } else {
            Err(Outcome::NotStamped)
        }
    }
}

impl Copies {
    /// Called on the program's thread, before the runtime hears of the copy.
    pub fn begin(&self, agent: &Agent, Transfer { from, to, bytes }: Transfer, signal: Signal) {
        let link = &agent.link;
        self.report_copy(link, signal, Some(Outcome::SharedSignal));
        // The runtime does nothing for an empty copy.
        if !wants(COPIES) || bytes == 0 {
            return;
        }
        // Timing is enabled each time, as HIP switches it off after its own use, and it does not reach engines that are
        // made later.
        ENABLE_TIMES.original()(true);
        let number = call_context::next_number();
        let tid = agent.thread_id();
        let cause = call_context::current();
        let from_address = from.address as u64;
        let to_address = to.address as u64;
        let from = device(from.owner);
        let to = device(to.owner);
        let bytes = bytes as u64;
        if !link.send(
            &CopyBegun {
                from_address,
                to_address,
                bytes,
                from,
                to,
                cause,
                number,
                tid,
            },
            &[],
        ) {
            return;
        }
        if signal.value() != 1 {
            return report(link, number, Err(Outcome::SharedSignal));
        }
        self.0.change(|watches| {
            if let Some(rival) = watches.insert(
                signal,
                Watch {
                    number,
                    old_ticks: end_ticks(signal),
                },
            ) {
                report(link, rival.number, Err(Outcome::SharedSignal));
            }
        });
    }

    /// Ends a copy for which the runtime has returned an error.
    pub fn refused(&self, link: &Link, signal: Signal) {
        self.0.change(|watches| {
            if let Some(watch) = watches.remove(&signal) {
                report(link, watch.number, Ok([0; 2]));
            }
        });
    }

    /// Reports the copy that `signal` belongs to, if there is one and it has ended. If it has not, and there is a
    /// reason to `give_up`, it is reported as untimed.
    pub fn report_copy(&self, link: &Link, signal: Signal, give_up: Option<Outcome>) {
        self.0.change_if_any(|watches| {
            let Some(watch) = watches.get(&signal) else {
                return;
            };
            let result = if signal.value() <= 0 {
                Some(watch.times(signal))
            } else {
                give_up.map(Err)
            };
            if let Some(result) = result {
                report(link, watch.number, result);
                watches.remove(&signal);
            }
        });
    }

    /// Returns whether any was in flight.
    pub(super) fn poll_completions(&self, link: &Link) -> bool {
        let polled = self.0.change_if_any(|watches| {
            let ended = watches.extract_if(|signal, _| signal.value() <= 0);
            for (signal, watch) in ended {
                report(link, watch.number, watch.times(signal));
            }
        });
        polled.is_some()
    }

    /// Drops every watch, and leaves unfinished the copies that have not ended.
    pub(super) fn forget_all(&self, link: &Link) {
        self.poll_completions(link);
        self.0.change(|watches| watches.clear());
    }
}
