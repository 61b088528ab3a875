//! Tells a change of time from noise.
//!
//! The test is Welch's, on the logarithm of the ratio, so that a run which has become much slower cannot hide behind its
//! own wider spread. It is made twice. Trimmed means keep a stall from either faking a change or hiding one. They also
//! hide slow calls that are rare but keep coming, which plain means show.

use std::f64::consts::LN_2;

use serde::Serialize;

use super::times::{Mean, Times};

/// The normal deviate that chance exceeds once in a hundred times.
const DEVIATE: f64 = 2.326;
/// Durations are known only this well.
const RESOLUTION: f64 = 0.01;
/// Clocks and temperature explain no more than this, so a larger trend within a run excuses no more.
const MAX_DRIFT: f64 = 0.1;
/// Real runs also change their pace from one stretch to the next, with no trend in either. So times that vary at all are
/// taken to drift by as much as they vary, up to this.
const UNSEEN_DRIFT: f64 = 0.02;

/// Says by which mean two runs were compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    TrimmedMean,
    Mean,
}

/// Says how the second run differs from the first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Slower,
    Faster,
    /// The change is within the noise.
    Same,
    New,
    Gone,
}

/// Holds one time in two runs. Its margins are logarithms of ratios.
#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub before: f64,
    pub after: f64,
    /// How far chance can move the ratio.
    pub chance: f64,
    /// How far the time moved within each run.
    drifts: [f64; 2],
    unseen_drift: f64,
}

/// Holds a change by the trimmed means, and the same by the plain ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Changes(pub [Change; 2]);

/// Says how much time may be added, in the unit of a [`Change`]. `None` allows any.
pub type Allowance = Option<f64>;

/// Holds what a comparison needs of the durations in two runs.
#[derive(Clone, Copy)]
pub struct Means {
    trimmed: [Mean; 2],
    plain: [Mean; 2],
    drifts: [f64; 2],
}

impl Means {
    pub fn of(before: &Times, after: &Times) -> Self {
        let fewest = before.count.min(after.count);
        Self {
            trimmed: [before, after].map(|times| times.trimmed_mean(fewest)),
            plain: [before, after].map(Times::mean),
            drifts: [before, after].map(Times::drift),
        }
    }
}

impl Changes {
    /// Compares mean durations. `tests` is how many such comparisons could each raise an alarm.
    pub fn of(before: &Times, after: &Times, tests: usize) -> Self {
        Self::of_means(Means::of(before, after), tests)
    }

    pub fn of_means(means: Means, tests: usize) -> Self {
        Self([means.trimmed, means.plain].map(|[old, new]| Change {
            before: old.ns,
            after: new.ns,
            chance: chance(old, new, tests),
            drifts: means.drifts,
            unseen_drift: old.spread().max(new.spread()).min(UNSEEN_DRIFT).ln_1p(),
        }))
    }

    /// Compares sums. Each term's margins count by its share. `join` adds up the chances: with `f64::hypot` if the terms
    /// vary independently, and plainly if they may vary together.
    pub fn sum(terms: &[Self], join: fn(f64, f64) -> f64) -> Self {
        Self([0, 1].map(|measure| {
            let terms = terms.iter().map(|term| term.0[measure]);
            let mut sum = Change {
                before: terms.clone().map(|term| term.before).sum(),
                after: terms.clone().map(|term| term.after).sum(),
                ..Change::default()
            };
            for term in terms {
                let shares = [
                    term.before / sum.before.max(1.0),
                    term.after / sum.after.max(1.0),
                ];
                sum.chance = join(sum.chance, term.chance * shares[0].max(shares[1]));
                sum.unseen_drift += term.unseen_drift * shares[0];
                for (run, share) in shares.into_iter().enumerate() {
                    sum.drifts[run] += term.drifts[run] * share;
                }
            }
            sum
        }))
    }

    /// Turns the times of one call into those of so many.
    pub fn times(self, calls_before: f64, calls_after: f64) -> Self {
        Self(self.0.map(|change| Change {
            before: change.before * calls_before,
            after: change.after * calls_after,
            ..change
        }))
    }

    /// Takes a growth by `share` as certain. If that is most of the plain means' growth, only the rest can be chance.
    pub fn explained_by(self, share: f64) -> Self {
        let [trimmed, mut plain] = self.0;
        let rest = plain.log_ratio() - share.ln_1p();
        if rest < share.ln_1p() {
            plain.chance = plain.chance.min(rest.abs());
        }
        Self([trimmed, plain])
    }

