use gpu_trace_model::row::{Category, Row};
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::{
    made_up::{Job, US, trace},
    report::{Summary, View, answer, list::MAX_ENTRIES, model::Report},
};

const COLLECTIVE: &str = "ncclDevKernel_Generic";
const SCREEN: View = View {
    width: 100,
    height: 23,
    top: None,
    verbose: false,
};

fn report(job: &Job) -> Report {
    let mut report = Summary::of(&trace(&job.record())).unwrap().report();
    report.recordings[0].file = "trace.db".into();
    report
}

/// The causes of one GPU's idle time in microseconds, which must add up.
#[track_caller]
fn causes(report: &Report, gpu: usize) -> Value {
    let gpu = &json!(report)["gpus"][gpu];
    let all = gpu["idle_by_cause"].as_object().unwrap();
    let times = all
        .iter()
        .map(|(cause, time)| (cause, time.as_u64().unwrap()));
    assert_eq!(all.len(), 8);
    assert_eq!(
        gpu["idle_ns"],
        times.clone().map(|(_, time)| time).sum::<u64>()
    );
    let idle = times.filter(|&(_, time)| time > 0);
    Value::Object(
        idle.map(|(cause, time)| (cause.clone(), json!(time / US)))
            .collect(),
    )
}

/// The report on two kernels of 10 us, with `between` between their launches.
fn gap(between: impl FnOnce(&mut Job)) -> Report {
    let mut job = Job::new();
    job.launch("before", 10);
    between(&mut job);
    job.launch("after", 10);
    report(&job)
}

#[test]
fn a_kernel_that_is_not_launched_waits_for_what_its_thread_does() {
    let check =
        |between: fn(&mut Job), expected: Value| assert_eq!(causes(&gap(between), 0), expected);
    check(|job| job.now += 59, json!({"launch_bound": 50}));
    check(|job| job.now += 5009, json!({"host": 5000}));
    check(
        |job| {
            job.sync();
            job.now += 300;
        },
        json!({"after_sync": 300}),
    );
    check(
        |job| {
            job.sync();
            job.now += 30_000;
        },
        json!({"after_sync": 1000, "host": 29_000}),
    );
    check(
        |job| {
            job.upload(7000);
            job.sync();
            job.now += 40;
        },
        json!({"copy": 7000, "after_sync": 40}),
    );
    check(
        |job| {
            job.code_object = 1;
            job.now += 90_009;
        },
        json!({"code_loading": 90_000}),
    );
}

#[test]
fn a_range_shows_that_the_time_before_a_first_launch_went_to_something_else() {
    let report = gap(|job| {
        job.code_object = 1;
        job.range("load batch 7", |job| job.now += 90_009);
        job.now += 1999;
    });
    assert_eq!(
        causes(&report, 0),
        json!({"host": 90_000, "code_loading": 2000})
    );
    assert_eq!(
        json!(report)["gpus"][0]["idle_reasons"][0]["detail"],
        "load batch N"
    );
}

#[test]
fn a_long_phase_at_the_end_of_a_step_is_named_though_the_next_step_is_shorter() {
    let mut job = Job::new();
    for log in [90_000, 10] {
        job.range("step", |job| {
            job.now += 5;
            job.launch("forward", 10);
            job.range("log", |job| job.now += log);
        });
    }
    let json = json!(report(&job));
    assert_eq!(json["gpus"][0]["idle_reasons"][0]["detail"], "log");
    assert_eq!(json["idle_gaps"][0]["host_calls"][0]["name"], "log");
}

#[test]
fn a_queued_kernel_waits_for_its_copy_and_not_for_what_the_host_does() {
    let mut job = Job::new();
    for _ in 0..4 {
        job.upload(300_000);
        job.launch("consume", 10);
    }
    job.range("write log", |job| job.now += 2_000_000);
    let report = report(&job);
    assert_eq!(causes(&report, 0), json!({"copy": 900_000}));
    let gap = &json!(report)["idle_gaps"][0];
    assert_eq!(
        [&gap["cause"], &gap["host_calls"]],
        [&json!("copy"), &json!([])]
    );
    let page = report.page(SCREEN);
    assert!(
        page.contains("behind a copy: 1.0 MiB host to device"),
        "{page}"
    );
    assert!(!page.contains("write log"), "{page}");
}

#[test]
fn a_queued_kernel_waits_for_what_ends_just_before_it_and_else_for_something_unknown() {
    let other_gpu = |duration| {
        gap(|job| {
            job.use_gpu(1);
            job.launch("producer", duration);
            job.use_gpu(0);
            job.free[0] += 50_000;
        })
    };
    assert_eq!(causes(&other_gpu(50_000), 0), json!({"other_gpu": 50_000}));
    assert_eq!(causes(&other_gpu(5000), 0), json!({"unknown": 50_000}));
    let early_copy = gap(|job| {
        job.upload(100);
        job.free[0] += 9900;
    });
    assert_eq!(causes(&early_copy, 0), json!({"unknown": 10_000}));
}

