//! Hosts that are not like ours: an old kernel, Yama, and a file system without locks.

use std::fs;

use gpu_trace_e2e::attach::{collector, wait_for_rows};
use gpu_trace_e2e::{Command, Recording, Release, Signal, Suite, TestEnv};

use crate::attach::{finish, ready, target, touch};
use crate::faults_hosts::{complaint, on_poor_host, with_hidden};
use crate::record::{FILE, exact, recording};

pub fn add(suite: &mut Suite) {
    let old = [Release::Rocm5];
    suite
        .add(without_ebpf_the_node_is_polled)
        .on(old)
        .needs_root()
        .alone();
    suite.add(a_missing_helper_is_named).on(old).needs_root();
    suite.add(a_refusal_is_one_sentence).on(old).needs_root();
    suite.add(allow_dump_reaches_each_fork).on(old);
    suite
        .add(check_advises_allow_dump_under_yama)
        .on(old)
        .needs_root();
    suite.add(without_locks_all_commands_work).on(old);
    suite.add(without_locks_a_live_file_is_safe).on(old);
    suite.add(without_openat2_a_user_dumps).on(old).may_wedge();
}

fn gpu_trace<'a>(env: &'a TestEnv, fault: &str, line: &str) -> Command<'a> {
    on_poor_host(env, fault, env.on_host(env.gpu_trace())).args(line.split(' '))
}

fn without_ebpf_the_node_is_polled(env: &TestEnv) {
    let (older, older_pid) = ready(target(env, ""));
    let collector = on_poor_host(env, "no-ebpf", collector(env, FILE, "-a")).spawn();
    collector.wait_for_output("Polling the node's queues");
    let launches = |pid| format!("samples where pid = {pid} and category = 'GPU_TRACE_LAUNCH'");
    wait_for_rows(env, &collector, FILE, &launches(older_pid));
    // This one is still there to be found when it has made all its launches.
    touch(env, "go");
    let (program, pid) = ready(env.on_device(env.app("unruly")).args(["kernels", "40"]));
    let counts = format!("{} and name = 'count'", launches(pid));
    let growing = recording(env);
    collector.wait_until("the launches", || growing.count(&counts) >= 42);
    drop(growing);
    collector.signal(Signal::SIGINT);
    let run = collector.wait().success();
    assert!(
        run.stdout.contains("42  count") && run.stdout.contains("add_request"),
        "{run}"
    );
    assert!(!run.stderr.contains("processed"), "{run}");

    let recording = recording(env);
    recording.assert_consistent();
    let polled = format!("{counts} and extdata ->> 'seen_by' = 'polling'");
    assert_eq!(recording.count(&polled), 42);
    finish(env, &older, &[]);
    program.wait().success();
}

fn a_missing_helper_is_named(env: &TestEnv) {
    let mut types = fs::read("/sys/kernel/btf/vmlinux").unwrap();
    let name = b"BPF_FUNC_get_attach_cookie\0";
    let position = types.windows(name.len()).position(|it| it == name);
    types[position.unwrap()] = b'X';
    fs::write(env.path("vmlinux"), types).unwrap();
    let prepare = format!("cp {} .", env.path("vmlinux").display());
    let check = with_hidden(env, "/sys/kernel/btf", &prepare, "check --json");
    assert!(complaint(check, "ebpf").contains("lacks bpf_get_attach_cookie"));
}

fn a_refusal_is_one_sentence(env: &TestEnv) {
    let own = std::process::id();
    for (line, status) in [
        ("record --force -o t.db -- true".into(), 0),
        ("record --force -o t.db --no-agent -- true".into(), 2),
        (format!("watch --probes -p {own}"), 2),
    ] {
        let run = gpu_trace(env, "no-ebpf", &line).run().exits_with(status);
        let is_about_ebpf = |line: &&str| !line.contains("AMD GPU") && !line.contains("Wrote t.db");
        let lines: Vec<_> = run.stderr.lines().filter(is_about_ebpf).collect();
        assert!(
            lines.len() == 1 && lines[0].contains("refused our eBPF"),
            "{run}"
        );
        assert!(!run.stderr.contains("processed"), "{run}");
    }
}

