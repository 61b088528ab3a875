//! Decides what has become slower, and what of that fails.

use std::borrow::Cow;

use super::{
    FailOn, Limit,
    change::{Allowance, Change, Changes, Measure, Verdict},
    matching::{KernelPair, Matching, ShapePair},
    model::{Calls, Judgement, Kernel, Pair, Quantity, Sample, Shape, Time},
    times::Times,
    work::Spent,
};

/// Judges two runs against a limit.
pub struct Judge<'a> {
    matching: &'a Matching<'a>,
    limit: &'a Limit,
    /// The compute time of like work.
    like_work: Changes,
    saved_ns: f64,
    /// How many shapes could each fail.
    tests: usize,
}

impl<'a> Judge<'a> {
    pub fn new(matching: &'a Matching, limit: &'a Limit) -> Self {
        Self {
            matching,
            limit,
            like_work: matching.all_calls(matching.compute_shapes()),
            saved_ns: matching.saved_by_fewer_calls(),
            tests: (matching.compute_shapes())
                .filter(|shape| shape.is_in_both())
                .count(),
        }
    }

    /// The compute time comes first.
    pub fn times(&self) -> Vec<Time> {
        let matching = self.matching;
        let mut times = vec![self.compute(Quantity::Compute, 1)];
        if matching.has_steps {
            // Steps that differ from one another show less than their kernels do, and some kernels are in no step.
            times.push(if matching.runs.iter().all(|work| work.is_mostly_steps()) {
                let changes = matching.same_calls(matching.compute_shapes(), 1);
                time(Quantity::SameLaunches, changes, |_| self.kernel_allowance())
            } else {
                time(Quantity::WholeRun, self.like_work, |it| {
                    self.limit.of(it.before)
                })
            });
        }
        let Spent {
            wall,
            mut collectives,
            host,
            ..
        } = self.of_steps(1);
        if !matching.has_steps {
            collectives = matching.all_calls(matching.shapes_of(true));
        }
        let whole_ns = wall.by(Measure::TrimmedMean).before;
        let has_compute = matching.compute_shapes().next().is_some();
        for (quantity, flag, changes) in [
            (Quantity::Wall, FailOn::Wall, wall),
            (Quantity::Collectives, FailOn::Collectives, collectives),
            (Quantity::Host, FailOn::Host, host),
        ] {
            let can_fail =
                self.limit.includes(flag) || (flag == FailOn::Collectives && !has_compute);
            // A time that was next to nothing may double and not matter, so the limit is a share of the wall time.
            let allowance =
                |it: Change| self.limit.of(whole_ns.max(it.before)).filter(|_| can_fail);
            times.push(time(quantity, changes, allowance));
        }
        times.retain(|it| it.name == Quantity::Compute || it.before_ns + it.after_ns > 0.0);
        times
    }

    pub fn compute(&self, quantity: Quantity, tests: usize) -> Time {
        let changes = if self.matching.has_steps {
            let added = self.matching.share_added_by_calls();
            let changes = self.of_steps(tests).compute;
            if 100.0 * added > self.limit.percent.unwrap_or(0.0) {
                changes.explained_by(added)
            } else {
                changes
            }
        } else {
            self.like_work
        };
        time(quantity, changes, |change| self.limit.of(change.before))
    }

    /// Without steps, each run is a single one.
    fn of_steps(&self, tests: usize) -> Spent<Changes> {
        let matching = self.matching;
        let [before, after] = matching.runs.map(|work| match matching.has_steps {
            true => work.steps.clone(),
            false => work.whole.map(|time| Times::from_iter([time])),
        });
        let scale = if matching.has_steps {
            1.0
        } else {
            1.0 / matching.length
        };
        let compare = |before, after| Changes::of(before, after, tests).times(1.0, scale);
        Spent {
            compute: compare(&before.compute, &after.compute),
            collectives: compare(&before.collectives, &after.collectives),
            wall: compare(&before.wall, &after.wall),
            host: compare(&before.host, &after.host),
        }
    }

    /// How much time kernels may add by being slower.
    fn kernel_allowance(&self) -> Allowance {
        Some(self.limit.of(self.compute_ns())? + self.saved_ns)
    }

