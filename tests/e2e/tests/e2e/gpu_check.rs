//! `gpu-trace check --gpu`, on devices that keep its assumptions and on some that break one.

use std::fs;

use gpu_trace_e2e::{Command, Release, Suite, TestEnv};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use serde_json::Value;

/// An option of the simulator, and the assumptions that must fail with it.
const BREAKS: [(&str, &[&str]); 3] = [
    (
        "--quirk=erases-packets,other-clock,loses-small-uploads,counts-twice",
        &["consumed_packet", "clock", "replay", "counters"],
    ),
    (
        "--quirk=no-kernel-times,coarse-read-index,no-copy-times",
        &["ticks", "read_index", "timing", "copies", "attach"],
    ),
    ("--inject=memory-fault", &["kernel"]),
];

pub fn add(suite: &mut Suite) {
    suite.add(all_holds).on(Release::ALL);
    suite
        .add(a_user_gets_a_report_without_private_data)
        .on([Release::Rocm7]);
    for (option, failing) in BREAKS {
        let name = format!("fails {}", failing[0]);
        suite
            .add_named(name, move |env| drop(fails(env, &[option], failing)))
            .on([Release::Rocm7])
            .simulator_only();
    }
    for arch in ["gfx1030", "gfx1151", "gfx1201"] {
        suite
            .add_named(format!("radeon {arch}"), move |env| radeon(env, arch))
            .on([Release::Rocm7])
            .simulator_only();
    }
    suite
        .add(a_device_that_runs_ahead_is_not_measured)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_stuck_gpu_gets_no_more_work)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(an_interrupt_leaves_nothing_behind)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(it_says_why_it_can_try_nothing)
        .on([Release::Rocm5])
        .simulator_only();
}

/// ROCm 7.2 needs a newer glibc than the host's, so it gets a gpu-trace that is linked with that, as its programs are.
fn check<'a>(env: &'a TestEnv, options: &str) -> Command<'a> {
    let libraries = env.release().libraries();
    let mut program = env.gpu_trace();
    if env.release().cache_part().is_some() {
        let mut patch = env.on_host("patchelf").arg(&program);
        if env.release() == Release::Rocm7 {
            patch = patch
                .arg("--set-interpreter")
                .arg(libraries.join("ld-linux-x86-64.so.2"));
        }
        program = env.path("gpu-trace");
        let patch = patch.args(["--force-rpath", "--set-rpath"]).arg(&libraries);
        patch.arg("--output").arg(&program).run().success();
    }
    env.on_device(program)
        .args(["check", "--gpu"])
        .args(options.split(' '))
}

/// A busy machine must not use up the time.
const JSON: &str = "--json --timeout=170s";

fn with_status<'a>(report: &'a Value, status: &str) -> Vec<&'a str> {
    let rows = report["gpus"][0]["assumptions"].as_array().unwrap();
    let chosen = rows.iter().filter(|row| row["status"] == status);
    chosen.map(|row| row["name"].as_str().unwrap()).collect()
}

fn all_holds(env: &TestEnv) {
    let is_newest = matches!(env.release(), Release::Rocm7 | Release::Hardware);
    let arch = if is_newest { "gfx950" } else { "gfx90a" };
    let run = check(env, JSON)
        .sim(["--gpus", "2", "--arch", arch])
        .run()
        .success();
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    let mut untried = Vec::new();
    if !geteuid().is_root() {
        untried.push("ebpf");
    }
    if !is_newest {
        untried.push("counters");
    }
    assert_eq!(with_status(&report, "not_tried"), untried, "{run}");

    let manual = fs::read_to_string(xtask::places::checkout().join("docs/hardware.md")).unwrap();
    let holding = with_status(&report, "holds");
    assert_eq!(holding.len() + untried.len(), 16, "{run}");
    for name in holding {
        assert!(
            manual.contains(&format!("`{name}`")),
            "docs/hardware.md lacks {name}"
        );
    }
}