    /// The trimmed means decide, unless the plain ones show a slowdown that they do not.
    pub fn decide(self, allowance: impl Fn(Change) -> Allowance) -> (Measure, Change) {
        let severity = |it: Change| (it.exceeds(allowance(it)), it.verdict() == Verdict::Slower);
        let [trimmed, plain] = self.0;
        if severity(plain) > severity(trimmed) {
            (Measure::Mean, plain)
        } else {
            (Measure::TrimmedMean, trimmed)
        }
    }

    pub fn by(self, measure: Measure) -> Change {
        self.0[measure as usize]
    }
}

impl Change {
    pub fn log_ratio(self) -> f64 {
        (self.after.max(1.0) / self.before.max(1.0)).ln()
    }

    pub fn percent(self) -> f64 {
        100.0 * (self.after - self.before) / self.before.max(1.0)
    }

    /// A factor that is within the noise is more percent upwards than downwards. This is in the direction of the change.
    pub fn noise_percent(self) -> f64 {
        100.0 * self.noise().copysign(self.log_ratio()).exp_m1().abs()
    }

    pub fn drift_percent(self) -> f64 {
        100.0 * self.drift().exp_m1()
    }

    pub fn verdict(self) -> Verdict {
        match self.log_ratio() {
            ratio if ratio >= self.noise() => Verdict::Slower,
            ratio if ratio <= -self.noise() => Verdict::Faster,
            _ => Verdict::Same,
        }
    }

    /// Whether it is slower beyond the noise, and by more than is allowed on top of the drift.
    pub fn exceeds(self, allowance: Allowance) -> bool {
        let added = self.after - self.before * self.drift().exp();
        self.verdict() == Verdict::Slower && allowance.is_some_and(|allowed| added > allowed)
    }

    fn drift(self) -> f64 {
        let [before, after] = self.drifts.map(f64::abs);
        before
            .max(after)
            .max(self.unseen_drift)
            .min(MAX_DRIFT.ln_1p())
    }

    fn noise(self) -> f64 {
        self.chance.max(self.drift()).max(RESOLUTION.ln_1p())
    }
}

/// A single call shows no noise, and only a factor of 2 is believed of it.
fn chance(before: Mean, after: Mean, tests: usize) -> f64 {
    let means = [before, after];
    let [range_before, range_after] =
        means.map(|it| (it.longest.max(1.0) / it.shortest.max(1.0)).ln());
    let beyond_all_calls = LN_2 + range_before + range_after;
    let errors = means.map(|it| it.error / it.ns.max(1.0).powi(2));
    let error = errors[0] + errors[1];
    if before.kept < 2 || after.kept < 2 {
        return beyond_all_calls.min(LN_2 + DEVIATE * error.sqrt());
    }
    if error == 0.0 {
        return 0.0;
    }
    let share = |run: usize| errors[run].powi(2) / (means[run].kept - 1) as f64;
    let degrees_of_freedom = error.powi(2) / (share(0) + share(1));
    let spread = critical_t(degrees_of_freedom, tests) * error.sqrt();
    // However long it is, one stall must not make a change by itself.
    let calls = after.kept as f64;
    let without_longest = (after.ns * calls - after.longest) / (calls - 1.0);
    let stall = (after.ns.max(1.0) / without_longest.max(1.0)).ln();
    spread.max(2.0 * stall).min(beyond_all_calls)
}

/// The Student's t that any of so many `tests` exceeds once in a hundred times. Both steps err towards caution:
/// Bonferroni's rule by the normal tail's bound, and Wallace's from the normal deviate to t.
fn critical_t(degrees_of_freedom: f64, tests: usize) -> f64 {
    let square = DEVIATE.powi(2) + 2.0 * (tests.max(1) as f64).ln();
    (degrees_of_freedom * (square / (degrees_of_freedom - 0.5)).exp_m1()).sqrt()
}

#[cfg(test)]
mod tests {
    #[test]
    fn critical_values_are_close_above_students() {
        let published = [
            (3.0, 1, 4.541),
            (10.0, 1, 2.764),
            (120.0, 1, 2.357),
            (10.0, 10, 4.144),
            (30.0, 20, 3.646),
        ];
        for (degrees_of_freedom, tests, exact) in published {
            let ratio = super::critical_t(degrees_of_freedom, tests) / exact;
            assert!((0.999..1.08).contains(&ratio), "{ratio} of {exact}");
        }
    }
}