#[test]
fn a_replay_is_our_own_doing() {
    let mut job = Job::new();
    job.launch("before", 10);
    job.free[0] += 8000;
    job.launch("replayed", 10).measurement = Some(Default::default());
    job.free[0] += 500;
    job.launch("after", 10);
    assert_eq!(causes(&report(&job), 0), json!({"tracer": 8500}));
}

#[test]
fn without_launch_times_only_copies_and_first_launches_explain_a_gap() {
    let mut job = Job::new();
    job.launch("a", 10);
    job.now += 5009;
    job.launch("b", 10);
    job.upload(700);
    job.launch("c", 10);
    let recording = job.record();
    recording.edit("UPDATE rocpd_event{set} SET extdata = '{}'");
    let report = Summary::of(&trace(&recording)).unwrap().report();
    assert_eq!(causes(&report, 0), json!({"unknown": 5000, "copy": 700}));
}

#[test]
fn a_time_with_a_fraction_is_not_taken_for_none() {
    let mut job = Job::new();
    job.launch("a", 10);
    let recording = job.record();
    recording.edit("UPDATE rocpd_kernel_dispatch{set} SET end = end + 2500.25");
    let report = Summary::of(&trace(&recording)).unwrap().report();
    assert_eq!(report.totals.gpu_time_ns, 12_500);
}

#[test]
fn a_pause_is_neither_idle_nor_part_of_a_step() {
    let mut job = Job::new();
    for _ in 0..5 {
        job.launch_all("a b");
        job.sync();
        let start = job.now;
        job.now += 1_000_000;
        job.call(Category::Pause, "paused", start);
        job.now += 30;
    }
    let report = report(&job);
    assert_eq!(causes(&report, 0), json!({"launch_bound": 120}));
    let json = json!(report);
    assert_eq!(json["steps"][3]["wall_ns"], 50 * US);
    assert!(!json["calls"].to_string().contains("paused"));
}

/// One rank of a job that starts slowly. In a step of 100 us it computes for 20, half of that beside a collective.
fn training() -> Job {
    let mut job = Job::new();
    job.launch("fill", 10);
    job.now += 1_000_000;
    for step in 0..20 {
        job.now += 20;
        job.grid = if step == 7 { 256 } else { 64 };
        job.now += if step == 13 { 5000 } else { 0 };
        job.launch("Cijk_Ailk_Bljk", if step == 7 { 910 } else { 10 });
        job.grid = 64;
        let beside = job.free[0];
        job.launch(COLLECTIVE, if step == 0 { 900_000 } else { 70 });
        job.free[0] = beside + 1;
        let end = job.launch("vectorized_elementwise_kernel", 10).end / US;
        job.now = (beside + if step == 0 { 900_000 } else { 70 }).max(end);
    }
    job
}

#[test]
fn the_answer_is_about_the_steps_after_the_warm_up() {
    let mut job = training();
    job.rows.truncate(job.rows.len() - 3 * 13);
    let report = report(&job);
    let answer = answer(&report);
    assert_eq!(
        answer[0],
        "A step takes 100us (median of 6; P99 100us), after 1.90s of warm-up."
    );
    let usage =
        "is 80% busy in those steps: 20% with compute, and 60% with only a collective running.";
    assert!(answer[1].ends_with(usage), "{answer:?}");
    assert!(answer[2].starts_with("Most to gain: exposed communication, 60% of the time."));
    let json = json!(report);
    let gpu = &json["gpus"][0];
    assert_eq!(
        [&gpu["compute_ns"], &gpu["exposed_collective_ns"]],
        [150 * US, 900_350 * US]
    );
    let categories = [0, 1].map(|n| &json["categories"][n]["category"]);
    assert_eq!(categories, ["collective", "matmul"]);
    assert_eq!([0, 1].map(|n| &json["steps"][n]["warm_up"]), [true, false]);
}

#[test]
fn a_slow_step_says_what_differed_on_one_screen() {
    let report = report(&training());
    let slow = &json!(report)["slow_steps"];
    assert_eq!([0, 1].map(|n| &slow[n]["index"]), [13, 7]);
    assert_eq!(slow[0]["differences"][0]["cause"], "host");
    let kernel = json!({"extra_ns": 900 * US, "kind": "kernel", "kernel": "Cijk_Ailk_Bljk", "launches": 1,
        "usual_launches": 1, "grid": 256, "usual_grid": 64});
    assert_eq!(slow[1]["differences"], json!([kernel]));
    assert_snapshot!(
        "training",
        report.page(View {
            height: 40,
            ..SCREEN
        })
    );
    for height in 18..40 {
        let page = report.page(View { height, ..SCREEN });
        assert!(page.lines().count() <= height, "{height}:\n{page}");
    }
}

