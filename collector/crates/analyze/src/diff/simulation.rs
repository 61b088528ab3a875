//! Measures how often `--fail-above 5%` is wrong, on pairs of made-up runs. `docs/diff.md` has the table.

use std::fmt::Write;

use super::{
    Comparison, Limit,
    gather::{GpuWork, Launch, RunBuilder, StepPlace},
    model::Side,
    random::Random,
    work::Run,
};

const PAIRS: u64 = 100;
const KERNELS: usize = 24;

/// Says how a run varies. Each figure is the standard deviation of a factor, or a probability.
#[derive(Clone, Copy)]
struct Conditions {
    name: &'static str,
    steps: [u64; 2],
    has_steps: bool,
    call: f64,
    step: f64,
    /// From one run to the next, and from the start of a run to its end.
    run: f64,
    trend: f64,
    /// A stall makes a call 50 times as long.
    stall: f64,
}

/// Says what the second run's program does differently.
#[derive(Clone, Copy, PartialEq)]
enum Edit {
    Nothing,
    AllSlower(f64),
    /// The next three add 25% to the step.
    OneSlower,
    MoreCalls,
    NewKernel,
}

/// These are about the figures of a training run on an MI350X.
const USUAL: Conditions = Conditions {
    name: "30 steps",
    steps: [30, 30],
    has_steps: true,
    call: 0.2,
    step: 0.03,
    run: 0.01,
    trend: 0.02,
    stall: 0.0001,
};

#[rustfmt::skip]
const CONDITIONS: [Conditions; 8] = [
    USUAL,
    Conditions { name: "8 steps", steps: [8, 8], ..USUAL },
    Conditions { name: "8 steps against 60", steps: [8, 60], ..USUAL },
    Conditions { name: "No steps; 30 rounds against 45", steps: [30, 45], has_steps: false, ..USUAL },
    Conditions { name: "Noisy: calls 50%, steps 10%", call: 0.5, step: 0.1, ..USUAL },
    Conditions { name: "The same with 8 steps", steps: [8, 8], call: 0.5, step: 0.1, ..USUAL },
    Conditions { name: "Drifting: runs 2%, trend 8%", run: 0.02, trend: 0.08, ..USUAL },
    Conditions { name: "A stall in 1 call of 500", stall: 0.002, ..USUAL },
];

const EDITS: [Edit; 6] = [
    Edit::Nothing,
    Edit::AllSlower(1.1),
    Edit::AllSlower(1.25),
    Edit::OneSlower,
    Edit::MoreCalls,
    Edit::NewKernel,
];

/// The heaviest kernel has a seventh of the time.
fn step(edit: Edit) -> Vec<(usize, f64)> {
    let time = |kernel| 1e5 / (kernel + 3) as f64;
    let mut calls: Vec<_> = (0..2 * KERNELS)
        .map(|n| (n % KERNELS, time(n % KERNELS)))
        .collect();
    let quarter = calls.iter().map(|call| call.1).sum::<f64>() / 4.0;
    match edit {
        Edit::Nothing => {}
        Edit::AllSlower(factor) => {
            calls = calls
                .into_iter()
                .map(|(kernel, ns)| (kernel, ns * factor))
                .collect()
        }
        Edit::OneSlower => {
            calls[5].1 += quarter / 2.0;
            calls[5 + KERNELS].1 += quarter / 2.0;
        }
        Edit::MoreCalls => calls.extend(vec![calls[5]; (quarter / calls[5].1).round() as usize]),
        Edit::NewKernel => calls.push((KERNELS, quarter)),
    }
    calls
}

fn run(conditions: Conditions, steps: u64, edit: Edit, random: &mut Random) -> Run {
    let mut builder = RunBuilder::default();
    let mut work = GpuWork::new(&mut builder, String::new(), None);
    let calls = step(edit);
    let level = random.factor(conditions.run);
    let trend = random.factor(conditions.trend);
    let mut now = 0;
    for index in 0..steps {
        let pace =
            level * trend.powf(index as f64 / steps as f64 - 0.5) * random.factor(conditions.step);
        for &(shape, ns) in &calls {
            let stall = if random.uniform() < conditions.stall {
                50.0
            } else {
                1.0
            };
            let start = now;
            now += (ns * pace * stall * random.factor(conditions.call)) as u64;
            let step = match conditions.has_steps {
                true => StepPlace::Steady { index, wall_ns: 0 },
                false => StepPlace::Outside,
            };
            let launch = Launch {
                shape,
                is_collective: false,
                start,
                end: now,
                step,
            };
            work.add(&launch).unwrap();
        }
    }
    work.finish(|shape| (format!("k{shape}").into(), None))
        .unwrap();
    builder.finish().unwrap()
}

/// For each edit. Its pairs are independent of one another, and have the first runs of the other edits' pairs.
fn percents_wrong(conditions: Conditions, random: &mut Random) -> [f64; EDITS.len()] {
    let limit = Limit {
        percent: Some(5.0),
        ..Limit::default()
    };
    let mut percents = [0.0; EDITS.len()];
    for _ in 0..PAIRS {
        let before = run(conditions, conditions.steps[0], Edit::Nothing, random);
        for (edit, percent) in EDITS.into_iter().zip(&mut percents) {
            let after = run(conditions, conditions.steps[1], edit, random);
            let [before, after] = [&before, &after].map(|run| (Side::default(), run));
            let comparison = Comparison::of_runs(before, after, &limit, Vec::new()).unwrap();
            if comparison.failed == (edit == Edit::Nothing) {
                *percent += 100.0 / PAIRS as f64;
            }
        }
    }
    percents
}

#[test]
fn the_docs_have_the_rates() {
    let mut random = Random(1);
    let mut table = String::new();
    for conditions in CONDITIONS {
        write!(table, "| {} |", conditions.name).unwrap();
        for percent in percents_wrong(conditions, &mut random) {
            write!(table, " {percent:.0}% |").unwrap();
        }
        table.push('\n');
    }
    println!("{table}");
    let docs = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/diff.md");
    assert!(std::fs::read_to_string(docs).unwrap().contains(&table));
}
