//! Every kind of hang gets its finding: on both releases, with and without the agent, however the read index moves.

use gpu_trace_e2e::dump_stage::{Answer, CHAIN, HungJob, LONG_WINDOW, Setting};
use gpu_trace_e2e::{Release, Suite, TestEnv};
use serde_json::json;

/// With this variable set, each case runs in every read-index mode. Otherwise its four runs share the three modes.
const EVERY_MODE: &str = "GPU_TRACE_EVERY_MODE";
const MODES: [&str; 3] = ["launch", "completion", "by8"];

struct Case {
    name: &'static str,
    ranks: &'static [&'static str],
    sim: &'static [&'static str],
    /// A kernel or an event of the truth log, and how often it comes before the hang is complete.
    reaches: (&'static str, usize),
    window: &'static [&'static str],
    /// The kernel that runs, if others come after it.
    kernel: Option<&'static str>,
    check: fn(&Answer, &HungJob),
}

const CASE: Case = Case {
    name: "",
    ranks: &[],
    sim: &[],
    reaches: ("", 0),
    window: &[],
    kernel: None,
    check: |_, _| {},
};

pub fn add(suite: &mut Suite) {
    let every_mode = std::env::var_os(EVERY_MODE).is_some();
    let runs = Release::BOTH
        .into_iter()
        .flat_map(|release| [(release, false), (release, true)]);
    for (position, case) in CASES.iter().enumerate() {
        for (turn, (release, agent)) in runs.clone().enumerate() {
            for mode in MODES
                .into_iter()
                .filter(|&mode| every_mode || mode == MODES[(position + turn) % MODES.len()])
            {
                let name = format!(
                    "{} {mode} {}",
                    case.name,
                    if agent { "traced" } else { "cold" }
                );
                let test = suite
                    .add_named(name, move |env| run(env, case, mode, agent))
                    .on([release])
                    .may_wedge();
                if !case.sim.is_empty() {
                    test.simulator_only();
                }
            }
        }
    }
}

fn run(env: &TestEnv, case: &Case, mode: &str, agent: bool) {
    let sim = [case.sim, &["--read-index", mode]].concat();
    let stage = HungJob::new(env, Setting { sim: &sim, agent }, case.ranks)
        .reached(case.reaches.0, case.reaches.1);
    let answer = stage.dump(case.window);
    (case.check)(&answer, &stage);
    if let Some(kernel) = case.kernel {
        let kernels = &answer.first("kernel_not_finishing")["kernels"];
        // Without the agent, nothing shows that it has left the ring and still runs.
        let is_second = mode == "launch" && !agent;
        assert_eq!(kernels[usize::from(is_second)], kernel, "{answer}");
    }
    // Every queue was found, and no other.
    let Some(truth) = stage.job.truth() else {
        return;
    };
    for &pid in &stage.pids {
        let count = |event| {
            truth
                .events(event)
                .filter(|event| event["pid"] == pid)
                .count()
        };
        let found = answer.process(pid)["queues"].as_array().unwrap().len();
        assert_eq!(
            found,
            count("queue_create") - count("queue_destroy"),
            "{answer}"
        );
    }
}

fn is_traced(stage: &HungJob) -> bool {
    std::fs::read_to_string(format!("/proc/{}/maps", stage.pids[0]))
        .unwrap()
        .contains("memfd:gpu-trace")
}

