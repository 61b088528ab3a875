//! Faults while counters or samples are being taken, whose rows are large and whose agents wait for the collector.

use std::fs;

use gpu_trace_e2e::samples::{FILE, sample};
use gpu_trace_e2e::{Recording, Release, Signal, Suite, TestEnv};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::attach::touch;

pub fn add(suite: &mut Suite) {
    suite
        .add(max_size_holds_for_samples_and_counters)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_full_disk_loses_samples_one_by_one)
        .on([Release::Rocm7])
        .needs_root()
        .simulator_only();
    suite
        .add(a_stopped_collector_is_waited_for_once)
        .on([Release::Rocm7])
        .simulator_only();
}

const OFTEN: &str = "--pc-sampling-method host_trap --pc-sampling-interval 64";

fn max_size_holds_for_samples_and_counters(env: &TestEnv) {
    let counters = "--pmc SQ_WAVES TCC_HIT TCC_MISS --replay-passes 20 --pc-sampling-passes none";
    for (options, program) in [
        (OFTEN, "sampled hot=200000"),
        (counters, "sampled mixed=10"),
    ] {
        let options = format!("--force --max-size 1MB {options}");
        let run = sample(env, &options, program)
            .sim(["--arch", "gfx942"])
            .run()
            .success();
        assert_eq!(
            run.stderr.matches("has ended at its --max-size").count(),
            1,
            "{run}"
        );
        assert!(
            fs::metadata(env.path(FILE)).unwrap().len() <= 1_000_000,
            "{run}"
        );
    }
    let refused = sample(env, "--max-size 100kB", "true").run().exits_with(2);
    assert!(refused.stderr.contains("at least 1MB"), "{refused}");
}

fn a_full_disk_loses_samples_one_by_one(env: &TestEnv) {
    let script = format!(
        r#"mkdir disk; mount -t tmpfs -o size=1400k tmpfs disk; POOR_HOST=no-statvfs LD_PRELOAD="$2" \
        "$0" record --no-ebpf --experimental {OFTEN} -o disk/{FILE} -- "$1" hot=200000; cp disk/* ."#
    );
    let shell = env
        .on_device("sh")
        .args(["-c", &script])
        .arg(env.gpu_trace())
        .arg(env.app("sampled"));
    let run = shell
        .arg(env.app_for(Release::Rocm5, "libpoor_host.so"))
        .run()
        .success();
    let recording = Recording::open(env.path(FILE));
    let has_samples = recording.count("sqlite_schema where name = 'pc_samples'") > 0;
    let kept = if has_samples {
        recording.count("pc_samples") as u64
    } else {
        0
    };
    let lost: u64 = recording.metadata("gpu_trace_lost").parse().unwrap();
    let taken: u64 = run
        .truth
        .as_ref()
        .unwrap()
        .finished
        .iter()
        .map(|it| it.samples)
        .sum();
    assert!(
        kept < taken && (taken..taken + 100).contains(&(kept + lost)),
        "{kept} {lost} {taken} {run}"
    );
}

/// One of the two ranks lacks the lease. With a wait for each of its 1,000 kernels, it would miss the deadline.
fn a_stopped_collector_is_waited_for_once(env: &TestEnv) {
    let script = r#""$0" record --no-ebpf --pmc SQ_WAVES --replay-patience 1s -- sh -c '"$0" end & "$0" end' "$1" &
        echo $! >collector; wait"#;
    let shell = env
        .on_device("sh")
        .args(["-c", script])
        .arg(env.gpu_trace())
        .arg(env.app("attach_target"));
    let shell = shell.spawn();
    shell.wait_until("both ranks", || {
        shell.stdout().matches("READY").count() == 2
    });
    let collector = fs::read_to_string(env.path("collector"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    kill(Pid::from_raw(collector), Signal::SIGSTOP).unwrap();
    touch(env, "go");
    shell.wait_until("their kernels", || {
        shell.stdout().matches("LAUNCHED").count() == 2
    });
}
