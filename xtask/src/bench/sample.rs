//! Repeated measurements. A busy machine disturbs neighbouring runs alike, so rivals take turns and are compared by round.

use std::{array, fmt};

use anyhow::Result;

/// One figure's value in each round.
#[derive(Clone, Debug, Default)]
pub struct Sample(Vec<f64>);

/// Measures each rival once in every round, and starts each round with the next of them. A run gives `FIGURES` values.
pub fn interleave<Rival, const RIVALS: usize, const FIGURES: usize>(
    rounds: usize,
    rivals: [Rival; RIVALS],
    mut measure: impl FnMut(&Rival) -> Result<[f64; FIGURES]>,
) -> Result<[[Sample; FIGURES]; RIVALS]> {
    let mut samples: [[Sample; FIGURES]; RIVALS] =
        array::from_fn(|_| array::from_fn(|_| Sample::default()));
    for rival in (0..rounds).flat_map(|round| (0..RIVALS).map(move |turn| (round + turn) % RIVALS))
    {
        for (sample, value) in samples[rival].iter_mut().zip(measure(&rivals[rival])?) {
            sample.push(value);
        }
    }
    Ok(samples)
}

impl Sample {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    pub fn min(&self) -> f64 {
        self.0.iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn max(&self) -> f64 {
        self.0.iter().copied().fold(f64::NEG_INFINITY, f64::max)
    }

    pub fn share_above_zero(&self) -> f64 {
        self.0.iter().filter(|&&value| value > 0.0).count() as f64 / self.0.len() as f64
    }

    /// The difference in each round.
    pub fn minus(&self, other: &Self) -> Self {
        self.0
            .iter()
            .zip(&other.0)
            .map(|(ours, theirs)| ours - theirs)
            .collect()
    }
}

impl FromIterator<f64> for Sample {
    fn from_iter<Values: IntoIterator<Item = f64>>(values: Values) -> Self {
        Self(values.into_iter().collect())
    }
}

/// The median, and the range unless all values are equal.
impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let median = self.median();
        let min = self.min();
        let max = self.max();
        let is_whole = self.0.iter().all(|value| value.fract() == 0.0);
        let decimals = if is_whole {
            0
        } else {
            [100.0, 10.0]
                .iter()
                .filter(|&&limit| median.abs() < limit)
                .count()
        };
        write!(formatter, "{median:.decimals$}")?;
        if min < max {
            write!(formatter, " ({min:.decimals$} to {max:.decimals$})")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rivals_take_turns_at_going_first() {
        let mut clock = 0.0;
        let tick = |offset: &f64| {
            clock += 1.0;
            Ok([clock + offset])
        };
        let [[first], [second]] = interleave(3, [0.0, 100.0], tick).unwrap();
        assert_eq!(first.0, [1.0, 4.0, 5.0]);
        assert_eq!(second.minus(&first).0, [101.0, 99.0, 101.0]);
    }

    #[test]
    fn a_sample_shows_its_median_and_range() {
        let shown = |values: &[f64]| Sample(values.to_vec()).to_string();
        assert_eq!(shown(&[900.4, 120.0, 130.2]), "130 (120 to 900)");
        assert_eq!(shown(&[2.0, -0.5, 1.0, 8.0]), "1.50 (-0.50 to 8.00)");
        assert_eq!(shown(&[0.0, 0.0]), "0");
    }
}
