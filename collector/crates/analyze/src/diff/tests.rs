//! Verdicts on made-up recordings. The end-to-end tests have rocprofv3's databases and the command line.

use std::ops::Range;

use gpu_trace_model::row::{Category, Row};
use serde_json::{Value, json};

use super::{random::Random, *};
use crate::made_up::Job;

const COLLECTIVE: &str = "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)";

fn compare_with(before: &Job, after: &Job, fail_on: &[FailOn]) -> Result<Comparison> {
    let recordings = [before, after].map(Job::record);
    let [before, after] = recordings.each_ref().map(|it| [it.path.clone()]);
    let limit = Limit {
        percent: Some(5.0),
        fail_on: fail_on.to_vec(),
    };
    Comparison::of(&before, &after, &Selection::default(), &limit)
}

fn compare(before: &Job, after: &Job) -> Comparison {
    compare_with(before, after, &[]).unwrap()
}

fn page(comparison: &Comparison) -> String {
    comparison.render(usize::MAX, false)
}

#[track_caller]
fn assert_verdict(before: &Job, after: &Job, fails: bool) {
    let comparison = compare(before, after);
    assert_eq!(comparison.failed, fails, "{}", page(&comparison));
}

fn time(comparison: &Comparison, name: &str) -> Value {
    let json = serde_json::to_value(comparison).unwrap();
    let mut times = json["times"].as_array().unwrap().iter();
    times.find(|time| time["name"] == name).unwrap().clone()
}

fn add_steps(job: &mut Job, steps: u64, has_ranges: bool, mut step: impl FnMut(&mut Job, u64)) {
    for index in 0..steps {
        let mut whole = |job: &mut Job| {
            step(job, index);
            job.sync();
        };
        if has_ranges {
            job.range(&format!("step {index}"), whole);
        } else {
            whole(job);
        }
    }
}

fn looped(steps: u64, has_ranges: bool, kernels: &[(&str, u64)]) -> Job {
    let mut job = Job::new();
    add_steps(&mut job, steps, has_ranges, |job, _| launch(job, kernels));
    job
}

fn launch(job: &mut Job, kernels: &[(&str, u64)]) {
    for &(name, duration) in kernels {
        job.launch(name, duration);
    }
}

/// Has the traits of a real run: short noisy kernels, a slight one that drifts far, steps that are faster when the other
/// ranks keep up, a change of pace, a stall, and collectives that take most of the time and vary wildly.
fn training(steps: impl Iterator<Item = u64>, slowdown: f64) -> Job {
    let mut job = Job::new();
    for step in steps {
        let random = &mut Random(step + 1);
        let pace = match step {
            11 | 13 | 17 => 0.87,
            26..34 => 0.955,
            _ => 1.0,
        };
        let pace = pace * slowdown * random.factor(0.015);
        job.launch("load", 50);
        for _ in 0..6 {
            for kernel in 0..12 {
                job.grid = 64 << (kernel % 3);
                let duration = (300.0 - 20.0 * kernel as f64) * pace * random.factor(0.15);
                job.launch(&format!("layer_{}", kernel / 2), duration as u64);
            }
            job.launch(
                COLLECTIVE,
                ((5000 + 200 * step) as f64 * random.factor(0.8)) as u64,
            );
        }
        job.launch("slight", 2 + step / 8);
        job.launch("norm", if step == 47 { 2500 } else { 100 });
        job.sync();
    }
    job
}

#[test]
fn steps_of_one_run_pass_against_each_other_until_a_quarter_is_added() {
    let every = |steps: Range<u64>, stride| steps.step_by(stride);
    let pairs = [
        [every(2..33, 2), every(3..34, 2)],
        [every(2..18, 1), every(18..34, 1)],
        [every(2..10, 1), every(10..18, 1)],
        [every(18..26, 1), every(26..34, 1)],
        [every(2..25, 1), every(25..48, 1)],
    ];
    for pair in pairs {
        for first in [0, 1] {
            let before = training(pair[first].clone(), 1.0);
            assert_verdict(&before, &training(pair[1 - first].clone(), 1.0), false);
            assert_verdict(&before, &training(pair[1 - first].clone(), 1.25), true);
        }
    }
}