#[test]
fn a_slow_step_has_its_number_if_its_range_has_none() {
    let mut job = Job::new();
    for step in 0..10 {
        job.range("iteration", |job| {
            job.launch("layer", if step == 7 { 900 } else { 100 });
        });
    }
    let page = report(&job).page(View {
        height: 40,
        ..SCREEN
    });
    assert!(page.contains("iteration #7 "), "{page}");
}

/// Four ranks make ten steps that end in a collective. `work` gives a rank's time on the host and on the GPU in a step.
fn ranks(work: impl Fn(u64, u64) -> (u64, u64)) -> Report {
    let mut job = Job::new();
    for rank in 1..=4 {
        for step in 0..10 {
            let arrival = |rank| work(rank, step).0 + work(rank, step).1;
            let (host, gpu) = work(rank, step);
            job.range("load", |job| job.now += host);
            job.launch("forward", gpu);
            job.launch(
                COLLECTIVE,
                50 + (1..=4).map(arrival).max().unwrap() - arrival(rank),
            );
            job.sync();
        }
        if rank < 4 {
            job.next_rank();
        }
    }
    report(&job)
}

#[test]
fn the_straggler_is_the_rank_that_comes_last_and_not_the_one_that_computes_longest() {
    let late = ranks(|rank, _| {
        (
            if rank == 2 { 200_000 } else { 0 },
            if rank == 3 { 1300 } else { 1000 },
        )
    });
    let straggler = &json!(late)["straggler"];
    assert_eq!([&straggler["rank"], &straggler["last_to"]], [2, 10]);
    assert_eq!(straggler["cost_ns"], 10 * 199_900 * US);
    assert!(
        answer(&late)[2].ends_with("idle, the host was busy in load."),
        "{:?}",
        answer(&late)
    );

    let slow = ranks(|rank, _| (0, if rank == 4 { 3000 } else { 1000 }));
    let straggler = &json!(slow)["straggler"];
    assert_eq!(straggler["rank"], 4);
    assert_eq!(
        straggler["instead"],
        json!([{"kind": "compute", "extra_ns": 20_000 * US}])
    );
}

#[test]
fn a_straggler_is_not_the_most_to_gain_if_all_ranks_lose_more_in_another_way() {
    let answer = answer(&ranks(|rank, _| {
        (if rank == 2 { 11_000 } else { 10_000 }, 1000)
    }));
    assert!(
        answer[2].starts_with("Most to gain: idle time (the host was busy in load)"),
        "{answer:?}"
    );
    assert!(
        answer[3].starts_with("Rank 2 is the straggler."),
        "{answer:?}"
    );
}

#[test]
fn the_answer_says_how_much_follows_the_last_step() {
    let mut job = Job::new();
    for _ in 0..10 {
        job.launch_all("a b c");
    }
    job.launch("evaluate", 50_000);
    assert_eq!(
        answer(&report(&job))[3],
        "That leaves out 50.0ms from the last step to the last kernel."
    );
}

#[test]
fn there_is_no_straggler_if_ranks_take_turns_or_hardly_differ() {
    let turns = ranks(|rank, step| (if rank == 1 + step % 4 { 9000 } else { 0 }, 1000));
    let even = ranks(|rank, _| (0, 1000 + rank));
    for report in [turns, even] {
        assert_eq!(json!(report)["straggler"], Value::Null);
    }
}

#[test]
fn a_group_of_ranks_with_shorter_collectives_has_no_straggler_for_that() {
    let mut job = Job::new();
    for collective in [5000, 5000, 50, 60] {
        for _ in 0..10 {
            job.launch("forward", 1000);
            job.launch(COLLECTIVE, collective);
            job.launch("backward", 6000 - collective);
            job.sync();
        }
        job.next_rank();
    }
    assert_eq!(json!(report(&job))["straggler"], Value::Null);
}

#[test]
fn a_range_has_its_time_with_and_without_those_inside_it() {
    let mut job = Job::new();
    for step in 0..10 {
        job.range(&format!("step {step}"), |job| {
            job.range("forward", |job| {
                job.range("forward", |job| {
                    _ = job.launch("layer", if step == 7 { 400 } else { 20 })
                });
            });
            job.launch("update", if step == 3 { 10 } else { 1 });
        });
    }
    let ranges = &json!(report(&job))["ranges"];
    let figures =
        |n: usize| json!(["name", "gpu_time_ns", "total_gpu_time_ns"].map(|key| &ranges[n][key]));
    assert_eq!(figures(0), json!(["forward", 580 * US, 580 * US]));
    assert_eq!(figures(1), json!(["step 7", US, 401 * US]));
}

