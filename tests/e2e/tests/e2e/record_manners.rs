//! The command line of `record`, `report` and `check`: sources, files, exit statuses and messages.

use std::fs;
use std::os::unix::fs::MetadataExt;

use gpu_trace_e2e::{Command, Release, Signal, Suite, TestEnv};
use serde_json::Value;

use crate::record::{FILE, end, exact, record, recording, report};

pub fn add(suite: &mut Suite) {
    suite.add(an_ordinary_user_records_with_the_agent_alone);
    suite.add(the_agent_alone_gives_times_and_no_ioctls);
    suite
        .add(ebpf_alone_gives_launches_and_says_how_to_get_times)
        .needs_root();
    suite.add(a_command_outlives_the_duration);
    suite.add(a_command_outlives_a_killed_collector);
    suite.add(a_signal_reaches_the_command).on([Release::Rocm5]);
    suite
        .add(under_sudo_the_caller_runs_and_owns)
        .without_device()
        .needs_root();
    suite
        .add(the_closing_line_counts)
        .on([Release::Rocm7])
        .simulator_only();
    suite.add(a_closed_pipe_is_no_error).on([Release::Rocm5]);
    suite
        .add(check_lists_what_works)
        .on([Release::Rocm5])
        .needs_root();
    suite.add(an_existing_file_is_kept).without_device();
    suite.add(record_ends_as_its_command).without_device();
    suite
        .add(bad_usage_exits_2_and_leaves_nothing)
        .without_device();
    suite
        .add(a_host_without_a_gpu_says_so)
        .without_device()
        .simulator_only();
}

fn gpu_trace<'a>(env: &'a TestEnv, line: &str) -> Command<'a> {
    env.on_host(env.gpu_trace()).args(line.split_whitespace())
}

fn an_ordinary_user_records_with_the_agent_alone(env: &TestEnv) {
    let run = record(env, "", "inplace_update")
        .unprivileged()
        .run()
        .success();
    assert!(run.stderr.contains("agent alone"), "{run}");
    let recording = exact(env, &run);
    assert_eq!(recording.metadata("gpu_trace_sources"), "agent");
    assert_eq!(recording.count("kernels where name = 'inplace_add_one'"), 5);
}

fn the_agent_alone_gives_times_and_no_ioctls(env: &TestEnv) {
    let recording = exact(
        env,
        &record(env, "--no-ebpf", "killed_midway")
            .run()
            .exits_with(137),
    );
    assert_eq!(recording.count("kernels where name = 'doomed_step'"), 1000);
    assert_eq!(recording.count("regions where category = 'KFD_IOCTL'"), 0);
    assert!(report(env).contains("with the agent alone"));
}

fn ebpf_alone_gives_launches_and_says_how_to_get_times(env: &TestEnv) {
    let recording = exact(
        env,
        &record(env, "--no-agent", "graph_batch 3000")
            .run()
            .success(),
    );
    assert_eq!(
        (
            recording.count("kernels"),
            recording.count("samples where name = 'graph_link'")
        ),
        (0, 3000)
    );
    let report = report(env);
    assert!(
        report
            .lines()
            .any(|line| line.ends_with("3,000  graph_link")),
        "{report}"
    );
    for part in [
        "MAX DEPTH",
        "WAIT TIME",
        "For GPU times: gpu-trace record -- COMMAND",
    ] {
        assert!(report.contains(part), "{part} in {report}");
    }
}

/// Starts a program that waits for its first kernels until the test lets it go on, in a shell that keeps the device.
/// The first READY line is the collector's.
fn gated<'a>(env: &'a TestEnv, options: &str) -> Command<'a> {
    let script = format!(
        r#"sh -c 'echo READY $$; exec "$@"' - "$0" record -o {FILE} {options} -- "$1" gated & wait $!; echo ENDED $?; sleep 600"#
    );
    env.on_device("sh")
        .args(["-c", &script])
        .arg(env.gpu_trace())
        .arg(env.app("doorbell_faults"))
}