#[test]
fn a_fallback_kernel_and_more_calls_fail_and_are_named() {
    let layer = ("layer", 20_000);
    let tuned = ("gemm_tuned", 20_000);
    for has_ranges in [true, false] {
        let base = looped(10, has_ranges, &[layer, tuned]);
        let fallback = looped(10, has_ranges, &[layer, ("gemm_fallback", 200_000)]);
        let expected = "FAIL: the compute time of a step has grown by 450.0%, from 40.0ms to 220ms; the limit is 5%.\n\
                        Most of all, gemm_fallback is new, and adds 500.0% to the compute time.\n";
        let shown = page(&compare(&base, &fallback));
        assert!(shown.starts_with(expected), "{shown}");
        let calls = looped(10, has_ranges, &[layer, layer, layer, layer, tuned]);
        let shown = page(&compare(&base, &calls));
        assert!(
            shown.contains("layer has more to do, and adds 150.0%"),
            "{shown}"
        );
        assert_verdict(&fallback, &base, false);
        assert_verdict(&calls, &base, false);
    }
}

#[test]
fn renamed_and_fused_kernels_are_judged_by_the_step() {
    for has_ranges in [true, false] {
        let job = |steps, kernels: &[_]| looped(steps, has_ranges, kernels);
        let base = job(10, &[("gemm", 500), ("add", 300), ("relu", 200)]);
        assert_verdict(&base, &job(25, &[("gemm", 500), ("add_relu", 400)]), false);
        assert_verdict(&base, &job(25, &[("gemm", 500), ("add_relu", 700)]), true);
        assert_verdict(&base, &job(25, &[("gemm", 800), ("relu", 200)]), false);
        assert_verdict(&base, &job(6, &[("a", 500), ("b", 300), ("c", 200)]), false);
        assert_verdict(&base, &job(6, &[("a", 800), ("b", 300), ("c", 200)]), true);
    }
}

#[test]
fn a_kernel_counts_by_its_share() {
    let job = |times: [u64; 3]| {
        looped(
            20,
            true,
            &[("a", times[0]), ("b", times[1]), ("c", times[2])],
        )
    };
    let base = job([5000, 5000, 100]);
    let slight = compare(&base, &job([5000, 5000, 300]));
    assert!(!slight.failed);
    assert_eq!(slight.kernels[0].all.judgement.verdict, Verdict::Slower);
    // Another's gain does not hide it, unless the step gains as a whole.
    assert_verdict(&base, &job([7000, 3000, 100]), true);
    assert_verdict(&base, &job([7000, 1000, 100]), false);
}

#[test]
fn the_length_and_the_warm_up_of_a_run_do_not_count() {
    let job = |steps, has_ranges, cold| {
        let mut job = Job::new();
        job.launch("set_up", 3000);
        add_steps(&mut job, steps, has_ranges, |job, step| {
            let slow = if step == 0 { cold } else { 1 };
            job.launch("embed", 100);
            for _ in 0..4 {
                launch(job, &[("attention", 300 * slow), ("mlp", 200 * slow)]);
            }
            job.launch("update", if step % 10 == 9 { 5000 } else { 100 });
        });
        job
    };
    for has_ranges in [true, false] {
        let jobs = [
            job(11, has_ranges, 3),
            job(11, has_ranges, 20),
            job(201, has_ranges, 3),
        ];
        for before in &jobs {
            for after in &jobs {
                assert_verdict(before, after, false);
            }
        }
    }
}

#[test]
fn few_large_launches_are_judged_by_their_shape() {
    let job = |small, slowdown: u64| {
        let mut job = Job::new();
        for _ in 0..small {
            job.launch("matmul", 1000);
        }
        job.grid = 12_800;
        for duration in [30_000, 24_000, 39_000, 33_000] {
            let stall = if duration == 30_000 && slowdown == 1 {
                400_000
            } else {
                0
            };
            job.launch("matmul", duration * slowdown + stall);
        }
        job
    };
    let comparison = compare(&job(100, 1), &job(100, 10));
    let shown = page(&comparison);
    assert!(
        shown.contains("matmul at grid 12800x1x1, workgroup 64x4x1 is 775.0% slower"),
        "{shown}"
    );
    assert!(comparison.failed);
    assert_verdict(&job(100, 1), &job(300, 1), false);
}

#[test]
fn rare_slow_calls_fail_and_one_stall_does_not() {
    let job = |duration: fn(u64) -> u64| {
        let mut job = Job::new();
        for call in 0..2000 {
            job.launch("bump", duration(call));
        }
        job
    };
    let base = job(|_| 10);
    assert_verdict(
        &base,
        &job(|call| if call % 25 == 0 { 10_000 } else { 10 }),
        true,
    );
    assert_verdict(&base, &job(|call| if call < 1000 { 10 } else { 30 }), true);
    let stalled = page(&compare(
        &base,
        &job(|call| if call == 900 { 1_000_000 } else { 10 }),
    ));
    assert!(
        stalled.starts_with("PASS") && stalled.contains("total GPU time has grown"),
        "{stalled}"
    );
}

