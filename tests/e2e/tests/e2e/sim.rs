//! gpu-sim as a command: its options, its exit status, and what it leaves behind.

use std::fs;
use std::path::Path;

use gpu_trace_e2e::{Child, Command, Release, Signal, Suite, TestEnv};

pub fn add(suite: &mut Suite) {
    // These need /dev/fuse and no runtime, so one release will do.
    let once = [Release::Rocm5];
    suite
        .add(it_ends_as_its_command_did)
        .on(once)
        .simulator_only();
    suite
        .add(signals_reach_the_command)
        .on(once)
        .simulator_only();
    suite.add(bad_usage_is_explained).without_device();
    suite
        .add(its_files_are_private_and_hide_none_of_the_hosts)
        .on(once)
        .simulator_only();
    suite
        .add(strays_end_with_the_command)
        .on(once)
        .simulator_only();
    suite.add(sigkill_leaves_nothing_behind).simulator_only();
    suite
        .add(an_ordinary_user_can_run_it)
        .needs_root()
        .simulator_only();
    suite
        .add(an_ordinary_users_sigkill_leaves_nothing_behind)
        .needs_root()
        .simulator_only();
    suite
        .add(the_command_can_become_another_user)
        .simulator_only();
}

fn shell<'a>(env: &'a TestEnv, script: &str) -> Command<'a> {
    env.on_device("sh").args(["-c", script])
}

fn it_ends_as_its_command_did(env: &TestEnv) {
    let run = shell(env, "echo out; echo err >&2; exit 7")
        .run()
        .exits_with(7);
    assert_eq!(
        (run.stdout.as_str(), run.stderr.as_str()),
        ("out\n", "err\n")
    );
    assert_eq!(
        shell(env, "kill -USR1 $$").run().signal,
        Some(Signal::SIGUSR1)
    );
    assert_eq!(
        shell(env, "kill -KILL $$").run().signal,
        Some(Signal::SIGKILL)
    );
    assert!(
        env.on_device("no-such-program")
            .run()
            .exits_with(127)
            .stderr
            .contains("no-such-program")
    );
    env.on_device("/etc/passwd").run().exits_with(126);
}

fn signals_reach_the_command(env: &TestEnv) {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let script = format!(
            "trap 'exit 9' {}; sleep 600 & echo READY $$; wait",
            signal as i32
        );
        // A shell cannot trap what its caller ignored.
        let mut child = env
            .on_device("env")
            .args(["--default-signal", "sh", "-c", &script])
            .spawn();
        child.wait_ready();
        child.signal(signal);
        child.wait().exits_with(9);
    }
}

fn bad_usage_is_explained(env: &TestEnv) {
    for (options, status, hint) in [
        ("--gpus 0 -- true", 2, "1..=8"),
        ("--gpus 9 -- true", 2, "1..=8"),
        ("--arch gfx900 -- true", 2, "gfx90a, gfx942"),
        ("--arch gfx1100 -- true", 2, "needs --skip-kernels"),
        ("--read-index never -- true", 2, "launch, completion, by8"),
        ("--inject fire -- true", 2, "memory-fault"),
        ("--inject freeze,gpu=1 -- true", 2, "GPUs count from 0"),
        ("--gpus 2", 2, "CMD"),
        (
            "--truth missing/log -- true",
            125,
            "cannot create missing/log",
        ),
    ] {
        let run = env
            .on_host(env.gpu_sim())
            .args(options.split(' '))
            .run()
            .exits_with(status);
        assert!(run.stderr.contains(hint), "{run}");
    }
}

fn its_files_are_private_and_hide_none_of_the_hosts(env: &TestEnv) {
    let folders = ["/dev", "/sys/class", "/sys/module", "/sys/devices/virtual"];
    let list = |root: &str| -> Vec<String> {
        let entries = folders
            .iter()
            .flat_map(|folder| fs::read_dir(format!("{root}{folder}")).unwrap());
        entries
            .map(|entry| entry.unwrap().path().to_str().unwrap()[root.len()..].to_owned())
            .collect()
    };
    let before = list("");
    let mut child = shell(
        env,
        "true >/dev/null <>/dev/ptmx && echo READY $$ && sleep 600",
    )
    .spawn();
    let inside = list(&format!("/proc/{}/root", child.wait_ready()));
    for path in before
        .iter()
        .map(String::as_str)
        .chain(["/dev/kfd", "/dev/dri", "/sys/class/kfd"])
    {
        assert!(inside.iter().any(|seen| seen == path), "{path} is missing");
    }
    assert_eq!(list(""), before);
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains(" gpu-sim ")
    );
}

