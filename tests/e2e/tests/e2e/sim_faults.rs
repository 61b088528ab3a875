//! What gpu-sim's injected faults do to a program, and what evidence they leave.

use std::fs;

use gpu_trace_e2e::{Child, Command, Release, Signal, Suite, TestEnv};

use crate::sim::{as_ordinary_user, nothing_outlives};

const GPU_ID: &str = "4242";
const EVERY_EVENT: u64 = u64::MAX;

pub fn add(suite: &mut Suite) {
    suite
        .add(a_timed_fault_delays_the_program_until_it_ends)
        .simulator_only();
    suite.add(hip_survives_every_timed_fault).simulator_only();
    suite
        .add(a_lost_interrupt_leaves_the_waiter_asleep)
        .simulator_only();
    suite
        .add(occupancy_tells_a_stuck_kernel_from_a_frozen_queue)
        .simulator_only();
    suite
        .add(sysfs_follows_queues_and_processes)
        .simulator_only();
    // Only an administrator hears of evictions in other processes.
    suite
        .add(a_short_eviction_is_counted)
        .needs_root()
        .simulator_only();
    suite
        .add(an_endless_eviction_is_logged)
        .needs_root()
        .simulator_only();
    suite
        .add(paging_is_announced)
        .on([Release::Rocm5])
        .needs_root()
        .simulator_only();
    suite
        .add(smi_events_go_only_to_those_entitled)
        .on([Release::Rocm5])
        .simulator_only();
    suite
        .add(a_memory_fault_is_reported_everywhere)
        .simulator_only();
    suite
        .add(a_reset_stops_every_user_of_the_gpu)
        .simulator_only();
    suite.add(a_wave_trap_is_a_queue_error).simulator_only();
    suite
        .add(a_blocked_ioctl_ends_with_the_simulator)
        .simulator_only();
    suite
        .add(an_ordinary_users_blocked_ioctl_ends_too)
        .needs_root()
        .simulator_only();
    suite.add(kernels_can_be_skipped).simulator_only();
}

fn victim<'a>(env: &'a TestEnv, fault: &str) -> Command<'a> {
    env.on_device(env.app("sim_victim"))
        .sim(["--inject", fault])
}

/// Runs a command beside a listener for SMI events, which stays on.
fn with_listener<'a>(env: &'a TestEnv, mask: u64) -> Command<'a> {
    env.on_device(env.app("sim_smi"))
        .args([GPU_ID, &mask.to_string()])
}

/// Waits for `count` SMI lines.
fn smi_lines(child: &Child, count: usize) -> Vec<String> {
    child.wait_for("the SMI events", || {
        let stdout = child.stdout();
        let lines: Vec<_> = stdout
            .lines()
            .filter_map(|line| Some(line.strip_prefix("smi ")?.to_owned()))
            .collect();
        (lines.len() >= count).then_some(lines)
    })
}

fn await_event(child: &Child, kind: &str) -> serde_json::Value {
    child.wait_for(kind, || child.truth().unwrap().events(kind).next().cloned())
}

/// A path in the simulator's namespace.
fn inside(child: &Child, path: &str) -> String {
    format!("/proc/{}/root{path}", child.pid())
}

fn sysfs(child: &Child, pid: u32, file: &str) -> Option<String> {
    fs::read_to_string(inside(
        child,
        &format!("/sys/class/kfd/kfd/proc/{pid}/{file}"),
    ))
    .ok()
}

fn statistic(child: &Child, pid: u32, name: &str) -> Option<u64> {
    sysfs(child, pid, &format!("stats_{GPU_ID}/{name}"))?
        .trim()
        .parse()
        .ok()
}

/// The messages in the kernel log, after the one of start-up.
fn kernel_log(child: &Child) -> Vec<String> {
    let log = fs::read_to_string(inside(child, "/dev/kmsg")).unwrap();
    let records = log
        .lines()
        .filter(|line| !line.starts_with(' '))
        .map(|line| line.split_once(",-;").unwrap());
    records.skip(1).map(|(_, text)| text.to_owned()).collect()
}

