//! A command gets the signals, streams and user that it would have without gpu-trace.

use std::fs;
use std::os::unix::fs::MetadataExt;

use gpu_trace_e2e::{Child, Command, Release, Signal, Suite, TestEnv, places};

use crate::attach::{ready, touch};
use crate::record::{FILE, record, recording};

const RECORD: [&str; 6] = ["record", "--no-ebpf", "--force", "-o", FILE, "--"];
const RUN: [&str; 2] = ["run", "--"];
/// It ends `signal_log.py`. Signals are passed on in order, so any that was to come twice has come by then.
const LAST_SIGNAL: i32 = 64;
/// HUP, INT, QUIT, USR1, USR2, PIPE, ALRM, TERM, CHLD, CONT, TSTP, URG, XCPU, WINCH, PWR, and a real-time one.
const SIGNALS: [i32; 16] = [1, 2, 3, 10, 12, 13, 14, 15, 17, 18, 20, 23, 24, 28, 30, 40];

pub fn add(suite: &mut Suite) {
    for (name, receivers) in [
        ("our pid", Receivers::GpuTrace),
        ("the group", Receivers::Group),
        ("each process", Receivers::Each),
    ] {
        for mode in ["same-group", "own-group"] {
            let test = move |env: &TestEnv| each_signal_arrives_once(env, receivers, mode);
            suite
                .add_named(
                    format!("a signal to {name} arrives once in the {mode}"),
                    test,
                )
                .without_device();
        }
    }
    suite
        .add(a_command_leaves_its_starters_group)
        .without_device();
    suite
        .add(a_signal_during_the_start_waits_for_the_command)
        .without_device();
    suite
        .add(a_signal_to_the_parent_does_not_come_back)
        .without_device();
    suite
        .add(we_stop_and_go_on_with_the_command)
        .without_device();
    suite.add(a_terminals_job_control_works).without_device();
    suite
        .add(the_command_starts_as_we_were_started)
        .without_device();
    suite
        .add(a_pipe_ends_when_the_command_closes_it)
        .without_device();
    suite
        .add(a_root_shells_command_stays_roots)
        .without_device()
        .needs_root();
    suite
        .add(a_schedulers_notice_does_not_end_a_watch)
        .without_device();
    suite
        .add(later_programs_get_no_warning_from_the_loader)
        .on([Release::Rocm7]);
    suite
        .add(stats_stay_out_of_the_commands_output)
        .on([Release::Rocm5]);
}

#[derive(Clone, Copy)]
enum Receivers {
    GpuTrace,
    Group,
    /// One after the other, as Slurm and systemd go through a cgroup.
    Each,
}

fn script(name: &str) -> String {
    places::checkout()
        .join("tests/apps/signals")
        .join(name)
        .display()
        .to_string()
}

fn recorded<'a>(env: &'a TestEnv) -> Command<'a> {
    env.on_host(env.gpu_trace()).args(RECORD)
}

fn send(env: &TestEnv, signal: i32, receivers: &str) {
    env.on_host("bash")
        .args(["-c", &format!("kill -n {signal} -- {receivers}")])
        .run()
        .success();
}

fn children(pid: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists.split_whitespace().map(String::from).collect()
}

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .unwrap()
        .contains("State:\tT")
}

fn signals_logged(output: &str) -> Vec<i32> {
    output
        .lines()
        .filter_map(|line| line.strip_prefix("GOT ")?.parse().ok())
        .collect()
}

fn end_log(env: &TestEnv, child: &Child) -> Vec<i32> {
    send(env, LAST_SIGNAL, &child.pid().to_string());
    let run = child.wait().success();
    recording(env).assert_sound();
    signals_logged(&run.stdout)
}

