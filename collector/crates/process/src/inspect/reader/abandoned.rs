//! Finds the signals that nothing will set, in a process whose other work goes on.
//!
//! Such a process uses its signals again and again, so a signal that is unset at every look proves nothing. It is
//! abandoned only if something waits for it, no unfinished work names it, and nothing writes it while it is watched.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use gpu_trace_model::{
    evidence::{CopyQueue, Process, Queue, Slot, Thread, Wait},
    waits::UnsetSignal,
};

use super::Reader;
use crate::{
    inspect::{
        signals,
        thread_states::milliseconds,
        waits::{is_polling, polled_signals, watch_signals},
    },
    perf_event::Access,
};

/// A packet has surely ended once the device has taken so many later ones that wait for all before them. One is not
/// enough, as a device may take a packet before it starts it.
const BARRIERS_PAST: usize = 2;

impl Reader {
    /// A sample of a process that moves is of one instant, so it is kept only if its signal turns out to be abandoned.
    pub(super) fn add_abandoned_signals(
        &mut self,
        process: &mut Process,
        spinners: &[Thread],
        window: Duration,
    ) {
        let older: Vec<Vec<Slot>> = (process.queues.iter())
            .map(|queue| {
                let ring = self.compute.get(&queue.address);
                ring.map_or_else(Vec::new, |(it, _)| it.older_signals(&self.memory, queue))
            })
            .collect();
        let in_use = signals_in_use(&process.queues, &process.copy_queues);
        let is_left =
            |handle: &u64| !in_use.contains(handle) && self.unset_value(*handle).is_some();
        let threads = Vec::from_iter(process.threads.iter().chain(spinners));
        let mut awaited = self.awaited_signals(&process.queues, &older, &threads, window);
        let mut pollable = pollable_signals(&process.queues, &older, &threads);
        pollable.retain(is_left);
        let polls = polled_signals(&self.memory, &pollable, &threads);
        awaited.extend(pollable.iter().filter(|it| polls.get(it) != Some(&false)));
        awaited.retain(is_left);

        let began = Instant::now();
        let threads = Vec::from_iter(&process.threads);
        let unwritten =
            watch_signals(&self.memory, awaited, &threads, Access::Write, window).unused;
        if unwritten.is_empty() {
            return;
        }
        // A signal may have been armed for a packet that was written just after the queues were read.
        let mut later = Process::default();
        self.read_queues(&mut later);
        let in_use = signals_in_use(&later.queues, &later.copy_queues);
        for handle in unwritten.into_iter().filter(|it| !in_use.contains(it)) {
            let Some(value) = self.unset_value(handle) else {
                continue;
            };
            process.signals.insert(handle, value);
            process.waits.set_unset_signal(UnsetSignal {
                handle,
                still_ms: milliseconds(began.elapsed()),
                is_awaited_by_hip: self.waits.is_awaited_by_hip(&self.memory, handle),
                is_abandoned: true,
                is_polled: polls.get(&handle).copied(),
            });
            keep_waiters(process, spinners, handle);
            keep_last_packet(process, &older, handle);
        }
        self.name_kernels(process);
    }

    /// The signals that a thread or HIP waits for.
    fn awaited_signals(
        &self,
        queues: &[Queue],
        older: &[Vec<Slot>],
        threads: &[&Thread],
        window: Duration,
    ) -> BTreeSet<u64> {
        let slots = queues.iter().flat_map(|queue| &queue.slots);
        let slots = slots.chain(older.iter().flatten());
        let mut of_packets: BTreeSet<_> = slots.filter_map(|slot| slot.signal).collect();
        let mut awaited = BTreeSet::new();
        for thread in threads {
            // One long sleep shows by itself that nothing has set a signal of the program's own.
            let is_awake = Duration::from_millis(thread.still_ms) < window;
            awaited.extend(awaited_signal(thread).filter(|it| is_awake || of_packets.contains(it)));
        }
        of_packets.retain(|&handle| self.waits.is_awaited_by_hip(&self.memory, handle));
        awaited.extend(of_packets);
        awaited
    }

