//! Pairs the kernels of two runs by name and shape, and brings both runs to the same amount of work.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc};

use gpu_trace_common::collective::is_collective;

use super::{
    change::{Change, Changes, Means},
    work::{Launches, Size, Work},
};

/// Fewer calls than these say nothing of a run's length, as they may be its set-up.
const MIN_CALLS_FOR_LENGTH: u64 = 3;
/// Runs whose lengths differ by less than this are not said to differ.
pub const SAME_LENGTH: f64 = 0.02;
/// Calls in a step that differ by less than this factor are the same, but for a step that was cut short.
const SAME_CALLS: f64 = 1.3;
/// Without steps, calls may come at random. A count is believed to differ beyond so many of its standard errors.
const COUNT_DEVIATE: f64 = 3.0;
/// Work that comes every so many steps can fall this many times as often into one run as into another of its length.
const PHASE_FACTOR: f64 = 2.0;
/// A pause of the system multiplies a short launch, so a single one must have had this share of the time.
pub const SHARE_FOR_ONE_CALL: f64 = 0.1;

/// Holds the kernels of two runs, side by side.
pub struct Matching<'a> {
    pub runs: [&'a Work; 2],
    pub kernels: Vec<KernelPair>,
    /// Whether both runs have steps, and a step means the same in both.
    pub has_steps: bool,
    /// How many times as much work the second run did.
    pub length: f64,
    /// The compute time of the first run.
    baseline_ns: f64,
}

/// Holds the shapes of the kernels that have one name.
pub struct KernelPair {
    pub name: Arc<str>,
    pub is_collective: bool,
    pub shapes: Vec<ShapePair>,
}

/// Holds the launches of one shape in both runs. One of them may have none.
#[derive(Default)]
pub struct ShapePair {
    /// It is `None` for all the sizes that only one run has, which are taken for the same work.
    pub size: Option<Size>,
    pub runs: [Launches; 2],
    /// Every sum that has the shape needs these, and they take a pass over its durations.
    means: OnceCell<Means>,
}

impl<'a> Matching<'a> {
    pub fn of(before: &'a Work, after: &'a Work) -> Self {
        let mut matching = Self {
            runs: [before, after],
            kernels: pair([before, after]),
            has_steps: false,
            length: 1.0,
            baseline_ns: before.compute_ns() as f64,
        };
        let steps = after.gpu_steps as f64 / before.gpu_steps.max(1) as f64;
        matching.has_steps = before.has_steps() && after.has_steps() && matching.steps_agree(steps);
        matching.length = if matching.has_steps {
            steps
        } else {
            matching.length_by_calls()
        };
        matching
    }

    pub fn shapes(&self) -> impl Iterator<Item = &ShapePair> {
        self.kernels.iter().flat_map(|kernel| &kernel.shapes)
    }

    pub fn has_named_steps(&self) -> bool {
        let [before, after] = self.runs;
        before.step_name.is_some() && before.step_name == after.step_name
    }

    /// An inferred step may be a part of the loop in one run, and all of it in the other. Then no kernel is launched
    /// equally often in a step of each.
    fn steps_agree(&self, steps: f64) -> bool {
        let [before, _] = self.runs;
        if self.has_named_steps() {
            return true;
        }
        let mut has_common_kernel = false;
        let mut has_several_kernels = false;
        for (number, kernel) in self.kernels.iter().enumerate() {
            let calls = |run: usize| -> f64 {
                (kernel.shapes.iter())
                    .map(|shape| shape.runs[run].steady.count as f64)
                    .sum()
            };
            has_several_kernels |= number > 1;
            if calls(0) >= before.step_count() as f64 && calls(1) > 0.0 {
                has_common_kernel = true;
                if (calls(1) / calls(0) / steps).ln().abs() < SAME_CALLS.ln() {
                    return true;
                }
            }
        }
        has_several_kernels && !has_common_kernel
    }

    /// The ratio of calls that most launches agree on. Of two, it is the one nearer to runs of equal length.
    fn length_by_calls(&self) -> f64 {
        let mut ratios: Vec<_> = (self.shapes().map(ShapePair::calls))
            .filter(|&[before, after]| before.min(after) >= MIN_CALLS_FOR_LENGTH as f64)
            .map(|[before, after]| (after / before, before.min(after)))
            .collect();
        ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
        let half = ratios.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
        let mut seen = 0.0;
        let mut medians = Vec::new();
        for (ratio, weight) in ratios {
            if seen <= half && seen + weight >= half {
                medians.push(ratio);
            }
            seen += weight;
        }
        (medians.into_iter())
            .min_by(|a, b| a.ln().abs().total_cmp(&b.ln().abs()))
            .unwrap_or(1.0)
    }

    /// How often the second run would have launched this shape, had it been as long as the first.
    pub fn calls_at_equal_length(&self, shape: &ShapePair) -> f64 {
        let [before, after] = shape.calls();
        let scaled = after / self.length;
        if !shape.is_in_both() {
            return scaled;
        }
        let is_chance = !self.has_steps
            && (scaled / before).ln().abs() < COUNT_DEVIATE * (1.0 / before + 1.0 / after).sqrt();
        // Set-up takes as many calls in a long run as in a short one.
        let is_set_up =
            before == after && (!self.has_steps || before < self.runs[0].step_count() as f64);
        if is_chance || is_set_up {
            before
        } else {
            scaled
        }
    }

