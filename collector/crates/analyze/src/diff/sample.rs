//! Tells a change in a kernel's time from noise, by Yuen's test: Welch's t-test on trimmed means.
//!
//! Trimming keeps a slow first call, or an interrupted one, from either faking a change or hiding one. It also hides
//! slow calls that are rare but keep coming, so the plain mean is tested too.

use serde::Serialize;

/// Of a kernel's calls, this share is set aside at each end, rounded up.
const TRIMMED: f64 = 0.05;
const MIN_CALLS_TO_TRIM: u64 = 5;
/// Durations are known only this well, in percent.
const RESOLUTION: f64 = 1.0;

/// Sums up a kernel's times in one recording.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub calls: u64,
    pub total_ns: u64,
    /// The trimmed mean.
    typical_ns: f64,
    #[serde(skip)]
    trimmed: Mean,
    #[serde(skip)]
    plain: Mean,
}

/// Says by which mean a kernel's times were compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    TrimmedMean,
    Mean,
}

/// Holds a mean of durations, and how uncertain it is.
#[derive(Clone, Copy, Debug)]
pub struct Mean {
    pub ns: f64,
    /// The squared standard error of the mean.
    error: f64,
    kept: u64,
}

impl Sample {
    /// Sums up durations that come in rising order, each with how often it occurred.
    pub fn of(durations: &[(f64, u64)], total_ns: u64) -> Option<Self> {
        let calls: u64 = durations.iter().map(|(_, count)| count).sum();
        let trimmed = if calls < MIN_CALLS_TO_TRIM {
            0
        } else {
            (calls as f64 * TRIMMED).ceil() as u64
        };
        let trimmed = Mean::of(durations, calls, trimmed)?;
        Some(Self {
            calls,
            total_ns,
            typical_ns: trimmed.ns,
            trimmed,
            plain: Mean::of(durations, calls, 0)?,
        })
    }

    pub fn mean(self, measure: Measure) -> Mean {
        match measure {
            Measure::TrimmedMean => self.trimmed,
            Measure::Mean => self.plain,
        }
    }
}

impl Mean {
    /// Sets `trimmed` calls aside at each end.
    fn of(durations: &[(f64, u64)], calls: u64, trimmed: u64) -> Option<Self> {
        let kept = calls - 2 * trimmed;
        let mut seen = 0;
        let mut middle: Vec<_> = (durations.iter())
            .filter_map(|&(duration, count)| {
                let before = seen;
                seen += count;
                let count = seen
                    .min(calls - trimmed)
                    .saturating_sub(before.max(trimmed));
                (count > 0).then_some((duration, count))
            })
            .collect();
        let sum = |items: &[(f64, u64)], of: &dyn Fn(f64) -> f64| -> f64 {
            items
                .iter()
                .map(|&(duration, count)| of(duration) * count as f64)
                .sum()
        };
        let ns = sum(&middle, &|duration| duration) / kept as f64;
        // For the spread, each call that was set aside counts as the nearest that was kept.
        middle.first_mut()?.1 += trimmed;
        middle.last_mut()?.1 += trimmed;
        let mean = sum(&middle, &|duration| duration) / calls as f64;
        let error =
            sum(&middle, &|duration| (duration - mean).powi(2)) / (kept * (kept - 1)).max(1) as f64;
        Some(Self { ns, error, kept })
    }

    /// The change from this mean to `after`, in percent.
    pub fn change_to(&self, after: &Self) -> f64 {
        100.0 * (after.ns - self.ns) / self.ns.max(1.0)
    }

    /// The change, in percent, that noise exceeds once in a hundred times. A single call shows no noise.
    pub fn noise_with(&self, after: &Self) -> Option<f64> {
        let share = |sample: &Self| {
            Some(sample.error.powi(2) / sample.kept.checked_sub(1).filter(|&n| n > 0)? as f64)
        };
        let error = self.error + after.error;
        let degrees_of_freedom = error.powi(2) / (share(self)? + share(after)?);
        Some(
            (100.0 * critical_t(degrees_of_freedom) * error.sqrt() / self.ns.max(1.0))
                .max(RESOLUTION),
        )
    }
}

/// Student's t for 99%, two-sided, rounded towards caution.
fn critical_t(degrees_of_freedom: f64) -> f64 {
    const TABLE: [(f64, f64); 9] = [
        (120., 2.62),
        (30., 2.75),
        (15., 2.95),
        (10., 3.17),
        (7., 3.5),
        (5., 4.04),
        (4., 4.61),
        (3., 5.85),
        (2., 9.93),
    ];
    TABLE
        .iter()
        .find(|(least, _)| degrees_of_freedom >= *least)
        .map_or(63.66, |&(_, t)| t)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_and_its_error_are_yuens() {
        // Kept are 2, 4 and 6. Winsorized they are 2, 2, 4, 6, 6, with squared distances that sum to 16.
        let sample = Sample::of(&[(1.0, 1), (2.0, 1), (4.0, 1), (6.0, 1), (900.0, 1)], 913)
            .unwrap()
            .trimmed;
        assert_eq!((sample.ns, sample.error), (4.0, 16.0 / 6.0));
        let noise = sample.noise_with(&sample).unwrap();
        assert!(
            (noise - 100.0 * 4.61 * (32.0_f64 / 6.0).sqrt() / 4.0).abs() < 1e-9,
            "{noise}"
        );
        assert!(Sample::of(&[], 0).is_none());
        assert!(
            Sample::of(&[(5.0, 1)], 5)
                .unwrap()
                .trimmed
                .noise_with(&sample)
                .is_none()
        );
    }
}
