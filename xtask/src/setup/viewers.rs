//! What the tests of `export` read its results with, and a framework to trace.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::cache::cached;
use super::fetch::Fetch;
use super::host::{self, Tool};

const PYTHON_PACKAGES: [&str; 3] = ["perfetto==0.59.1", "protobuf==7.37.1", "tinygrad==0.14.0"];

pub fn browser() -> Result<()> {
    host::install(&[Tool::named("chromium")])
}

pub fn python_packages() -> Result<()> {
    let install = |folder: &Path| {
        host::pip()?;
        // Most of tinygrad is bindings that are never imported, and slow to compile.
        let options = [
            "-m",
            "pip",
            "install",
            "--no-compile",
            "--no-deps",
            "--target",
        ];
        Command::new("python3")
            .args(options)
            .arg(folder)
            .args(PYTHON_PACKAGES)
            .fetch()
    };
    cached("python", &PYTHON_PACKAGES.join(" "), install).map(drop)
}