fn each_signal_arrives_once(env: &TestEnv, receivers: Receivers, mode: &str) {
    let (child, _) = ready(recorded(env).args(["python3", &script("signal_log.py"), mode]));
    let pid = child.pid();
    // Once one has been passed on, gpu-trace has seen which group the command is in.
    send(env, 41, &pid.to_string());
    child.wait_for_output("GOT 41\n");
    let receivers = match receivers {
        Receivers::GpuTrace => pid.to_string(),
        Receivers::Group => format!("-{pid}"),
        Receivers::Each => format!("{pid} {}", children(pid).join(" ")),
    };
    for signal in SIGNALS {
        send(env, signal, &receivers);
        // SIGTSTP would cancel a SIGCONT that is still on its way.
        if signal == Signal::SIGCONT as i32 {
            child.wait_for_output("GOT 18\n");
        }
    }
    child.wait_for_output("GOT 40\n");
    let mut logged = end_log(env, &child).split_off(1);
    logged.sort_unstable();
    assert_eq!(logged, SIGNALS);
}

/// The starter signals its child and then its own group, as `timeout` does.
fn a_command_leaves_its_starters_group(env: &TestEnv) {
    for mode in ["own-group", "own-session"] {
        let starter = env.on_host("env").args([
            "--ignore-signal=TERM,USR1",
            "sh",
            "-c",
            r#""$@"; exit"#,
            "sh",
        ]);
        let command = starter.arg(env.gpu_trace()).args(RECORD);
        let (child, _) = ready(command.args(["python3", &script("signal_log.py"), mode]));
        let group = child.pid();
        let pid = children(group).remove(0);
        send(env, 41, &pid);
        child.wait_for_output("GOT 41\n");
        send(env, Signal::SIGUSR1 as i32, &format!("-{group}"));
        send(env, Signal::SIGTERM as i32, &format!("{pid} -{group}"));
        // This is the group that the command would have made.
        send(env, 42, &format!("-{pid}"));
        send(env, LAST_SIGNAL, &pid);
        assert_eq!(signals_logged(&child.wait().success().stdout), [41, 15, 42]);
    }
}

/// It is pending and blocked from the start, so the command need not be quick to catch it.
fn a_signal_during_the_start_waits_for_the_command(env: &TestEnv) {
    let starter = env.on_host("env").args([
        "--block-signal=USR1",
        "bash",
        "-c",
        r#"kill -USR1 0; exec "$@""#,
        "sh",
    ]);
    let command = starter
        .arg(env.gpu_trace())
        .args(RECORD)
        .args(["python3", &script("signal_log.py")]);
    let (child, _) = ready(command);
    assert_eq!(end_log(env, &child), [Signal::SIGUSR1 as i32]);
}

fn a_signal_to_the_parent_does_not_come_back(env: &TestEnv) {
    let line = format!(
        "kill -TERM $PPID; exec python3 '{}'",
        script("signal_log.py")
    );
    let (child, _) = ready(recorded(env).args(["env", "--block-signal=TERM", "bash", "-c", &line]));
    assert_eq!(end_log(env, &child), [0; 0]);
}

fn we_stop_and_go_on_with_the_command(env: &TestEnv) {
    let (child, command) = ready(recorded(env).args(["sh", "-c", "echo READY $$; exec sleep 600"]));
    for (stopped, continued) in [
        (child.pid(), child.pid()),
        (command, command),
        (child.pid(), command),
    ] {
        send(env, Signal::SIGTSTP as i32, &stopped.to_string());
        child.wait_until("both to stop", || {
            is_stopped(child.pid()) && is_stopped(command)
        });
        send(env, Signal::SIGCONT as i32, &continued.to_string());
        child.wait_until("both to go on", || {
            !is_stopped(child.pid()) && !is_stopped(command)
        });
    }
    child.signal(Signal::SIGALRM);
    assert_eq!(child.wait().signal, Some(Signal::SIGALRM));
    recording(env).assert_sound();
}

fn a_terminals_job_control_works(env: &TestEnv) {
    env.on_host("python3")
        .arg(script("job_control.py"))
        .arg(env.gpu_trace())
        .args(RECORD)
        .run()
        .success();
}

