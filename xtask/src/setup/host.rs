//! What the host itself has to give: namespaces, and a few programs from its package manager, be that apt or dnf.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::places;

use super::apt;
use super::fetch::{Fetch, Unavailable};
use crate::shell::{Run, as_root, is_root};

/// A tool is a file that set-up or a test needs, with the packages that bring it.
pub struct Tool {
    /// A program's name, or an absolute path.
    pub file: &'static str,
    pub apt: &'static str,
    pub dnf: &'static str,
}

impl Tool {
    /// A program that every system has in the package of its name.
    pub const fn named(name: &'static str) -> Self {
        Self {
            file: name,
            apt: name,
            dnf: name,
        }
    }

    fn is_installed(&self) -> bool {
        // A user's PATH often lacks root's folder, and an absolute path replaces the folder.
        places::on_path(self.file).is_some() || Path::new("/usr/sbin").join(self.file).exists()
    }
}

/// Installs those of the tools that are missing.
pub fn install(tools: &[Tool]) -> Result<()> {
    let missing: Vec<_> = tools.iter().filter(|tool| !tool.is_installed()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if apt::is_present() {
        return apt::install(&Vec::from_iter(missing.iter().map(|tool| tool.apt)));
    }
    if places::on_path("dnf").is_none() {
        let files: Vec<_> = missing.iter().map(|tool| tool.file).collect();
        let advice = format!(
            "there is neither apt-get nor dnf here; install {} yourself",
            files.join(", ")
        );
        return Err(Unavailable(advice).into());
    }
    let packages: Vec<_> = missing.iter().map(|tool| tool.dnf).collect();
    let names = packages.join(" ");
    eprintln!("Installing with dnf: {names}");
    as_root("dnf")
        .args(["install", "--assumeyes"])
        .args(packages)
        .fetch()
        .with_context(|| format!("cannot install {names}; on Red Hat, enable EPEL first"))
}

/// Installs pip for the `python3` on `PATH`.
pub fn pip() -> Result<()> {
    if Command::new("python3")
        .args(["-m", "pip", "--version"])
        .succeeds()
    {
        return Ok(());
    }
    install(&[Tool {
        file: "/usr/bin/pip3",
        apt: "python3-pip",
        dnf: "python3-pip",
    }])
}

/// The simulator and the compiler of ROCm 7.2 each need a mount namespace. Ubuntu 24.04 gives one only to root.
pub fn require_namespaces() -> Result<()> {
    let mut unshare = Command::new("unshare");
    let advice = if is_root() {
        "give the container CAP_SYS_ADMIN"
    } else {
        unshare.arg("--map-root-user");
        r#"run the task as root: sudo -E env "PATH=$PATH" cargo xtask ..."#
    };
    ensure!(
        unshare.args(["--mount", "true"]).succeeds(),
        "the simulated GPU needs a mount namespace, and none can be made here; {advice}"
    );
    Ok(())
}
