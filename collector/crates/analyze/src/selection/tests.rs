use gpu_trace_model::row::Row;
use gpu_trace_rocpd::fixture::Recording;
use serde_json::{Value, json};

use super::*;
use crate::{
    made_up::{Job, US},
    report::Summary,
};

/// Ten steps of 10 ms, the first at 1 ms. The host is far ahead, so each kernel runs after its range has ended.
fn training(has_ranges: bool) -> Job {
    let mut job = Job::new();
    for step in 0..10 {
        if has_ranges {
            job.range(&format!("step {step}"), |job| {
                job.range("forward", |job| {
                    job.launch("embed", 1000);
                    job.range("block", |job| _ = job.launch("gemm", 3000));
                });
                job.range("backward", |job| _ = job.launch("gradient", 6000));
            });
        } else {
            job.launch("embed", 1000);
            job.launch("gemm", 3000);
            job.launch("gradient", 6000);
        }
    }
    job
}

fn select(flags: &str) -> Selection {
    use clap::{Args, FromArgMatches};
    let command = Selection::augment_args(clap::Command::new("").no_binary_name(true));
    Selection::from_arg_matches(&command.get_matches_from(flags.split(' '))).unwrap()
}

fn report(recording: &Recording, flags: &str) -> Value {
    let trace = select(flags).open([&recording.path]).unwrap();
    serde_json::to_value(Summary::of(&trace).unwrap()).unwrap()
}

/// How many kernels are selected, and their time in milliseconds.
fn totals(recording: &Recording, flags: &str) -> [u64; 2] {
    let totals = &report(recording, flags)["totals"];
    [
        totals["kernels"].as_u64().unwrap(),
        totals["gpu_time_ns"].as_u64().unwrap() / 1_000_000,
    ]
}

#[test]
fn times_divide_the_kernels_by_their_start() {
    let recording = training(true).record();
    assert_eq!(totals(&recording, "--since 0s"), [30, 100]);
    assert_eq!(totals(&recording, "--until 23ms"), [8, 24]);
    assert_eq!(totals(&recording, "--since 23ms"), [22, 76]);
    assert_eq!(totals(&recording, "--since 0.01s --until 30ms"), [6, 20]);
}

#[test]
fn a_range_holds_what_was_launched_in_it_at_any_depth() {
    let recording = training(true).record();
    assert_eq!(totals(&recording, "--range forward"), [20, 40]);
    assert_eq!(totals(&recording, r"--range ^step.[37]$"), [6, 20]);
    assert_eq!(
        totals(
            &recording,
            "--range block|backward --steps 1-2 --since 13ms"
        ),
        [3, 15]
    );
}

#[test]
fn the_time_between_selected_ranges_is_not_idle() {
    let gpu = &report(&training(true).record(), "--range forward")["gpus"][0];
    assert_eq!(
        json!([gpu["busy_ns"], gpu["idle_ns"]]),
        json!([40_000_000, 0])
    );
}

#[test]
fn a_thread_without_ranges_goes_by_those_of_its_process() {
    let mut job = training(true);
    for row in &mut job.rows {
        if let Row::Dispatch(dispatch) = row
            && dispatch.end - dispatch.start == 6_000_000
        {
            dispatch.thread.tid = 101;
            dispatch.origin.region = None;
        }
    }
    assert_eq!(totals(&job.record(), "--range backward"), [10, 60]);
    for row in &mut job.rows {
        if let Row::Call(call) = row
            && call.message.as_deref() == Some("backward")
        {
            call.thread.tid = 101;
        }
    }
    assert_eq!(totals(&job.record(), "--range step"), [20, 40]);
}

#[test]
fn steps_keep_their_numbers() {
    for has_ranges in [true, false] {
        let recording = training(has_ranges).record();
        for (flags, expected) in [
            ("--steps 2-4", vec![2, 3, 4]),
            ("--steps 7", vec![7]),
            ("--steps 8-99", vec![8, 9]),
        ] {
            let count = expected.len() as u64;
            assert_eq!(totals(&recording, flags), [3 * count, 10 * count]);
            let trace = select(flags).open([&recording.path]).unwrap();
            let steps = Steps::find(&trace).unwrap();
            let steps = &steps.sequences()[0];
            let numbers: Vec<_> = steps.iter().map(|it| steps.number(&it.unwrap())).collect();
            assert_eq!(numbers, expected);
        }
    }
}

