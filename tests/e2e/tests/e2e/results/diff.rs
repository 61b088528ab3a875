//! `diff` fails on a change, and not on noise.

use gpu_trace_e2e::{Suite, TestEnv};
use serde_json::json;

use super::{Foreign, assert_fails, json, run};

pub fn add(suite: &mut Suite) {
    suite.add(a_change_is_told_from_noise).without_device();
    suite.add(a_run_can_have_several_files).without_device();
    suite.add(an_empty_trace_never_passes).without_device();
}

/// Each kernel has an id, a number of calls, and the duration of call `n` in SQL.
fn recording(env: &TestEnv, file: &str, kernels: &[(u32, u32, &str)]) {
    let insert = |(kernel, calls, duration): &(u32, u32, &str)| {
        format!(
            "; WITH RECURSIVE calls (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM calls LIMIT {calls})
             INSERT INTO rocpd_kernel_dispatch{{set}} (kernel_id, start, end) SELECT {kernel}, 0, {duration} FROM calls"
        )
    };
    let inserts: String = kernels.iter().map(insert).collect();
    Foreign::new(env, file, "alpha", 0).edit(&format!(
        "DELETE FROM rocpd_kernel_dispatch{{set}}{inserts}"
    ));
}

fn a_change_is_told_from_noise(env: &TestEnv) {
    recording(
        env,
        "a.db",
        &[
            (1, 200, "100000 + n * 37 % 100 * 100"),
            (2, 8, "1000 + n * 1000"),
            (3, 1, "1000"),
        ],
    );
    let cases = [
        (
            "slower",
            (1, 200, "110500 + n * 37 % 100 * 100"),
            "slower",
            1,
        ),
        (
            "under_the_limit",
            (1, 200, "103000 + n * 37 % 100 * 100"),
            "slower",
            0,
        ),
        (
            "faster",
            (1, 200, "50000 + n * 37 % 100 * 100"),
            "faster",
            0,
        ),
        (
            "more_calls",
            (1, 400, "100000 + n * 37 % 100 * 100"),
            "same",
            0,
        ),
        (
            "one_stall",
            (1, 200, "iif(n, 100000 + n * 37 % 100 * 100, 90000000)"),
            "same",
            0,
        ),
        (
            "slower_behind_a_stall",
            (1, 20, "iif(n, 120000 + n * 37 % 100 * 100, 90000000)"),
            "slower",
            1,
        ),
        (
            "a_slow_fifth",
            (1, 200, "iif(n % 5, 100000 + n * 37 % 100 * 100, 400000)"),
            "slower",
            1,
        ),
        (
            "a_slow_tail",
            (
                1,
                5000,
                "iif(n % 25, 100000 + n * 37 % 100 * 100, 100000000)",
            ),
            "slower",
            1,
        ),
        ("noisy", (2, 8, "1900 + n * 1000"), "same", 0),
        ("once", (3, 1, "1500"), "same", 0),
        ("once_and_slight", (3, 1, "5000"), "slower", 0),
    ];
    for (name, kernel, verdict, status) in cases {
        recording(env, name, &[kernel]);
        let result =
            json(&run(env, &format!("diff a.db {name} --fail-above 5% --json")).exits_with(status));
        let kernels = result["kernels"].as_array().unwrap();
        let compared = kernels
            .iter()
            .find(|kernel| kernel["verdict"] != "gone")
            .unwrap();
        assert_eq!(
            json!([compared["verdict"], result["failed"], kernels.len()]),
            json!([verdict, status == 1, 3]),
            "{name}"
        );
    }
    let failed = run(env, "diff a.db slower --fail-above 5%").exits_with(1);
    assert!(
        failed
            .stdout
            .starts_with("FAIL: gemm is 10.0% slower; the limit is 5%.\n"),
        "{failed}"
    );
    let stalled = run(env, "diff a.db one_stall --fail-above 5%").success();
    assert!(
        stalled
            .stdout
            .contains("the noise, but the total GPU time has grown by 42"),
        "{stalled}"
    );
    assert!(stalled.stdout.contains("% longer on average"), "{stalled}");
    let unlimited = run(env, "diff faster a.db").success();
    assert!(
        unlimited
            .stdout
            .starts_with("Kernels: 1 slower, 0 faster, 0 the same within noise, 2 new, 0 gone."),
        "{unlimited}"
    );
    run(env, "diff a.db a.db --fail-above 0%").success();
    run(env, "diff once once_and_slight --fail-above 5%").exits_with(1);
}

fn a_run_can_have_several_files(env: &TestEnv) {
    for (rank, file) in (0..).zip(["a0", "a1", "b0", "b1"]) {
        let slowdown = if file == "b1" { 9000 } else { 0 };
        Foreign::new(env, file, "alpha", rank).edit(&format!(
            "UPDATE rocpd_kernel_dispatch{{set}} SET end = end + {slowdown}"
        ));
    }
    let result = json(&run(env, "diff a0 a1 a0 --to b0 b1 --json").success());
    assert_eq!(
        result["before"],
        json!({"file": "a0 a1 a0", "kernels": 8, "gpu_time_ns": 16_000})
    );
    assert_eq!(
        result["after"],
        json!({"file": "b0 b1", "kernels": 8, "gpu_time_ns": 52_000})
    );
    assert_fails(run(env, "diff a0 a1 b0 b1"), "--to");
}

fn an_empty_trace_never_passes(env: &TestEnv) {
    recording(env, "a.db", &[(1, 9, "1000")]);
    recording(env, "other.db", &[(2, 9, "1000")]);
    recording(env, "empty.db", &[]);
    assert_fails(
        run(env, "diff a.db empty.db --fail-above 5%"),
        "empty.db is empty",
    );
    assert_fails(run(env, "diff empty.db a.db"), "empty.db is empty");
    assert_fails(
        run(env, "diff a.db other.db --fail-above 5%"),
        "no kernel in common",
    );
    assert_fails(run(env, "diff a.db a.db --fail-above 0.05"), "such as 5%");
}
