//! Jobs whose ranks are in the dumps of several nodes.

use super::*;

fn nodes(processes: &[Process]) -> Vec<Dump> {
    let node = |(number, ranks): (u32, &[Process])| Dump {
        host: format!("node{number}"),
        ..dump(ranks.to_vec())
    };
    (0..).zip(processes.chunks(8)).map(node).collect()
}

#[test]
fn a_link_is_stalled_only_if_its_receiver_has_room() {
    let kind = |sent, arrived, consumed| {
        let mut processes = job(9, |_| vec![all_reduce(256)]);
        let end = |peer, is_sending, posted, acknowledged| Connection {
            peer,
            is_sending,
            posted,
            acknowledged,
            ..Connection::default()
        };
        processes[7].rccl.communicators[0].connections = vec![end(8, true, Some(sent), Some(72))];
        processes[8].rccl.communicators[0].connections =
            vec![end(7, false, arrived, Some(consumed))];
        let finding = diagnose(&nodes(&processes), &Rules::default())
            .findings
            .remove(0);
        (finding.kind, finding.suspect_pids, finding.summary)
    };
    let summary = "data from rank 7 on node0 to rank 8 on node1 does not arrive; ranks 0-8 wait in AllReduce #4112 of 256 x f32.";
    assert_eq!(
        kind(80, Some(72), 72),
        (Kind::CollectiveLinkStalled, vec![107, 108], summary.into())
    );
    for (kind, suspects, _) in [
        kind(80, Some(72), 64),
        kind(72, Some(72), 72),
        kind(80, None, 72),
    ] {
        assert_eq!((kind, suspects), (Kind::KernelNotFinishing, vec![]));
    }
}

#[test]
fn nodes_are_joined_by_hash_and_those_without_a_dump_are_named() {
    let mut processes = job(32, |_| vec![all_reduce(256)]);
    for process in &mut processes {
        process.job = Job::default();
    }
    let mut dumps = nodes(&processes);
    dumps.remove(2);
    let verdict = diagnose(&dumps, &Rules::default());
    let [finding] = &verdict.findings[..] else {
        panic!("{}", page(&verdict));
    };
    assert_eq!(
        (finding.kind, finding.suspect_pids.len()),
        (Kind::PeerAbsent, 0)
    );
    assert!(finding.summary.starts_with(
        "ranks 0-15,24-31 wait in AllReduce #4112 of 256 x f32; ranks 16-23 have no dump"
    ));
}

#[test]
fn a_thousand_nodes_fit_one_screen_however_their_ranks_differ() {
    let one_odd = job_with_last(8192, &[all_reduce(8192)]);
    let all_odd = job(8192, |rank| vec![all_reduce(1 + u64::from(rank))]);
    let scattered = job(8192, |rank| vec![all_reduce(256); rank as usize % 2]);
    let mut pairs = job(8192, |_| vec![]);
    for (number, process) in (0..).zip(&mut pairs) {
        let hash = u64::from(number / 2) << 32;
        join(process, hash, number % 2, 2);
        launch(process, hash, &[all_reduce(1 + u64::from(number % 2))]);
    }
    for processes in [one_odd, all_odd, scattered, pairs] {
        let page = page(&diagnose(&nodes(&processes), &Rules::default()));
        let is_short = page.lines().all(|line| line.len() < 300);
        assert!(page.lines().count() <= 36 && is_short, "{page}");
    }
}
