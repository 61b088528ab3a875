//! `gpu-trace dump`: what only looks like a hang, jobs, Python, targets, limits and saved files.

use std::fs;
use std::path::{Path, PathBuf};

use gpu_trace_e2e::{Command, Release, Signal, Suite, TestEnv, skip};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::json;

use crate::dump_stage::{Answer, CHAIN, HungJob, LONG_WINDOW, Setting};

const COLD: Setting = Setting {
    sim: &[],
    agent: false,
};

pub fn add(suite: &mut Suite) {
    let old = [Release::Rocm5];
    let new = [Release::Rocm7];
    suite
        .add(the_page_leads_with_the_answer_and_a_saved_dump_gives_the_same)
        .on(Release::ALL)
        .may_wedge();
    suite
        .add(a_wait_is_followed_through_an_event_to_another_queue)
        .may_wedge();
    suite.add(a_cycle_through_a_join_and_a_rwlock_is_proven);
    suite.add(a_callback_that_only_sleeps_is_suspected).on(new);
    suite.add(a_callback_that_waits_for_the_device_is_blocked);
    suite.add(a_wait_without_interrupts_is_followed);
    suite.add(a_process_without_its_main_thread_is_seen);
    suite.add(a_forked_child_is_stuck_exiting).on(new);
    suite
        .add(a_read_index_past_the_write_index_is_an_over_advance)
        .simulator_only();
    suite.add(a_memory_fault_is_named).on(new).simulator_only();
    suite.add(a_reset_is_named).on(old).simulator_only();
    suite
        .add(an_eviction_in_the_window_is_heard)
        .on(new)
        .simulator_only()
        .needs_root();

    suite
        .add(a_busy_loop_is_running_despite_old_log_lines)
        .on(new)
        .simulator_only();
    suite
        .add(a_persistent_kernel_can_be_exempted)
        .on(new)
        .may_wedge();
    suite
        .add(a_late_rank_raises_no_alarm_until_it_is_stopped_or_dies)
        .on(new)
        .may_wedge();
    suite
        .add(a_stopped_process_is_not_judged)
        .on(new)
        .may_wedge();

    suite.add(python_shows_its_line).may_wedge();
    suite
        .add(a_callback_that_needs_the_gil_is_proven)
        .may_wedge();
    suite.add(mpirun_shows_its_ranks).on(old).may_wedge();
    suite
        .add(forked_ranks_are_known_by_their_shared_memory)
        .on(new)
        .may_wedge();
    suite
        .add(a_rank_that_is_set_late_is_seen)
        .on(new)
        .may_wedge();
    suite
        .add(the_dumps_of_two_nodes_give_one_verdict)
        .on(new)
        .may_wedge();

    suite
        .add(a_container_is_found_by_its_id_and_shows_both_pids)
        .on(new)
        .needs_root();
    suite
        .add(the_whole_node_is_the_default)
        .on(new)
        .alone()
        .may_wedge();
    suite.add(no_pause_stops_no_thread).on(new).may_wedge();
    suite
        .add(another_users_process_is_unreadable)
        .on(new)
        .needs_root();
    suite
        .add(a_read_that_blocks_for_ever_ends_at_the_deadline)
        .on(new)
        .needs_root();
    suite.add(bad_input_is_refused).without_device();
}

fn gpu_trace<'a>(bench: &'a TestEnv, arguments: &[&str]) -> Command<'a> {
    bench.on_host(bench.gpu_trace()).args(arguments)
}

fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

fn wait_for_state(stage: &HungJob, pid: u32, state: &str) {
    let is_reached = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|it| it.contains(state))
    };
    stage.job.wait_until(state, || {
        fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .flatten()
            .all(is_reached)
    });
}

