//! `record` reports a stall once, by its cause, whether or not the agent is loaded.

use std::time::Duration;
use std::{fs, thread};

use gpu_trace_e2e::{Suite, TestEnv};
use serde_json::json;

use crate::doorbell::only_finding;
use crate::record::{WITH_AND_WITHOUT_AGENT, end, exact, record, recording, report};

#[derive(Clone, Copy)]
struct Hang {
    kind: &'static str,
    line: &'static str,
    sim: &'static [&'static str],
    /// Must be among the finding's kernels.
    kernel: Option<&'static str>,
}

/// No healthy step of a test program takes this long, even on a busy machine.
pub const STALL: &str = "--stall 2s";
const STEPS: &str = "doorbell_faults steps";
const HANGS: [Hang; 6] = [
    Hang {
        kind: "kernel_not_finishing",
        line: "spin_kernel",
        sim: &[],
        kernel: Some("spin_on_flag"),
    },
    Hang {
        kind: "queue_not_fetching",
        line: STEPS,
        sim: &["--inject", "freeze=count,skip=4"],
        kernel: Some("count"),
    },
    Hang {
        kind: "doorbell_short",
        line: "doorbell_short",
        sim: &["--strict-doorbell"],
        kernel: None,
    },
    Hang {
        kind: "slot_never_published",
        line: "slot_unpublished",
        sim: &[],
        kernel: None,
    },
    Hang {
        kind: "barrier_unsatisfied",
        line: "barrier_unsatisfied",
        sim: &[],
        kernel: None,
    },
    Hang {
        kind: "signal_stuck",
        line: STEPS,
        sim: &["--inject", "lost-signal=count,skip=9"],
        kernel: None,
    },
];

pub fn add(suite: &mut Suite) {
    for (name, options) in WITH_AND_WITHOUT_AGENT {
        for hang in HANGS {
            let test = move |env: &TestEnv| a_hang_is_one_finding(env, options, hang);
            let test = suite.add_named(format!("{} {name}", hang.kind), test);
            test.needs_root().may_wedge();
            if !hang.sim.is_empty() {
                test.simulator_only();
            }
        }
        let test = move |env: &TestEnv| each_incident_has_its_recovery(env, options);
        suite
            .add_named(format!("each incident has its recovery {name}"), test)
            .needs_root()
            .may_wedge();
    }
    let test = |env: &TestEnv| a_hang_is_one_finding(env, "--no-ebpf", HANGS[2]);
    suite
        .add_named("doorbell_short with the agent alone", test)
        .simulator_only();
    suite
        .add(slow_work_and_idling_are_no_stall)
        .simulator_only();
}

fn a_hang_is_one_finding(
    env: &TestEnv,
    options: &str,
    Hang {
        kind,
        line,
        sim,
        kernel,
    }: Hang,
) {
    let mut child = record(env, &format!("{STALL} {options}"), line)
        .sim(sim)
        .spawn();
    let pid = child.wait_ready();
    child.wait_for_output(&format!(" in process {pid} ("));
    end(pid);
    let run = child.wait().exits_with(137);

    let finding = only_finding(env);
    assert_eq!(
        json!([finding.kind, finding.pid, finding.extdata["recovered"]]),
        json!([kind, pid, null]),
        "{run}"
    );
    assert!(
        kernel.is_none_or(|kernel| finding.extdata["kernels"]
            .as_array()
            .unwrap()
            .contains(&json!(kernel))),
        "{run}"
    );
    let announcement = format!("{kind} in process {pid}");
    assert!(
        run.stderr.matches(&announcement).count() == 1 && report(env).contains(&announcement),
        "{run}"
    );
}

fn each_incident_has_its_recovery(env: &TestEnv, options: &str) {
    let mut child = record(env, &format!("{STALL} {options}"), "doorbell_faults gated").spawn();
    let pid = child.wait_ready();
    let said = |text: &str, times| {
        child.wait_until(text, || child.stderr().matches(text).count() == times)
    };
    said("kernel_not_finishing in process", 1);
    fs::write(env.path("open"), "").unwrap();
    said("has recovered", 1);
    said("kernel_not_finishing in process", 2);
    end(pid);
    child.wait().exits_with(137);

    let findings = recording(env).findings();
    let outcomes: Vec<_> = findings
        .iter()
        .map(|finding| json!([finding.kind, finding.extdata["recovered"]]))
        .collect();
    assert_eq!(
        outcomes,
        [
            json!(["kernel_not_finishing", true]),
            json!(["kernel_not_finishing", null])
        ]
    );
    assert!(
        findings[0].start < findings[0].end && findings[0].start < findings[1].start,
        "{findings:#?}"
    );
    assert!(report(env).contains("recovered after"));
}

/// Work is outstanding for longer than the stall time, but moves. Then the read index stays short of the write index.
fn slow_work_and_idling_are_no_stall(env: &TestEnv) {
    let mut child = record(env, "--stall 2s", "doorbell_corners slow 43 25")
        .sim(["--read-index", "by8"])
        .spawn();
    let pid = child.wait_ready();
    thread::sleep(Duration::from_millis(2600));
    end(pid);
    assert_eq!(
        exact(env, &child.wait().exits_with(137)).count("kernels"),
        43
    );
}
