//! "OK" means that nothing is stuck: waits for locks, interprocess events, values, the host and lost completions.

use std::fs;

use gpu_trace_e2e::dump_stage::{
    Answer, CHAIN, HungJob, LONG_WINDOW, Setting, gpu_trace, has_thread_in_write,
};
use gpu_trace_e2e::{Child, Release, Signal, Suite, Test, TestEnv};
use serde_json::{Value, json};

use crate::doorbell::only_finding;
use crate::record::{end, record, recording};
use crate::stall::STALL;
use crate::watch::{Job, signal};

const MODES: [&str; 3] = ["launch", "completion", "by8"];
const LOST_SIGNAL: &[&str] = &["--inject", "lost-signal=use_result,skip=3"];

/// A hang is a scenario of `hip_waits` with a fault, and what must be said of it.
struct Hang {
    line: &'static str,
    sim: &'static [&'static str],
    /// What must have happened, after READY, for the hang to be complete.
    until: Until,
    kind: &'static str,
    summary: &'static str,
    chain: &'static [&'static str],
    /// The process that prints READY is a suspect, besides any other that confesses.
    suspects_waiter: bool,
}

enum Until {
    Ready,
    CulpritStops,
    /// A kernel has started, or the simulator has logged an event, so many times.
    Device(&'static str, usize),
    /// A thread sleeps in `write`.
    Write,
}

const HANG: Hang = Hang {
    line: "",
    sim: &[],
    until: Until::Ready,
    kind: "",
    summary: "",
    chain: &[],
    suspects_waiter: false,
};

const DEAD_OWNER: Hang = Hang {
    line: "lock holder=process fault=dies",
    kind: "lock_owner_gone",
    summary: "has ended",
    chain: &["pthread_mutex_lock", "take_lock", "whose owner"],
    ..HANG
};
const DEAD_PRODUCER: Hang = Hang {
    line: "event wait=host fault=dies",
    kind: "signal_stuck",
    summary: "has ended",
    chain: &["hipEventSynchronize", "interprocess event", "producer"],
    ..HANG
};
const POLLED_STREAM: Hang = Hang {
    line: "poll call=stream",
    sim: LOST_SIGNAL,
    until: Until::Device("fault_start", 1),
    kind: "signal_stuck",
    summary: "has retired, but its signal still has value 1",
    chain: &["poll_stream", "polls with hipStreamQuery"],
    suspects_waiter: true,
};

const HANGS: &[Hang] = &[
    DEAD_OWNER,
    Hang {
        line: "lock holder=process fault=dies kind=inherit",
        ..DEAD_OWNER
    },
    Hang {
        line: "lock holder=thread fault=dies kind=plain",
        ..DEAD_OWNER
    },
    Hang {
        line: "lock holder=thread fault=dies kind=stdio",
        chain: &["flockfile", "whose owner has ended"],
        ..DEAD_OWNER
    },
    Hang {
        line: "lock holder=container fault=stops kind=robust",
        until: Until::CulpritStops,
        kind: "lock_owner_gone",
        summary: "is stopped by a signal",
        chain: &["take_lock", "whose owner", "hold_lock"],
        ..HANG
    },
    Hang {
        line: "lock holder=thread fault=cycle kind=inherit",
        kind: "host_deadlock",
        summary: "a host deadlock",
        chain: &["hold_lock", "closes the cycle"],
        ..HANG
    },
    Hang {
        line: "lock holder=process fault=cycle",
        kind: "host_deadlock",
        summary: "wait for one another's locks",
        chain: &["held by pid", "hold_lock", "closes the cycle"],
        suspects_waiter: true,
        ..HANG
    },
    Hang {
        line: "lock holder=gpu_process fault=kernel kind=rwlock",
        until: Until::Device("fill_cache", 1),
        kind: "lock_held_across_wait",
        summary: "fill_cache",
        chain: &["pthread_rwlock_wrlock", "hipStreamSynchronize"],
        ..HANG
    },
    DEAD_PRODUCER,
    Hang {
        line: "event wait=poll fault=stops",
        until: Until::CulpritStops,
        summary: "is stopped by a signal",
        chain: &["poll_event", "polls with hipEventQuery", "producer"],
        ..DEAD_PRODUCER
    },
    Hang {
        line: "event wait=host fault=kernel creator=consumer",
        until: Until::Device("fill_cache", 1),
        kind: "kernel_not_finishing",
        summary: "waits for an interprocess event of pid",
        chain: &["hipEventSynchronize", "in pid", "fill_cache"],
        ..HANG
    },
    Hang {
        line: "event wait=stream fault=kernel",
        until: Until::Device("fill_cache", 1),
        kind: "kernel_not_finishing",
        summary: "a stream waits for an interprocess event of pid",
        chain: &["hipStreamSynchronize", "in pid", "fill_cache"],
        ..HANG
    },
    Hang {
        line: "value memory=signal fault=missed",
        kind: "stream_wait_unsatisfied",
        summary: "to equal 1, and it holds 2",
        chain: &["hipStreamSynchronize", "has written 2"],
        ..HANG
    },
    Hang {
        line: "value memory=pinned bits=32 fault=order",
        kind: "stream_wait_unsatisfied",
        summary: "to equal 1, and it holds 0; its write is queued behind",
        chain: &["closes the cycle"],
        ..HANG
    },
    Hang {
        line: "value memory=device fault=kernel",
        until: Until::Device("fill_cache", 1),
        kind: "kernel_not_finishing",
        summary: "fill_cache",
        chain: &["to equal 1", "set by packet", "fill_cache"],
        ..HANG
    },
    Hang {
        line: "printf fault=unread",
        until: Until::Write,
        kind: "hostcall_blocked",
        summary: "is blocked in write",
        chain: &["log_progress", "printf", "served by thread", "a full pipe"],
        ..HANG
    },
    Hang {
        line: "printf fault=locked",
        until: Until::Device("log_progress", 2),
        kind: "hostcall_blocked",
        summary: "needs a lock",
        chain: &["served by thread", "closes the cycle"],
        ..HANG
    },
    POLLED_STREAM,
    Hang {
        line: "poll call=event nap=0",
        chain: &["poll_event"],
        ..POLLED_STREAM
    },
    Hang {
        line: "busy_poll",
        until: Until::Device("warm_up", 202),
        chain: &["polls with hipEventQuery"],
        ..POLLED_STREAM
    },
];

pub fn add(suite: &mut Suite) {
    let once = |test: &mut Test| _ = test.on([Release::Rocm7]).needs_root().simulator_only();
    for (hang, mode) in HANGS.iter().zip(MODES.into_iter().cycle()) {
        let test = move |env: &TestEnv| dump_explains(env, hang, mode);
        once(suite.add_named(format!("dump explains {}", hang.line), test));
    }
    for hang in [&DEAD_OWNER, &DEAD_PRODUCER, &POLLED_STREAM] {
        let test = move |env: &TestEnv| record_finds(env, hang);
        once(suite.add_named(format!("record finds {}", hang.line), test));
    }
    once(suite.add(a_lock_whose_owner_sleeps_is_unknown));
    once(suite.add(a_spin_beside_moving_work_is_unknown_unless_it_is_woken));
    once(suite.add(a_stuck_copy_is_found_on_every_gpu));
    once(suite.add(watch_tells_of_an_unknown_wait_without_an_incident));
    once(suite.add(watch_tells_of_threads_that_sleep_where_no_queue_shows));
    once(suite.add(watch_finds_threads_that_wait_without_staying_asleep));
    once(suite.add(record_remarks_on_an_unknown_wait));
    once(suite.add(watch_follows_a_lock_that_is_tried_again_and_again));
    once(suite.add(a_dead_owners_id_in_a_container_blames_nobody_outside));
    once(suite.add(healthy_twins_raise_no_alarm));
}

fn start<'a>(env: &'a TestEnv, line: &str, sim: &[&str]) -> HungJob<'a> {
    let setting = Setting { sim, agent: false };
    let mut command = HungJob::command(env, setting).arg(env.app("hip_waits"));
    if line.starts_with("printf") {
        command = command.with_host_atomics();
    }
    HungJob::of(env, command.args(line.split(' ')), 1)
}