fn a_timed_fault_delays_the_program_until_it_ends(env: &TestEnv) {
    for (fault, delayed) in [
        ("freeze", "kernel-signalled"),
        ("stuck-kernel", "kernel-signalled"),
        ("lost-signal", "kernel-signalled"),
        ("lost-interrupt", "kernel-woke"),
        ("evict", "kernel-signalled"),
        ("blocked-ioctl", "allocated"),
        ("stuck-copy=1048576", "copy-signalled"),
        ("lost-copy-signal=1048576", "copy-signalled"),
        ("lost-copy-interrupt=1048576", "copy-woke"),
    ] {
        let run = victim(env, &format!("{fault},for=250ms")).run().success();
        let seen = run
            .stdout
            .lines()
            .find_map(|line| line.strip_prefix(delayed)?.trim().parse::<u64>().ok())
            .unwrap();
        let truth = run.truth.unwrap();
        let [start, end] =
            ["fault_start", "fault_end"].map(|kind| truth.events(kind).next().expect(fault));
        assert!(
            fault.starts_with(start["fault"].as_str().unwrap()) && start["fault"] == end["fault"]
        );
        let [start, end] = [start, end].map(|event| event["time_ns"].as_u64().unwrap());
        assert!(
            start + 250_000_000 <= end && end <= seen,
            "{fault}: from {start} to {end}, {delayed} at {seen}"
        );
    }
}

fn hip_survives_every_timed_fault(env: &TestEnv) {
    let faults = "freeze stuck-kernel lost-signal lost-interrupt evict blocked-ioctl stuck-copy lost-copy-signal";
    let options = faults
        .split(' ')
        .map(|fault| format!("--inject={fault},for=20ms,times=all"));
    let run = env
        .on_device(env.app("sim_features"))
        .args(["copies", "scratch", "events"])
        .sim(options)
        .run();
    let truth = run.success().truth.unwrap();
    assert!(faults.split(' ').all(|fault| {
        truth
            .events("fault_start")
            .any(|event| event["fault"] == fault)
    }));
}

fn a_lost_interrupt_leaves_the_waiter_asleep(env: &TestEnv) {
    for (fault, work) in [
        ("lost-interrupt", "kernel"),
        ("lost-copy-interrupt=1048576", "copy"),
    ] {
        let mut child = victim(env, fault).spawn();
        let pid = child.wait_ready();
        child.wait_for_output(&format!("{work}-signalled"));
        // The thread that says so can be ahead of the one that waits.
        child.wait_until("its wait in the driver", || {
            let call = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
            call.starts_with("16 ") && call.split(' ').nth(2).unwrap().ends_with("4b0c")
        });
        assert!(!child.stdout().contains(&format!("{work}-woke")), "{child}");
    }
}

fn occupancy_tells_a_stuck_kernel_from_a_frozen_queue(env: &TestEnv) {
    // The kernel has 64 waves, which take two compute units.
    let script =
        r#""$0" & echo READY $!; until [ -e go ]; do sleep 0.01; done; "$0" & echo READY $!; wait"#;
    let faults = [
        "--inject",
        "freeze,skip=2",
        "--inject",
        "stuck-kernel,skip=3",
    ];
    let mut child = env
        .on_device("sh")
        .args(["-c", script])
        .arg(env.app("inplace_update"))
        .sim(faults)
        .spawn();
    let frozen = child.wait_ready();
    await_event(&child, "fault_start");
    fs::write(env.path("go"), "").unwrap();
    let stuck = child.wait_ready();
    child.wait_until("the occupancy", || {
        statistic(&child, stuck, "cu_occupancy") == Some(2)
    });
    assert_eq!(statistic(&child, frozen, "cu_occupancy"), Some(0));

    let truth = child.truth().unwrap();
    let pids = |list: &[gpu_trace_e2e::Dispatch]| -> Vec<_> {
        list.iter()
            .filter(|dispatch| dispatch.is("inplace_add_one"))
            .map(|dispatch| dispatch.pid)
            .collect()
    };
    assert_eq!(
        (pids(&truth.started), pids(&truth.finished)),
        (vec![frozen, frozen, stuck], vec![frozen, frozen])
    );
}

fn sysfs_follows_queues_and_processes(env: &TestEnv) {
    let command = with_listener(env, 0).arg(env.app("sim_victim"));
    let mut child = command.sim(["--inject", "stuck-copy=1048576"]).spawn();
    let pid = child.wait_ready();
    await_event(&child, "fault_start");
    let truth = child.truth().unwrap();
    for queue in truth.events("queue_create") {
        let files = ["gpuid", "size", "type"].map(|name| {
            sysfs(
                &child,
                pid,
                &format!("queues/{}/{name}", queue["kfd_queue"]),
            )
        });
        let kind = if queue["kind"] == "compute" { "0" } else { "1" };
        assert_eq!(
            files.map(Option::unwrap),
            [GPU_ID, &queue["ring_bytes"].to_string(), kind]
        );
    }
    assert!(
        truth
            .events("queue_create")
            .any(|queue| queue["kind"] == "sdma")
    );
    kill(env, pid);
    let folder = inside(&child, &format!("/sys/class/kfd/kfd/proc/{pid}"));
    child.wait_until("the end of its folder", || !fs::exists(&folder).unwrap());
}

