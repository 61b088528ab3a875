//! Sends and receives, and the collectives whose numbers they shift.

use super::*;

#[test]
fn a_pipeline_blames_the_stage_that_all_wait_for() {
    let receive = |rank: u32| {
        Vec::from_iter(
            (2..5)
                .contains(&rank)
                .then(|| transfer(Collective::Recv, rank - 1)),
        )
    };
    let finding = first(job(6, receive));
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::PeerAbsent, vec![101])
    );
}

#[test]
fn transfers_that_do_not_pair_are_found_beside_a_pair_that_is_late() {
    let mut processes = job(4, |rank| {
        vec![transfer(Collective::Recv, rank ^ 1); usize::from(rank < 3)]
    });
    processes[3].queues[0].still_ms = 0;
    let finding = first(processes);
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::CollectiveMismatch, vec![100, 101])
    );
}

#[test]
fn a_collective_waits_for_what_a_receiver_waits_for() {
    let mut processes = job(3, |rank| match rank {
        0 => vec![all_reduce(256)],
        1 => vec![transfer(Collective::Recv, 2)],
        _ => vec![],
    });
    let finding = first(processes.clone());
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::PeerAbsent, vec![102])
    );
    assert!(first(processes[..2].to_vec()).suspect_pids.is_empty());
    processes[2].queues[0].still_ms = 0;
    assert_eq!(verdict(processes).status, Status::Ok);
}

#[test]
fn a_rank_whose_transfers_took_a_number_is_not_ahead() {
    let mut processes = job_with_last(3, &[transfer(Collective::Send, 1)]);
    finish(&mut processes[2]);
    let finding = first(processes);
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::PeerAbsent, vec![102])
    );

    // It has sent something long ago, of which nothing is left but its count.
    let mut processes = job_with_last(3, &[all_reduce(8)]);
    finish(&mut processes[2]);
    processes[2].queues[0].still_ms = 0;
    assert_eq!(verdict(processes).status, Status::Ok);
}

#[test]
fn numbers_that_unseen_transfers_may_have_shifted_prove_nothing() {
    let mut processes = job(3, |rank| vec![all_reduce(if rank == 0 { 256 } else { 8 })]);
    processes[1..].iter_mut().for_each(finish);
    launch(&mut processes[1], WORLD, &[all_reduce(256)]);
    assert_eq!(first(processes.clone()).certainty, Certainty::Suspected);
    processes[2].queues[0].still_ms = 0;
    assert_eq!(verdict(processes).status, Status::Ok);
}

/// Three ranks have done as many collectives, and the one in the middle has sent and received once more than the others.
fn after_a_pipeline() -> Vec<Process> {
    let mut processes = job(3, |_| vec![]);
    for process in &mut processes {
        process.rccl.communicators[0].collectives = Some(100);
    }
    processes[1].rccl.communicators[0].launched = Some(NUMBER + 1);
    processes
}

#[test]
fn a_rank_with_more_transfers_is_judged_by_its_count_of_collectives() {
    let mut processes = after_a_pipeline();
    for rank in [0, 2] {
        launch(&mut processes[rank], WORLD, &[all_reduce(256)]);
    }
    let summary = "ranks 0,2 wait in AllReduce #4112 of 256 x f32; rank 1 has submitted nothing.";
    assert_only(processes.clone(), Kind::PeerAbsent, &[1], summary);

    launch(&mut processes[1], WORLD, &[all_reduce(8)]);
    let summary = "ranks 0,2 are in AllReduce #4112 of 256 x f32; rank 1 gave 8 x f32.";
    assert_only(processes, Kind::CollectiveMismatch, &[1], summary);
}

#[test]
fn a_rank_with_fewer_transfers_is_not_short_of_those() {
    let mut processes = after_a_pipeline();
    launch(&mut processes[1], WORLD, &[all_reduce(256)]);
    let summary = "rank 1 waits in AllReduce #4113 of 256 x f32; ranks 0,2 have submitted nothing since #4111, and are 1 collective short.";
    assert_only(processes, Kind::PeerAbsent, &[0, 2], summary);
}

#[test]
fn ranks_that_ran_ahead_under_other_numbers_are_compared_by_what_they_finished() {
    let mut processes = after_a_pipeline();
    for (process, count) in processes.iter_mut().zip([256, 256, 8]) {
        launch(process, WORLD, &[all_reduce(count)]);
    }
    for rank in [0, 2] {
        finish(&mut processes[rank]);
        launch(&mut processes[rank], WORLD, &[all_reduce(1)]);
    }
    let finding = first(processes);
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::CollectiveMismatch, vec![102])
    );
}