/// The live processes in a mount namespace. When the last has gone, so have its mounts.
fn residents(namespace: &Path) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let threads = |pid: &u32| {
        fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten()
    };
    let is_inside = |thread: fs::DirEntry| {
        fs::read_link(thread.path().join("ns/mnt")).is_ok_and(|own| own == namespace)
    };
    pids.filter(|pid| threads(pid).any(is_inside)).collect()
}

/// Waits for the READY line, calls `end`, and waits until all of the simulator's processes have gone.
pub fn nothing_outlives(env: &TestEnv, mut child: Child, end: impl FnOnce(&Child)) {
    let pid = child.wait_ready();
    let link = format!("/proc/{pid}/ns/mnt");
    // Held open, so that no new namespace can take its number.
    let _held = fs::File::open(&link).unwrap();
    let namespace = fs::read_link(&link).unwrap();
    assert!(
        [pid, child.pid()]
            .iter()
            .all(|pid| residents(&namespace).contains(pid))
    );
    end(&child);
    child.wait();
    let timer = env.on_host("sleep").arg("60").spawn();
    timer.wait_until("the end of all its processes", || {
        residents(&namespace).is_empty()
    });
}

fn strays_end_with_the_command(env: &TestEnv) {
    let child = shell(
        env,
        "(setsid sleep 600 &); echo READY $$; until [ -e done ]; do sleep 0.01; done",
    )
    .spawn();
    nothing_outlives(env, child, |_| fs::write(env.path("done"), "").unwrap());
}

/// The program is no child of the command, and is in a session of its own.
const DETACHED: &str = r#"(setsid "$0" &); sleep 600"#;

fn sigkill_leaves_nothing_behind(env: &TestEnv) {
    for kill in [Child::signal, Child::signal_group] {
        let child = shell(env, DETACHED).arg(env.app("spin_kernel")).spawn();
        nothing_outlives(env, child, |child| kill(child, Signal::SIGKILL));
    }
}

/// Runs gpu-sim itself without privilege, in a namespace whose /dev/fuse is open to all, as most systems have it.
/// `app` is there as `./app`.
pub fn as_ordinary_user<'a>(env: &'a TestEnv, app: &str) -> Command<'a> {
    let script = format!(
        r#"set -e; chmod 755 .; mkdir -p home; mount -t tmpfs home home; cd home
           mknod -m 666 fuse c 10 229; mount --bind fuse /dev/fuse; cp "$0" gpu-sim; cp "$1" app; shift
           exec setpriv --reuid={0} --regid={0} --clear-groups --pdeathsig=keep ./gpu-sim "$@""#,
        Command::NOBODY
    );
    env.on_host("unshare")
        .args(["--mount", "sh", "-c", &script])
        .arg(env.gpu_sim())
        .arg(env.app(app))
}

fn an_ordinary_user_can_run_it(env: &TestEnv) {
    let script = "id -u; ./app copies events concurrency peers";
    let run = as_ordinary_user(env, "sim_features")
        .args(["--gpus", "2", "--", "sh", "-c", script])
        .run()
        .success();
    assert_eq!(
        run.stdout,
        format!("{}\ncopies\nevents\nconcurrency\npeers\n", Command::NOBODY)
    );
}

fn an_ordinary_users_sigkill_leaves_nothing_behind(env: &TestEnv) {
    for kill in [Child::signal, Child::signal_group] {
        let child = as_ordinary_user(env, "spin_kernel")
            .args(["--", "sh", "-c", DETACHED, "./app"])
            .spawn();
        nothing_outlives(env, child, |child| kill(child, Signal::SIGKILL));
    }
}

fn the_command_can_become_another_user(env: &TestEnv) {
    assert_eq!(
        env.on_device(env.app("inplace_update"))
            .unprivileged()
            .run()
            .success()
            .stdout,
        "OK\n"
    );
}
