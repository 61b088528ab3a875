//! Verdicts on RCCL's communicators, for jobs that are larger or odder than the simulated GPU can run.

mod collectives;
mod many_nodes;
mod set_up;
mod transfers;

use gpu_trace_model::{
    evidence::{Frame, Layer},
    rccl::{Call, Collective, Communicator, Connection, Datatype, Launch, Operation, Reduction},
};

use super::*;

const WORLD: u64 = 0xaaaa_aaaa << 32;
const PAIR: u64 = 0xbbbb_bbbb << 32;
const NUMBER: u64 = 4112;

fn all_reduce(count: u64) -> Operation {
    Operation {
        count,
        datatype: Some(Datatype::F32),
        reduction: Some(Reduction::Sum),
        ..Operation::default()
    }
}

fn transfer(collective: Collective, peer: u32) -> Operation {
    Operation {
        collective,
        count: 64,
        datatype: Some(Datatype::Bytes),
        peer: Some(peer),
        ..Operation::default()
    }
}

/// A rank with an empty queue, which has finished every launch of the job's communicator before `NUMBER`.
fn idle(number: u32, size: u32) -> Process {
    let mut process = rank(number, size, "");
    process.job.local_size = Some(8);
    join(&mut process, WORLD, number, size);
    process
}

fn join(process: &mut Process, hash: u64, rank: u32, size: u32) {
    process.rccl.communicators.push(Communicator {
        hash,
        rank,
        size,
        launched: Some(NUMBER),
        ..Communicator::default()
    });
}

/// Adds a launch to the rank's queue.
fn launch(process: &mut Process, hash: u64, operations: &[Operation]) {
    let queue = &mut process.queues[0];
    let mut other = super::process(0, queue.write_index, 0, "ncclDevKernel_Generic_4");
    let mut communicators = process.rccl.communicators.iter_mut();
    let communicator = communicators.find(|it| it.hash == hash).unwrap();
    communicator.launches.push(Launch {
        queue: queue.id,
        index: queue.write_index,
        number: communicator.launched,
        operations: operations.to_vec(),
    });
    communicator.launched = communicator.launched.map(|it| it + 1);
    if let Some(count) = &mut communicator.collectives {
        *count += operations.iter().filter(|it| it.peer.is_none()).count() as u64;
    }
    queue.write_index += 1;
    queue.slots.append(&mut other.queues[0].slots);
    process.kernels.extend(other.kernels);
}

fn finish(process: &mut Process) {
    let queue = &mut process.queues[0];
    queue.slots[queue.read_index as usize].valid = false;
    queue.read_index += 1;
}

/// A job in which each rank has launched what `operations` gives for it, unless that is nothing.
fn job(size: u32, operations: impl Fn(u32) -> Vec<Operation>) -> Vec<Process> {
    let member = |number| {
        let mut process = idle(number, size);
        if let operations @ [_, ..] = &operations(number)[..] {
            launch(&mut process, WORLD, operations);
        }
        process
    };
    (0..size).map(member).collect()
}

/// All give 256 floats to an AllReduce, but for the last rank.
fn job_with_last(size: u32, last: &[Operation]) -> Vec<Process> {
    job(size, |rank| {
        if rank + 1 == size {
            last.to_vec()
        } else {
            vec![all_reduce(256)]
        }
    })
}

fn page(verdict: &Verdict) -> String {
    verdict.render(Page {
        width: 120,
        verbose: false,
    })
}

#[track_caller]
fn assert_only(processes: Vec<Process>, kind: Kind, suspects: &[u32], summary: &str) -> Finding {
    let mut verdict = verdict(processes);
    let page = page(&verdict);
    assert_eq!(verdict.findings.len(), 1, "{page}");
    let finding = verdict.findings.remove(0);
    let suspects: Vec<_> = suspects.iter().map(|rank| 100 + rank).collect();
    assert_eq!(
        (finding.kind, &finding.suspect_pids, &*finding.summary),
        (kind, &suspects, summary),
        "{page}"
    );
    finding
}

/// Ranks 0 and 1 have a communicator of their own, and use the two in these orders.
fn two_communicators(orders: [&[u64]; 2]) -> Vec<Process> {
    let mut processes = job(4, |rank| vec![all_reduce(256); usize::from(rank > 1)]);
    for (rank, order) in (0..).zip(orders) {
        join(&mut processes[rank as usize], PAIR, rank, 2);
        for &hash in order {
            launch(&mut processes[rank as usize], hash, &[all_reduce(256)]);
        }
    }
    processes
}

/// A rank whose main thread stays in `ncclCommInitRank`, for a communicator of this size.
fn joining(number: u32, size: u32) -> Process {
    let mut process = rank(number, 4, "");
    join(&mut process, 1, number, size);
    process.rccl.communicators[0].is_forming = true;
    stay_in(&mut process, "ncclCommInitRank");
    process
}

/// Puts the main thread into a call about the rank's first communicator.
fn stay_in(process: &mut Process, function: &str) {
    let frame = Frame {
        function: Some(function.into()),
        layer: Layer::Rccl,
        ..Frame::default()
    };
    process.threads.push(Thread {
        tid: process.pid,
        frames: vec![frame],
        ..Thread::default()
    });
    process.rccl.calls.push(Call {
        tid: process.pid,
        still_ms: WINDOW_MS,
        communicator: Some(0),
    });
}

#[test]
fn no_number_in_a_saved_communicator_can_cause_a_panic() {
    let mut processes = two_communicators([&[PAIR, WORLD], &[WORLD, PAIR]]);
    processes[2].rccl.communicators[0]
        .connections
        .push(Connection::default());
    processes[3] = joining(3, 4);
    change_each_number(&serde_json::to_value(dump(processes)).unwrap(), "/rccl/");
}