#[test]
fn a_single_launch_fails_only_if_it_doubles_and_matters() {
    let job = |small, large| looped(1, false, &[("small", small), ("large", large)]);
    assert_verdict(&job(10, 1000), &job(10, 1500), false);
    assert_verdict(&job(10, 1000), &job(10, 2500), true);
    assert_verdict(&job(10, 1000), &job(300, 1000), false);
    assert_verdict(&job(10, 1000), &job(3000, 1000), true);
    let other = looped(1, false, &[("other", 10)]);
    let error = compare_with(&job(10, 1000), &other, &[]).unwrap_err();
    assert!(error.to_string().contains("no kernel in common"));
}

#[test]
fn work_that_never_repeats_is_compared_like_for_like() {
    let job = |seed, calls, slowdown: f64| {
        let mut job = Job::new();
        let random = &mut Random(seed);
        for _ in 0..calls {
            let kernel = (random.uniform() * 5.0) as u64;
            job.grid = 64 << (random.uniform() * 3.0) as u32;
            let duration =
                f64::from(job.grid) * (kernel + 1) as f64 * slowdown * random.factor(0.1);
            job.launch(&format!("k{kernel}"), duration as u64);
        }
        job
    };
    let comparison = compare(&job(1, 500, 1.0), &job(2, 1500, 1.0));
    assert!(
        comparison.steps.is_none() && !comparison.failed,
        "{}",
        page(&comparison)
    );
    assert_verdict(&job(1, 500, 1.0), &job(2, 200, 1.15), true);
}

#[test]
fn drift_within_the_runs_is_allowed_for() {
    let job = |steps: Range<u64>, slowdown| {
        let mut job = Job::new();
        add_steps(&mut job, steps.end - steps.start, true, |job, step| {
            let duration = (1000 + 2 * (steps.start + step)) * slowdown / 100;
            launch(job, &[("a", duration), ("b", duration)]);
        });
        job
    };
    let shown = page(&compare(&job(0..40, 100), &job(40..80, 100)));
    assert!(
        shown.starts_with("PASS") && shown.contains("the limit is 5%, on top of 3.9% of drift"),
        "{shown}"
    );
    assert_verdict(&job(0..40, 100), &job(0..40, 115), true);
}

#[test]
fn the_host_and_collectives_are_shown_and_fail_on_request() {
    let job = |host, wait| {
        let mut job = Job::new();
        add_steps(&mut job, 10, true, |job, _| {
            job.now += host;
            launch(job, &[("layer", 40_000), (COLLECTIVE, wait)]);
        });
        job
    };
    let base = job(100, 10_000);
    let slow_host = job(200_100, 10_000);
    let comparison = compare(&base, &slow_host);
    let host = time(&comparison, "host");
    assert_eq!(
        json!([host["before_ns"], host["after_ns"], host["verdict"]]),
        json!([1e5, 200.1e6, "slower"])
    );
    assert!(
        page(&comparison).contains("Apart from that, the wall time of a step has grown by 399.2%")
    );
    let fails = |after: &Job| {
        [
            &[][..],
            &[FailOn::Wall],
            &[FailOn::Collectives],
            &[FailOn::Host],
            &[FailOn::All],
        ]
        .map(|flags| compare_with(&base, after, flags).unwrap().failed)
    };
    assert_eq!(fails(&slow_host), [false, true, false, true, true]);
    assert_eq!(fails(&job(100, 30_000)), [false, true, true, false, true]);
    assert_eq!(fails(&job(500, 10_000)), [false; 5]);
}

#[test]
fn one_slow_rank_of_many_fails() {
    let job = |ranks, slow_rank, has_steps| {
        let mut job = Job::new();
        for rank in 0..ranks {
            if rank > 0 {
                job.next_rank();
            }
            let slow = if rank == slow_rank { 250 } else { 0 };
            let random = &mut Random(rank);
            add_steps(&mut job, 40, has_steps, |job, _| {
                let name = if has_steps {
                    0
                } else {
                    (random.uniform() * 4.0) as u64
                };
                job.launch(&format!("k{name}"), 1000 + slow);
            });
        }
        job
    };
    for has_steps in [true, false] {
        let comparison = compare(&job(8, 9, has_steps), &job(8, 5, has_steps));
        let shown = page(&comparison);
        assert_eq!(time(&comparison, "busiest_gpu")["fails"], true, "{shown}");
        assert!(shown.contains("is rank 6 on GPU 5."), "{shown}");
        assert_verdict(&job(8, 2, has_steps), &job(8, 5, has_steps), false);
        assert_verdict(&job(2, 9, has_steps), &job(8, 9, has_steps), false);
    }
}

