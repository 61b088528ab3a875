//! A kernel that is not replayed gets its counters over its launches, and the user is told so.

use gpu_trace_e2e::{Finished, Release, Suite, TestEnv};
use serde_json::Value;

use crate::record::{FILE, record, recording, report};

/// `FEW` and `PAIR` each fit the two registers of GRBM, but not in one pass. `MANY` fits none.
const DEFINITIONS: &str = "
rocprofiler-sdk:
  counters-schema-version: 1
  counters:
    - {name: A, description: a, definitions: [{architectures: [gfx90a], block: GRBM, event: 0}]}
    - {name: B, description: b, definitions: [{architectures: [gfx90a], block: GRBM, event: 2}]}
    - {name: C, description: c, definitions: [{architectures: [gfx90a], block: GRBM, event: 3}]}
    - {name: D, description: d, definitions: [{architectures: [gfx90a], block: GRBM, event: 4}]}
    - {name: FEW, description: few, definitions: [{architectures: [gfx90a], expression: A+C}]}
    - {name: PAIR, description: pair, definitions: [{architectures: [gfx90a], expression: A-B}]}
    - {name: MANY, description: many, definitions: [{architectures: [gfx90a], expression: A+B+C}]}
";

pub fn add(suite: &mut Suite) {
    suite
        .add(the_report_says_which_kernels_rotated)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_metric_comes_from_one_launch_or_none)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(a_launch_gets_the_group_of_the_job_that_wants_it)
        .on([Release::Rocm7])
        .simulator_only();
    suite
        .add(too_few_launches_are_told)
        .on([Release::Rocm7])
        .simulator_only();
}

/// The scenario has three launches.
fn count(env: &TestEnv, counters: &str, scenario: &str) -> Finished {
    let options = format!("--no-ebpf --kernel-include-regex step {counters}");
    record(env, &options, &format!("replay {scenario}"))
        .sim(["--arch", "gfx90a"])
        .run()
        .success()
}

fn the_report_says_which_kernels_rotated(env: &TestEnv) {
    for (scenario, expected) in [("host", [(1, 1), (2, 2)]), ("plain", [(3, 0), (3, 0)])] {
        let finished = count(env, "--pmc SQ_WAVES --pmc SQ_INSTS_VALU", scenario);
        let json = env
            .on_host(env.gpu_trace())
            .args(["report", "--json", FILE])
            .run()
            .success()
            .stdout;
        let json: Value = serde_json::from_str(&json).unwrap();
        let kernel = json["kernels"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["counters"]["SQ_WAVES"].is_object());
        let launches = ["SQ_WAVES", "SQ_INSTS_VALU"].map(|name| {
            let counter = &kernel.unwrap()["counters"][name];
            (
                counter["dispatches"].as_u64().unwrap(),
                counter["rotated"].as_u64().unwrap(),
            )
        });
        assert_eq!(launches, expected);
        assert_eq!(report(env).contains("(rotated)"), scenario == "host");
        assert_eq!(
            finished.stderr.contains("rotate over its launches"),
            scenario == "host",
            "{}",
            finished.stderr
        );
    }
}

fn a_metric_comes_from_one_launch_or_none(env: &TestEnv) {
    std::fs::write(env.path("extra.yaml"), DEFINITIONS).unwrap();
    let values = |name| -> Vec<f64> {
        recording(env).column(&format!(
            "select value from counters_collection where counter_name = '{name}'"
        ))
    };
    let counters = "-E extra.yaml --pmc FEW PAIR D MANY";
    let replayed = count(env, counters, "plain");
    assert!(
        replayed.stderr.contains("in 2 passes"),
        "{}",
        replayed.stderr
    );
    assert_eq!(
        [
            values("FEW").len(),
            values("PAIR").len(),
            values("MANY").len()
        ],
        [3; 3]
    );
    let expected = [values("FEW")[0], values("PAIR")[0]];

    let rotated = count(env, counters, "exported");
    assert_eq!(
        [values("FEW"), values("PAIR"), values("MANY")],
        [vec![expected[0]], vec![expected[1]], vec![]]
    );
    assert!(
        rotated
            .stderr
            .contains("Counter MANY has no value: its events need several passes"),
        "{}",
        rotated.stderr
    );
}

fn a_launch_gets_the_group_of_the_job_that_wants_it(env: &TestEnv) {
    let jobs = "jobs:
  - {pmc: [SQ_WAVES], kernel_iteration_range: '[3]'}
  - {pmc: [SQ_INSTS_VALU], kernel_iteration_range: '[1-2]'}
";
    std::fs::write(env.path("jobs.yaml"), jobs).unwrap();
    count(env, "-i jobs.yaml", "host");
    let names: Vec<String> =
        recording(env).column("select counter_name from counters_collection order by start");
    assert_eq!(names, ["SQ_INSTS_VALU", "SQ_INSTS_VALU", "SQ_WAVES"]);
}

fn too_few_launches_are_told(env: &TestEnv) {
    let finished = count(
        env,
        "--pmc SQ_WAVES --pmc SQ_INSTS_VALU --kernel-iteration-range 2",
        "host",
    );
    assert!(
        finished
            .stderr
            .contains("step_through has no SQ_INSTS_VALU."),
        "{}",
        finished.stderr
    );
}
