use std::collections::BTreeSet;

use gpu_trace_model::evidence::{
    Comparison, Dependency, Driver, Dump, Job, Kernel, Packet, Process, Queue, Slot, Thread, Wait,
};
use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
};

use crate::{Certainty, Finding, Kind, Page, Rules, Status, Verdict, diagnose};

const WINDOW_MS: u64 = 2000;

// Ids come from a few numbers, so that things often name one another, and sometimes what does not exist.
fn signal() -> impl Strategy<Value = u64> {
    1..5u64
}

fn tid() -> impl Strategy<Value = u32> {
    1..5u32
}

fn stillness() -> impl Strategy<Value = u64> {
    prop_oneof![1 => Just(0), 4 => Just(WINDOW_MS)]
}

fn packet() -> impl Strategy<Value = Packet> {
    let dependency = signal().prop_map(|signal| Dependency {
        signal,
        comparison: Comparison::Equal,
        value: 0,
        mask: -1,
    });
    prop_oneof![
        3 => (0..4u64).prop_map(|kernel_object| Packet::Dispatch { kernel_object, grid: [1; 3] }),
        2 => (vec(dependency, 0..3), any::<bool>()).prop_map(|(dependencies, any)| Packet::Barrier { dependencies, any }),
        1 => Just(Packet::Blank),
    ]
}

fn queue() -> impl Strategy<Value = Queue> {
    let slots = vec((any::<bool>(), packet(), option::of(signal())), 0..6);
    (
        prop_oneof![Just(0), Just(61u64)],
        slots,
        0..8u64,
        stillness(),
    )
        .prop_map(|(first, slots, consumed, still_ms)| {
            let slot = |(index, (valid, packet, signal))| Slot {
                index,
                valid,
                packet,
                signal,
                ..Slot::default()
            };
            let slots: Vec<_> = (first..).zip(slots).map(slot).collect();
            let read_index = first + consumed.min(slots.len() as u64);
            let write_index = first + slots.len() as u64;
            Queue {
                size: 64,
                read_index,
                write_index,
                still_ms,
                slots,
                ..Queue::default()
            }
        })
}

fn wait() -> impl Strategy<Value = Wait> {
    prop_oneof![
        (signal(), any::<bool>()).prop_map(|(handle, asleep)| Wait::Signal { handle, asleep }),
        (tid(), any::<bool>()).prop_map(|(tid, timed)| Wait::Lock {
            address: tid.into(),
            owner: Some(tid),
            timed
        }),
        (tid(), any::<bool>()).prop_map(|(tid, timed)| Wait::Join { tid, timed }),
    ]
}

fn process() -> impl Strategy<Value = Process> {
    let threads = vec((option::of(wait()), stillness()), 0..5);
    let signals = btree_map(signal(), -1..2i64, 0..4);
    (vec(queue(), 0..3), threads, signals, option::of(0..2u64)).prop_map(
        |(mut queues, threads, signals, occupancy)| {
            for (id, queue) in (0..).zip(&mut queues) {
                (queue.id, queue.address) = (id, 4096 * (id + 1));
            }
            let thread = |(tid, (wait, still_ms))| Thread {
                tid,
                state: 'S',
                wait,
                still_ms,
                ..Thread::default()
            };
            let kernel = |(address, name): (u64, &str)| {
                (
                    address,
                    Kernel {
                        name: name.into(),
                        can_loop: Some(address > 0),
                    },
                )
            };
            Process {
                queues,
                signals,
                threads: (1..).zip(threads).map(thread).collect(),
                kernels: (0..)
                    .zip(["step", "spin", "ncclDevKernel"])
                    .map(kernel)
                    .collect(),
                driver: Driver {
                    occupancy,
                    ..Driver::default()
                },
                ..Process::default()
            }
        },
    )
}

fn dump() -> impl Strategy<Value = Dump> {
    (vec(process(), 1..4), any::<bool>()).prop_map(|(mut processes, are_ranks)| {
        let world_size = are_ranks.then_some(processes.len() as u32);
        for (rank, process) in (0..).zip(&mut processes) {
            process.pid = 100 + rank;
            process.job = Job {
                rank: are_ranks.then_some(rank),
                world_size,
                ..Job::default()
            };
        }
        Dump {
            window_ms: WINDOW_MS,
            processes,
            ..Dump::default()
        }
    })
}

fn judge(dump: &Dump) -> Verdict {
    diagnose(std::slice::from_ref(dump), &Rules::default())
}

/// Whether some thread waits, without a time limit, for itself.
fn has_cycle(process: &Process) -> bool {
    let awaited = |tid: &u32| match process
        .threads
        .iter()
        .find(|thread| thread.tid == *tid)?
        .wait?
    {
        Wait::Lock {
            owner,
            timed: false,
            ..
        } => owner,
        Wait::Join { tid, timed: false } => Some(tid),
        _ => None,
    };
    process.threads.iter().any(|it| {
        std::iter::successors(awaited(&it.tid), awaited)
            .take(8)
            .any(|tid| tid == it.tid)
    })
}

proptest! {
    #![proptest_config(gpu_trace_seeded::seeded(256))]

    #[test]
    fn a_verdict_is_consistent_and_survives_saving(dump in dump(), width in 1..200usize) {
        let verdict = judge(&dump);
        prop_assert_eq!(verdict.status == Status::Stuck, !verdict.findings.is_empty());
        prop_assert_eq!(verdict.processes.len(), dump.processes.len());
        for finding in &verdict.findings {
            prop_assert!(!finding.pids.is_empty() && !finding.summary.is_empty());
            prop_assert!(finding.pids.iter().all(|&pid| dump.processes.iter().any(|process| process.pid == pid)));
            prop_assert!(!finding.alternatives.contains(&finding.kind));
        }
        let saved = judge(&Dump::parse(&serde_json::to_vec(&dump).unwrap()).unwrap());
        let page = |verdict: &Verdict| verdict.render(Page { width, verbose: true });
        prop_assert_eq!(page(&saved), page(&verdict));
    }

    #[test]
    fn the_order_of_processes_changes_no_finding(mut dump in dump()) {
        let findings = |dump: &Dump| {
            BTreeSet::from_iter(judge(dump).findings.iter().map(|it| format!("{:?} {:?}", it.kind, BTreeSet::from_iter(&it.pids))))
        };
        let before = findings(&dump);
        dump.processes.reverse();
        prop_assert_eq!(findings(&dump), before);
    }

    #[test]
    fn what_moves_is_not_stuck(mut dump in dump()) {
        for process in &mut dump.processes {
            for queue in process.queues.iter_mut() { queue.still_ms = 0; }
            for thread in process.threads.iter_mut() { thread.still_ms = 0; }
        }
        prop_assert_ne!(judge(&dump).status, Status::Stuck);
    }

    #[test]
    fn a_proven_deadlock_needs_a_cycle(dump in dump()) {
        let is_proven = |finding: &&Finding| finding.kind == Kind::HostDeadlock && finding.certainty == Certainty::Proven;
        for finding in judge(&dump).findings.iter().filter(is_proven) {
            prop_assert!(dump.processes.iter().any(|process| finding.pids.contains(&process.pid) && has_cycle(process)));
        }
    }
}
