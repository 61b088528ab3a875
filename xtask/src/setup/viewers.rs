//! What the tests of `export` read its results with, and a framework to trace.

use std::path::Path;

use anyhow::Result;

use super::cache::cached;
use super::fetch::Fetch;
use super::host::{self, Tool};
use super::pypi::pip;

const PYTHON_PACKAGES: [&str; 3] = ["perfetto==0.59.1", "protobuf==7.37.1", "tinygrad==0.14.0"];

pub fn browser() -> Result<()> {
    host::install(&[Tool::named("chromium")])
}

pub fn python_packages() -> Result<()> {
    let install = |folder: &Path| pip(folder)?.args(PYTHON_PACKAGES).fetch();
    cached("python", &PYTHON_PACKAGES.join(" "), install).map(drop)
}