fn a_user_gets_a_report_without_private_data(env: &TestEnv) {
    let run = check(env, JSON)
        .sim(["--arch", "gfx942"])
        .unprivileged()
        .run()
        .success();
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(with_status(&report, "not_tried"), ["ebpf"], "{run}");
    for part in ["gpu_trace", "linux", "runtime"] {
        assert!(report["versions"][part].is_string(), "{run}");
    }
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    for private in ["/", "nobody", &format!("\"{}", host.trim())] {
        assert!(!run.stdout.contains(private), "{private} in {run}");
    }
}

fn fails(env: &TestEnv, options: &[&str], failing: &[&str]) -> Value {
    // As a user, since eBPF would only slow it down.
    let run = check(env, JSON)
        .sim(options)
        .unprivileged()
        .expects_violation()
        .run()
        .exits_with(1);
    let report = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(with_status(&report, "fails"), failing, "{run}");
    assert!(!run.stdout.contains('/'), "{run}");
    report
}

/// Its kernels are skipped, so they add and count nothing. The rest works.
fn radeon(env: &TestEnv, arch: &str) {
    let report = fails(
        env,
        &["--skip-kernels", "--arch", arch],
        &["kernel", "counters"],
    );
    assert_eq!(report["gpus"][0]["name"], arch);
    assert_eq!(with_status(&report, "not_tried"), ["ebpf", "replay"]);
}

/// Whether the agent gets to a packet before such a device is a race, so more may fail.
fn a_device_that_runs_ahead_is_not_measured(env: &TestEnv) {
    let command = check(env, JSON).sim(["--quirk=runs-ahead"]).unprivileged();
    let run = command.expects_violation().run().exits_with(1);
    let report = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(with_status(&report, "fails")[0], "doorbell", "{run}");
    assert!(
        with_status(&report, "not_tried").ends_with(&["replay", "counters"]),
        "{run}"
    );
}

fn a_stuck_gpu_gets_no_more_work(env: &TestEnv) {
    let run = check(env, "--timeout=15s")
        .sim(["--inject", "stuck-kernel"])
        .run()
        .exits_with(1);
    for part in [
        "FAILED: 1 of 1",
        "NO   kernel",
        "a kernel did not end in time",
        "so it was given no more",
    ] {
        assert!(run.stdout.contains(part), "{part} in {run}");
    }
    assert_eq!(run.truth.unwrap().events("fault_start").count(), 1);
}

fn an_interrupt_leaves_nothing_behind(env: &TestEnv) {
    let scratch = env.path("tmp");
    fs::create_dir(&scratch).unwrap();
    let child = check(env, JSON)
        .env("TMPDIR", &scratch)
        .sim(["--inject", "stuck-kernel"])
        .spawn();
    let workload = child.wait_for("the kernel", || {
        child.truth()?.events("fault_start").next()?["pid"].as_i64()
    });
    let status = fs::read_to_string(format!("/proc/{workload}/status")).unwrap();
    let parent = status
        .lines()
        .find_map(|line| line.strip_prefix("PPid:\t"))
        .unwrap();
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(parent.parse().unwrap()),
        Signal::SIGINT,
    )
    .unwrap();
    let run = child.wait().exits_with(2);
    assert!(run.stderr.contains("the check was interrupted"), "{run}");
    assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
}

fn it_says_why_it_can_try_nothing(env: &TestEnv) {
    fs::create_dir_all(env.path("rocm/lib")).unwrap();
    fs::write(env.path("rocm/lib/libhsa-runtime64.so.1"), "").unwrap();
    let patient = || check(env, "--timeout=170s");
    for (command, words) in [
        (
            env.on_host(env.gpu_trace()).args(["check", "--gpu"]),
            "lists no AMD GPU",
        ),
        (
            patient().env("HSA_OVERRIDE_GFX_VERSION", "9.0.6"),
            "gfx906 was not tried: gpu-trace has no kernel",
        ),
        (
            patient().env("ROCR_VISIBLE_DEVICES", "-1"),
            "the runtime sees no GPU",
        ),
        (
            patient().env("ROCM_PATH", "rocm"),
            "the HSA runtime cannot be loaded",
        ),
        (check(env, "--timeout=1ns"), "the time ran out"),
    ] {
        let run = command.run().exits_with(3);
        assert!(
            run.stdout.starts_with("UNKNOWN") && run.stdout.contains(words),
            "{run}"
        );
    }
}
