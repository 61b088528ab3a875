//! Debian packages: on the host, and in a root of their own.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use xtask::places;

use super::fetch::{Fetch, Unavailable};
use crate::shell::{Run, as_root};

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
    ensure!(
        places::on_path("apt-get").is_some(),
        "there is no apt-get here; install the equivalents of: {names}"
    );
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
    fs::create_dir_all(folder)?;
    update();
    Command::new("apt-get")
        .args(["download", package])
        .current_dir(folder)
        .fetch()?;
    let archive = fs::read_dir(folder)?
        .next()
        .context("apt-get downloaded nothing")??
        .path();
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

/// Creates a root of Debian sid, with `packages` from experimental where it has them.
pub fn bootstrap_experimental(root: &Path, packages: &[&str]) -> Result<()> {
    // The keyring is upgraded even if it is there, as sid moves on to newer keys.
    install(&[missing(&["mmdebstrap"]), vec!["debian-archive-keyring"]].concat())?;
    let mirror = mirror()?;
    let source = |suite| {
        format!(
            "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main"
        )
    };

    // In a private file, as a proxy's address may hold a password.
    let options = root.with_added_extension("apt.conf");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&options)?;
    file.write_all(acquire_options(&Command::new("apt-config").arg("dump").read()?).as_bytes())?;

    // The host's apt does the fetching, as it has the certificates and transports that the mirror needs.
    let add_packages = format!(
        r#"APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get install --yes --no-install-recommends -t experimental \
           -o DPkg::Chroot-Directory="$1" {}"#,
        packages.join(" ")
    );
    let created = as_root("unshare")
        .args(["--mount", "mmdebstrap", "--mode=root", "--variant=apt"])
        .arg(format!("--aptopt={}", options.display()))
        .arg(format!("--customize-hook={add_packages}"))
        .arg(r#"--customize-hook=rm "$1/etc/apt/apt.conf.d/99mmdebstrap""#)
        .arg("sid")
        .arg(root)
        .args(["sid", "experimental"].map(source))
        .fetch();
    fs::remove_file(options)?;
    created
}

/// The host's mirror of Debian's main archive. The security archive has another label.
fn mirror() -> Result<String> {
    let filter = [
        "indextargets",
        "--format",
        "$(REPO_URI)",
        "Label: Debian",
        "Identifier: Packages",
    ];
    let mirrors = Command::new("apt-get").args(filter).read()?;
    Ok(mirrors
        .lines()
        .next()
        .ok_or(Unavailable("apt has no working Debian mirror".into()))?
        .to_owned())
}

/// The settings in `apt-config dump` that say how to reach a mirror. mmdebstrap does not inherit them.
fn acquire_options(dump: &str) -> String {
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
            acquire_options(dump),
            "Acquire::http::Timeout \"5\";\nAcquire::Check-Date \"false\";\n"
        );
    }
}
