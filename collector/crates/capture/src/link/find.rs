//! Finds an agent's memory through `/proc`. That works across namespaces, and needs no ptrace.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result};
use gpu_trace_common::link::MEMFD_NAME;
use gpu_trace_process::outside::{ProcessHandle, path_of};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

/// The process's open memfds of this name, for reading and writing.
pub fn memfds(target: &ProcessHandle, name: &str) -> Result<Vec<File>> {
    let folder = target
        .process()
        .open_relative("fd")
        .context("its open files may not be listed; use sudo")?;
    let wanted = format!("/memfd:{name} (deleted)");
    let paths = fs::read_dir(path_of(&folder))?
        .flatten()
        .map(|entry| entry.path());
    let named =
        paths.filter(|path| fs::read_link(path).is_ok_and(|link| link == Path::new(&wanted)));
    Ok(named.filter_map(|path| open_memfd(&path).ok()).collect())
}

/// The process may have put anything in its place, and we may be root.
fn open_memfd(path: &Path) -> std::io::Result<File> {
    let handle = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)?;
    let metadata = handle.metadata()?;
    if !metadata.is_file()
        || metadata.nlink() != 0
        || fstatfs(&handle)?.filesystem_type() != TMPFS_MAGIC
    {
        return Err(ErrorKind::InvalidData.into());
    }
    File::options()
        .read(true)
        .write(true)
        .open(path_of(&handle))
}

/// A forked child has its parent's descriptor, though not the mapping.
pub fn agent_memory(target: &ProcessHandle) -> Result<Option<File>> {
    let maps = target
        .read("maps")
        .context("its memory map may not be read; use sudo")?;
    let name = format!("/memfd:{MEMFD_NAME} (deleted)");
    let Some(line) = maps.lines().find(|line| line.ends_with(&name)) else {
        return Ok(None);
    };
    let fields: Vec<_> = line.split_whitespace().collect();
    let is_mapped = |file: &File| {
        file.metadata()
            .is_ok_and(|metadata| fields.get(4) == Some(&&*metadata.ino().to_string()))
    };
    if let Some(file) = memfds(target, MEMFD_NAME)?.into_iter().find(is_mapped) {
        return Ok(Some(file));
    }
    let mapped = target.process().open_relative("map_files").ok();
    let file = mapped.and_then(|folder| {
        open_memfd(&path_of(&folder).join(fields[0].trim_start_matches('0'))).ok()
    });
    file.context("it has closed its agent's descriptor, so only root can reach that")
        .map(Some)
}