fn the_page_leads_with_the_answer_and_a_saved_dump_gives_the_same(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hip_hang gate"]).reached("gate", 1);
    let page = stage
        .dump_command(&["-o", "saved.json"])
        .run()
        .exits_with(1);
    let headline = format!("NO PROGRESS: pid {}: gate has not finished", stage.pids[0]);
    assert!(
        page.stdout.starts_with(&headline) && page.stdout.lines().count() <= 24,
        "{page}"
    );
    assert!(page.stdout.contains("in hipStreamSynchronize"), "{page}");
    let fresh = stage.dump(&["-o", "second.json"]);

    // The looks have done no harm.
    signal(stage.pids[0], Signal::SIGUSR1);
    stage.job.wait_for_output("OK");
    assert_eq!(
        gpu_trace(bench, &["report", "saved.json"])
            .run()
            .exits_with(1)
            .stdout,
        page.stdout
    );
    assert_eq!(
        Answer::of(gpu_trace(bench, &["report", "second.json"])).json,
        fresh.json
    );
}

fn a_wait_is_followed_through_an_event_to_another_queue(bench: &TestEnv) {
    let answer = HungJob::new(bench, COLD, &["hip_hang event_behind_gate"])
        .reached("gate", 1)
        .dump(&[]);
    assert_eq!(answer.first("kernel_not_finishing")["kernels"][0], "gate");
    answer.has(
        CHAIN,
        &["hipStreamSynchronize", "a barrier on signal", ": gate"],
    );
    assert!(answer.json["findings"][1].is_null(), "{answer}");
}

fn a_cycle_through_a_join_and_a_rwlock_is_proven(bench: &TestEnv) {
    let answer = HungJob::new(bench, COLD, &["hip_hang join_cycle"]).dump(&[]);
    assert_eq!(answer.first("host_deadlock")["certainty"], "proven");
    answer.has(
        CHAIN,
        &["waits for the end of", "read_unoptimized", "waits for lock"],
    );
}

fn a_callback_that_only_sleeps_is_suspected(bench: &TestEnv) {
    let answer = HungJob::new(bench, COLD, &["hip_hang slow_callback"])
        .reached("step", 3)
        .dump(&[]);
    assert_eq!(answer.first("callback_blocked")["certainty"], "suspected");
    answer.has("/findings/0/summary", &["upload_metrics"]);
}

fn a_callback_that_waits_for_the_device_is_blocked(bench: &TestEnv) {
    HungJob::new(bench, COLD, &["hip_hang callback_waits"])
        .reached("step", 3)
        .dump(&[])
        .first("callback_blocked");
}

fn a_wait_without_interrupts_is_followed(bench: &TestEnv) {
    let command = bench
        .on_device(bench.app("callback_lock"))
        .env("HSA_ENABLE_INTERRUPT", "0");
    let answer = HungJob::of(bench, command, 1)
        .reached("before_callback", 1)
        .dump(&[]);
    assert_eq!(answer.first("callback_blocked")["certainty"], "proven");
}

fn a_process_without_its_main_thread_is_seen(bench: &TestEnv) {
    let answer = HungJob::new(bench, COLD, &["hip_hang main_thread_ends"])
        .reached("gate", 1)
        .dump(&[]);
    assert_eq!(answer.first("kernel_not_finishing")["kernels"][0], "gate");
}

fn a_forked_child_is_stuck_exiting(bench: &TestEnv) {
    let answer = HungJob::new(bench, COLD, &["hip_hang fork_and_exit"]).dump(&[]);
    answer.first("stuck_exiting");
    answer.has("/findings/0/summary", &["forked after GPU start-up"]);
}

fn a_read_index_past_the_write_index_is_an_over_advance(bench: &TestEnv) {
    for agent in [false, true] {
        let command = HungJob::command(bench, Setting { sim: &[], agent })
            .arg(bench.app("hsa_hang"))
            .arg("over_advance");
        let command = if agent {
            command
        } else {
            command.expects_violation()
        };
        let answer = HungJob::of(bench, command, 1)
            .reached("step", usize::from(!agent))
            .dump(&[]);
        assert_eq!(answer.first("doorbell_over_advance")["certainty"], "proven");
    }
}