    /// The time of one call. A run that lacks the shape gets the other's.
    pub fn per_call(&self, shape: &ShapePair, tests: usize) -> Changes {
        let [before, after] = shape.runs.each_ref().map(Launches::judged);
        let means = shape
            .means
            .get_or_init(|| match (before.count, after.count) {
                (0, _) => Means::of(after, after),
                (_, 0) => Means::of(before, before),
                _ => Means::of(before, after),
            });
        let mut changes = Changes::of_means(*means, tests);
        let is_slight = (before.total_ns as f64) < SHARE_FOR_ONE_CALL * self.baseline_ns
            && (after.total_ns as f64) < self.baseline_ns;
        if shape.is_single() && is_slight {
            for change in &mut changes.0 {
                change.chance += change.log_ratio().abs();
            }
        }
        changes
    }

    /// The time of the first run's calls of the shapes that both have, at each run's time per call.
    pub fn same_calls<'s>(
        &self,
        shapes: impl IntoIterator<Item = &'s ShapePair>,
        tests: usize,
    ) -> Changes {
        let terms: Vec<_> = (shapes.into_iter())
            .filter(|shape| shape.is_in_both())
            .map(|shape| {
                let [calls, _] = shape.calls();
                self.per_call(shape, tests).times(calls, calls)
            })
            .collect();
        // The kernels of a slow step are slow together, and must not seem to be so many proofs.
        Changes::sum(&terms, |sum, chance| sum + chance)
    }

    /// The time of all calls, for runs of equal length.
    pub fn all_calls<'s>(&self, shapes: impl IntoIterator<Item = &'s ShapePair>) -> Changes {
        let terms: Vec<_> = (shapes.into_iter())
            .map(|shape| {
                self.per_call(shape, 1)
                    .times(shape.calls()[0], self.calls_at_equal_length(shape))
            })
            .collect();
        Changes::sum(&terms, f64::hypot)
    }

    pub fn compute_shapes(&self) -> impl Iterator<Item = &ShapePair> {
        self.shapes_of(false)
    }

    pub fn shapes_of(&self, collectives: bool) -> impl Iterator<Item = &ShapePair> {
        (self.kernels.iter())
            .filter(move |kernel| kernel.is_collective == collectives)
            .flat_map(|kernel| &kernel.shapes)
    }

    /// The share of the first run's compute time that the second surely adds by launching more, or by launching other
    /// kernels in place of some. Counts have no noise, however few of the steps have those launches.
    pub fn share_added_by_calls(&self) -> f64 {
        let mut added = 0.0;
        let [mut gone, mut new] = [0.0; 2];
        for shape in self.compute_shapes() {
            let Changes([call, _]) = self.per_call(shape, 1);
            let per_call = call.before.min(call.after);
            let before = per_call * shape.calls()[0];
            let after = per_call * self.calls_at_equal_length(shape);
            if shape.is_in_both() {
                added += (after - PHASE_FACTOR * before).max(0.0);
            } else {
                gone += before;
                new += after;
            }
        }
        // New kernels that replace none may be a phase which the first run did not reach.
        if gone > 0.0 {
            added += (new - PHASE_FACTOR * gone).max(0.0);
        }
        added / self.baseline_ns.max(1.0)
    }

    /// The compute time that the second run saves by launching less, net of what it launches more. A kernel that has
    /// taken over the work of others may be slower by this much.
    pub fn saved_by_fewer_calls(&self) -> f64 {
        let saved = |shape: &ShapePair| {
            let Changes([_, Change { after, .. }]) = self.per_call(shape, 1);
            after * (shape.calls()[0] - self.calls_at_equal_length(shape))
        };
        self.compute_shapes().map(saved).sum::<f64>().max(0.0)
    }
}

impl ShapePair {
    /// The calls that are judged, in each run.
    pub fn calls(&self) -> [f64; 2] {
        self.runs.each_ref().map(|it| it.judged().count as f64)
    }

    pub fn is_in_both(&self) -> bool {
        !self.calls().contains(&0.0)
    }

    pub fn is_single(&self) -> bool {
        self.is_in_both() && self.calls().contains(&1.0)
    }
}

fn pair(runs: [&Work; 2]) -> Vec<KernelPair> {
    let mut kernels = BTreeMap::<&Arc<str>, BTreeMap<Option<Size>, ShapePair>>::new();
    for (run, work) in runs.into_iter().enumerate() {
        for (shape @ (name, size), launches) in &work.shapes {
            let size = size.filter(|_| runs[1 - run].shapes.contains_key(shape));
            let pair = kernels.entry(name).or_default().entry(size).or_default();
            pair.size = size;
            pair.runs[run].merge(launches);
        }
    }
    (kernels.into_iter())
        .map(|(name, shapes)| KernelPair {
            name: name.clone(),
            is_collective: is_collective(name),
            shapes: shapes.into_values().collect(),
        })
        .collect()
}
