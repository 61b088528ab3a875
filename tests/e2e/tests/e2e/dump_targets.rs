//! `gpu-trace dump` finds its target, and copes with one that it may not or cannot read.

use std::fs;

use gpu_trace_e2e::dump_stage::{Answer, CHAIN, COLD, HungJob, gpu_trace, settle};
use gpu_trace_e2e::{Cgroup, Release, Suite, TestEnv};
use serde_json::json;

pub fn add(suite: &mut Suite) {
    suite
        .add(a_container_is_found_by_its_id_and_shows_both_pids)
        .on([Release::Rocm7])
        .needs_root();
    suite
        .add(the_whole_node_is_the_default)
        .on([Release::Rocm7])
        .alone()
        .may_wedge();
    suite
        .add(no_pause_stops_no_thread)
        .on([Release::Rocm7])
        .may_wedge();
    suite
        .add(another_users_process_is_unreadable)
        .on([Release::Rocm7])
        .needs_root();
    suite
        .add(a_read_that_blocks_for_ever_ends_at_the_deadline)
        .on([Release::Rocm7])
        .needs_root();
}

fn a_container_is_found_by_its_id_and_shows_both_pids(env: &TestEnv) {
    let cgroup = Cgroup::of_container();
    let id = &cgroup.id;
    let enter = format!(
        "echo $$ >{}/cgroup.procs; exec \"$@\"",
        cgroup.folder.display()
    );
    let command = env.on_device("sh").args([
        "-c",
        &enter,
        "sh",
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
    ]);
    let mut job = command.arg(env.app("hip_hang")).arg("lock_cycle").spawn();
    assert_eq!(job.wait_ready(), 1);
    for pid in cgroup.pids() {
        settle(&job, pid);
    }

    let dump =
        |target: &[&str]| Answer::of(gpu_trace(env, &["dump", "--window", "1s"]).args(target));
    let answer = dump(&["--container", &id[..12]]);
    let pid = &answer.first("host_deadlock")["pids"][0];
    answer.has(
        CHAIN,
        &[&format!("pid {pid} (1 inside)  container {}", &id[..12])],
    );

    fs::write(cgroup.folder.join("cgroup.freeze"), "1").unwrap();
    job.wait_until("the freeze", || {
        fs::read_to_string(cgroup.folder.join("cgroup.events"))
            .unwrap()
            .contains("frozen 1")
    });
    dump(&["--cgroup", cgroup.folder.to_str().unwrap()])
        .is_ok(&["stopped"])
        .has("/notes", &["freezer"]);
}

fn the_whole_node_is_the_default(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["hsa_hang last_is_gate"]).reached("gate", 1);
    // The node may have others' processes, which are not to be paused.
    let answer = Answer::of(gpu_trace(env, &["dump", "--window", "300ms", "--no-pause"]));
    assert_eq!(answer.process(stage.pids[0])["state"], "stuck");
}

fn no_pause_stops_no_thread(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["hip_hang gate"]).reached("gate", 1);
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
    let unsampled = env
        .on_host(env.app("busy_calls"))
        .arg("unsampled")
        .arg(env.gpu_trace());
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

fn another_users_process_is_unreadable(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["hsa_hang parked_worker"]);
    let pid = stage.pids[0].to_string();
    let answer =
        Answer::of(gpu_trace(env, &["dump", "--window", "10ms", "-p", &pid]).unprivileged());
    assert_eq!(
        (answer.run.code, &answer.json["processes"][0]["state"]),
        (3, &json!("unreadable"))
    );
    answer.has("/notes", &["sudo"]);
}

fn a_read_that_blocks_for_ever_ends_at_the_deadline(env: &TestEnv) {
    let stage = HungJob::new(env, COLD, &["unreadable", "hsa_hang parked_worker"]);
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