fn open_gates(env: &TestEnv) {
    for gate in ["open", "open-again"] {
        fs::write(env.path(gate), "").unwrap();
    }
}

fn a_command_outlives_the_duration(env: &TestEnv) {
    let child = gated(env, "--duration 1s").spawn();
    child.wait_for_output("Wrote trace.db");
    recording(env).assert_sound();
    assert!(!child.stdout().contains("ENDED"), "{child}");
    open_gates(env);
    child.wait_for_output("OK\nENDED 0\n");
    assert_eq!(recording(env).count("kernels where name = 'gate'"), 0);
}

fn a_command_outlives_a_killed_collector(env: &TestEnv) {
    let mut child = gated(env, "").spawn();
    let collector = child.wait_ready();
    let _ = child.wait_ready();
    child.wait_until("the first commit", || recording(env).count("kernels") == 5);
    end(collector);
    child.wait_for_output("ENDED 137");
    open_gates(env);
    child.wait_for_output("OK\n");

    recording(env).assert_consistent();
    assert_eq!(recording(env).metadata("gpu_trace_complete"), "0");
    assert!(report(env).contains("trace.db is incomplete"));
}

fn a_signal_reaches_the_command(env: &TestEnv) {
    let mut child = gated(env, "").spawn();
    let collector = child.wait_ready();
    let _ = child.wait_ready();
    env.on_host("sh")
        .args(["-c", &format!("kill -TERM {collector}")])
        .run()
        .success();
    child.wait_for_output("ENDED 143");
    recording(env).assert_sound();
    assert_eq!(
        recording(env).value::<u32>("select extdata ->> 'signal' from rocpd_info_process"),
        15
    );
}

fn under_sudo_the_caller_runs_and_owns(env: &TestEnv) {
    env.on_host("true").unprivileged().run().success();
    let nobody = Command::NOBODY.to_string();
    let command = gpu_trace(env, "record -o trace.db -- id -u")
        .env("SUDO_UID", &nobody)
        .env("SUDO_GID", &nobody);
    assert_eq!(
        command
            .env("SUDO_USER", "nobody")
            .run()
            .success()
            .stdout
            .trim(),
        nobody
    );
    assert_eq!(fs::metadata(env.path(FILE)).unwrap().uid(), Command::NOBODY);
}

fn the_closing_line_counts(env: &TestEnv) {
    let run = record(env, "", "doorbell_faults steps").run().success();
    assert_eq!(
        run.stderr.lines().last(),
        Some("gpu-trace: Wrote trace.db: 1 process, 10 kernels, 0 records lost.")
    );

    let idle = env
        .on_device(env.gpu_trace())
        .args(["record", "--", "true"])
        .run()
        .success();
    let file = idle
        .stderr
        .split_once("Wrote ")
        .and_then(|(_, rest)| rest.split_once(": "))
        .expect("a closing line")
        .0;
    assert!(
        file.starts_with("gpu-trace-") && file.ends_with(".db") && env.path(file).exists(),
        "{idle}"
    );
    assert!(
        idle.stdout.is_empty()
            && idle
                .stderr
                .contains("the command was not seen to use a GPU"),
        "{idle}"
    );
}

fn a_closed_pipe_is_no_error(env: &TestEnv) {
    record(env, "", "doorbell_faults steps").run().success();
    for line in [
        "report trace.db",
        "report --json trace.db",
        "check",
        "check --json",
        "--help",
    ] {
        // The reader has gone before the first byte, which is the worst that `| head` can do.
        let script = format!(
            r#"{{ until [ -e gone ]; do sleep 0.01; done; "$0" {line}; echo $? >&2; }} |
               {{ exec <&-; touch gone; }}; rm gone"#
        );
        assert_eq!(
            env.on_host("sh")
                .args(["-c", &script])
                .arg(env.gpu_trace())
                .run()
                .stderr,
            "0\n",
            "{line}"
        );
    }
    assert!(!report(env).contains('\x1b'), "a file gets no colours");
}