fn culprit(child: &Child) -> Option<u32> {
    child.printed_pids("CULPRIT").first().copied()
}

fn wait_until_stopped(child: &Child) -> u32 {
    child.wait_for("the culprit to stop", || {
        let pid = culprit(child)?;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.contains("State:\tT").then_some(pid)
    })
}

fn dump_explains(env: &TestEnv, hang: &Hang, mode: &str) {
    let sim = [hang.sim, &["--read-index", mode]].concat();
    let mut stage = start(env, hang.line, &sim);
    let waiter = stage.pids[0];
    match hang.until {
        Until::Ready => {}
        Until::CulpritStops => _ = wait_until_stopped(&stage.job),
        Until::Device(what, times) => stage = stage.reached(what, times),
        Until::Write => stage
            .job
            .wait_until("a write to block", || has_thread_in_write(waiter)),
    }
    let answer = stage.dump(&["--window", "500ms", "-o", "saved.json"]);
    let finding = answer.first(hang.kind);
    answer
        .has("/findings/0/summary", &[hang.summary])
        .has(CHAIN, hang.chain);
    assert!(finding["next_steps"][0].is_string(), "{answer}");

    let mut expected = Vec::from_iter(hang.suspects_waiter.then_some(waiter));
    expected.extend(culprit(&stage.job));
    expected.sort_unstable();
    for finding in answer.json["findings"].as_array().unwrap() {
        assert_eq!(finding["suspect_pids"], json!(expected), "{answer}");
    }
    let report = env.on_host(env.gpu_trace()).args(["report", "saved.json"]);
    assert_eq!(Answer::of(report).json["findings"], answer.json["findings"]);
}

