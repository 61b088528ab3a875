//! Runs package managers, and tells packages that cannot be had from any other failure.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use xtask::places;

/// The error for packages that are not on offer here. It is the only excuse for a skipped test in CI.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

pub trait Fetch {
    /// Runs an installer, showing its output only if it fails.
    fn fetch(&mut self) -> Result<()> {
        self.fetch_output().map(drop)
    }

    /// Like `fetch`, and returns the standard output.
    fn fetch_output(&mut self) -> Result<String>;
}

impl Fetch for Command {
    fn fetch_output(&mut self) -> Result<String> {
        let output = self
            .env("LC_ALL", "C")
            .output()
            .with_context(|| format!("cannot start {self:?}"))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        for line in log.lines().skip(log.lines().count().saturating_sub(40)) {
            eprintln!("  {line}");
        }
        Err(unavailable(&log).map_or_else(
            || anyhow!("{self:?} failed ({})", output.status),
            Into::into,
        ))
    }
}

fn unavailable(log: &str) -> Option<Unavailable> {
    const OF_APT: [&str; 6] = [
        "Failed to fetch",
        "does not have a Release file",
        "Unable to locate package",
        "has no installation candidate",
        "unmet dependencies",
        "E: Release file for",
    ];
    const OF_MICROMAMBA: [&str; 4] = [
        "Could not solve for",
        "Download error",
        "Failed to download",
        "Transfer finalized",
    ];
    const OF_DNF: [&str; 1] = ["Unable to find a match"];
    const OF_PIP: [&str; 1] = ["No matching distribution found"];
    let is_refused_by_apt = log.contains("NO_PUBKEY") && log.contains("is not signed");
    if is_refused_by_apt || log.contains("Release signed by unknown key") {
        let advice = "this machine's debian-archive-keyring is too old to verify the archive; install a newer one";
        return Some(Unavailable(advice.into()));
    }
    let line = log.lines().find(|line| {
        OF_APT
            .iter()
            .chain(&OF_MICROMAMBA)
            .chain(&OF_DNF)
            .chain(&OF_PIP)
            .any(|sign| line.contains(sign))
    })?;
    Some(Unavailable(line.trim().into()))
}

/// Creates an environment of conda-forge packages.
pub fn conda(folder: &Path, packages: &[&str]) -> Result<()> {
    let micromamba =
        places::on_path("micromamba").ok_or(Unavailable("micromamba is not on PATH".into()))?;
    Command::new(micromamba)
        .args(["create", "--yes", "--channel=conda-forge", "--prefix"])
        .arg(folder)
        .args(packages)
        .fetch()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_packages_are_an_excuse() {
        let reason = |log| unavailable(log).map(|reason| reason.0);
        assert_eq!(
            reason("Reading...\nE: Unable to locate package x\n").unwrap(),
            "E: Unable to locate package x"
        );
        assert!(
            reason("W: NO_PUBKEY 1234\nE: The repository 'sid' is not signed.")
                .unwrap()
                .contains("keyring")
        );
        assert_eq!(
            reason("W: NO_PUBKEY 1234\nE: No space left on device"),
            None
        );
        assert_eq!(reason("chroot: Operation not permitted"), None);
    }
}