#[test]
fn more_work_in_a_few_steps_fails_wherever_the_runs_begin_and_end() {
    for has_ranges in [true, false] {
        let job = |steps: Range<u64>, optimizer, calls| {
            let mut job = Job::new();
            add_steps(
                &mut job,
                steps.end - steps.start,
                has_ranges,
                |job, step| {
                    job.now += 500;
                    launch(job, &[("embed", 100), ("gemm", 2000), ("grad", 1000)]);
                    if (steps.start + step) % 16 == 7 {
                        launch(job, &vec![optimizer; calls]);
                    }
                },
            );
            job
        };
        let adam = ("adam", 200);
        let base = job(0..32, adam, 1);
        let more = job(0..32, adam, 100);
        let shown = page(&compare(&base, &more));
        assert!(
            shown.starts_with("FAIL") && shown.contains("adam has more to do"),
            "{shown}"
        );
        assert_verdict(&base, &job(0..32, ("adam_fallback", 20_000), 1), true);
        assert_verdict(&more, &base, false);
        assert_verdict(&job(8..38, adam, 100), &more, false);
        assert_verdict(&job(8..22, adam, 100), &more, false);
    }
}

/// Ends a round of kernels, each of which takes 10 us.
type Round = fn(&mut Job, &str);

const SYNCED: Round = |job, names| {
    job.launch_all(names);
    job.sync();
};

fn rounds(count: u64, names: &str, repeats: usize, round: Round) -> Job {
    let mut job = Job::new();
    job.launch("init", 1);
    job.sync();
    for _ in 0..count {
        round(&mut job, &vec![names; repeats].join(" "));
    }
    job.sync();
    job
}

#[test]
fn more_calls_of_every_kernel_fail_if_syncs_copies_or_graphs_show_that_the_run_is_no_longer() {
    let copied: Round = |job, names| {
        job.upload(5);
        job.launch_all(names);
    };
    let graph: Round = |job, names| job.graph(1, names);
    for round in [SYNCED, copied, graph] {
        for names in ["a", "a b c"] {
            let job = |count, repeats| rounds(count, names, repeats, round);
            let shown = page(&compare(&job(10, 1), &job(10, 2)));
            assert!(
                shown.starts_with("FAIL: the compute time of a step has grown by 100.0%"),
                "{shown}"
            );
            assert_verdict(&job(10, 5), &job(30, 6), true);
            let longer = page(&compare(&job(10, 2), &job(20, 2)));
            assert!(
                longer.starts_with("PASS") && !longer.contains("unknown"),
                "{longer}"
            );
            // The same work in fewer rounds is a gain.
            assert_verdict(&job(20, 1), &job(10, 2), false);
            assert_verdict(&job(10, 2), &job(10, 1), false);
        }
    }
}

#[test]
fn more_calls_of_every_kernel_pass_with_a_note_if_nothing_divides_the_runs() {
    let shown = page(&compare(
        &rounds(1, "a b", 10, SYNCED),
        &rounds(1, "a b", 20, SYNCED),
    ));
    assert!(
        shown.starts_with("PASS") && shown.contains("or does more in each step is unknown"),
        "{shown}"
    );
}

#[test]
fn more_graph_launches_between_two_syncs_are_more_steps() {
    let job = |launches| {
        let mut job = Job::new();
        add_steps(&mut job, 10, false, |job, _| {
            for _ in 0..launches {
                job.graph(1, "a b");
            }
        });
        job
    };
    assert_verdict(&job(5), &job(10), false);
}

#[test]
fn syncs_divide_a_run_whose_host_is_a_step_ahead_or_waits_on_another_thread() {
    let ahead = |repeats| {
        let mut job = Job::new();
        for step in 0..10 {
            let previous_end = job.free[0];
            job.launch_all(&vec!["a b"; repeats].join(" "));
            // The thread wakes before or after the next kernel has begun.
            let start = job.now;
            job.now = job.now.max(previous_end + step % 2);
            job.call(Category::Hip, "hipEventSynchronize", start);
        }
        job
    };
    assert_verdict(&ahead(2), &ahead(4), true);
    let [before, after] = [1, 2].map(|repeats| {
        let mut job = rounds(10, "a b", repeats, SYNCED);
        for row in &mut job.rows {
            if let Row::Call(wait) = row {
                wait.thread.tid = 101;
            }
        }
        job
    });
    assert_verdict(&before, &after, true);
}