fn record_finds(env: &TestEnv, hang: &Hang) {
    let line = format!("hip_waits {}", hang.line);
    let mut child = record(env, STALL, &line).sim(hang.sim).spawn();
    let pid = child.wait_ready();
    child.wait_for_output(&format!("{} in process", hang.kind));
    end(pid);
    let run = child.wait().exits_with(137);
    let finding = only_finding(env);
    assert_eq!(
        json!([finding.kind, finding.extdata["recovered"]]),
        json!([hang.kind, null]),
        "{run}"
    );
}

fn a_lock_whose_owner_sleeps_is_unknown(env: &TestEnv) {
    let stage = start(env, "lock holder=process fault=sleeps", &[]);
    let answer = stage.dump(&["--window", "500ms"]);
    assert_eq!(answer.json["status"], "unknown", "{answer}");
    let owner = format!("held by pid {}", culprit(&stage.job).unwrap());
    answer.has("/notes", &["pthread_mutex_lock", &owner]);
}

fn a_spin_beside_moving_work_is_unknown_unless_it_is_woken(env: &TestEnv) {
    let dump = |line| start(env, line, &[]).dump(&["--window", LONG_WINDOW]);
    let answer = dump("busy_spin fault=silent");
    assert_eq!(answer.json["status"], "unknown", "{answer}");
    answer.has("/notes", &["waits for signal", "no packet"]);
    dump("busy_spin").is_ok(&["running"]);
}

fn a_stuck_copy_is_found_on_every_gpu(env: &TestEnv) {
    let sim = &["--gpus", "4", "--inject", "stuck-copy=1048576"];
    for gpu in 1..4 {
        let line = format!("soak_job gpu={gpu} copy ready wait=stream");
        let stage = HungJob::new(env, Setting { sim, agent: false }, &[&line]);
        let answer = stage.reached("fault_start", 1).dump(&[]);
        answer.first("copy_stuck");
    }
}

fn watch_tells_of_an_unknown_wait_without_an_incident(env: &TestEnv) {
    let mut job = Job::new(
        env,
        "hip_waits lock holder=process kind=robust fault=sleeps",
    );
    let watcher = job.watched("--json --stall 1s --metrics 0 --on-stall >hooked");
    let pid = job.child.wait_ready();
    let owner = culprit(&job.child).unwrap();
    let notice = watcher.json(0);
    assert_eq!(
        json!([notice["event"], notice["pids"]]),
        json!(["unknown", [pid]])
    );
    assert!(
        notice["summary"]
            .to_string()
            .contains(&format!("held by pid {owner}")),
        "{notice}"
    );
    let report = gpu_trace(env, &["report", notice["dump"].as_str().unwrap()]);
    assert_eq!(Answer::of(report).json["status"], "unknown");
    watcher.metric("gpu_trace_open_unknown_waits 1");
    assert!(!env.path("hooked").exists());

    // The same wait can still come to have a finding.
    signal(owner, Signal::SIGSTOP);
    assert_eq!(watcher.json(1)["kind"], "lock_owner_gone");
    signal(owner, Signal::SIGKILL);
    let ends = [2, 3].map(|number| watcher.json(number));
    assert_eq!(
        ends.map(|it| json!([it["event"], it["incident"]])),
        [json!(["unknown_over", 1]), json!(["recovered", 2])]
    );
    watcher.metric("gpu_trace_open_unknown_waits 0");
    watcher.end(Signal::SIGTERM, 4);
}

