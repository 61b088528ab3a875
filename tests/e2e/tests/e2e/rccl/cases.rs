//! The scenarios that need only one dump, and the finding that each must get.

use gpu_trace_e2e::dump_stage::CHAIN;
use gpu_trace_e2e::{Suite, TestEnv};

use super::stage::{assert_suspects, once_stuck, start};

const RANK_1_IS_SHORT: &str = "in AllReduce #3 of 256 x f32; rank 1 has submitted nothing since #2, and is 1 collective short";

/// A case is a scenario whose first finding is all that is checked.
struct Case {
    /// The variables for the job, and then its scenario.
    words: &'static str,
    ranks: usize,
    kind: &'static str,
    suspects: &'static [usize],
    summary: &'static [&'static str],
    chain: &'static [&'static str],
}

const fn absent(words: &'static str, ranks: usize, summary: &'static [&'static str]) -> Case {
    Case {
        words,
        ranks,
        kind: "peer_absent",
        suspects: &[1],
        summary,
        chain: &["rank 1", "next_batch"],
    }
}

const fn mismatch(
    words: &'static str,
    suspects: &'static [usize],
    summary: &'static [&'static str],
) -> Case {
    Case {
        words,
        ranks: suspects.len(),
        kind: "collective_mismatch",
        suspects,
        summary,
        chain: &["read_loss"],
    }
}

const fn order(ranks: usize) -> Case {
    Case {
        words: "order",
        ranks,
        kind: "collective_order",
        suspects: &[1],
        summary: &["are in AllReduce #3 of 256 x f32; rank 1 is in AllGather #3 of 1024 bytes"],
        chain: &["rank 1", "AllGather", "are alike", "AllReduce"],
    }
}

const MAIN_CASES: [Case; 4] = [
    order(3),
    Case {
        kind: "collective_order",
        chain: &["queued behind it on communicator"],
        ..mismatch(
            "cross",
            &[0, 1],
            &["communicators are used in different orders"],
        )
    },
    mismatch(
        "receive",
        &[0, 1],
        &[
            "rank 0 is in Recv #4 of 1024 bytes from rank 1; rank 1 is in Recv #4 of 1024 bytes from rank 0",
        ],
    ),
    Case {
        ranks: 4,
        ..mismatch(
            "NCCL_RAS_ENABLE=0 masked",
            &[0, 1],
            &["8192 x f32", "of 2 ranks"],
        )
    },
];

const OTHER_CASES: [Case; 21] = [
    order(8),
    absent("connect", 2, &["rank 0 waits in ncclAllToAll for rank 1."]),
    absent(
        "nonblocking",
        2,
        &["rank 0 waits in a non-blocking call to RCCL for rank 1."],
    ),
    absent("loader", 4, &["ranks 0,2-3 wait", RANK_1_IS_SHORT]),
    absent("NCCL_MAX_NCHANNELS=4 loader", 2, &[RANK_1_IS_SHORT]),
    absent(
        "pipeline",
        3,
        &["ranks 0,2 wait in AllReduce #5 of 256 x f32; rank 1 has submitted nothing."],
    ),
    absent(
        "subgroup",
        4,
        &[
            "rank 0 waits in AllReduce #1",
            "rank 1 has submitted nothing",
            "of 2 ranks",
        ],
    ),
    absent(
        "graph",
        2,
        &["rank 0 waits in AllReduce of 256 x f32; rank 1 has submitted nothing."],
    ),
    absent(
        "destroy",
        2,
        &["rank 0 waits in AllReduce #3 of 256 x f32; rank 1 has submitted nothing."],
    ),
    Case {
        chain: &[
            "next_batch",
            "2 launches queued behind it: AllGather #5 of 1024 bytes, AllReduce #6",
        ],
        ..absent(
            "ahead",
            2,
            &["AllReduce #4", "since #3, and is 3 collectives short"],
        )
    },
    Case {
        chain: &["host_barrier"],
        ..absent(
            "skip",
            3,
            &["ranks 0,2 wait in AllReduce #4", "is 1 collective short"],
        )
    },
    Case {
        chain: &["compile_model"],
        ..absent("straggler", 2, &[RANK_1_IS_SHORT])
    },
    Case {
        suspects: &[],
        chain: &[],
        ..absent("exit", 2, &["rank 1 cannot be found"])
    },
    Case {
        kind: "kernel_not_finishing",
        chain: &["broadcast_add (probably running)"],
        ..absent("kernel", 2, &["rank 1: broadcast_add has not finished"])
    },
    Case {
        kind: "host_deadlock",
        chain: &["lock_both", "closes the cycle"],
        ..absent("lock", 2, &["rank 1: threads"])
    },
    Case {
        ranks: 4,
        ..mismatch("bystander", &[0, 1], &["8192 x f32", "of 2 ranks"])
    },
    mismatch(
        "root",
        &[0, 1, 2],
        &[
            "rank 0 is in Broadcast #3 of 1024 bytes with root 1; rank 1 gave root 2; rank 2 gave root 0",
        ],
    ),
    mismatch(
        "size_ahead",
        &[0, 1],
        &["AllReduce #3 of 256 x f32; rank 1 gave 8192 x f32"],
    ),
    mismatch(
        "group",
        &[0, 1],
        &["AllReduce #3 of 512 x f32 in a group of 2; rank 1 gave 2048 x f32"],
    ),
    mismatch(
        "graph_size",
        &[0, 1],
        &["rank 0 is in AllReduce of 256 x f32; rank 1 gave 8192 x f32"],
    ),
    absent(
        "NCCL_RAS_ENABLE=0 connect",
        2,
        &["rank 0 waits in ncclAllToAll for rank 1."],
    ),
];

pub fn add_main(suite: &mut Suite) {
    add_cases(suite, &MAIN_CASES);
}

pub fn add_others(suite: &mut Suite) {
    add_cases(suite, &OTHER_CASES);
}

fn add_cases(suite: &mut Suite, cases: &'static [Case]) {
    for case in cases {
        let name = format!("{} on {} ranks", case.words, case.ranks);
        suite
            .add_named(name, move |env| is_found(env, case))
            .with_rccl();
    }
}

fn is_found(env: &TestEnv, case: &Case) {
    let stage = start(env, case.ranks, case.words);
    let answer = once_stuck(&stage);
    answer.first(case.kind);
    answer
        .has("/findings/0/summary", case.summary)
        .has(CHAIN, case.chain);
    for finding in answer.json["findings"].as_array().unwrap() {
        assert_suspects(&stage, finding, case.suspects);
    }
}