    fn unset_value(&self, handle: u64) -> Option<i64> {
        let value = signals::read(&self.memory, handle)?.value;
        (value > 0).then_some(value)
    }
}

/// The signals that work which may be unfinished will set.
fn signals_in_use(queues: &[Queue], copy_queues: &[CopyQueue]) -> BTreeSet<u64> {
    let slots = queues.iter().flat_map(unfinished);
    let commands = copy_queues.iter().flat_map(|queue| &queue.commands);
    let in_commands = commands.filter_map(|(_, command)| command.signal());
    slots
        .filter_map(|slot| slot.signal)
        .chain(in_commands)
        .collect()
}

fn unfinished(queue: &Queue) -> &[Slot] {
    let is_barrier = |(_, slot): &(usize, &Slot)| slot.index < queue.read_index && !slot.overlaps;
    let mut barriers = queue.slots.iter().enumerate().rev().filter(is_barrier);
    let first = barriers.nth(BARRIERS_PAST - 1);
    &queue.slots[first.map_or(0, |(position, _)| position)..]
}

/// The signal for which a thread of the program waits.
fn awaited_signal(thread: &Thread) -> Option<u64> {
    match thread.wait {
        Some(Wait::Signal { handle, .. }) if thread.has_program() => Some(handle),
        _ => None,
    }
}

/// The signals of packets, if a thread polls.
fn pollable_signals(queues: &[Queue], older: &[Vec<Slot>], threads: &[&Thread]) -> BTreeSet<u64> {
    let mut handles = BTreeSet::new();
    if threads.iter().any(|it| is_polling(it)) {
        // Our agent keeps its own signals armed.
        for (queue, older) in (queues.iter().zip(older)).filter(|(it, _)| it.published.is_none()) {
            handles.extend(older.iter().chain(&queue.slots).filter_map(|it| it.signal));
        }
    }
    handles
}

fn keep_waiters(process: &mut Process, spinners: &[Thread], handle: u64) {
    for thread in &mut process.threads {
        if let Some(spinner) = spinners.iter().find(|it| it.tid == thread.tid)
            && (awaited_signal(spinner) == Some(handle) || is_polling(spinner))
        {
            *thread = spinner.clone();
        }
    }
}

/// `older` has each queue's packets that the evidence does not hold. The last that had the signal is added to it.
fn keep_last_packet(process: &mut Process, older: &[Vec<Slot>], handle: u64) {
    let has_it = |slot: &&Slot| slot.signal == Some(handle);
    for (queue, older) in process.queues.iter_mut().zip(older) {
        if !queue.slots.iter().any(|slot| has_it(&slot))
            && let Some(slot) = older.iter().rfind(has_it)
        {
            let position = queue.slots.partition_point(|it| it.index < slot.index);
            queue.slots.insert(position, slot.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use gpu_trace_model::evidence::Packet;

    use super::*;

    /// Each packet's signal is its index.
    fn in_use(read_index: u64, overlapping: &[u64]) -> Vec<u64> {
        let slot = |index| Slot {
            index,
            valid: index >= read_index,
            overlaps: overlapping.contains(&index),
            packet: Packet::Other,
            signal: Some(index),
        };
        let queue = Queue {
            read_index,
            slots: (0..6).map(slot).collect(),
            ..Queue::default()
        };
        Vec::from_iter(signals_in_use(&[queue], &[]))
    }

    #[test]
    fn a_signal_is_in_use_until_the_device_is_well_past_its_packet() {
        assert_eq!(in_use(5, &[]), [3, 4, 5]);
        assert_eq!(in_use(5, &[3]), [2, 3, 4, 5]);
        assert_eq!(in_use(5, &[1, 2, 3, 4]), [0, 1, 2, 3, 4, 5]);
        assert_eq!(in_use(0, &[]), [0, 1, 2, 3, 4, 5]);
    }
}