const CASES: &[Case] = &[
    Case {
        name: "h1 collectives in different orders",
        ranks: &[
            "hip_hang all_to_all",
            "hip_hang copy_behind_all_reduce",
            "hip_hang all_to_all",
        ],
        reaches: ("all_to_all", 2),
        check: |answer, stage| {
            let finding = answer.first("collective_order");
            let pids = &stage.pids;
            assert_eq!(finding["pids"], json!([pids[1], pids[0], pids[2]]));
            assert_eq!(finding["suspect_pids"], json!([pids[1]]));
            answer.has(
                CHAIN,
                &[
                    "rank 1",
                    "a copy of 1,048,576 bytes",
                    "all_reduce",
                    "ranks 0,2 are alike",
                    "all_to_all",
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h2 collectives that match",
        ranks: &["hip_hang two_collectives"; 2],
        reaches: ("gate", 2),
        check: |answer, stage| {
            assert_eq!(
                answer.first("kernel_not_finishing")["certainty"],
                "suspected"
            );
            for &pid in &stage.pids {
                assert_eq!(answer.process(pid)["state"], "stuck");
            }
            assert!(
                !answer.run.stdout.contains(r#""kind": "collective_order""#),
                "{answer}"
            );
            answer
                .has("/findings", &["all_reduce"])
                .has("/findings", &["all_to_all"]);
        },
        ..CASE
    },
    Case {
        name: "h3 the release is behind its wait",
        ranks: &["hip_hang shared_queue"],
        reaches: ("gate", 1),
        kernel: Some("gate"),
        check: |answer, _| {
            answer.has(CHAIN, &["hipStreamSynchronize", "later_step", "open_gate"]);
        },
        ..CASE
    },
    Case {
        name: "h4 a short doorbell",
        ranks: &["doorbell_short"],
        sim: &["--strict-doorbell"],
        reaches: ("ring_batch_item", 1),
        check: |answer, stage| {
            if is_traced(stage) {
                assert_eq!(answer.first("doorbell_short")["certainty"], "proven");
                answer.has("/findings/0/summary", &["7 packets"]);
            } else {
                assert_eq!(
                    answer.first("queue_not_fetching")["alternatives"][0],
                    "doorbell_short"
                );
            }
        },
        ..CASE
    },
    Case {
        name: "h5 an unpublished slot",
        ranks: &["slot_unpublished"],
        check: |answer, _| {
            answer.first("slot_never_published");
            answer
                .has("/findings/0/summary", &["slot 3 ", "10 packets"])
                .has("/processes/0/queues", &[r#""write_index":14"#]);
        },
        ..CASE
    },
    Case {
        name: "h5 an unpublished slot on the second lap",
        ranks: &["hsa_hang unpublished_after_wrap"],
        reaches: ("step", 72),
        check: |answer, _| {
            answer.first("slot_never_published");
            answer.has("/findings/0/summary", &["slot 72 ", "10 packets"]);
        },
        ..CASE
    },
    Case {
        name: "h6 a lock held across a wait",
        ranks: &["hip_hang lock_across_wait"],
        reaches: ("gate", 1),
        check: |answer, stage| {
            assert_eq!(answer.first("lock_held_across_wait")["kernels"][0], "gate");
            let owner = format!("held by thread {} in hipStreamSynchronize", stage.pids[0]);
            answer.has(
                CHAIN,
                &[
                    "open_when_locked",
                    &owner,
                    "waits for signal",
                    "set by packet",
                    ": gate",
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h6 a lock of the runtime",
        ranks: &["hip_hang runtime_lock"],
        reaches: ("gate", 1),
        check: |answer, stage| {
            answer.first("lock_held_across_wait");
            answer.has(
                CHAIN,
                &[
                    "hipModuleLaunchKernel",
                    &format!("held by thread {}", stage.pids[0]),
                    ": gate",
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h7 locks in opposite orders",
        ranks: &["hip_hang lock_cycle"],
        check: |answer, stage| {
            assert_eq!(answer.first("host_deadlock")["certainty"], "proven");
            let threads = answer.json["processes"][0]["threads"].as_array().unwrap();
            let other = threads
                .iter()
                .find(|thread| thread["waits_for_thread"] == stage.pids[0])
                .unwrap();
            let [main, other] = [json!(stage.pids[0]), other["tid"].clone()]
                .map(|tid| format!("held by thread {tid}"));
            answer.has(CHAIN, &[&other, &main]);
        },
        ..CASE
    },
    Case {
        name: "h8 a callback needs a lock",
        ranks: &["callback_lock"],
        reaches: ("before_callback", 1),
        check: |answer, stage| {
            assert_eq!(answer.first("callback_blocked")["certainty"], "proven");
            let owner = format!("held by thread {}", stage.pids[0]);
            answer.has(
                CHAIN,
                &[
                    "hipDeviceSynchronize",
                    "barrier",
                    "append_to_journal",
                    &owner,
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h9 a stuck copy",
        ranks: &["hip_hang one_copy"],
        sim: &["--inject", "stuck-copy=1048576"],
        reaches: ("fault_start", 1),
        check: |answer, _| {
            answer.first("copy_stuck");
            answer.has(
                CHAIN,
                &[
                    "hipStreamSynchronize",
                    "(value 1)",
                    "a copy of 1,048,576 bytes",
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h9 a copy without its signal",
        ranks: &["hip_hang one_copy"],
        sim: &["--inject", "lost-copy-signal=1048576"],
        reaches: ("fault_start", 1),
        check: |answer, _| {
            answer.first("signal_stuck");
            answer.has(
                "/findings/0/summary",
                &["a copy of 1,048,576 bytes", "value 1"],
            );
        },
        ..CASE
    },
    Case {
        name: "h9 a copy without its interrupt",
        ranks: &["hsa_hang one_copy"],
        sim: &["--inject", "lost-copy-interrupt=1048576"],
        reaches: ("fault_start", 1),
        window: &["--window", "1s"],
        check: |answer, stage| {
            answer.first("wakeup_lost");
            answer.has(CHAIN, &["(value 0)", "a copy of 1,048,576 bytes"]);
            // Looking has not woken it.
            stage.dump(&[]).first("wakeup_lost");
        },
        ..CASE
    },
    Case {
        name: "h10 a frozen queue",
        ranks: &["hip_hang many_steps"],
        sim: &["--inject", "freeze=later_step,skip=5"],
        reaches: ("fault_start", 1),
        check: |answer, _| {
            assert_eq!(
                answer.first("queue_not_fetching")["kernels"][0],
                "later_step"
            );
            answer.has("/findings/0/summary", &["26 packets", "cause unknown"]);
        },
        ..CASE
    },
    Case {
        name: "h11 blocked in the driver",
        ranks: &["hip_hang allocate"],
        sim: &["--inject", "blocked-ioctl=later_step"],
        reaches: ("ioctl_blocked", 1),
        check: |answer, _| {
            answer.first("blocked_in_kernel");
            answer.has(CHAIN, &["hipMalloc", "state D", "fuse"]);
        },
        ..CASE
    },
    Case {
        name: "h12 an eviction",
        ranks: &["hip_hang many_steps"],
        sim: &["--inject", "evict=later_step"],
        reaches: ("fault_start", 1),
        check: |answer, _| {
            answer.first("queue_evicted");
            answer.has(
                "/findings/0/summary",
                &["its queues were evicted", "not restored"],
            );
        },
        ..CASE
    },
    Case {
        name: "h12 a short eviction",
        ranks: &["hip_hang busy"],
        sim: &["--inject", "evict=step,skip=3,for=200ms"],
        reaches: ("fault_end", 1),
        window: &["--window", LONG_WINDOW],
        check: |answer, _| {
            assert!(
                answer.is_ok(&["running"]).json["processes"][0]["evicted_ms"].as_u64() >= Some(190)
            )
        },
        ..CASE
    },
    Case {
        name: "h13 a wait at exit",
        ranks: &["hip_hang gate_at_exit"],
        reaches: ("gate", 1),
        check: |answer, _| {
            answer.first("stuck_exiting");
            answer.has(CHAIN, &["hipDeviceSynchronize", "drain_at_exit", ": gate"]);
        },
        ..CASE
    },
    Case {
        name: "h14 a stale lock file",
        ranks: &["hip_hang stale_lock_file"],
        check: |answer, stage| {
            answer.is_ok(&["idle"]).main_thread_has(
                stage.pids[0],
                &["wait_for_build_lock (hip_hang.cpp:", "main (hip_hang.cpp:"],
            );
        },
        ..CASE
    },
    Case {
        name: "h14 a stale lock file with peers",
        ranks: &["hip_hang all_reduce", "hip_hang stale_lock_file"],
        reaches: ("all_reduce", 1),
        check: |answer, stage| {
            assert_eq!(
                answer.first("peer_absent")["suspect_pids"],
                json!([stage.pids[1]])
            );
            answer.has("/findings/0/summary", &["rank 1 has submitted nothing"]);
            answer.has(
                CHAIN,
                &[
                    "rank 1",
                    "no GPU work pending",
                    "wait_for_build_lock",
                    "rank 0",
                    ": all_reduce",
                ],
            );
        },
        ..CASE
    },
    Case {
        name: "h15 slow copies",
        ranks: &["hip_hang copies"],
        sim: &["--inject", "stuck-copy=1048576,times=all,for=300ms"],
        window: &["--window", LONG_WINDOW],
        check: |answer, _| {
            answer.is_ok(&["running"]);
        },
        ..CASE
    },
    Case {
        name: "h16 polling while idle",
        ranks: &["idle_polling"],
        check: |answer, _| {
            answer.is_ok(&["idle"]);
        },
        ..CASE
    },
    Case {
        name: "a kernel amid others",
        ranks: &["spin_kernel"],
        reaches: ("spin_on_flag", 1),
        kernel: Some("spin_on_flag"),
        check: |answer, _| {
            answer.has(
                CHAIN,
                &["hipStreamSynchronize", " x behind_spin", "20 x before_spin"],
            );
        },
        ..CASE
    },
    Case {
        name: "a kernel before a full ring",
        ranks: &["hip_hang full_ring"],
        reaches: ("gate", 1),
        kernel: Some("gate"),
        check: |answer, _| {
            answer.has(CHAIN, &["x later_step", "hipModuleLaunchKernel"]);
        },
        ..CASE
    },
    Case {
        name: "a kernel that is the last packet",
        ranks: &["hsa_hang last_is_gate"],
        reaches: ("gate", 1),
        check: |answer, _| {
            assert_eq!(
                answer.first("kernel_not_finishing")["kernels"],
                json!(["gate"])
            )
        },
        ..CASE
    },
    Case {
        name: "a barrier on a forgotten signal",
        ranks: &["barrier_unsatisfied"],
        check: |answer, stage| {
            answer.first("barrier_unsatisfied");
            let stdout = stage.job.stdout();
            let signal = stdout
                .lines()
                .find_map(|line| line.strip_prefix("unsatisfied signal "))
                .unwrap();
            answer.has(CHAIN, &[signal, "3 x ring_after_barrier", "no packet"]);
        },
        ..CASE
    },
    Case {
        name: "a barrier before its producer",
        ranks: &["hsa_hang barrier_before_its_producer"],
        check: |answer, _| {
            answer.first("barrier_unsatisfied");
            answer.has("/findings/0/summary", &["only work behind it"]);
        },
        ..CASE
    },
    Case {
        name: "a kernel without its signal",
        ranks: &["hsa_hang last_step"],
        sim: &["--inject", "lost-signal=later_step"],
        reaches: ("later_step", 1),
        check: |answer, _| {
            assert_eq!(
                answer.first("signal_stuck")["kernels"],
                json!(["later_step"])
            )
        },
        ..CASE
    },
    Case {
        name: "a worker parked on a signal",
        ranks: &["hsa_hang parked_worker"],
        check: |answer, _| {
            assert_eq!(answer.json["status"], "unknown", "{answer}");
            answer.has(
                "/notes",
                &["hsa_signal_wait", "no packet in any ring will set"],
            );
        },
        ..CASE
    },
];