fn with_fault<'a>(bench: &'a TestEnv, fault: &str, line: &str) -> HungJob<'a> {
    HungJob::new(
        bench,
        Setting {
            sim: &["--inject", fault],
            agent: false,
        },
        &[line],
    )
}

fn a_memory_fault_is_named(bench: &TestEnv) {
    let answer = with_fault(bench, "memory-fault=gate", "hip_hang persistent")
        .reached("memory_fault", 1)
        .dump(&[]);
    assert_eq!(answer.first("memory_fault")["certainty"], "proven");
    answer.has(CHAIN, &["page fault"]);
}

fn a_reset_is_named(bench: &TestEnv) {
    let answer = with_fault(bench, "gpu-reset=gate", "hip_hang gate")
        .reached("gpu_reset", 1)
        .dump(&[]);
    assert_eq!(answer.first("gpu_reset")["kernels"][0], "gate");
}

/// Evictions that end are in no log.
fn an_eviction_in_the_window_is_heard(bench: &TestEnv) {
    let stage = with_fault(
        bench,
        "evict=step,skip=2,times=all,for=50ms",
        "hip_hang busy",
    );
    stage
        .dump(&["--window", LONG_WINDOW])
        .is_ok(&["running"])
        .has("/notes", &["evictions seen"]);
}

fn a_busy_loop_is_running_despite_old_log_lines(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hip_hang busy"]);
    let idle = HungJob::new(bench, COLD, &["hsa_hang parked_worker"]);
    for pid in [stage.pids[0], idle.pids[0]] {
        let fault = "amdgpu 0000:03:00.0: amdgpu: [gfxhub0] no-retry page fault (for process a pid";
        let lines = format!(
            "3,1,1,-;{fault} {pid} )\n3,2,{},-;{fault} 1 )\n",
            u64::MAX / 2
        );
        fs::write(format!("/proc/{pid}/root/dev/kmsg"), lines).unwrap();
    }
    stage.dump(&["--window", LONG_WINDOW]).is_ok(&["running"]);
    idle.dump(&[]).is_ok(&["idle"]);
}

fn a_persistent_kernel_can_be_exempted(bench: &TestEnv) {
    let setting = Setting {
        sim: &["--read-index", "launch"],
        agent: false,
    };
    let stage = HungJob::new(bench, setting, &["hip_hang persistent"]).reached("gate", 1);
    assert_eq!(
        stage.dump(&[]).first("kernel_not_finishing")["certainty"],
        "suspected"
    );
    stage
        .dump(&["--persistent", "^ga"])
        .is_ok(&["running"])
        .has("/notes", &["gate is exempt"]);
}

fn a_late_rank_raises_no_alarm_until_it_is_stopped_or_dies(bench: &TestEnv) {
    let stage = HungJob::new(
        bench,
        COLD,
        &[
            "hip_hang all_reduce",
            "hip_hang all_reduce",
            "hip_hang busy",
        ],
    );
    let stage = stage.reached("all_reduce", 2);
    stage
        .dump(&["--window", LONG_WINDOW])
        .is_ok(&["running"; 3])
        .has("/notes", &["ranks 0-1", "for rank 2"]);

    signal(stage.pids[2], Signal::SIGSTOP);
    wait_for_state(&stage, stage.pids[2], "(stopped)");
    let answer = stage.dump(&[]);
    assert_eq!(
        answer.first("peer_absent")["suspect_pids"],
        json!([stage.pids[2]])
    );
    answer.has("/findings/0/summary", &["rank 2 is stopped"]);

    signal(stage.pids[2], Signal::SIGKILL);
    stage.job.wait_until("its end", || {
        !Path::new(&format!("/proc/{}", stage.pids[2])).exists()
    });
    let answer = stage.dump(&[]);
    answer.first("peer_absent");
    answer.has("/findings/0/summary", &["rank 2 cannot be found"]);
}

