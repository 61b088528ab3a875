//! `--watch-doorbells`: keeps a process's watchpoints on the queues that the program made.
//!
//! The runtime's own queues are always rung through the runtime, so they do not get any of the four.

use std::{cmp::Reverse, collections::HashMap};

use anyhow::Result;
use gpu_trace_common::record::{Decoded, Function};
use gpu_trace_process::{clock::now, inspect, kfd::NewQueue};

use super::{
    catch_up,
    programs::Programs,
    watchpoints::{Doorbell, Watchpoints},
};
use crate::{
    event::{Events, Source},
    tracees::Tracees,
};

/// This chooses which queues of one process get watchpoints.
#[derive(Default)]
pub struct DoorbellWatch {
    watchpoints: Watchpoints,
    /// The newest queue of each thread. `hsa_queue_create` may make the runtime's own first.
    created: HashMap<u32, u64>,
}

/// A context lends the parts of the recording that are needed to watch one process's queues.
pub struct Context<'a> {
    pub pid: u32,
    pub tracees: &'a mut Tracees,
    pub programs: &'a mut Programs,
    pub events: &'a mut Events,
}

impl DoorbellWatch {
    pub fn record(&mut self, record: Decoded, context: Context) -> Option<()> {
        if let Decoded::CallEnter(enter) = record
            && enter.call == Function::QueueDestroy as u32
        {
            let Context {
                pid,
                programs,
                events,
                ..
            } = context;
            let queue = self
                .watchpoints
                .remove(pid, enter.arguments[0], programs)?
                .queue;
            events.remark(format!(
                "The doorbell of queue {queue} of process {pid} is watched from now on."
            ));
        } else if let Decoded::CallExit(exit) = record {
            if let Some(queue) = NewQueue::of(&exit) {
                self.created.insert(exit.tid, queue.address);
            }
            let address = (exit.call == Function::QueueCreate as u32)
                .then(|| self.created.remove(&exit.tid))??;
            let found = context.tracees.read_process(context.pid, move |target| {
                Ok(vec![Doorbell::of(&target.memory()?, address)?])
            });
            let Context {
                pid,
                tracees,
                programs,
                events,
            } = context;
            self.watch(
                found,
                Context {
                    pid,
                    tracees,
                    programs,
                    events,
                },
            );
            // The program has had the queue for a moment already.
            let packets = tracees
                .read_process(pid, move |target| catch_up::packets(target, address, now()))
                .ok()?;
            for packet in packets.iter() {
                events.record(Source::Ebpf, pid, packet);
            }
        }
        Some(())
    }

    /// Watches a queue that was made before `hsa_queue_create` had its probes, and so may be the
    /// program's or the runtime's.
    pub fn watch_early(&mut self, address: u64, context: Context) {
        let found = context.tracees.read_process(context.pid, move |target| {
            Doorbell::of(&target.memory()?, address)
        });
        self.watch(
            found.map(|doorbell| Vec::from_iter(Some(doorbell).filter(may_be_programs))),
            context,
        );
    }

    /// Watches the queues that are older than the recording. The runtime's own are the oldest.
    pub fn watch_existing(&mut self, context: Context) {
        let found = context.tracees.read_process(context.pid, |target| {
            let memory = target.memory()?;
            let queues = inspect::compute_queues(target, &memory).into_iter();
            let doorbells = queues.filter_map(|queue| Doorbell::of(&memory, queue).ok());
            let mut doorbells: Vec<_> = doorbells.filter(may_be_programs).collect();
            doorbells.sort_by_key(|doorbell| Reverse(doorbell.queue));
            Ok(doorbells)
        });
        self.watch(found, context);
    }

    fn watch(
        &mut self,
        found: Result<Vec<Doorbell>>,
        Context {
            pid,
            programs,
            events,
            ..
        }: Context,
    ) {
        if let Err(error) = &found {
            events.remark(format!(
                "A queue of process {pid} is not covered by --watch-doorbells: {error:#}."
            ));
        }
        for doorbell @ Doorbell { queue, .. } in found.unwrap_or_default() {
            if let Err(error) = self.watchpoints.add(pid, doorbell, programs) {
                events.remark(format!(
                    "Queue {queue} of process {pid} is not covered by --watch-doorbells: {error:#}."
                ));
            }
        }
    }
}

/// The runtime makes a queue for itself before it makes the program's first.
fn may_be_programs(doorbell: &Doorbell) -> bool {
    doorbell.queue != 0
}