#[test]
fn an_empty_selection_says_why() {
    let mut single = Job::new();
    single.launch("once", 10);
    let cases = [
        (
            training(true),
            "--since 1h",
            "the last event ends 101ms after",
        ),
        (
            training(true),
            "--since 2ms --until 1ms",
            "--since must be earlier",
        ),
        (training(true), "--steps 10-", "the steps are 0 to 9"),
        (
            training(true),
            "--range eval",
            "no range matches; one is called",
        ),
        (
            training(false),
            "--range step",
            "record with --marker-trace",
        ),
        (single, "--steps 0", "--steps needs steps"),
    ];
    for (job, flags, reason) in cases {
        let error = select(flags).open([&job.record().path]).err().unwrap();
        assert!(error.to_string().contains(reason), "{error}");
    }
    for bad in ["", "-3", "9-2", "2-x", "1-2-3", "1.5"] {
        assert!(step_numbers(bad).is_err(), "{bad}");
    }
    for bad in ["", "5", "-1s", "soon"] {
        assert!(time(bad).is_err(), "{bad}");
    }
}

/// Ten steps of three layers, 6 ms in all. Step 7 takes 90 ms to load its input, and step 8 as long to save its result.
fn slow_steps(has_ranges: bool) -> Recording {
    let mut job = Job::new();
    for step in 0..10 {
        let whole = |job: &mut Job| {
            job.now += if step == 7 { 90_000 } else { 0 };
            job.launch("embed", 3000);
            for _ in 0..3 {
                job.launch("gemm", 800);
                job.launch("relu", 200);
            }
            job.sync();
            job.now += if step == 8 { 90_000 } else { 0 };
        };
        if has_ranges {
            job.range(&format!("step {step}"), whole);
        } else {
            whole(&mut job);
        }
    }
    job.record()
}

#[test]
fn a_selected_step_has_the_idle_time_at_both_of_its_ends() {
    for (has_ranges, flags) in [
        (false, "--steps 7"),
        (true, "--steps 7"),
        (true, "--steps 8"),
        (true, "--range step.7"),
        (true, "--range step.8"),
    ] {
        let report = report(&slow_steps(has_ranges), flags);
        let gpu = &report["gpus"][0];
        let causes = &gpu["idle_by_cause"];
        assert_eq!(report["steps"][0]["wall_ns"], 96_000_000, "{flags}");
        assert_eq!(gpu["idle_ns"], 90_000_000, "{flags}");
        assert_eq!(gpu["steady"]["idle_ns"], 90_000_000, "{flags}");
        assert!(
            causes["host"].as_u64() >= Some(89_000_000),
            "{flags}: {causes}"
        );
    }
}

#[test]
fn idle_time_counts_from_the_start_of_a_selected_time_unless_a_hidden_kernel_runs() {
    let recording = slow_steps(false);
    let idle = |flags| report(&recording, flags)["gpus"][0]["idle_ns"].clone();
    // The recording starts at 1 us, and the first kernel of step 7 at 133 ms.
    assert_eq!(idle("--since 123ms --until 135ms"), 9_999_000);
    assert_eq!(idle("--since 2ms --until 20ms"), 0);
}

#[test]
fn the_rest_of_a_range_after_its_last_kernel_is_idle_wherever_the_selection_ends() {
    let recording = slow_steps(true);
    for flags in ["--range step.[^7]", "--range step.[^79]"] {
        let report = report(&recording, flags);
        assert_eq!(report["gpus"][0]["idle_ns"], 90_000_000, "{flags}");
        assert_eq!(report["slow_steps"][0]["idle_ns"], 90_000_000, "{flags}");
    }
}

#[test]
fn idle_time_counts_to_the_end_of_a_selected_time_if_a_kernel_follows() {
    let mut job = Job::new();
    job.launch("first", 1000);
    job.now += 49_999;
    job.launch("late", 1000);
    job.upload(40_000);
    job.launch("queued", 1000);
    job.range("write log", |job| job.now += 100_000);
    let recording = job.record();
    let idle = |flags| {
        let gpu = &report(&recording, flags)["gpus"][0];
        let causes = &gpu["idle_by_cause"];
        [&gpu["idle_ns"], &causes["host"], &causes["copy"]].map(|it| it.as_u64().unwrap() / US)
    };
    // The recording starts at 1 us, and the kernels at 1, 51 and 92 ms.
    assert_eq!(idle("--until 29999us"), [28_000, 28_000, 0]);
    assert_eq!(idle("--until 59999us"), [57_000, 49_000, 8000]);
    assert_eq!(idle("--since 59999us")[0], 32_000);
    assert_eq!(idle("--until 120ms"), [89_000, 49_000, 40_000]);
}
