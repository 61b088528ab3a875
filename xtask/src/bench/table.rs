//! The results, as rows of the Markdown tables in docs/performance.md.

use super::sample::Sample;

pub const HEADER: &str =
    "| Work | gpu-trace | Baseline | Ratio | Target | Result |\n|---|---|---|---|---|---|";

pub struct Row<'a> {
    /// What was measured, and in which unit.
    work: &'a str,
    ours: &'a Sample,
    baseline: Option<(&'a str, &'a Sample)>,
}

impl<'a> Row<'a> {
    pub fn new(work: &'a str, ours: &'a Sample) -> Self {
        Self {
            work,
            ours,
            baseline: None,
        }
    }

    pub fn beside(self, name: &'a str, baseline: &'a Sample) -> Self {
        Self {
            baseline: Some((name, baseline)),
            ..self
        }
    }

    /// Prints the row with a target for the ratio of the medians.
    pub fn at_most_times(self, limit: f64) {
        let is_met = self
            .baseline
            .is_some_and(|(_, baseline)| self.ours.median() <= limit * baseline.median());
        self.judge(&format!("ratio at most {limit}"), is_met);
    }

    /// Prints the row with the target of being no more than the baseline. Noise alone seldom makes it more in three
    /// rounds out of four.
    pub fn within_noise(self) {
        let is_met = self
            .baseline
            .is_some_and(|(_, baseline)| self.ours.minus(baseline).share_above_zero() < 0.75);
        self.judge("no more, within noise", is_met);
    }

    pub fn judge(self, target: &str, is_met: bool) {
        self.print(target, if is_met { "met" } else { "**MISSED**" });
    }

    /// Prints a row that has no target.
    pub fn show(self) {
        self.print("", "");
    }

    fn print(self, target: &str, result: &str) {
        let Self {
            work,
            ours,
            baseline,
        } = self;
        let ratio = baseline
            .map(|(_, baseline)| ours.median() / baseline.median())
            .filter(|ratio| ratio.is_finite());
        let ratio = ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let baseline = baseline
            .map(|(name, baseline)| format!("{name}: {baseline}"))
            .unwrap_or_default();
        println!("| {work} | {ours} | {baseline} | {ratio} | {target} | {result} |");
    }
}
