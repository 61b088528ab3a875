//! The settings of every property test. The seed is fixed, so a failure repeats.
//! `PROPTEST_RNG_SEED` and `PROPTEST_CASES` explore further.

use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    let given = Config::default();
    let is_given = |variable| std::env::var_os(variable).is_some();
    Config {
        cases: if is_given("PROPTEST_CASES") {
            given.cases
        } else {
            cases
        },
        rng_seed: if is_given("PROPTEST_RNG_SEED") {
            given.rng_seed
        } else {
            RngSeed::Fixed(1)
        },
        failure_persistence: None,
        ..given
    }
}