fn kill(env: &TestEnv, pid: u32) {
    env.on_host("sh")
        .args(["-c", &format!("kill -KILL {pid}")])
        .run()
        .success();
}

fn a_short_eviction_is_counted(env: &TestEnv) {
    let faults = [
        "--inject",
        "evict,for=100ms",
        "--inject",
        "stuck-copy=1048576",
    ];
    let mut child = with_listener(env, EVERY_EVENT)
        .arg(env.app("sim_victim"))
        .sim(faults)
        .spawn();
    let pid = child.wait_ready();
    let lines = smi_lines(&child, 2);
    let [from, to] = [0, 1].map(|line| {
        lines[line]
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    });
    assert_eq!(
        lines,
        [
            format!("9 {from} -{pid} 1092 1"),
            format!("a {to} -{pid} 1092 0")
        ]
    );
    child.wait_until("the count", || {
        statistic(&child, pid, "evicted_ms") == Some((to - from) / 1_000_000)
    });
    assert_eq!(kernel_log(&child), [""; 0]);
}

fn an_endless_eviction_is_logged(env: &TestEnv) {
    let mut child = with_listener(env, EVERY_EVENT)
        .arg(env.app("sim_victim"))
        .sim(["--inject", "evict"])
        .spawn();
    let pid = child.wait_ready();
    assert!(
        matches!(&smi_lines(&child, 1)[..], [line] if line.ends_with(&format!(" -{pid} 1092 0")))
    );
    let log = kernel_log(&child);
    assert!(
        matches!(&log[..], [line] if line.starts_with("amdgpu: Freeing queue vital buffer 0x")),
        "{log:?}"
    );
    assert_eq!(statistic(&child, pid, "evicted_ms"), Some(0));
    assert!(
        !child
            .truth()
            .unwrap()
            .started
            .iter()
            .any(|dispatch| dispatch.is("count"))
    );
}

fn paging_is_announced(env: &TestEnv) {
    let faults = ["migrate", "page-fault", "unmap", "stuck-copy=1048576"]
        .map(|fault| ["--inject", fault])
        .concat();
    let mut child = with_listener(env, EVERY_EVENT)
        .arg(env.app("sim_victim"))
        .sim(faults)
        .spawn();
    let range = format!(" -{} @7f0000000", child.wait_ready());
    let lines = smi_lines(&child, 7);
    let untimed = lines
        .iter()
        .map(|line| line[..2].to_owned() + line.split_once(&range).unwrap().1);
    let migration = "7 (1092) W; 5 (200) 0->1092 0:1092 1; 6 (200) 0->1092 1 0; 8 (1092) M";
    assert_eq!(
        Vec::from_iter(untimed).join("; "),
        format!("{migration}; 7 (1092) W; 8 (1092) U; b (200) 1092 0")
    );
}

/// An eviction comes before each reset here, and is for its own process to hear.
fn smi_events_go_only_to_those_entitled(env: &TestEnv) {
    for (mask, unprivileged, first) in [
        (EVERY_EVENT, true, "3"),
        (EVERY_EVENT >> 1, false, "3"),
        (1 << 3, false, "4"),
    ] {
        let command = with_listener(env, mask).arg(env.app("sim_victim"));
        let command = command.sim(["--inject", "evict,for=1ms", "--inject", "gpu-reset"]);
        let child = if unprivileged {
            command.unprivileged()
        } else {
            command
        }
        .spawn();
        assert_eq!(smi_lines(&child, 1)[0], format!("{first} 1 HWS hang"));
    }
}

fn a_memory_fault_is_reported_everywhere(env: &TestEnv) {
    for (app, options, page) in [
        ("sim_victim", "--inject=memory-fault", 0xdead_0000),
        ("sim_features", "--gpus=1", 0x1_2345_6000u64),
    ] {
        let command = with_listener(env, EVERY_EVENT)
            .arg(env.app(app))
            .arg("stray_write")
            .sim([options]);
        let child = command
            .env("HIP_SKIP_ABORT_ON_GPU_ERROR", "0")
            .env("HSA_DISABLE_COREDUMP_ON_EXCEPTION", "1")
            .spawn();
        let fault = await_event(&child, "memory_fault");
        let pid = fault["pid"].as_u64().unwrap();
        assert_eq!(fault["address"], page);
        assert_eq!(smi_lines(&child, 1), [format!("1 {pid:x}:{app}")]);
        let log = kernel_log(&child);
        assert!(
            log[0].starts_with("amdgpu 0000:03:00.0: amdgpu: [gfxhub0] no-retry page fault ("),
            "{log:?}"
        );
        assert!(
            log[1].contains(&format!("for process {app} pid {pid} "))
                && log[2].contains(&format!("{page:#018x}"))
        );
        child.wait_for_output("Memory access fault by GPU node-1");
    }
}