/// The healthy programs start first, and so have had more time to be told of.
fn watch_tells_of_threads_that_sleep_where_no_queue_shows(env: &TestEnv) {
    let script = "hsa_hang parked_worker & hsa_hang reused_signal_spinning & hip_waits idle &
        until [ -e more ]; do sleep 0.02; done
        hsa_hang parked_main & hip_waits lock kind=rwlock fault=reads";
    let mut job = Job::new(env, script);
    let watcher = job.watched("--stall 2s --metrics 0");
    for _ in 0..3 {
        job.child.wait_ready();
    }
    std::fs::write(env.path("more"), "").unwrap();
    let lines = watcher.line(0) + &watcher.line(1);
    for text in [
        "which no packet in any ring will set",
        "a lock that does not show its owner",
    ] {
        assert!(
            lines.contains(text) && lines.matches("UNKNOWN").count() == 2,
            "{lines}"
        );
    }
    watcher.wait_for_polls();
    watcher.end(Signal::SIGTERM, 2);
}

fn watch_finds_threads_that_wait_without_staying_asleep(env: &TestEnv) {
    let job = Job::new(env, "hsa_hang spinning_main & hsa_hang retrying_main");
    let watcher = job.watched("--json --stall 1s");
    for number in 0..2 {
        let notice = watcher.json(number);
        assert_eq!(notice["kind"], "signal_stuck", "{notice}");
    }
    watcher.end(Signal::SIGTERM, 2);
}

fn record_remarks_on_an_unknown_wait(env: &TestEnv) {
    let mut child = record(
        env,
        "--stall 1s",
        "hip_waits lock holder=thread fault=sleeps",
    )
    .spawn();
    let pid = child.wait_ready();
    child.wait_for_output("It is unknown whether the job hangs");
    signal(pid, Signal::SIGKILL);
    let run = child.wait().exits_with(137);
    let recording = recording(env);
    assert!(recording.findings().is_empty(), "{run}");
    let remarks = recording.remarks();
    let told = remarks
        .iter()
        .filter(|it| it.contains("pthread_mutex_lock"));
    assert_eq!(told.count(), 1, "{run}");
}

fn a_dead_owners_id_in_a_container_blames_nobody_outside(env: &TestEnv) {
    let answer = start(env, "lock holder=container fault=dies", &[]).dump(&["--window", "500ms"]);
    assert_eq!(answer.first("lock_owner_gone")["suspect_pids"], json!([]));
}

/// The waiter keeps waking, which is no recovery. The end of the robust mutex's owner is.
fn watch_follows_a_lock_that_is_tried_again_and_again(env: &TestEnv) {
    let line = "hip_waits lock holder=process kind=robust fault=stops patience=20";
    let mut job = Job::new(env, line);
    let watcher = job.watched("--json --stall 1s");
    job.child.wait_ready();
    let owner = wait_until_stopped(&job.child);
    let notice = |number| serde_json::from_str::<Value>(&watcher.line(number)).unwrap();
    let finding = &notice(0)["findings"][0];
    assert_eq!(
        json!([finding["kind"], finding["suspect_pids"]]),
        json!(["lock_owner_gone", [owner]])
    );
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(watcher.child.stdout().lines().count(), 1);
    signal(owner, Signal::SIGKILL);
    assert_eq!(notice(1)["event"], "recovered");
    watcher.end(Signal::SIGTERM, 2);
}

fn healthy_twins_raise_no_alarm(env: &TestEnv) {
    let lines = [
        "lock holder=thread kind=inherit",
        "lock holder=process hold=300",
        "event wait=host",
        "value",
        "printf",
        "poll",
        "busy_poll",
        "poll call=event reused=1",
        "idle",
    ];
    let app = env.app("hip_waits");
    let script = lines.map(|line| format!("{} {line} &\n", app.display()));
    let command =
        HungJob::command(env, Setting::default()).args(["sh", "-c", &(script.concat() + "wait")]);
    let stage = HungJob::of(env, command.with_host_atomics(), lines.len());
    let answer = stage.dump(&["--window", LONG_WINDOW]);
    assert_eq!(answer.json["status"], "ok", "{answer}");
}
