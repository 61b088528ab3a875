//! The driver's evidence is taken for what it is worth, and for the right process.

use std::fs;
use std::path::PathBuf;

use gpu_trace_e2e::{Release, Suite, Test, TestEnv};
use serde_json::json;

use crate::dump_stage::{HungJob, Setting};

const MI300: [&str; 2] = ["--arch", "gfx942"];

pub fn add(suite: &mut Suite) {
    let once = |test: &mut Test| _ = test.on([Release::Rocm7]).needs_root().simulator_only();
    once(suite.add(a_kernel_that_the_count_misses_is_still_running));
    once(suite.add(ranks_that_the_count_misses_still_wait_for_a_peer));
    once(suite.add(a_frozen_queue_is_told_without_a_count));
    once(suite.add(a_hidden_gpu_still_has_its_count));
}

fn start<'a>(bench: &'a TestEnv, sim: &[&str], lines: &[&str]) -> HungJob<'a> {
    HungJob::new(bench, Setting { sim, agent: false }, lines)
}

/// A path in the simulator's namespace.
fn inside(job: &HungJob, path: &str) -> PathBuf {
    format!("/proc/{}/root{path}", job.job.pid()).into()
}

fn wait_for_count(job: &HungJob, pid: u32, count: &str) {
    let file = format!("/sys/class/kfd/kfd/proc/{pid}/stats_4242/cu_occupancy");
    job.job.wait_until("the count", || {
        fs::read_to_string(inside(job, &file)).is_ok_and(|text| text.trim() == count)
    });
}

fn a_kernel_that_the_count_misses_is_still_running(bench: &TestEnv) {
    let job = start(bench, &MI300, &["driver_hang straggler"]).reached("all_reduce", 1);
    wait_for_count(&job, job.pids[0], "0");
    let answer = job.dump(&[]);
    assert_eq!(
        answer.first("kernel_not_finishing")["kernels"][0],
        "all_reduce"
    );
    answer
        .has("/findings/0/alternatives", &["queue_not_fetching"])
        .has("/not_seen", &["occupancy"]);
    job.dump(&["--persistent", "all_reduce"])
        .is_ok(&["running"]);
}

fn ranks_that_the_count_misses_still_wait_for_a_peer(bench: &TestEnv) {
    let ranks = [
        "driver_hang straggler",
        "driver_hang straggler",
        "driver_hang idle",
    ];
    let job = start(bench, &MI300, &ranks).reached("all_reduce", 2);
    for &pid in &job.pids {
        wait_for_count(&job, pid, "0");
    }
    assert_eq!(
        job.dump(&[]).first("peer_absent")["suspect_pids"],
        json!([job.pids[2]])
    );
}

fn a_frozen_queue_is_told_without_a_count(bench: &TestEnv) {
    let sim = [MI300, ["--inject", "freeze=later_step"]].concat();
    let job = start(bench, &sim, &["hsa_hang last_step"]).reached("fault_start", 1);
    let answer = job.dump(&[]);
    assert_eq!(
        answer.first("queue_not_fetching")["kernels"][0],
        "later_step"
    );
    answer.has("/findings/0/alternatives", &["kernel_not_finishing"]);
}

/// The driver refuses to give the `gpu_id` to a reader whose device cgroup lacks the GPU.
fn a_hidden_gpu_still_has_its_count(bench: &TestEnv) {
    let job = start(bench, &[], &["driver_hang straggler"]).reached("all_reduce", 1);
    wait_for_count(&job, job.pids[0], "1");
    let file = inside(&job, "/sys/devices/virtual/kfd/kfd/topology/nodes/1/gpu_id");
    fs::remove_file(&file).unwrap();
    fs::create_dir(&file).unwrap();
    let answer = job.dump(&[]);
    assert_eq!(
        answer.first("kernel_not_finishing")["alternatives"],
        json!([])
    );
    assert_eq!(answer.json["processes"][0]["evicted_ms"], 0);
}
