//! `--waves` declines where a preemption is risky, guesses nothing, and leaves the job as it was.

use std::io::Write;
use std::time::Duration;
use std::{env, fs, thread};

use gpu_trace_e2e::dump_stage::{Answer, COLD, HungJob, Setting};
use gpu_trace_e2e::{Release, Signal, Suite, TestEnv};
use serde_json::json;

use crate::watch::{Watcher, signal, watch};
use crate::waves::{debug_actions, on_simulator, start};

/// This variable gives the number of dumps that `a_job_computes_on` takes.
const DUMPS_VARIABLE: &str = "GPU_TRACE_TEST_WAVE_DUMPS";

pub fn add(suite: &mut Suite) {
    on_simulator(suite.add(a_job_computes_on));
    on_simulator(suite.add(a_look_that_is_killed_leaves_nothing_suspended));
    on_simulator(suite.add(a_damaged_area_is_unknown));
    on_simulator(suite.add(trouble_on_any_gpu_is_a_reason_to_decline));
    on_simulator(suite.add(a_failed_preemption_is_told_and_not_repeated));
    on_simulator(suite.add(a_lost_doorbell_is_cured_and_that_is_said));
    on_simulator(suite.add(an_incident_that_the_look_cures_ends));
    on_simulator(suite.add(another_debugger_is_left_alone).needs_root());
    on_simulator(suite.add(a_sampled_process_is_left_alone));
    on_simulator(suite.add(a_moving_queue_is_not_preempted));
    let test = suite.add(an_old_runtime_is_named);
    test.on([Release::Rocm5]).simulator_only();
}

/// There must be a finding as without `--waves`, no wave, and a note with this text.
#[track_caller]
fn assert_unknown(answer: &Answer, why: &str) {
    answer
        .has("/notes", &[why])
        .has("/not_seen", &["wave positions"]);
    assert_eq!(answer.json["processes"][0]["waves"], json!([]), "{answer}");
    assert_eq!(answer.run.code, 1, "{answer}");
}

fn a_job_computes_on(env: &TestEnv) {
    let dumps: usize = env::var(DUMPS_VARIABLE).map_or(5, |it| it.parse().unwrap());
    let stage = start(
        env,
        &["--arch", "gfx942"],
        &format!("ROUNDS={dumps} compute"),
        "mixing",
    );
    for _ in 0..dumps {
        // Loading a disassembler would take most of the time.
        let command = stage.dump_command(&["--waves", "--window", "50ms"]);
        let answer = Answer::of(command.env("GPU_TRACE_DISASSEMBLER", "/dev/null"));
        answer.has("/findings/0/summary", &["all 9 workgroups remain"]);
        signal(stage.pids[0], Signal::SIGUSR1);
    }
    assert!(stage.job.wait().success().stdout.ends_with("OK\n"));
    let one = ["enable", "resume", "resume", "resume", "disable"];
    assert_eq!(debug_actions(&stage), one.repeat(dumps));
}

/// The child is stopped and let go again and again, until it is caught while it has the queue suspended.
fn a_look_that_is_killed_leaves_nothing_suspended(env: &TestEnv) {
    let stage = start(env, &["--arch", "gfx942"], "ROUNDS=1 compute", "mixing");
    let last_event = || {
        let truth = stage.job.truth().unwrap();
        let mut events = truth.other.into_iter();
        events.rfind(|it| it["debugger"].is_u64())
    };
    let is_caught = |dump: &gpu_trace_e2e::Child| {
        let event = last_event().filter(|it| it["action"] != "disable")?;
        let child = event["debugger"].as_u64()? as u32;
        let send =
            |signal| nix::sys::signal::kill(nix::unistd::Pid::from_raw(child as i32), signal);
        while send(Signal::SIGSTOP).is_ok() && dump.is_running() {
            thread::sleep(Duration::from_millis(5));
            match last_event()? {
                event if event["event"] == "suspend" => return Some(child),
                event if event["action"] == "disable" => break,
                _ => send(Signal::SIGCONT).ok()?,
            }
            thread::sleep(Duration::from_micros(100));
        }
        send(Signal::SIGCONT).ok().and(None)
    };
    let (dump, child) = stage.job.wait_for("a suspension", || {
        let options = ["--waves", "-o", "early.json", "--force"];
        let dump = stage.dump_command(&options).spawn();
        while dump.is_running() {
            if let Some(child) = is_caught(&dump) {
                return Some((dump, child));
            }
            thread::sleep(Duration::from_millis(2));
        }
        None
    });
    dump.signal(Signal::SIGKILL);
    signal(child, Signal::SIGKILL);
    signal(stage.pids[0], Signal::SIGUSR1);
    assert!(stage.job.wait().success().stdout.ends_with("OK\n"));
    let ending = ["debugger_died", "resume", "disable"].map(String::from);
    assert!(debug_actions(&stage).ends_with(&ending));
    // The other evidence was safe by then.
    let report = env.on_host(env.gpu_trace()).args(["report", "early.json"]);
    Answer::of(report).first("kernel_not_finishing");
}

