//! Python packages, each set in a folder of its own.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::fetch::Fetch;
use super::host;

/// The Python that [`wheels`] are for.
pub const PYTHON_VERSION: &str = "3.11";

/// A command that installs the packages that are added to it into `folder`, without their dependencies.
pub fn pip(folder: &Path) -> Result<Command> {
    host::pip()?;
    let mut pip = Command::new("python3");
    // Most of a large package is never imported, and slow to compile.
    pip.args([
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--no-deps",
        "--target",
    ])
    .arg(folder);
    Ok(pip)
}

/// Unpacks wheels that are built for one version of Python, whichever the host has.
pub fn wheels(folder: &Path, packages: &[&str]) -> Result<()> {
    pip(folder)?
        .args([
            "--no-cache-dir",
            "--only-binary=:all:",
            "--python-version",
            PYTHON_VERSION,
        ])
        .args(packages)
        .fetch()
}
