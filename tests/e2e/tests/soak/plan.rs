//! How many runs a campaign has, and the dice that choose their settings.

use std::env;

use fastrand::Rng;
use xtask::test_run::{SOAK_RUNS, SOAK_SEED};

pub struct Plan {
    pub seed: u64,
    runs: Option<u64>,
}

impl Plan {
    pub fn from_environment() -> Self {
        let number = |name| {
            env::var(name).ok().map(|text| {
                text.parse()
                    .unwrap_or_else(|_| panic!("{name} is no number"))
            })
        };
        Self {
            seed: number(SOAK_SEED).unwrap_or(1),
            runs: number(SOAK_RUNS),
        }
    }

    /// The number and the dice of each run: `few` of them, unless more were asked for. A run's dice depend only on
    /// the seed and its number, so it can be repeated alone.
    pub fn runs(&self, few: u64) -> impl Iterator<Item = (u64, Rng)> {
        let mut dice = Rng::with_seed(self.seed);
        (0..self.runs.unwrap_or(few)).map(move |number| (number, dice.fork()))
    }
}

pub fn pick<T: Copy, const N: usize>(dice: &mut Rng, choices: [T; N]) -> T {
    choices[dice.usize(..N)]
}
