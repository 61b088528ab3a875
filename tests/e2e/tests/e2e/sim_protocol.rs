//! gpu-sim checks the queue protocol, and takes the packets that tracers must cope with.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_trace_e2e::{Command, Release, Suite, TestEnv};
use serde_json::json;

pub fn add(suite: &mut Suite) {
    suite.add(racing_producers_break_no_rule).simulator_only();
    suite.add(each_breach_is_named).simulator_only();
    suite
        .add(an_over_advanced_doorbell_has_both_symptoms)
        .simulator_only();
    suite
        .add(an_unexpected_violation_fails_its_test)
        .on([Release::Rocm5])
        .simulator_only();
    suite.add(vendor_packets_run).simulator_only();
}

fn queues<'a>(env: &'a TestEnv, mode: &str) -> Command<'a> {
    env.on_device(env.app("sim_queues")).arg(mode)
}

fn racing_producers_break_no_rule(env: &TestEnv) {
    for (mode, userptr) in [
        ("launch", "0"),
        ("completion", "0"),
        ("by8", "0"),
        ("completion", "1"),
    ] {
        let command = queues(env, "race")
            .sim(["--read-index", mode])
            .env("HSA_USERPTR_FOR_PAGED_MEM", userptr);
        let truth = command.run().success().truth.unwrap();
        assert_eq!(
            truth
                .finished
                .iter()
                .filter(|dispatch| dispatch.is("count"))
                .count(),
            1600
        );
    }
}

fn each_breach_is_named(env: &TestEnv) {
    for (how, expected) in [
        (
            "edit-running",
            json!({"rule": "packet_changed", "index": 0}),
        ),
        (
            "edit-waiting",
            json!({"rule": "packet_changed", "index": 1}),
        ),
        ("withdraw", json!({"rule": "packet_changed", "index": 1})),
        ("overrun", json!({"rule": "ring_overrun", "doorbell": 101})),
        (
            "rewind",
            json!({"rule": "write_index_moved_back", "doorbell": 1, "write_index": 1}),
        ),
    ] {
        let child = queues(env, "misbehave")
            .arg(how)
            .expects_violation()
            .spawn();
        let found = child.wait_for("a violation", || {
            child.truth().unwrap().events("violation").next().cloned()
        });
        assert!(
            expected
                .as_object()
                .unwrap()
                .iter()
                .all(|(key, value)| found[key] == *value),
            "{how}: {found}"
        );
    }
}

fn an_over_advanced_doorbell_has_both_symptoms(env: &TestEnv) {
    let run = queues(env, "over-advance")
        .sim(["--strict-doorbell"])
        .expects_violation()
        .run()
        .success();
    assert_eq!(run.stdout, "read index 1, write index 0\nsignal 1\n");
    let truth = run.truth.unwrap();
    let found: Vec<_> = truth
        .events("violation")
        .map(|it| json!([it["rule"], it["doorbell"], it["write_index"]]))
        .collect();
    assert_eq!(found, [json!(["doorbell_past_write_index", 0, 0])]);
}

fn an_unexpected_violation_fails_its_test(env: &TestEnv) {
    let panic =
        catch_unwind(AssertUnwindSafe(|| drop(queues(env, "over-advance").run()))).unwrap_err();
    assert!(
        panic
            .downcast_ref::<String>()
            .unwrap()
            .contains("doorbell_past_write_index")
    );
}

fn vendor_packets_run(env: &TestEnv) {
    let truth = queues(env, "vendor").run().success().truth.unwrap();
    let kernels = truth
        .finished
        .iter()
        .filter(|dispatch| dispatch.is("count"));
    let shapes: Vec<_> = kernels
        .map(|dispatch| (dispatch.index, dispatch.grid, dispatch.workgroup))
        .collect();
    assert_eq!(shapes, [(0, [1; 3], [1; 3]), (2, [24, 6, 5], [4, 1, 1])]);
    let unknown: Vec<_> = truth
        .events("vendor")
        .map(|event| json!([event["index"], event["words"][1]]))
        .collect();
    assert_eq!(unknown, [json!([1, 42])]);
}