fn a_stopped_process_is_not_judged(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hsa_hang last_is_gate"]).reached("gate", 1);
    signal(stage.pids[0], Signal::SIGSTOP);
    wait_for_state(&stage, stage.pids[0], "(stopped)");
    stage.dump(&[]).is_ok(&["stopped"]);
    wait_for_state(&stage, stage.pids[0], "(stopped)");
}

/// Each release has a Python that can load it.
fn python<'a>(bench: &'a TestEnv, scenario: &str) -> (HungJob<'a>, String) {
    let release = bench.release();
    let libraries = release.libraries();
    let script = gpu_trace_e2e::places::checkout().join("tests/apps/hangs/hang.py");
    let mut interpreter = PathBuf::from("/usr/bin/python3");
    let mut command = HungJob::command(bench, COLD);
    if release == Release::Rocm7 {
        interpreter = bench.path("python3");
        let loader = libraries.join("ld-linux-x86-64.so.2");
        let patch = bench
            .on_host("patchelf")
            .arg(release.root().join("usr/bin/python3"))
            .arg("--set-interpreter");
        patch
            .arg(loader)
            .arg("--output")
            .arg(&interpreter)
            .run()
            .success();
        let variables = [
            ("PYTHONHOME", release.root().join("usr")),
            ("LD_LIBRARY_PATH", libraries.clone()),
        ];
        command = command.args(variables.map(|(name, path)| format!("{name}={}", path.display())));
    }
    let command = command
        .arg(interpreter)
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
        HungJob::of(bench, command.arg(bench.app("hang_kernels.co")), 1).reached("gate", 1),
        format!("(hang.py:{line})"),
    )
}

fn python_shows_its_line(bench: &TestEnv) {
    let (stage, line) = python(bench, "gate");
    let answer = stage.dump(&[]);
    answer.first("kernel_not_finishing");
    answer.has(CHAIN, &["train_step", &line]).has(
        "/processes/0/threads/0/frames",
        &["hipStreamSynchronize", &line],
    );
}

