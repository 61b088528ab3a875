//! `gpu-trace dump` follows a wait through events, locks, callbacks and Python.

use std::fs;

use gpu_trace_e2e::dump_stage::{CHAIN, COLD, HungJob, python_words};
use gpu_trace_e2e::{Release, Suite, TestEnv};

pub fn add(suite: &mut Suite) {
    suite
        .add(a_wait_is_followed_through_an_event_to_another_queue)
        .may_wedge();
    suite.add(a_cycle_through_a_join_and_a_rwlock_is_proven);
    suite
        .add(a_callback_that_only_sleeps_is_suspected)
        .on([Release::Rocm7]);
    suite.add(a_callback_that_waits_for_the_device_is_blocked);
    suite.add(a_wait_without_interrupts_is_followed);
    suite.add(a_process_without_its_main_thread_is_seen);
    suite
        .add(a_forked_child_is_stuck_exiting)
        .on([Release::Rocm7]);
    suite.add(python_shows_its_line).may_wedge();
    suite
        .add(a_callback_that_needs_the_gil_is_proven)
        .may_wedge();
}

fn a_wait_is_followed_through_an_event_to_another_queue(env: &TestEnv) {
    let answer = HungJob::new(env, COLD, &["hip_hang event_behind_gate"])
        .reached("gate", 1)
        .dump(&[]);
    assert_eq!(answer.first("kernel_not_finishing")["kernels"][0], "gate");
    answer.has(
        CHAIN,
        &["hipStreamSynchronize", "a barrier on signal", ": gate"],
    );
    assert!(answer.json["findings"][1].is_null(), "{answer}");
}

fn a_cycle_through_a_join_and_a_rwlock_is_proven(env: &TestEnv) {
    let answer = HungJob::new(env, COLD, &["hip_hang join_cycle"]).dump(&[]);
    assert_eq!(answer.first("host_deadlock")["certainty"], "proven");
    answer.has(
        CHAIN,
        &["waits for the end of", "read_unoptimized", "waits for lock"],
    );
}

fn a_callback_that_only_sleeps_is_suspected(env: &TestEnv) {
    let answer = HungJob::new(env, COLD, &["hip_hang slow_callback"])
        .reached("step", 3)
        .dump(&[]);
    assert_eq!(answer.first("callback_blocked")["certainty"], "suspected");
    answer.has("/findings/0/summary", &["upload_metrics"]);
}

fn a_callback_that_waits_for_the_device_is_blocked(env: &TestEnv) {
    HungJob::new(env, COLD, &["hip_hang callback_waits"])
        .reached("step", 3)
        .dump(&[])
        .first("callback_blocked");
}

fn a_wait_without_interrupts_is_followed(env: &TestEnv) {
    let command = env
        .on_device(env.app("callback_lock"))
        .env("HSA_ENABLE_INTERRUPT", "0");
    let answer = HungJob::of(env, command, 1)
        .reached("before_callback", 1)
        .dump(&[]);
    assert_eq!(answer.first("callback_blocked")["certainty"], "proven");
}

fn a_process_without_its_main_thread_is_seen(env: &TestEnv) {
    let answer = HungJob::new(env, COLD, &["hip_hang main_thread_ends"])
        .reached("gate", 1)
        .dump(&[]);
    assert_eq!(answer.first("kernel_not_finishing")["kernels"][0], "gate");
}

fn a_forked_child_is_stuck_exiting(env: &TestEnv) {
    let answer = HungJob::new(env, COLD, &["hip_hang fork_and_exit"]).dump(&[]);
    answer.first("stuck_exiting");
    answer.has("/findings/0/summary", &["forked after GPU start-up"]);
}

fn python<'a>(env: &'a TestEnv, scenario: &str) -> (HungJob<'a>, String) {
    let libraries = env.release().libraries();
    let script = gpu_trace_e2e::places::checkout().join("tests/apps/hangs/hang.py");
    let command = HungJob::command(env, COLD)
        .args(python_words(env))
        .arg(&script)
        .arg(scenario)
        .arg(libraries.join("libamdhip64.so"));
    let source = fs::read_to_string(script).unwrap();
    let line = source
        .lines()
        .position(|line| line.ends_with(&format!("# {scenario} waits here")))
        .unwrap()
        + 1;
    (
        HungJob::of(env, command.arg(env.app("hang_kernels.co")), 1).reached("gate", 1),
        format!("(hang.py:{line})"),
    )
}

fn python_shows_its_line(env: &TestEnv) {
    let (stage, line) = python(env, "gate");
    let answer = stage.dump(&[]);
    answer.first("kernel_not_finishing");
    answer.has(CHAIN, &["train_step", &line]);
    answer.main_thread_has(stage.pids[0], &["hipStreamSynchronize", &line]);
}

fn a_callback_that_needs_the_gil_is_proven(env: &TestEnv) {
    let (stage, line) = python(env, "callback");
    let answer = stage.dump(&[]);
    assert_eq!(answer.first("callback_blocked")["certainty"], "proven");
    answer.has(
        CHAIN,
        &[&format!("the GIL is held by thread {}", stage.pids[0])],
    );
    answer.has(
        CHAIN,
        &[
            &line,
            "a host callback",
            &format!("the GIL, held by thread {}", stage.pids[0]),
        ],
    );
}