fn a_reset_stops_every_user_of_the_gpu(env: &TestEnv) {
    let script = r#"{ "$0" & } | { read ready; echo "$ready"; until [ -e go ]; do sleep 0.01; done; "$1"; }"#;
    let apps = [
        env.app_for(Release::Rocm5, "spin_kernel"),
        env.app("sim_victim"),
    ];
    let command = with_listener(env, EVERY_EVENT)
        .args(["sh", "-c", script])
        .args(apps);
    let mut child = command.sim(["--inject", "gpu-reset=count"]).spawn();
    // ROCm 5.2.3 takes no notice of a reset, so this one lives on.
    let bystander = child.wait_ready();
    child.wait_until("its kernel", || {
        statistic(&child, bystander, "cu_occupancy") == Some(1)
    });
    fs::write(env.path("go"), "").unwrap();
    assert_eq!(smi_lines(&child, 2), ["3 1 HWS hang", "4 1 HWS hang"]);
    assert_eq!(
        kernel_log(&child).last().unwrap(),
        "amdgpu 0000:03:00.0: amdgpu: GPU reset(1) succeeded!"
    );
    child.wait_until("the end of its kernel", || {
        statistic(&child, bystander, "cu_occupancy") == Some(0)
    });
    if env.release() == Release::Rocm7 {
        child.wait_for_output("GPU Hang");
    }
}

fn a_wave_trap_is_a_queue_error(env: &TestEnv) {
    let run = victim(env, "wave-trap").run();
    assert!(
        run.code != 0 && run.stderr.contains("HSA_STATUS_ERROR_EXCEPTION"),
        "{run}"
    );
    assert_eq!(
        run.truth.unwrap().events("queue_error").next().unwrap()["error"],
        "wave_abort"
    );
}

/// Waits until the program that has said READY is in state D, and returns its pid.
fn await_state_d(child: &Child) -> u32 {
    child.wait_for_output("kernel-woke");
    let pid = child
        .stdout()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    child.wait_until("state D", || {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let status = read("status");
        status.contains("State:\tD")
            && status.contains("TracerPid:\t0\n")
            && read("syscall").contains("4b16 ")
    });
    pid
}

fn a_blocked_ioctl_ends_with_the_simulator(env: &TestEnv) {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        nothing_outlives(env, victim(env, "blocked-ioctl").spawn(), |child| {
            let pid = await_state_d(child);
            assert_eq!(await_event(child, "ioctl_blocked")["tid"], pid);
            kill(env, pid);
            child.wait_until("the end of its other threads", || {
                fs::read_dir(format!("/proc/{pid}/task")).unwrap().count() == 1
            });
            await_state_d(child);
            child.signal(signal);
        });
    }
    let command = env
        .on_device("sh")
        .args(["-c", r#""$0" & until [ -e done ]; do sleep 0.01; done"#]);
    nothing_outlives(
        env,
        command
            .arg(env.app("sim_victim"))
            .sim(["--inject", "blocked-ioctl"])
            .spawn(),
        |child| {
            await_state_d(child);
            fs::write(env.path("done"), "").unwrap();
        },
    );
}

fn an_ordinary_users_blocked_ioctl_ends_too(env: &TestEnv) {
    let child = as_ordinary_user(env, "sim_victim")
        .args(["--inject", "blocked-ioctl", "--", "./app"])
        .spawn();
    nothing_outlives(env, child, |child| {
        await_state_d(child);
        child.signal(Signal::SIGKILL);
    });
}

fn kernels_can_be_skipped(env: &TestEnv) {
    let run = env
        .on_device(env.app("inplace_update"))
        .sim(["--skip-kernels"])
        .run()
        .exits_with(1);
    assert_eq!(run.stdout, "WRONG\n");
    assert_eq!(
        run.truth
            .unwrap()
            .finished
            .iter()
            .filter(|dispatch| dispatch.is("inplace_add_one"))
            .count(),
        5
    );
    env.on_device(env.app("sim_features"))
        .arg("copies")
        .sim(["--skip-kernels"])
        .run()
        .success();
}