#[test]
fn the_rank_that_is_behind_comes_first_whatever_its_launchs_number() {
    let mut processes = after_a_pipeline();
    processes[1].rccl.communicators[0].launched = Some(NUMBER + 2);
    for process in &mut processes {
        launch(process, WORLD, &[all_reduce(256)]);
    }
    for rank in [0, 2] {
        finish(&mut processes[rank]);
        processes[rank].rccl.communicators[0].launches.clear();
        launch(&mut processes[rank], WORLD, &[all_reduce(1)]);
    }
    let summary = "rank 1 waits in AllReduce #4114 of 256 x f32, which ranks 0,2 have finished; \
                   ranks 0,2 wait in AllReduce #4113 of 1 x f32.";
    assert_only(processes, Kind::CollectiveMismatch, &[1], summary);
}

#[test]
fn a_root_with_fewer_transfers_has_finished_all_the_same() {
    let broadcast = Operation {
        collective: Collective::Broadcast,
        root: Some(0),
        ..all_reduce(4)
    };
    let mut processes = after_a_pipeline();
    for process in &mut processes[..2] {
        launch(process, WORLD, &[broadcast]);
    }
    finish(&mut processes[0]);
    assert_eq!(first(processes).suspect_pids, [102]);
}

#[test]
fn a_receive_whose_sender_has_gone_on_to_a_collective_has_two_suspects() {
    let mut processes = job_with_last(4, &[transfer(Collective::Recv, 0)]);
    finish(&mut processes[0]);
    processes[0].rccl.communicators[0].launches.clear();
    launch(&mut processes[0], WORLD, &[all_reduce(256)]);
    let summary = "sends and receives do not pair: rank 0 is in AllReduce #4113 of 256 x f32; rank 3 is in Recv #4112 of 64 bytes from rank 0.";
    assert_only(processes, Kind::CollectiveMismatch, &[0, 3], summary);
}

#[test]
fn an_all_to_all_blames_only_the_rank_with_another_size() {
    let mut processes = job(3, |rank| {
        let count = if rank == 0 { 4096 } else { 64 };
        let both = |peer| [Collective::Send, Collective::Recv].map(|it| transfer(it, peer));
        let all = (0..3).flat_map(both);
        all.map(|it| Operation { count, ..it }).collect()
    });
    let summary = "rank 0 sends 4096 bytes to rank 1, which expects 64; the sizes differ in 4 transfers of rank 0.";
    assert_only(processes.clone(), Kind::CollectiveMismatch, &[0], summary);
    for rank in [1, 2] {
        finish(&mut processes[rank]);
        assert_only(processes.clone(), Kind::CollectiveMismatch, &[0], summary);
    }

    for process in &mut processes[1..] {
        process.rccl.communicators[0].launches.clear();
        launch(process, WORLD, &[all_reduce(256)]);
    }
    let summary = "rank 0 waits in group #4112 of 6 sends and receives, which ranks 1-2 have finished; ranks 1-2 wait in AllReduce #4113 of 256 x f32.";
    assert_only(processes, Kind::CollectiveMismatch, &[0], summary);
}

#[test]
fn a_gather_does_not_blame_the_ranks_that_have_done_their_part() {
    let gather = |last: Operation| {
        let mut processes = job(3, |rank| match rank {
            0 => vec![transfer(Collective::Recv, 1), transfer(Collective::Recv, 2)],
            1 => vec![transfer(Collective::Send, 0)],
            _ => vec![last],
        });
        processes[1..].iter_mut().for_each(finish);
        processes
    };
    let short = gather(Operation {
        count: 8,
        ..transfer(Collective::Send, 0)
    });
    assert!(first(short[..2].to_vec()).suspect_pids.is_empty());
    let summary = "rank 2 sends 8 bytes to rank 0, which expects 64.";
    assert_only(short, Kind::CollectiveMismatch, &[2], summary);
    let other_root = gather(transfer(Collective::Send, 1));
    assert_eq!(first(other_root).suspect_pids, [102]);
}

#[test]
fn a_rank_that_waits_for_deadlocked_groups_is_no_suspect() {
    let finding = first(job(4, |rank| match rank {
        0 | 1 => vec![transfer(Collective::Recv, rank ^ 1); 2],
        _ => vec![transfer(Collective::Recv, rank - 1)],
    }));
    assert_eq!(
        (finding.kind, finding.suspect_pids),
        (Kind::CollectiveMismatch, vec![100, 101])
    );
}