fn a_callback_that_needs_the_gil_is_proven(bench: &TestEnv) {
    let (stage, line) = python(bench, "callback");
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

fn mpirun_shows_its_ranks(bench: &TestEnv) {
    if gpu_trace_e2e::places::on_path("mpirun.openmpi").is_none() {
        skip("mpirun is not installed; run `cargo xtask setup`");
    }
    // Its daemon listens on loopback only, and starts the ranks itself.
    let local = [
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "--mca",
        "plm",
        "isolated",
        "--oversubscribe",
        "--bind-to",
        "none",
    ];
    let app = bench.app("hip_hang");
    let command = bench
        .on_device("mpirun.openmpi")
        .arg("--allow-run-as-root")
        .args(local)
        .env("TMPDIR", bench.path(""));
    let command = command
        .args(["-n", "2"])
        .arg(&app)
        .args(["all_reduce", ":", "-n", "1"])
        .arg(&app)
        .arg("never_opens_gpu");
    let answer = HungJob::of(bench, command, 3)
        .reached("all_reduce", 2)
        .dump(&[]);
    answer.first("peer_absent");
    answer.has(
        "/findings/0/summary",
        &[
            "ranks 0-1 wait in all_reduce",
            "rank 2",
            "has not opened the GPU",
        ],
    );
    assert_eq!(
        [0, 1].map(|rank| &answer.json["processes"][rank]["rank"]),
        [0, 1]
    );
}

fn forked_ranks_are_known_by_their_shared_memory(bench: &TestEnv) {
    let command = bench.on_device(bench.app("hip_hang")).arg("forked_ranks");
    let answer = HungJob::of(bench, command, 3)
        .reached("all_reduce", 2)
        .dump(&[]);
    let suspect = answer.first("peer_absent")["suspect_pids"][0]
        .as_u64()
        .unwrap();
    assert_eq!(answer.process(suspect as u32)["state"], "idle");
}

fn a_rank_that_is_set_late_is_seen(bench: &TestEnv) {
    let command = bench.on_device(bench.app("hip_hang")).arg("ranks_set_late");
    let answer = HungJob::of(bench, command, 2)
        .reached("all_reduce", 1)
        .dump(&[]);
    answer.has(
        "/findings/0/summary",
        &["rank 0 waits in all_reduce; rank 1 has submitted nothing"],
    );
}

fn the_dumps_of_two_nodes_give_one_verdict(bench: &TestEnv) {
    for (rank, scenario, kernels) in [("0", "all_reduce", 1), ("1", "stale_lock_file", 0)] {
        let command = bench
            .on_device(bench.app("hip_hang"))
            .arg(scenario)
            .env("RANK", rank)
            .env("WORLD_SIZE", "2");
        let alone = HungJob::of(bench, command, 1)
            .reached(scenario, kernels)
            .dump(&["-o", &format!("{rank}.json")]);
        assert_ne!(alone.json["findings"][0]["kind"], "peer_absent");
        alone.has("/not_seen", &["ranks on other nodes"]);
    }
    let answer = Answer::of(gpu_trace(bench, &["report", "0.json", "1.json"]));
    answer.has(
        "/findings/0/summary",
        &["rank 0 waits in all_reduce; rank 1 has submitted nothing"],
    );
}

/// A cgroup below the test's own, which is removed again.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(name: &str) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own
            .lines()
            .find_map(|line| line.strip_prefix("0::"))
            .unwrap_or("/");
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter();
        let root = roots.find(|root| Path::new(root).join("cgroup.controllers").exists());
        let folder = root.map(|root| Path::new(&format!("{root}{own}")).join(name));
        Self(
            folder
                .filter(|folder| fs::create_dir(folder).is_ok())
                .unwrap_or_else(|| skip("cannot make a cgroup")),
        )
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        // It cannot be removed until its processes have gone.
        let _ = (0..1000).find(|_| {
            fs::remove_dir(&self.0)
                .inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(10)))
                .is_ok()
        });
    }
}

fn a_container_is_found_by_its_id_and_shows_both_pids(bench: &TestEnv) {
    let id = format!("{:08x}", std::process::id()).repeat(8);
    let cgroup = Cgroup::new(&format!("docker-{id}.scope"));
    let enter = format!("echo $$ >{}/cgroup.procs; exec \"$@\"", cgroup.0.display());
    let command = bench.on_device("sh").args([
        "-c",
        &enter,
        "sh",
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
    ]);
    let mut job = command.arg(bench.app("hip_hang")).arg("lock_cycle").spawn();
    assert_eq!(job.wait_ready(), 1);

    let dump =
        |target: &[&str]| Answer::of(gpu_trace(bench, &["dump", "--window", "1s"]).args(target));
    let answer = dump(&["--container", &id[..12]]);
    let pid = &answer.first("host_deadlock")["pids"][0];
    answer.has(
        CHAIN,
        &[&format!("pid {pid} (1 inside)  container {}", &id[..12])],
    );

    fs::write(cgroup.0.join("cgroup.freeze"), "1").unwrap();
    job.wait_until("the freeze", || {
        fs::read_to_string(cgroup.0.join("cgroup.events"))
            .unwrap()
            .contains("frozen 1")
    });
    dump(&["--cgroup", cgroup.0.to_str().unwrap()])
        .is_ok(&["stopped"])
        .has("/notes", &["freezer"]);
}

fn the_whole_node_is_the_default(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hsa_hang last_is_gate"]).reached("gate", 1);
    // The node may have others' processes, which are not to be paused.
    let answer = Answer::of(gpu_trace(
        bench,
        &["dump", "--window", "300ms", "--no-pause"],
    ));
    assert_eq!(answer.process(stage.pids[0])["state"], "stuck");
}

