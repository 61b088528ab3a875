//! Stand-ins for libraries that an application loads, and that its test gives no work.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::elf;
use crate::shell::Run;

/// The statuses that all of ROCm's libraries take for success and for some failure.
const SUCCESS: u32 = 0;
const FAILURE: u32 = 1;

/// Stands in for each library that `user` links and whose name, after `lib`, starts as one of `prefixes`. Each has all
/// the functions that `user` imports and whose names start so, and they all fail.
pub fn dependencies(folder: &Path, user: &Path, prefixes: &[&str]) -> Result<()> {
    let is_chosen = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let imports = elf::imports(user)?;
    let functions: Vec<_> = imports
        .iter()
        .map(String::as_str)
        .filter(|name| is_chosen(name))
        .collect();
    for library in elf::needed_libraries(user)? {
        if library.strip_prefix("lib").is_some_and(is_chosen) {
            build(folder, &library, &functions, FAILURE)?;
        }
    }
    Ok(())
}

/// A library whose functions do nothing, and succeed.
pub fn succeeding(folder: &Path, library: &str, functions: &[&str]) -> Result<()> {
    build(folder, library, functions, SUCCESS)
}

/// The functions are all `NAME`, or all `NAME@VERSION` with one version.
fn build(folder: &Path, library: &str, functions: &[&str], status: u32) -> Result<()> {
    let mut code = String::new();
    let mut version = "";
    for function in functions {
        let name;
        (name, version) = function.split_once('@').unwrap_or((function, ""));
        code += &format!("int {name}(void) {{ return {status}; }}\n");
    }
    fs::write(folder.join("stub.c"), code)?;
    fs::write(
        folder.join("stub.map"),
        format!("{version} {{ global: *; }};"),
    )?;
    Command::new("cc")
        .args([
            "-shared",
            "-fPIC",
            "stub.c",
            "-Wl,--version-script=stub.map",
            "-o",
            library,
        ])
        .arg(format!("-Wl,-soname={library}"))
        .current_dir(folder)
        .run()
}
