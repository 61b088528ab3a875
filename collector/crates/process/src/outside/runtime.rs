//! Finds the HSA runtime among a process's libraries.

use std::{fs::File, os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    fcntl::{OFlag, openat},
    sys::stat::Mode,
};
use object::{ReadCache, read::elf::ElfFile64};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use super::{Memory, ProcessHandle, open_regular};
use crate::elf;

/// This is one copy of the HSA runtime's library, as a process has loaded it.
pub struct Runtime {
    /// The path, as the process's maps show it.
    pub path: PathBuf,
    /// The very file that is mapped, even if its path now names another.
    pub file: File,
    /// What to add to an address in the file.
    pub load_delta: u64,
    /// The address in the process of its list of code objects, `_amdgpu_r_debug`.
    pub debug_head: u64,
}

impl ProcessHandle {
    /// Every copy of the runtime that the process has loaded: almost always one.
    pub fn runtimes(&self, memory: &Memory) -> Vec<Runtime> {
        let libraries = memory
            .maps()
            .iter()
            .filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        let (likely, others): (Vec<_>, Vec<_>) = libraries.partition(
            |map| matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("hsa-runtime")),
        );
        let mut found: Vec<_> = likely
            .into_iter()
            .filter_map(|map| self.runtime_in(map).ok())
            .collect();
        if found.is_empty() {
            // Python wheels rename the libraries that they carry.
            found.extend(
                others
                    .into_iter()
                    .filter_map(|map| self.runtime_in(map).ok()),
            );
        }
        found.dedup_by_key(|runtime| runtime.debug_head);
        found
    }

    /// Opens the file behind a mapping.
    pub fn open_mapped(&self, map: &MemoryMap) -> Result<File> {
        let MMapPath::Path(path) = &map.pathname else {
            bail!("{:#x} is not mapped from a file", map.address.0)
        };
        // This needs privilege, but reaches files that have been replaced or deleted.
        let through_proc = || {
            let folder = self.process.open_relative("map_files")?;
            let (start, end) = map.address;
            let handle = openat(
                folder,
                &*format!("{start:x}-{end:x}"),
                OFlag::O_PATH | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?;
            anyhow::Ok(open_regular(&handle.into())?)
        };
        if let Ok(file) = through_proc() {
            return Ok(file);
        }
        let file = self
            .open_file(path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(
            file.metadata()?.ino() == map.inode,
            "{} has been replaced",
            path.display()
        );
        Ok(file)
    }

    fn runtime_in(&self, code: &MemoryMap) -> Result<Runtime> {
        let MMapPath::Path(path) = &code.pathname else {
            bail!("not a file")
        };
        let file = self.open_mapped(code)?;
        let cache = ReadCache::new(&file);
        let library = ElfFile64::parse(&cache)?;
        let debug_head = elf::export(&library, "_amdgpu_r_debug").context("not the runtime")?;
        let segment = elf::code_segments(&library)
            .next()
            .context("it has no code")?;
        let load_delta = segment.load_delta(code);
        drop(library);
        Ok(Runtime {
            path: path.clone(),
            load_delta,
            debug_head: load_delta.wrapping_add(debug_head),
            file,
        })
    }
}
