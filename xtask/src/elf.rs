//! What a library needs from others, as binutils tell it.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::Run;

/// The names of the libraries that it links.
pub fn needed_libraries(library: &Path) -> Result<Vec<String>> {
    let dynamic = Command::new("readelf")
        .env("LC_ALL", "C")
        .arg("-d")
        .arg(library)
        .read()?;
    let needed = dynamic
        .lines()
        .filter_map(|line| line.split_once("Shared library: [")?.1.strip_suffix(']'));
    Ok(needed.map(String::from).collect())
}

/// The symbols that it takes from them, each as `NAME` or `NAME@VERSION`.
pub fn imports(library: &Path) -> Result<Vec<String>> {
    let symbols = Command::new("nm")
        .args(["--dynamic", "--undefined-only", "--just-symbols"])
        .arg(library)
        .read()?;
    Ok(symbols.lines().map(String::from).collect())
}