fn allow_dump_reaches_each_fork(env: &TestEnv) {
    let allowed = |line: &str| {
        fs::write(env.path("allowed"), "").unwrap();
        on_poor_host(env, "yama", env.on_device(env.gpu_trace()))
            .args(line.split(' '))
            .args(["--", "sh", "-c", r#""$0" fork; exit"#])
            .arg(env.app("attach_target"))
            .run()
            .success();
        fs::read(env.path("allowed")).unwrap().len()
    };
    assert_eq!(allowed("run"), 0);
    // The shell, the program that it forks, and that program's eight workers.
    assert_eq!(allowed("run --allow-dump"), 10);
    assert_eq!(allowed("record --no-ebpf -o t.db --allow-dump"), 10);
}

fn check_advises_allow_dump_under_yama(env: &TestEnv) {
    let inner = r#"mount -t tmpfs tmpfs /proc/sys/kernel && mkdir /proc/sys/kernel/yama &&
        echo 1 >/proc/sys/kernel/yama/ptrace_scope && exec setpriv --bounding-set=-sys_ptrace "$0" check --json"#;
    let check = env.on_host("unshare").args(["--mount", "sh", "-c", inner]);
    assert!(complaint(check.arg(env.gpu_trace()), "ptrace").contains("run --allow-dump"));
}

fn record_without_locks<'a>(env: &'a TestEnv, fault: &str) -> Command<'a> {
    let script = format!(
        r#"POOR_HOST={fault} LD_PRELOAD="$2" exec "$0" record --no-ebpf --force -o {FILE} -- "$1" kernels 5"#
    );
    crate::faults_storage::script(env, &script)
}

fn without_locks_all_commands_work(env: &TestEnv) {
    touch(env, "go");
    touch(env, "stop");
    // The second run replaces the file of the first.
    for fault in ["no-locks", "no-lock-daemon"] {
        let run = record_without_locks(env, fault).run().success();
        assert_eq!(exact(env, &run).count("kernels"), 7);
        assert!(!run.stderr.contains("another recording's"), "{run}");
        let read = |line: &str| gpu_trace(env, fault, &line.replace("FILE", FILE)).run();
        assert!(read("report FILE").success().stdout.contains("count"));
        read("diff FILE FILE").success();
        read("export FILE --force --format rocpd -o copy.db").success();
        assert_eq!(Recording::open(env.path("copy.db")).count("kernels"), 7);
    }
}

fn without_locks_a_live_file_is_safe(env: &TestEnv) {
    touch(env, "go");
    let recorder = record_without_locks(env, "no-locks").spawn();
    recorder.wait_for_output("DONE");
    let kernels = || {
        let report = gpu_trace(env, "no-locks", &format!("report --json {FILE}"));
        let report: serde_json::Value =
            serde_json::from_str(&report.run().success().stdout).unwrap();
        report["totals"]["kernels"].as_u64()
    };
    recorder.wait_until("its kernels", || kernels() == Some(7));

    let line = format!("record --no-ebpf --force -o {FILE} -- true");
    let second = gpu_trace(env, "no-locks", &line).run().success();
    assert!(second.stderr.contains("trace-2.db"), "{second}");
    let line = format!("export trace-2.db --force --format rocpd -o {FILE}");
    let export = gpu_trace(env, "no-locks", &line).run().exits_with(2);
    assert!(export.stderr.contains("is being recorded"), "{export}");

    touch(env, "stop");
    assert_eq!(exact(env, &recorder.wait().success()).count("kernels"), 7);
}

fn without_openat2_a_user_dumps(env: &TestEnv) {
    let job = r#""$1" & until [ -e ready ]; do sleep 0.05; done
        POOR_HOST=no-openat2 LD_PRELOAD="$2" "$0" dump -p $!; status=$?; kill -9 $!; exit $status"#;
    let mut job = env
        .on_device("sh")
        .args(["-c", job])
        .arg(env.gpu_trace())
        .args(["spin_kernel", "libpoor_host.so"].map(|file| env.app(file)))
        .unprivileged()
        .spawn();
    job.wait_ready();
    touch(env, "ready");
    let run = job.wait().exits_with(1);
    assert!(run.stdout.contains("spin_on_flag"), "{run}");
}