    fn compute_ns(&self) -> f64 {
        self.like_work.by(Measure::TrimmedMean).before.max(1.0)
    }

    /// `compute` is the judgement of the compute time as a whole.
    pub fn kernel(&self, pair: &KernelPair, compute: Judgement) -> Kernel {
        let is_gain = self
            .like_work
            .0
            .iter()
            .all(|it| it.verdict() == Verdict::Faster);
        let can_fail = !pair.is_collective && !is_gain;
        let allowance = self.kernel_allowance().filter(|_| can_fail);
        let shapes: Vec<_> = (pair.shapes.iter())
            .map(|shape| Shape {
                size: shape.size,
                calls: self.calls(std::slice::from_ref(shape), allowance),
            })
            .collect();
        let mut all = match &shapes[..] {
            [only] => only.calls,
            _ => self.calls(&pair.shapes, allowance),
        };
        // A new kernel, or more calls, cannot be told from noise here. They take the blame if the whole has failed.
        let is_to_blame = compute.fails
            && !pair.is_collective
            && (all.has_more_to_do || all.judgement.verdict == Verdict::Slower)
            && Some(all.added_percent) > self.limit.percent;
        all.judgement.fails |= is_to_blame || shapes.iter().any(|it| it.calls.judgement.fails);
        Kernel {
            name: pair.name.to_string(),
            collective: pair.is_collective,
            all,
            shapes,
        }
    }

    fn calls(&self, shapes: &[ShapePair], allowance: Allowance) -> Calls {
        let matching = self.matching;
        let [before, after] = [0, 1].map(|run| sample(shapes, run));
        let (measure, change) = matching
            .same_calls(shapes, self.tests)
            .decide(|_| allowance);
        let common = shapes.iter().filter(|shape| shape.is_in_both());
        let calls: f64 = common.clone().map(|shape| shape.calls()[0]).sum();
        let mut judgement = judgement(measure, change, allowance);
        let mut per_call_ns = [change.before / calls, change.after / calls];
        if common.clone().all(ShapePair::is_single) {
            judgement.noise_percent = None;
            judgement.drift_percent = None;
            if change.log_ratio().abs() >= std::f64::consts::LN_2 {
                let is_slower = change.after > change.before;
                judgement.verdict = if is_slower {
                    Verdict::Slower
                } else {
                    Verdict::Faster
                };
            }
        }
        if calls == 0.0 {
            judgement.verdict = if before.is_none() {
                Verdict::New
            } else {
                Verdict::Gone
            };
            judgement.change_percent = None;
            per_call_ns = [before, after].map(|it| it.map_or(0.0, |it| it.typical_ns));
        }
        let total = matching.all_calls(shapes).by(measure);
        let added = total.after - total.before;
        Calls {
            has_more_to_do: added > 2.0 * (change.after - change.before).max(0.0) + 1.0,
            judgement,
            added_percent: 100.0 * added / self.compute_ns(),
            before,
            after,
            per_call_ns: Pair {
                before: per_call_ns[0],
                after: per_call_ns[1],
            },
        }
    }
}

fn time(name: Quantity, changes: Changes, allowance: impl Fn(Change) -> Allowance) -> Time {
    let (measure, change) = changes.decide(&allowance);
    Time {
        name,
        judgement: judgement(measure, change, allowance(change)),
        before_ns: change.before,
        after_ns: change.after,
    }
}

fn judgement(measure: Measure, change: Change, allowance: Allowance) -> Judgement {
    Judgement {
        verdict: change.verdict(),
        fails: change.exceeds(allowance),
        measure,
        change_percent: Some(change.percent()),
        noise_percent: Some(change.noise_percent()),
        drift_percent: Some(change.drift_percent()),
    }
}

fn sample(shapes: &[ShapePair], run: usize) -> Option<Sample> {
    let (first, rest) = shapes.split_first()?;
    let mut all = Cow::Borrowed(&first.runs[run]);
    for shape in rest {
        all.to_mut().merge(&shape.runs[run]);
    }
    let times = all.judged();
    (times.count > 0).then(|| Sample {
        calls: all.calls(),
        total_ns: all.total_ns(),
        typical_ns: times.trimmed_mean(times.count).ns,
    })
}
