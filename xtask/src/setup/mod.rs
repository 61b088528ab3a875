//! Installs what is missing, and says so first.

pub mod bpf_tools;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xtask::places::{self, INSTALLED_MARK};

use crate::shell::{self, Run, as_root};

/// Returns the folder of a part of the cache, after having `install` create it if it is missing or half finished.
fn cached(part: &str, what: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if let Some(folder) = places::installed(part) {
        return Ok(folder);
    }
    let folder = places::cache().join(part);
    eprintln!("Installing {what} in {}", folder.display());
    create_cache()?;
    let _lock = shell::lock(&places::cache().join(format!("{part}.lock")))?;
    if places::installed(part).is_none() {
        if folder.exists() && fs::remove_dir_all(&folder).is_err() {
            as_root("rm").args(["-rf", "--one-file-system"]).arg(&folder).run()?;
        }
        install(&folder).with_context(|| format!("cannot install {what}"))?;
        let mark = folder.join(INSTALLED_MARK);
        fs::write(&mark, "").or_else(|_| as_root("touch").arg(&mark).run())?;
    }
    Ok(folder)
}

/// The cache belongs to the user, so that cargo and micromamba need not run as root.
fn create_cache() -> Result<()> {
    let cache = places::cache();
    if cache.exists() || fs::create_dir_all(&cache).is_ok() {
        return Ok(());
    }
    let user = Command::new("id").arg("-u").read()?;
    let created = as_root("install").args(["-d", "-o", &user]).arg(&cache).run();
    created.context("cannot create the cache; set GPU_TRACE_CACHE to a folder that you can write to")
}

/// Creates an environment of conda-forge packages.
fn conda(folder: &Path, packages: &[&str]) -> Result<()> {
    let micromamba = places::on_path("micromamba").context("micromamba is not on PATH")?;
    Command::new(micromamba)
        .args(["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"])
        .arg(folder)
        .args(packages)
        .run()
}
