//! Replay never changes a result, whatever the CPU does with the same memory. Each program checks its own.

use gpu_trace_e2e::{Recording, Release, Suite, TestEnv, Truth};

use crate::record::{record, recording};
use crate::replay::{assert_remarks_on, steps};

/// They take two passes, so a replay has three.
const COUNTERS: [&str; 4] = ["SQ_WAVES", "FETCH_SIZE", "WRITE_SIZE", "L2CacheHit"];
const PASSES: usize = 3;
const LAUNCHES: usize = 4;

pub fn add(suite: &mut Suite) {
    let mut add = |name: &str, body: Box<dyn Fn(&TestEnv) + Send + Sync>| {
        suite
            .add_named(name, move |env| body(env))
            .on([Release::Rocm7])
            .simulator_only();
    };
    let mailboxes = [
        "argument", "from-one", "offset", "memory", "packed", "variable", "constant",
    ];
    let mailboxes = mailboxes.map(|way| format!("mailbox {way}"));
    for scenario in mailboxes
        .into_iter()
        .chain(["registered".into(), "signal".into()])
    {
        let name = format!("{scenario} runs once");
        add(
            &name,
            Box::new(move |env| is_rotated(env, &scenario, "it can reach host memory or a signal")),
        );
    }
    for (scenario, reason) in [
        ("masked-host", "changed during its pass"),
        ("masked-device", "do not explain"),
    ] {
        add(
            &format!("{scenario} runs once"),
            Box::new(move |env| is_rotated(env, scenario, reason)),
        );
    }
    for scenario in ["asserting", "timed"] {
        add(
            &format!("{scenario} is replayed"),
            Box::new(move |env| is_replayed(env, "", scenario)),
        );
    }
    add(
        "racing threads are not taken for the cpu",
        Box::new(racing_threads_are_not_taken_for_the_cpu),
    );
    add(
        "outcomes are never mixed",
        Box::new(|env| _ = run(env, "", "picking")),
    );
    add(
        "a network library stops replay",
        Box::new(a_network_library_stops_replay),
    );
    for scenario in [
        "stores-elsewhere",
        "stores-beside",
        "counting",
        "telling",
        "consumed",
        "stores-amid-time",
    ] {
        let test = suite.add_named(format!("{scenario} loses nothing"), move |env| {
            no_store_is_lost(env, scenario)
        });
        test.on([Release::Rocm7]).may_wedge();
    }
}

fn run(env: &TestEnv, options: &str, scenario: &str) -> (Recording, Option<Truth>) {
    let options = format!(
        "--no-ebpf {options} --kernel-include-regex step --pmc {}",
        COUNTERS.join(" ")
    );
    let mut command = record(env, &options, &format!("shared_with_cpu {scenario}"));
    if scenario.starts_with("mailbox") {
        command = command.with_host_atomics();
    }
    let finished = command.run().success();
    assert!(
        !finished.stderr.contains("allocation map"),
        "{}",
        finished.stderr
    );
    let recording = recording(env);
    recording.assert_sound();
    assert_eq!(
        recording.count("counters_collection where counter_name = 'SQ_WAVES' and value != 1"),
        0
    );
    (recording, finished.truth)
}

/// How many launches have each counter.
fn launches_with_each(recording: &Recording) -> [usize; 4] {
    COUNTERS.map(|name| {
        recording.count(&format!(
            "counters_collection where counter_name = '{name}'"
        ))
    })
}

fn is_rotated(env: &TestEnv, scenario: &str, reason: &str) {
    let (recording, truth) = run(env, "", scenario);
    assert_eq!(steps(&truth.unwrap()).len(), LAUNCHES);
    assert_eq!(launches_with_each(&recording), [LAUNCHES / 2; 4]);
    assert_remarks_on(&recording, reason);
}

fn is_replayed(env: &TestEnv, options: &str, scenario: &str) {
    let (recording, truth) = run(env, options, scenario);
    assert_eq!(
        steps(&truth.unwrap()).len(),
        LAUNCHES * PASSES,
        "{:?}",
        recording.remarks()
    );
    assert_eq!(launches_with_each(&recording), [LAUNCHES; 4]);
}

fn no_store_is_lost(env: &TestEnv, scenario: &str) {
    let (recording, _) = run(env, "--replay-patience 1s", scenario);
    assert!(
        launches_with_each(&recording)
            .iter()
            .all(|&launches| launches > 0)
    );
}

fn racing_threads_are_not_taken_for_the_cpu(env: &TestEnv) {
    let (recording, _) = run(env, "", "racing");
    assert_remarks_on(&recording, "did not have the same effect");
    assert!(
        launches_with_each(&recording)
            .iter()
            .all(|&launches| launches > 1)
    );
}

fn a_network_library_stops_replay(env: &TestEnv) {
    let library = env.path("libfabric.so.1");
    std::fs::copy(env.app("libfailing_flush.so"), &library).unwrap();
    let scenario = format!("loading {}", library.display());
    is_rotated(env, &scenario, "has a network library");
    is_replayed(env, "--replay-assume-no-rdma", &scenario);
}
