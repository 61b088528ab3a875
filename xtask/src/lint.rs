//! rustfmt, and clippy with warnings denied, on every crate and test. ruff on the Python.

use std::process::Command;

use anyhow::Result;
use xtask::places;

use crate::shell::{Run, cargo};
use crate::{ebpf, setup};

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

pub fn run() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo().args([subcommand, "--version"]).succeeds() {
            eprintln!("Installing rustup's {component} component");
            Command::new("rustup").args(["component", "add", component]).run()?;
        }
    }
    cargo().args(["fmt", "--all", "--check"]).run()?;
    cargo().args(["fmt", "--check", "--manifest-path", "ebpf/Cargo.toml"]).run()?;
    for task in [&["check"][..], &["format", "--check"]] {
        let mut ruff = Command::new(setup::ruff()?);
        ruff.args(task).args(["--no-cache", "--line-length=120"]).arg(places::checkout().join("tests")).run()?;
    }
    // In the tests' profile, so that SQLite and the procedural macros are compiled once for both.
    cargo().args(["clippy", "--release", "--workspace", "--all-targets"]).args(DENY_WARNINGS).run()?;
    ebpf::cargo("clippy")?.args(DENY_WARNINGS).run()
}
