//! Runs all tests, and ends with those that were skipped.

use std::collections::BTreeMap;
use std::process::Command;
use std::{fs, process};

use anyhow::{Result, anyhow, ensure};
use xtask::release::{Release, require_gpu};
use xtask::test_run::{self, Skip};
use xtask::{package, places};

use crate::setup::{self, Missing, Setup, Unavailable};
use crate::shell::{Run, cargo, cargo_into};
use crate::{apps, dist};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Run each crate's own tests, and only the main paths end to end
    #[arg(long, conflicts_with_all = ["hardware", "ci"])]
    quick: bool,
    /// Use this machine's GPU and ROCm instead of gpu-sim
    #[arg(long)]
    hardware: bool,
    /// Include the tests that could wedge the GPU
    #[arg(long, requires = "hardware")]
    rebootable: bool,
    /// Fail if a test is skipped, unless the packages of its release could not be had
    #[arg(long)]
    ci: bool,
}

pub const EVERYTHING: [&str; 2] = ["--release", "--workspace"];
/// All that has tests. The `main` of each program has none, and would need its library compiled once more.
const TARGETS: [&str; 3] = ["--lib", "--test=*", "--bin=xtask"];

pub fn run(options: &Options) -> Result<()> {
    if options.hardware {
        require_gpu().map_err(|reason| anyhow!(reason))?;
    }
    let releases: &[_] = if options.hardware {
        &[Release::Hardware]
    } else if options.quick {
        &[Release::Rocm7]
    } else {
        &Release::ALL
    };
    let Setup { ready, mut missing } = setup::for_tests(releases)?;
    cargo().args(["build", "--release"]).run()?;
    if !options.quick
        && let Err(error) = dist::build()
    {
        missing.push(Missing {
            name: "glibc",
            version: package::GLIBC,
            reason: error.downcast::<Unavailable>()?.0,
        });
    }
    apps::build(&ready, &[])?;

    if let Some(filter) = &options.filter {
        let listing = cargo_test(options).args(["--", "--list"]).read()?;
        ensure!(
            listing.lines().any(|line| line.ends_with(": test")),
            "no test that would run has `{filter}` in its name"
        );
    }
    let log = places::target().join(format!("skips-{}", process::id()));
    fs::write(&log, "")?;
    let mut test = cargo_test(options);
    let passed = test.env(test_run::SKIP_LOG, &log).status()?.success();
    let skips = Skip::read_all(&log)?;
    fs::remove_file(log)?;

    print!("{}", summary(&skips, &missing));
    ensure!(passed, "some tests failed; they are listed above");
    let unexcused = unexcused(&skips, &missing);
    ensure!(
        !options.ci || unexcused == 0,
        "a skip is a failure in CI, and {unexcused} of them have no excuse"
    );
    Ok(())
}

fn cargo_test(options: &Options) -> Command {
    let mut test = cargo_into(&places::target().join("unoptimized"), "test");
    test.arg("--config").arg(places::unoptimized());
    test.args(EVERYTHING).args(TARGETS);
    test.arg("--no-fail-fast").args(&options.filter);
    for (is_set, variable) in [
        (options.hardware, test_run::HARDWARE),
        (options.rebootable, test_run::REBOOTABLE),
        (options.quick, test_run::QUICK),
    ] {
        if is_set {
            test.env(variable, "1");
        }
    }
    test
}

fn unexcused(skips: &[Skip], missing: &[Missing]) -> usize {
    let is_excused = |skip: &Skip| {
        missing
            .iter()
            .any(|missing| skip.reason.contains(missing.version))
    };
    skips.iter().filter(|skip| !is_excused(skip)).count()
}

fn summary(skips: &[Skip], missing: &[Missing]) -> String {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for skip in skips {
        by_reason.entry(&skip.reason).or_default().push(&skip.test);
    }
    let mut text = format!("\nSkipped tests: {}\n", skips.len());
    for (reason, mut tests) in by_reason {
        tests.sort_unstable();
        text += &format!("  {reason}\n    {}\n", tests.join("\n    "));
    }
    text.extend(missing.iter().map(|missing| format!("{missing}\n")));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> ([Skip; 3], [Missing; 1]) {
        let skip = |test: &str, reason: String| Skip {
            test: test.into(),
            reason,
        };
        let skips = [
            skip("b::7.2", "needs root".into()),
            skip("a::6.3.3", test_run::not_installed(Release::Rocm6)),
            skip("a::7.2", "needs root".into()),
        ];
        (
            skips,
            [Missing {
                name: "ROCm",
                version: Release::Rocm6.name(),
                reason: "micromamba is not on PATH".into(),
            }],
        )
    }

    #[test]
    fn only_a_release_that_could_not_be_had_excuses_a_skip() {
        let (skips, missing) = example();
        assert_eq!(unexcused(&skips, &missing), 2);
        assert_eq!(unexcused(&skips, &[]), 3);
    }

    #[test]
    fn the_summary_groups_skips_and_ends_with_missing_releases() {
        let (skips, missing) = example();
        let expected = "
Skipped tests: 3
  ROCm 6.3.3 is not installed; run `cargo xtask setup`
    a::6.3.3
  needs root
    a::7.2
    b::7.2
The packages of ROCm 6.3.3 could not be had: micromamba is not on PATH
";
        assert_eq!(summary(&skips, &missing), expected);
    }
}