fn no_pause_stops_no_thread(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hip_hang gate"]).reached("gate", 1);
    // A thread that spins gives up its CPU only for a stop.
    let stops = || {
        let status = fs::read_to_string(format!("/proc/{}/status", stage.pids[0])).unwrap();
        status
            .lines()
            .find(|line| line.starts_with("voluntary_ctxt_switches"))
            .unwrap()
            .to_owned()
    };
    let before = stops();
    let answer = stage.dump(&["--no-pause"]);
    assert_eq!(stops(), before);
    assert_eq!(answer.first("kernel_not_finishing")["kernels"][0], "gate");
    answer.has("/not_seen", &["running threads"]);
    // Where it may not be sampled, it is stopped.
    let unsampled = bench
        .on_host(bench.app("busy_calls"))
        .arg("unsampled")
        .arg(bench.gpu_trace());
    let answer = Answer::of(unsampled.args([
        "dump",
        "--window",
        "300ms",
        "-p",
        &stage.pids[0].to_string(),
    ]));
    answer.has(CHAIN, &["waits for signal"]);
    assert_ne!(stops(), before);
}

fn another_users_process_is_unreadable(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["hsa_hang parked_worker"]);
    let pid = stage.pids[0].to_string();
    let answer =
        Answer::of(gpu_trace(bench, &["dump", "--window", "10ms", "-p", &pid]).unprivileged());
    assert_eq!(
        (answer.run.code, &answer.json["processes"][0]["state"]),
        (3, &json!("unreadable"))
    );
    answer.has("/notes", &["sudo"]);
}

fn a_read_that_blocks_for_ever_ends_at_the_deadline(bench: &TestEnv) {
    let stage = HungJob::new(bench, COLD, &["unreadable", "hsa_hang parked_worker"]);
    let answer = stage.dump(&["--timeout", "4s"]);
    let [blocked, other] = [0, 1].map(|rank| answer.process(stage.pids[rank]));
    assert_eq!(
        (answer.run.code, &blocked["state"], &other["state"]),
        (3, &json!("unreadable"), &json!("idle"))
    );
    assert!(
        blocked["threads"]
            .as_array()
            .unwrap()
            .iter()
            .all(|thread| thread["kernel_frames"].is_array()),
        "{answer}"
    );
    answer.has("/notes", &["has blocked"]);
}

fn bad_input_is_refused(bench: &TestEnv) {
    let sleeper = bench.on_host("sleep").arg("600").spawn();
    let pid = sleeper.pid().to_string();
    fs::write(bench.path("old.json"), "{\"gpu_trace_dump\": 1, \"proc").unwrap();
    fs::write(bench.path("new.json"), "{\"gpu_trace_dump\": 999}").unwrap();
    for (arguments, complaint) in [
        (&["dump", "-p", "4194305"][..], "no process 4194305"),
        (&["dump", "--container", "no-such-thing"], "no-such-thing"),
        (&["dump", "--window", "2"], "unit"),
        (&["dump", "--persistent", "("], "unclosed"),
        (&["dump", "-p", &pid, "-o", "old.json"], "--force"),
        (
            &["dump", "-p", &pid, "-o", "no/folder.json"],
            "no/folder.json",
        ),
        (&["report", "old.json"], "cut short"),
        (&["report", "new.json"], "newer"),
        (&["report", "new.json", "trace.db"], "one kind"),
    ] {
        let run = gpu_trace(bench, arguments).run().exits_with(2);
        assert!(
            run.stderr.contains(complaint) && run.stdout.is_empty(),
            "{run}"
        );
    }
    let answer = Answer::of(gpu_trace(bench, &["dump", "--window", "10ms", "-p", &pid]));
    assert_eq!(answer.has("/notes", &["GPU driver open"]).run.code, 3);
}
