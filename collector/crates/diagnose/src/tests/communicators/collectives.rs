//! Ranks that differ in a collective, or are missing from it.

use super::*;

#[test]
fn the_first_line_says_what_the_odd_rank_gave() {
    let usual = all_reduce(256);
    for (odd, kind, words) in [
        (
            all_reduce(8192),
            Kind::CollectiveMismatch,
            "gave 8192 x f32",
        ),
        (
            Operation {
                datatype: Some(Datatype::Bf16),
                ..usual
            },
            Kind::CollectiveMismatch,
            "gave 256 x bf16",
        ),
        (
            Operation {
                reduction: Some(Reduction::Max),
                ..usual
            },
            Kind::CollectiveMismatch,
            "gave the reduction max",
        ),
        (
            Operation {
                collective: Collective::ReduceScatter,
                ..usual
            },
            Kind::CollectiveOrder,
            "is in ReduceScatter #4112 of 256 x f32",
        ),
        (
            transfer(Collective::Recv, 0),
            Kind::CollectiveOrder,
            "is in Recv #4112 of 64 bytes from rank 0",
        ),
    ] {
        let summary = format!("ranks 0-6 are in AllReduce #4112 of 256 x f32; rank 7 {words}.");
        let finding = assert_only(job_with_last(8, &[odd]), kind, &[7], &summary);
        assert_eq!(finding.certainty, Certainty::Proven);
    }
}

#[test]
fn a_rank_that_ran_ahead_is_compared_by_what_it_finished() {
    let mut processes = job_with_last(3, &[all_reduce(8)]);
    finish(&mut processes[2]);
    launch(&mut processes[2], WORLD, &[all_reduce(256)]);
    let summary = "ranks 0-1 are in AllReduce #4112 of 256 x f32; rank 2 gave 8 x f32.";
    assert_only(processes.clone(), Kind::CollectiveMismatch, &[2], summary);

    processes[2].rccl.communicators[0].launches.remove(0);
    let summary = "ranks 0-1 wait in AllReduce #4112 of 256 x f32, which rank 2 has finished; rank 2 waits in AllReduce #4113 of 256 x f32.";
    let finding = assert_only(processes, Kind::CollectiveMismatch, &[2], summary);
    assert_eq!(finding.certainty, Certainty::Suspected);
}

#[test]
fn a_rank_that_has_rightly_finished_a_broadcast_is_no_suspect() {
    let broadcast = Operation {
        collective: Collective::Broadcast,
        root: Some(0),
        ..all_reduce(4)
    };
    let mut processes = job(3, |rank| vec![broadcast; usize::from(rank != 1)]);
    finish(&mut processes[0]);
    let summary = "rank 2 waits in Broadcast #4112 of 4 x f32 with root 0; rank 1 has submitted nothing since #4111, and is 1 collective short.";
    assert_only(processes, Kind::PeerAbsent, &[1], summary);
}

#[test]
fn a_rank_at_work_excuses_only_its_own_communicators() {
    let mut processes = job_with_last(4, &[]);
    processes[3].queues[0].still_ms = 0;
    let late = verdict(processes);
    assert_eq!(late.status, Status::Ok);
    assert_eq!(
        late.notes,
        ["ranks 0-2 wait in AllReduce #4112 of 256 x f32, presumably for rank 3, still at work"]
    );

    let mut processes = job(4, |_| vec![]);
    processes[0].queues[0].still_ms = 0;
    join(&mut processes[2], PAIR, 0, 2);
    join(&mut processes[3], PAIR, 1, 2);
    launch(&mut processes[2], PAIR, &[all_reduce(1)]);
    let summary = "rank 2 waits in AllReduce #4112 of 1 x f32; rank 3 has submitted nothing since #4111, and is 1 collective short (communicator bbbbbbbb, of 2 ranks).";
    assert_only(processes, Kind::PeerAbsent, &[3], summary);
}

#[test]
fn a_wait_is_followed_through_communicators() {
    let finding = first(two_communicators([&[PAIR, WORLD], &[]]));
    assert_eq!(
        (finding.kind, finding.suspect_pids, finding.pids),
        (Kind::PeerAbsent, vec![101], vec![101, 100, 102, 103])
    );

    let mut processes = two_communicators([&[PAIR, WORLD], &[]]);
    processes[1].queues[0].still_ms = 0;
    assert_eq!(verdict(processes).status, Status::Ok);
}

#[test]
fn a_cycle_of_communicators_is_proven_only_by_the_queues() {
    let queued = first(two_communicators([&[PAIR, WORLD], &[WORLD, PAIR]]));
    assert_eq!(
        (queued.kind, queued.certainty),
        (Kind::CollectiveOrder, Certainty::Proven)
    );
    assert!(queued.suspect_pids.iter().all(|&pid| pid < 102));
    let on_host = first(two_communicators([&[PAIR], &[WORLD]]));
    assert_eq!(
        (on_host.kind, on_host.certainty),
        (Kind::CollectiveOrder, Certainty::Suspected)
    );
}

#[test]
fn without_its_communicator_a_kernel_is_judged_by_its_name() {
    let mut processes = job_with_last(3, &[]);
    processes[0].rccl.communicators.clear();
    let summary = "ranks 0-1 wait in ncclDevKernel_Generic_4; rank 2 has submitted nothing.";
    assert_only(processes, Kind::PeerAbsent, &[2], summary);
}
