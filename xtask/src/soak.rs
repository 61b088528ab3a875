//! Runs the campaigns of tests/e2e/tests/soak at full length.

use std::{fs, process};

use anyhow::{Result, bail, ensure};
use xtask::places;
use xtask::release::Release;
use xtask::test_run::{self, Skip};

use crate::shell::{Run, cargo};
use crate::test::EVERYTHING;
use crate::{apps, setup};

#[derive(clap::Args)]
pub struct Options {
    /// Do only the runs whose names contain this, such as a campaign or one failed run
    filter: Option<String>,
    /// The number of runs in each campaign
    #[arg(long, default_value_t = 1000)]
    runs: u64,
    /// Chooses the settings of every run
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub fn run(options: &Options) -> Result<()> {
    let setup = setup::for_tests(&Release::BOTH)?;
    if let Some(missing) = setup.missing.first() {
        bail!("{missing}");
    }
    cargo()
        .arg("build")
        .args(EVERYTHING)
        .args(["--bins", "--test", "soak"])
        .run()?;
    apps::build(&setup.ready, &[])?;

    let log = places::target().join(format!("skips-{}", process::id()));
    fs::write(&log, "")?;
    let mut soak = cargo();
    soak.arg("test")
        .args(EVERYTHING)
        .args(["--test", "soak"])
        .args(&options.filter)
        .env(test_run::SKIP_LOG, &log);
    soak.env(test_run::SOAK_RUNS, options.runs.to_string())
        .env(test_run::SOAK_SEED, options.seed.to_string());
    let passed = soak.status()?.success();
    let skips = Skip::read_all(&log)?;
    fs::remove_file(log)?;

    ensure!(
        passed,
        "some runs failed; repeat one with `cargo xtask soak --seed {} NAME`",
        options.seed
    );
    if let Some(skip) = skips.first() {
        bail!("{} runs were skipped: {}", skips.len(), skip.reason);
    }
    Ok(())
}
