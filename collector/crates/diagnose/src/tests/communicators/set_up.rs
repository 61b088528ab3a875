//! Ranks that wait in a call to RCCL, to join a communicator or to connect.

use super::*;

#[test]
fn a_rank_that_does_not_join_is_named_and_gets_time_if_it_is_busy() {
    let mut processes = vec![joining(0, 4), joining(1, 4), rank(2, 4, ""), joining(3, 4)];
    let summary = "ranks 0-1,3 wait in ncclCommInitRank for rank 2.";
    assert!(!assert_only(processes.clone(), Kind::PeerAbsent, &[2], summary).may_be_slow);
    processes[2].threads.push(Thread {
        busy_ms: WINDOW_MS,
        ..Thread::default()
    });
    assert!(first(processes.clone()).may_be_slow);
    processes[2] = joining(2, 4);
    let all_there = first(processes);
    assert!(all_there.may_be_slow && all_there.suspect_pids.is_empty());
}

#[test]
fn a_rank_that_connects_to_an_absent_one_is_no_suspect() {
    let mut processes = job(3, |rank| vec![all_reduce(256); usize::from(rank == 2)]);
    stay_in(&mut processes[0], "ncclSend");
    assert_eq!(first(processes.clone()).suspect_pids, [101]);
    processes[1].queues[0].still_ms = 0;
    assert_eq!(verdict(processes).status, Status::Ok);
}

#[test]
fn a_call_that_does_not_block_waits_on_a_thread_that_rccl_has_started() {
    let connecting = |number: u32, still_ms: u64| {
        let mut process = idle(number, 2);
        let tid = process.pid + 1000;
        let frame = |layer| Frame {
            layer,
            ..Frame::default()
        };
        process.threads.push(Thread {
            tid,
            frames: vec![frame(Layer::Rccl), frame(Layer::System)],
            ..Thread::default()
        });
        process.rccl.calls.push(Call {
            tid,
            still_ms,
            communicator: Some(0),
        });
        process
    };
    let summary = "rank 0 waits in a non-blocking call to RCCL for rank 1.";
    let absent = vec![connecting(0, WINDOW_MS), idle(1, 2)];
    assert_only(absent, Kind::PeerAbsent, &[1], summary);
    let at_work = vec![connecting(0, WINDOW_MS), connecting(1, 0)];
    assert_eq!(verdict(at_work).status, Status::Ok);
}

#[test]
fn nobody_is_suspected_of_not_joining_a_smaller_communicator() {
    let processes = vec![
        joining(0, 2),
        rank(1, 4, ""),
        rank(2, 4, ""),
        rank(3, 4, ""),
    ];
    let summary = "rank 0 waits in ncclCommInitRank; its rank 1 has not joined, or has no dump (a new communicator, of 2 ranks).";
    assert_only(processes, Kind::PeerAbsent, &[], summary);
}

#[test]
fn a_communicator_with_a_hash_is_still_in_set_up_while_its_ranks_join() {
    let mut processes: Vec<_> = (0..4).map(|number| rank(number, 4, "")).collect();
    join(&mut processes[0], PAIR, 0, 2);
    stay_in(&mut processes[0], "ncclCommInitRank");
    let summary = "rank 0 waits in ncclCommInitRank; its rank 1 has not joined, or has no dump (communicator bbbbbbbb, of 2 ranks).";
    assert_only(processes.clone(), Kind::PeerAbsent, &[], summary);
    let mut at_work = processes.clone();
    at_work[1].queues[0].still_ms = 0;
    assert_eq!(verdict(at_work).status, Status::Ok);

    for (number, process) in (0..).zip(&mut processes) {
        join(process, WORLD, number, 4);
    }
    for process in &mut processes[2..] {
        launch(process, WORLD, &[all_reduce(256)]);
    }
    assert_eq!(first(processes).suspect_pids, [101]);
}

#[test]
fn a_rank_that_joins_with_another_size_is_named() {
    let member = |number| {
        let mut process = rank(number, 2, "");
        join(&mut process, WORLD, number, 2 + number);
        stay_in(&mut process, "ncclCommInitRank");
        process
    };
    let summary = "rank 1 waits in ncclCommInitRank with the size 3, where other ranks gave 2 (communicator aaaaaaaa, of 3 ranks).";
    assert_only(
        vec![member(0), member(1)],
        Kind::CollectiveMismatch,
        &[1],
        summary,
    );
}
