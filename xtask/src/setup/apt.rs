//! The host's apt, on Debian and its relatives.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result};
use xtask::places;

use super::fetch::{Fetch, Unavailable};
use crate::shell::{Run, as_root};

pub fn is_present() -> bool {
    places::on_path("apt-get").is_some()
}

fn require(packages: &str) -> Result<(), Unavailable> {
    if is_present() {
        return Ok(());
    }
    Err(Unavailable(format!(
        "there is no apt-get here to get {packages} with"
    )))
}

pub fn missing<'a>(packages: &[&'a str]) -> Vec<&'a str> {
    let is_installed = |package| {
        let query = Command::new("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status}", package])
            .output();
        query.is_ok_and(|answer| answer.stdout.starts_with(b"installed"))
    };
    packages
        .iter()
        .copied()
        .filter(|package| !is_installed(package))
        .collect()
}

/// Installs or upgrades packages on the host.
pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    require(&names)?;
    eprintln!("Installing with apt-get: {names}");
    update();
    let installed = apt_get()
        .args(["install", "--yes", "--no-install-recommends"])
        .args(packages)
        .fetch();
    installed.with_context(|| format!("cannot install {names}"))
}

/// Unpacks a package into `folder` without installing it, so that none of its services starts.
pub fn unpack(package: &str, folder: &Path) -> Result<()> {
    require(package)?;
    fs::create_dir_all(folder)?;
    update();
    Command::new("apt-get")
        .args(["download", package])
        .current_dir(folder)
        .fetch()?;
    let archive = fs::read_dir(folder)?
        .flatten()
        .map(|entry| entry.path())
        .find(|path| path.extension().is_some_and(|it| it == "deb"))
        .context("apt-get downloaded nothing")?;
    Command::new("dpkg-deb")
        .arg("--extract")
        .arg(&archive)
        .arg(folder)
        .run()?;
    Ok(fs::remove_file(archive)?)
}

fn update() {
    static UPDATE: Once = Once::new();
    UPDATE.call_once(|| {
        if !apt_get().arg("update").succeeds() {
            eprintln!("`apt-get update` failed for some source; going on with the others");
        }
    });
}

fn apt_get() -> Command {
    let mut command = as_root("env");
    command.args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-o",
        "DPkg::Lock::Timeout=600",
    ]);
    command
}

/// The host's mirror of Debian's main archive, if it has one. The security archive has another label.
pub fn debian_mirror() -> Option<String> {
    if !is_present() {
        return None;
    }
    update();
    let filter = [
        "indextargets",
        "--format",
        "$(REPO_URI)",
        "Label: Debian",
        "Identifier: Packages",
    ];
    let mirrors = Command::new("apt-get").args(filter).read().ok()?;
    Some(mirrors.lines().next()?.to_owned())
}

/// The host's settings that say how to reach a mirror. mmdebstrap does not inherit them.
pub fn acquire_options() -> Result<String> {
    if !is_present() {
        return Ok(String::new());
    }
    let dump = Command::new("apt-config").arg("dump").read()?;
    Ok(acquire_options_in(&dump))
}

fn acquire_options_in(dump: &str) -> String {
    const WHAT_TO_FETCH: [&str; 5] = [
        "IndexTargets",
        "Changelogs",
        "CompressionTypes",
        "Languages",
        "cdrom",
    ];
    let says_how = |setting: &str| {
        !setting.ends_with(r#" "";"#) && !WHAT_TO_FETCH.iter().any(|key| setting.starts_with(key))
    };
    let lines = dump
        .lines()
        .filter(|line| line.strip_prefix("Acquire::").is_some_and(says_how));
    lines.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ways_to_a_mirror_are_passed_on() {
        let dump = "Dir \"/\";\nAcquire::http \"\";\nAcquire::http::Timeout \"5\";\n\
                    Acquire::IndexTargets::deb::Packages::Optional \"0\";\nAcquire::Check-Date \"false\";";
        assert_eq!(
            acquire_options_in(dump),
            "Acquire::http::Timeout \"5\";\nAcquire::Check-Date \"false\";\n"
        );
    }
}
