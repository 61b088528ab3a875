//! The folder of things that are installed outside the system's package manager.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xtask::places;

use crate::shell::{self, Run, as_root};

const ELSEWHERE: &str = "cannot write to the cache; set GPU_TRACE_CACHE to a folder of your own";

/// Returns the folder of a part of the cache. `install` first creates it if it is missing, half finished, or holds
/// something other than `what`.
pub fn cached(
    part: &str,
    what: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = places::cache().join(part);
    let receipt = places::receipt(part);
    let is_done =
        || folder.exists() && fs::read_to_string(&receipt).is_ok_and(|installed| installed == what);
    if is_done() {
        return Ok(folder);
    }
    eprintln!("Installing {what} in {}", folder.display());
    create().context(ELSEWHERE)?;
    let _lock = shell::lock(&places::cache().join(format!("{part}.lock"))).context(ELSEWHERE)?;
    if !is_done() {
        fs::remove_file(&receipt).ok();
        remove(&folder)?;
        install(&folder).with_context(|| format!("cannot install {what}"))?;
        fs::write(&receipt, what)?;
    }
    Ok(folder)
}

/// Removes a folder of the cache, if it is there. Its files may be root's.
pub fn remove(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    // An interrupted mmdebstrap may have left something mounted in there.
    as_root("rm")
        .args(["-rf", "--one-file-system"])
        .arg(folder)
        .run()
}

/// The cache belongs to the user, so that cargo and micromamba need not run as root.
fn create() -> Result<()> {
    let cache = places::cache();
    if fs::create_dir_all(&cache).is_ok() {
        return Ok(());
    }
    let user = Command::new("id").arg("-u").read()?;
    as_root("install")
        .args(["-d", "-o", &user])
        .arg(&cache)
        .run()
}
