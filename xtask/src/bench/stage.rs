//! What a benchmark runs on: built programs, the simulator and a scratch folder.

use std::fs;
use std::path::PathBuf;
use std::process::{self, Command};

use anyhow::{Context, Result};
use xtask::places;
use xtask::release::Release;

use crate::shell::{Run, cargo};
use crate::{apps, setup};

pub struct Stage {
    /// The newest that could be had.
    pub release: Release,
    folder: PathBuf,
}

impl Stage {
    /// Builds gpu-trace, and these programs or sets of tests/apps.
    pub fn new(programs: &[&str]) -> Result<Self> {
        let release = *setup::for_tests(&Release::BOTH)?
            .ready
            .first()
            .context("no ROCm release could be installed")?;
        cargo()
            .args(["build", "--release", "--quiet", "--workspace", "--bins"])
            .run()?;
        if !programs.is_empty() {
            apps::build(
                &[release],
                &programs.iter().map(ToString::to_string).collect::<Vec<_>>(),
            )?;
        }
        let folder = places::target().join(format!("bench-{}", process::id()));
        fs::create_dir_all(&folder)?;
        Ok(Self { release, folder })
    }

    pub fn app(&self, name: &str) -> PathBuf {
        self.release.apps().join(name)
    }

    /// A path that lasts as long as the stage.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Runs the command that is appended, on a GPU that skips the bodies of kernels.
pub fn on_simulator(options: &[&str]) -> Command {
    let mut simulator = Command::new(places::program("gpu-sim"));
    simulator.arg("--skip-kernels").args(options).arg("--");
    simulator
}

pub fn gpu_trace() -> Command {
    Command::new(places::program("gpu-trace"))
}

/// Reads the words `NAME=VALUE` of a program's output.
pub fn figures<const COUNT: usize>(output: &str, names: [&str; COUNT]) -> Result<[f64; COUNT]> {
    let mut values = [0.0; COUNT];
    for (value, name) in values.iter_mut().zip(names) {
        let found = output
            .split_whitespace()
            .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
        *value = found.with_context(|| format!("no {name} in this output:\n{output}"))?;
    }
    Ok(values)
}