#[test]
fn lists_that_are_cut_keep_their_heaviest() {
    let steps = MAX_ENTRIES + 100;
    let mut job = Job::new();
    for step in 0..steps {
        job.range(&format!("step {step}"), |job| {
            job.launch("tiny", if step == steps - 5 { 900 } else { 1 });
            job.now += if step == steps - 5 { 900 } else { 1 };
        });
    }
    let report = report(&job);
    assert_eq!(report.truncated, ["steps", "calls", "ranges"]);
    let profile = report.profile.unwrap();
    let heaviest = format!("step {}", steps - 5);
    assert_eq!(
        [&profile.ranges[0].name, &profile.calls[0].name],
        [&heaviest; 2]
    );
    assert_eq!(profile.ranges[0].gpu_time_ns, 900 * US);
    assert_eq!(profile.steps.last().unwrap().name, heaviest);
    assert_eq!(profile.step_summaries[0].steps, steps as u64);
}

#[test]
fn different_kernels_with_one_name_have_a_row_each_and_one_kernel_on_two_ranks_has_one() {
    for has_hashes in [false, true] {
        let mut job = Job::new();
        for rank in 1..=2 {
            for (code_object, grid, duration) in [(0, 64, 100), (1, 64, 35_000), (1, 128, 1000)] {
                job.code_object = code_object;
                job.grid = grid;
                job.launch("fusion", duration);
            }
            if rank == 1 {
                job.next_rank();
            }
        }
        for row in &mut job.rows {
            if let Row::Kernel(kernel) = row {
                kernel.code_hash = has_hashes.then_some(kernel.code_object.0 % 10 + 1);
            }
        }
        let mut report = report(&job);
        let json = json!(report);
        let shapes = json["kernels"][0]["shapes"].as_array().unwrap().iter();
        let shapes = shapes.map(|it| json!([it["code"], it["grid"][0], it["launches"]]));
        assert_eq!(
            Value::from_iter(shapes),
            json!([[1, 64, 2], [1, 128, 2], [2, 64, 2]])
        );
        let page = report.page(SCREEN);
        assert!(
            page.contains("72.0ms      4  1.00ms  35.0ms  fusion #1\n"),
            "{page}"
        );
        assert!(page.contains("fusion #2\n"), "{page}");
        report.keep_kernels("fusion #2");
        assert_snapshot!(
            "one_kernel",
            report.kernel_page(&Default::default(), SCREEN)
        );
    }
}

#[test]
fn a_kernel_or_a_sync_waits_for_a_callback_that_was_queued_before_it() {
    fn callback(job: &mut Job) {
        job.call(Category::Hip, "hipLaunchHostFunc", job.now);
        job.now += 1;
        job.free[0] += 30_000;
    }
    assert_eq!(causes(&gap(callback), 0), json!({"host": 30_000}));
    let synced = gap(|job| {
        callback(job);
        job.sync();
        job.free[0] += 5000;
    });
    assert_eq!(
        causes(&synced, 0),
        json!({"host": 30_000, "unknown": 4800, "launch_bound": 200})
    );

    // The host is far ahead, and every other kernel is held by something else.
    let mut job = Job::new();
    job.launch("first", 1000);
    for _ in 0..100 {
        callback(&mut job);
        job.launch("behind_the_callback", 10);
        job.free[0] += 1000;
        job.launch("held", 10);
    }
    let report = report(&job);
    assert_eq!(
        causes(&report, 0),
        json!({"host": 3_000_000, "unknown": 100_000})
    );
    assert!(answer(&report)[2].contains("a callback of hipLaunchHostFunc"));
}

#[test]
fn repeats_that_nothing_sets_apart_may_be_layers() {
    let doubts = |passes, layers, after_layer: fn(&mut Job)| {
        let mut job = Job::new();
        for _ in 0..passes {
            job.launch_all("embed");
            for _ in 0..layers {
                job.launch_all("norm attend project");
                after_layer(&mut job);
            }
            job.launch_all("logits");
        }
        let report = report(&job);
        let text = answer(&report).join(" ");
        let doubts = text.contains("steps or the layers of a model is unknown");
        assert_eq!(text.starts_with("A step takes"), !doubts, "{text}");
        assert_eq!(
            json!(report)["step_summaries"][0]["may_be_layers"] == true,
            doubts
        );
        doubts
    };
    assert!(doubts(1, 12, |_| {}));
    assert!(doubts(2, 12, |_| {}));
    assert!(!doubts(5, 12, |_| {}));
    assert!(!doubts(1, 500, |_| {}));
    assert!(!doubts(1, 12, Job::sync));
    assert!(!doubts(1, 12, |job| job.upload(1)));
    assert!(!doubts(1, 12, |job| job.now += 500));
}