fn a_damaged_area_is_unknown(env: &TestEnv) {
    let sim = ["--inject", "damaged-save-area=split"];
    let answer = start(env, &sim, "barrier", "split").dump(&["--waves"]);
    assert_unknown(&answer, "failed its checks");
    answer.first("kernel_not_finishing");
}

/// The process uses only the first GPU, and a session would preempt the second too.
fn trouble_on_any_gpu_is_a_reason_to_decline(env: &TestEnv) {
    let stage = start(env, &["--gpus", "2"], "barrier", "split");
    let path = format!("/proc/{}/root/dev/kmsg", stage.pids[0]);
    // The log has a clock of its own, on which its first line is as old as the simulator.
    let first = fs::read_to_string(&path).unwrap();
    let started: u64 = first.split(',').nth(2).unwrap().parse().unwrap();
    let age = fs::metadata(&path).unwrap().modified().unwrap().elapsed();
    let now = started + age.unwrap().as_micros() as u64;
    let mut log = fs::File::options().append(true).open(path).unwrap();
    let text = "amdgpu 0000:13:00.0: amdgpu: qcm fence wait loop timeout expired";
    writeln!(log, "3,9,{now},-;{text}").unwrap();
    assert_unknown(
        &stage.dump(&["--waves"]),
        "has reported a failed preemption",
    );
    assert!(debug_actions(&stage).is_empty());
}

fn a_failed_preemption_is_told_and_not_repeated(env: &TestEnv) {
    for fault in ["wedge=split,times=all", "wedge-queue=split"] {
        let sim = &["--inject", fault];
        let stage = HungJob::new(env, Setting { sim, ..COLD }, &["wave_hang barrier"; 2]);
        let stage = stage.reached("split", 2);
        let answer = stage.dump(&["--waves"]);
        answer.has("/notes", &["preemption"]);
        let sessions = debug_actions(&stage)
            .into_iter()
            .filter(|it| it == "enable");
        assert_eq!(sessions.count(), 1, "{answer}");
        assert!(
            !answer.json["findings"]
                .to_string()
                .contains("nothing running")
        );
    }
}

fn a_lost_doorbell_is_cured_and_that_is_said(env: &TestEnv) {
    let sim = &["--strict-doorbell"];
    let stage = HungJob::new(env, Setting { sim, ..COLD }, &["doorbell_short"])
        .reached("ring_batch_item", 1);
    let answer = stage.dump(&["--waves"]);
    answer.has("/findings/0/summary", &["moved after it was preempted"]);
    assert!(!debug_actions(&stage).contains(&"runtime_waits".into()));
}

fn an_incident_that_the_look_cures_ends(env: &TestEnv) {
    let sim = &["--strict-doorbell"];
    let stage = HungJob::new(env, Setting { sim, ..COLD }, &["doorbell_short"])
        .reached("ring_batch_item", 1);
    let watcher = Watcher::start(env, watch(env, stage.pids[0], "--no-ebpf --waves"));
    let line = watcher.line(0);
    assert!(line.contains("moved after it was preempted"), "{line}");
    watcher.line(1);
}

/// That debugger also tries the simulated driver's refusals.
fn another_debugger_is_left_alone(env: &TestEnv) {
    let stage = start(env, &[], "barrier", "split");
    let command = env.on_host(env.app("debug_refusals"));
    let mut debugger = command.arg(stage.pids[0].to_string()).spawn();
    debugger.wait_ready();
    let results = "no tracer: EPERM\nnot enabled: EINVAL\nenable: 0\nagain: EALREADY\nnew queue: 0\nlist: 0\nknown queue: 1\n";
    assert!(
        debugger.stdout().starts_with(results),
        "{}",
        debugger.stdout()
    );
    assert_unknown(&stage.dump(&["--waves"]), "it has a debugger");
    assert_eq!(debug_actions(&stage), ["enable"]);
}

fn a_sampled_process_is_left_alone(env: &TestEnv) {
    let words = [
        "record",
        "--pc-sampling",
        "--experimental",
        "-o",
        "trace.db",
        "--",
    ];
    let command = env.on_device(env.gpu_trace()).args(words);
    let command = command.arg(env.app("wave_hang")).arg("spin");
    let stage = HungJob::of(env, command, 1).reached("stragglers", 1);
    assert_unknown(&stage.dump(&["--waves"]), "PC sampling");
}

fn a_moving_queue_is_not_preempted(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["any_gpu 0"]);
    stage
        .dump(&["--waves", "--window", "2s"])
        .is_ok(&["running"]);
    assert!(debug_actions(&stage).is_empty());
}

fn an_old_runtime_is_named(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["spin_kernel"]).reached("spin_on_flag", 1);
    assert_unknown(&stage.dump(&["--waves"]), "ROCm 6 and later");
    assert_eq!(debug_actions(&stage), ["enable", "disable"]);
}
