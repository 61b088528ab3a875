//! Compares two runs by the compute time of a step, or else of like work, and by their kernels.
//!
//! `load` reads each run, and `gather` sums it up as its `work`, in the steps that `length` picks. `matching` pairs their
//! kernels, `change` tells a change from noise, and `judge` applies the limit. That gives a `model`, which is the JSON,
//! and from which `text` makes the page.

mod change;
mod gather;
mod judge;
mod length;
mod load;
mod matching;
mod model;
#[cfg(test)]
mod random;
#[cfg(test)]
mod simulation;
mod spellings;
#[cfg(test)]
mod tests;
mod text;
mod times;
mod work;

use std::path::PathBuf;

use anyhow::{Result, ensure};

pub use self::model::Comparison;
use self::{
    change::Verdict,
    judge::Judge,
    matching::{Matching, ShapePair},
    model::{Kernel, Pair, Quantity, Side},
    work::Run,
};
use crate::selection::Selection;

/// Names a time that fails only on request, as it depends on much beside the program's kernels.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum FailOn {
    /// The wall time of a step
    Wall,
    /// The time in collectives, which is mostly waiting for other ranks
    Collectives,
    /// The time in which the GPU runs no kernel
    Host,
    /// All three
    All,
}

/// Says what makes a comparison fail.
#[derive(Default)]
pub struct Limit {
    /// Without it, nothing fails.
    pub percent: Option<f64>,
    pub fail_on: Vec<FailOn>,
}

impl Limit {
    fn of(&self, whole_ns: f64) -> Option<f64> {
        Some(whole_ns * self.percent? / 100.0)
    }

    fn includes(&self, time: FailOn) -> bool {
        self.fail_on.contains(&time) || self.fail_on.contains(&FailOn::All)
    }
}

impl Comparison {
    pub fn of(
        before: &[PathBuf],
        after: &[PathBuf],
        selection: &Selection,
        limit: &Limit,
    ) -> Result<Self> {
        let mut notes = Vec::new();
        let mut spellings = spellings::Spellings::default();
        let (before, old) = load::run(before, selection, &mut spellings, &mut notes)?;
        let (after, new) = load::run(after, selection, &mut spellings, &mut notes)?;
        let [old, new] = length::like_steps([&old, &new], &mut notes)?;
        Self::of_runs((before, &old), (after, &new), limit, notes)
    }

    fn of_runs(
        (before, old): (Side, &Run),
        (after, new): (Side, &Run),
        limit: &Limit,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let matching = Matching::of(&old.all, &new.all);
        let is_comparable = matching.has_steps || matching.shapes().any(ShapePair::is_in_both);
        ensure!(
            is_comparable || limit.percent.is_none(),
            "{} and {} have no kernel in common, so nothing can pass; give recordings of the same program",
            before.file,
            after.file
        );
        let judge = Judge::new(&matching, limit);
        let mut times = judge.times();
        let compute = times[0].judgement;
        if old.gpus > 1 && new.gpus > 1 {
            let busiest = Matching::of(&old.busiest.1, &new.busiest.1);
            if busiest.has_steps == matching.has_steps {
                let time = Judge::new(&busiest, limit).compute(Quantity::BusiestGpu, new.gpus);
                if time.judgement.verdict == Verdict::Slower {
                    notes.push(format!(
                        "The busiest in {} is {}.",
                        after.file, new.busiest.0
                    ));
                }
                times.insert(1, time);
            }
        }
        let mut kernels: Vec<_> = (matching.kernels.iter())
            .map(|pair| judge.kernel(pair, compute))
            .collect();
        let rank = |kernel: &Kernel| (!kernel.all.judgement.fails, kernel.collective);
        let weight = |kernel: &Kernel| kernel.all.added_percent.abs();
        kernels.sort_by(|a, b| rank(a).cmp(&rank(b)).then(weight(b).total_cmp(&weight(a))));
        let mut comparison = Self {
            schema: 1,
            failed: times.iter().any(|time| time.judgement.fails)
                || kernels.iter().any(|kernel| kernel.all.judgement.fails),
            fail_above_percent: limit.percent,
            before,
            after,
            steps: matching.has_steps.then(|| Pair {
                before: old.all.step_count(),
                after: new.all.step_count(),
            }),
            times,
            kernels,
            notes,
        };
        comparison.explain(matching.length);
        Ok(comparison)
    }
}
