//! What the tests of attaching share with its soak.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::{Child, Command, Recording, TestEnv, Truth};

/// `gpu-trace record`, outside the simulator, with `options` and the output `file`.
pub fn collector<'a>(env: &'a TestEnv, file: &str, options: &str) -> Command<'a> {
    env.on_host(env.gpu_trace())
        .args(["record", "--stall", "1h", "-o", file])
        .args(options.split_whitespace())
}

/// Waits until a growing recording has something in `from_where`.
#[track_caller]
pub fn wait_for_rows(env: &TestEnv, collector: &Child, file: &str, from_where: &str) {
    collector.wait_for_output("Ctrl-C ends it");
    let recording = Recording::open(env.path(file));
    collector.wait_until(from_where, || recording.count(from_where) > 0);
}

/// Fails unless the process goes on launching, with no thread stopped or traced.
#[track_caller]
pub fn assert_free(program: &Child, pid: u32) {
    let statuses = || {
        let threads = fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten();
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok())
    };
    let is_free = |status: String| {
        status.contains("TracerPid:\t0\n") && !status.to_lowercase().contains("state:\tt")
    };
    program.wait_until("its threads' release", || statuses().all(is_free));
    // The lines of some thirty kernels.
    const FURTHER_BYTES: u64 = 16 << 10;
    if let Some(before) = program.truth_bytes() {
        program.wait_until("further kernels", || {
            program.truth_bytes() > Some(before + FURTHER_BYTES)
        });
    }
}

/// Every kernel is right, and none of a queue's is missing between its first and its last.
#[track_caller]
pub fn assert_unbroken(recording: &Recording, truth: &Truth) {
    recording.assert_kernels_within(truth);
    let mut recorded: BTreeMap<_, BTreeSet<u64>> = BTreeMap::new();
    for kernel in recording.kernels() {
        recorded
            .entry((kernel.pid, kernel.queue))
            .or_default()
            .insert(kernel.index);
    }
    for ran in truth.finished.iter().filter(|ran| ran.kernel.is_some()) {
        let Some(indices) = recorded.get(&(ran.pid, ran.queue)) else {
            continue;
        };
        let is_between = indices.first() < Some(&ran.index) && Some(&ran.index) < indices.last();
        assert!(
            !is_between || indices.contains(&ran.index),
            "missing from the middle of the recording: {ran:?}"
        );
    }
}
