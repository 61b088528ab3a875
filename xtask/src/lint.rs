//! rustfmt, and clippy and rustdoc with warnings denied, on every crate and test. ruff on the Python.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, bail};
use xtask::places;

use crate::shell::{Run, cargo};
use crate::{ebpf, setup};

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

pub fn run() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo().args([subcommand, "--version"]).succeeds() {
            eprintln!("Installing rustup's {component} component");
            Command::new("rustup")
                .args(["component", "add", component])
                .run()?;
        }
    }
    cargo().args(["fmt", "--all", "--check"]).run()?;
    for outside in ["ebpf/Cargo.toml", "fuzz/Cargo.toml"] {
        cargo()
            .args(["fmt", "--check", "--manifest-path", outside])
            .run()?;
    }
    for task in [&["check"][..], &["format", "--check"]] {
        let mut ruff = Command::new(setup::ruff()?);
        ruff.args(task)
            .args(["--no-cache", "--line-length=120"])
            .arg(places::checkout().join("tests"))
            .run()?;
    }
    check_features()?;
    // In the tests' profile, so that SQLite and the procedural macros are compiled once for both.
    cargo()
        .args(["clippy", "--release", "--workspace", "--all-targets"])
        .args(DENY_WARNINGS)
        .run()?;
    cargo()
        .args(["doc", "--release", "--workspace", "--lib", "--no-deps"])
        .arg("--document-private-items")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    ebpf::cargo("clippy")?.args(DENY_WARNINGS).run()
}

/// A program that is built alone must find its dependencies compiled as they are for the tests.
fn check_features() -> Result<()> {
    let crates = |selection: &str| {
        let tree = cargo()
            .args(["tree", "--prefix=none", "--format={p} {f}"])
            .args(selection.split(' '))
            .read()?;
        anyhow::Ok(BTreeSet::from_iter(
            tree.lines()
                .map(|line| line.trim_end_matches(" (*)").to_owned()),
        ))
    };
    let all = crates("--workspace")?;
    for program in ["gpu-trace", "gpu-sim"] {
        if let Some(alone) = crates(&format!("--edges=no-dev --package={program}"))?
            .difference(&all)
            .next()
        {
            let name = alone.rsplit_once(' ').map_or(&**alone, |(name, _)| name);
            let shared = all
                .iter()
                .rfind(|line| line.starts_with(name))
                .map_or("", |line| line);
            bail!(
                "{program} alone has `{alone}`, and the workspace `{shared}`; add what it lacks to features/Cargo.toml"
            );
        }
    }
    Ok(())
}