fn the_command_starts_as_we_were_started(env: &TestEnv) {
    let signals = [
        "--ignore-signal=PIPE,CHLD,HUP,USR1,40",
        "--block-signal=TERM,USR2,41",
    ];
    let probes = [
        &["sed", "-n", "/^Sig[BI]/p", "/proc/self/status"][..],
        &["ls", "/proc/self/fd"],
        &["cat", "/proc/self/limits"],
    ];
    for probe in probes {
        let output = |words: &[&str]| {
            let mut command = env
                .on_host("sh")
                .args(["-c", r#"exec env "$@" <&- 2>&- 7</dev/null"#, "sh"])
                .args(signals);
            if !words.is_empty() {
                command = command.arg(env.gpu_trace()).args(words);
            }
            command.args(probe).run().success().stdout
        };
        assert_eq!(output(&RECORD), output(&[]));
        assert_eq!(output(&RUN), output(&[]));
    }
}

fn a_pipe_ends_when_the_command_closes_it(env: &TestEnv) {
    let line = r#""$@" sh -c 'exec >&- 7>&-; until [ -e ended ]; do sleep 0.01; done' 7>&1 | { cat; touch ended; }"#;
    env.on_host("sh")
        .args(["-c", line, "sh"])
        .arg(env.gpu_trace())
        .args(RECORD)
        .run()
        .success();
}

fn a_root_shells_command_stays_roots(env: &TestEnv) {
    env.on_host("true").unprivileged().run().success();
    let nobody = Command::NOBODY.to_string();
    for (starter, user) in [
        ("/bin/bash -c ", 0),
        ("", Command::NOBODY),
        ("/usr/bin/env -u FOO nice -n 5 ", Command::NOBODY),
    ] {
        for words in [&RECORD[..], &RUN] {
            let line = format!(
                "{starter}{} {} id -u",
                env.gpu_trace().display(),
                words.join(" ")
            );
            let command = env
                .on_host(env.gpu_trace())
                .args(words)
                .args(["id", "-u"])
                .env("SUDO_COMMAND", line);
            let run = command
                .env("SUDO_UID", &nobody)
                .env("SUDO_GID", &nobody)
                .run()
                .success();
            assert_eq!(run.stdout, format!("{user}\n"));
            assert_eq!(run.stderr.contains("runs as nobody"), user != 0, "{run}");
        }
        assert_eq!(fs::metadata(env.path(FILE)).unwrap().uid(), user);
    }
}

fn a_schedulers_notice_does_not_end_a_watch(env: &TestEnv) {
    let target = env.on_host("sleep").arg("600").spawn();
    let watch = env
        .on_host(env.gpu_trace())
        .args(["watch", "--no-ebpf", "-p", &target.pid().to_string()])
        .spawn();
    watch.wait_for_output("Watching");
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTERM] {
        watch.signal(signal);
    }
    watch.wait().success();
}

/// One starts after the recording has ended, and one after gpu-trace has.
fn later_programs_get_no_warning_from_the_loader(env: &TestEnv) {
    let wait_for = |file| format!("until [ -e {file} ]; do sleep 0.01; done");
    let inner = format!(
        r#"{}; "$0" brief 1; {{ {}; "$0" brief 1; rm -r "${{GPU_TRACE_SOCKET%/socket}}"; : >done; }} &"#,
        wait_for("go"),
        wait_for("left")
    );
    let outer = format!(r#""$@"; touch left; {}"#, wait_for("done"));
    let command = env
        .on_device("sh")
        .args(["-c", &outer, "sh"])
        .arg(env.gpu_trace());
    let command = command.args([
        "record",
        "--no-ebpf",
        "--marker-trace",
        "--duration=1ms",
        "--",
        "sh",
        "-c",
        &inner,
    ]);
    let child = command.arg(env.app("attach_target")).spawn();
    child.wait_for_output("Wrote");
    touch(env, "go");
    let run = child.wait().success();
    assert_eq!(run.stdout.matches("OK\n").count(), 2, "{run}");
    assert!(!run.stderr.contains("libgpu-trace-agent"), "{run}");
}

fn stats_stay_out_of_the_commands_output(env: &TestEnv) {
    let run = record(env, "--no-ebpf --stats", "attach_target brief 1")
        .run()
        .success();
    assert!(
        !run.stdout.contains("add_request") && run.stderr.contains("add_request"),
        "{run}"
    );
}
