//! Running other programs, with errors that show the whole command.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xtask::places;

pub trait Run {
    /// Runs to the end, and fails unless the command succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, and returns the trimmed standard output.
    fn read(&mut self) -> Result<String>;
    /// Whether the command succeeds. Its output is dropped.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start {self:?}"))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start {self:?}"))?;
        ensure!(
            output.status.success(),
            "{self:?} failed ({})",
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

/// Cargo, in the root of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(places::checkout());
    cargo
}

/// A cargo command that shares all that is compiled with other builds, but leaves their programs in place.
pub fn cargo_into(folder: &Path, subcommand: &str) -> Command {
    let mut cargo = cargo();
    cargo
        .arg(subcommand)
        .arg("--target-dir")
        .arg(folder)
        .env("CARGO_BUILD_BUILD_DIR", places::target());
    cargo
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// Waits until no other process holds `path`, and holds it until the result is dropped.
pub fn lock(path: &Path) -> Result<File> {
    let open = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        File::create(path)
    };
    let file = open().with_context(|| format!("cannot create {}", path.display()))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another xtask to release {}", path.display());
        file.lock()?;
    }
    Ok(file)
}