fn check_lists_what_works(env: &TestEnv) {
    let failing = |command: Command| -> Vec<String> {
        let output: Value =
            serde_json::from_str(&command.args(["check", "--json"]).run().success().stdout)
                .unwrap();
        let checks = output["checks"].as_array().unwrap();
        assert!(
            checks.len() >= 4
                && checks
                    .iter()
                    .all(|check| check["ok"] == check["fix"].is_null()),
            "{output}"
        );
        checks
            .iter()
            .filter(|check| check["ok"] == false)
            .map(|check| check["name"].as_str().unwrap().into())
            .collect()
    };
    assert_eq!(failing(env.on_device(env.gpu_trace())), [""; 0]);
    assert!(failing(env.on_device(env.gpu_trace()).unprivileged()).contains(&"ebpf".into()));
    if !env.on_hardware() {
        assert_eq!(failing(env.on_host(env.gpu_trace())), ["gpu", "driver"]);
    }
}

fn an_existing_file_is_kept(env: &TestEnv) {
    fs::write(env.path(FILE), "precious").unwrap();
    let refused = gpu_trace(env, "record -o trace.db -- touch ran")
        .run()
        .exits_with(2);
    assert!(
        refused.stderr.contains(FILE) && refused.stderr.contains("--force"),
        "{refused}"
    );
    assert!(!env.path("ran").exists());

    let unstarted = gpu_trace(env, "record --force -o trace.db -- ./no-such-program")
        .run()
        .exits_with(2);
    assert!(
        unstarted.stderr.contains("./no-such-program"),
        "{unstarted}"
    );
    assert_eq!(fs::read_to_string(env.path(FILE)).unwrap(), "precious");

    gpu_trace(env, "record --force -o trace.db -- true")
        .run()
        .success();
    recording(env).assert_sound();
}

fn record_ends_as_its_command(env: &TestEnv) {
    let shell = |script| {
        gpu_trace(env, "record --force -o trace.db -- sh -c")
            .arg(script)
            .run()
    };
    let run = shell("echo out; echo err >&2; exit 42").exits_with(42);
    assert!(
        run.stdout == "out\n" && run.stderr.lines().any(|line| line == "err"),
        "{run}"
    );
    assert_eq!(shell("kill -USR1 $$").signal, Some(Signal::SIGUSR1));
    assert_eq!(shell("kill -PIPE $$").signal, Some(Signal::SIGPIPE));
    recording(env).assert_sound();
}

fn bad_usage_exits_2_and_leaves_nothing(env: &TestEnv) {
    fs::write(env.path("text"), "no database").unwrap();
    for (line, named) in [
        ("record --duration 10 -- true", "unit"),
        ("record --stall 0s -- true", "--stall"),
        ("record --no-agent --no-ebpf -- true", "--no-ebpf"),
        ("record -a -- true", "--all"),
        ("record --no-such-flag -- true", "--no-such-flag"),
        ("record -o text/x.db -- true", "text"),
        ("record --force -o logs -- true", "logs"),
        ("record -- ./text", "./text"),
        ("report", "FILE"),
        ("report missing.db", "missing.db"),
        ("report text", "text"),
        ("recrod", "record"),
    ] {
        let run = gpu_trace(env, line).run().exits_with(2);
        assert!(
            run.stdout.is_empty() && run.stderr.contains(named),
            "{named} in {run}"
        );
    }
    let refused = gpu_trace(env, "record -a --duration 1s")
        .unprivileged()
        .run()
        .exits_with(2);
    assert!(refused.stderr.contains("sudo"), "{refused}");
    assert_eq!(
        fs::read_dir(env.path("")).unwrap().count(),
        2,
        "only text and logs"
    );
}

fn a_host_without_a_gpu_says_so(env: &TestEnv) {
    let run = gpu_trace(env, "record -o trace.db -- true").run().success();
    assert!(
        run.stderr.contains("cargo xtask demo")
            && run
                .stderr
                .contains("empty because this host has no AMD GPU"),
        "{run}"
    );
    assert!(report(env).contains("The trace is empty"));
}
