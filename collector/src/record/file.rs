//! Creates the recording's file. An older one is replaced only on request, and only once recording has begun.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::fchown,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::user::SudoUser;
use crate::rocpd::files_of;

/// A new, empty file. Unless it is kept, everything goes back to how it was.
pub struct Claim {
    path: PathBuf,
    /// Holds what it replaces.
    aside: Option<TempDir>,
    is_created: bool,
}

/// Fails early, before the slower steps of a start.
pub fn check(path: Option<&Path>, replace: bool) -> Result<()> {
    match path.and_then(|path| Some((path.display(), path.symlink_metadata().ok()?))) {
        Some((path, old)) if !old.is_file() && !old.is_symlink() => bail!("{path} is not a file; give -o a file name"),
        Some((path, _)) if !replace => bail!("{path} exists; choose another name with -o, or replace it with --force"),
        _ => Ok(()),
    }
}

impl Claim {
    pub fn new(path: Option<&Path>, replace: bool, owner: Option<&SudoUser>) -> Result<Self> {
        let Some(path) = path else { return Self::with_default_name(owner) };
        let mut claim = Self { path: path.to_owned(), aside: None, is_created: false };
        if replace && path.symlink_metadata().is_ok() {
            claim.set_aside().with_context(|| format!("cannot replace {}", path.display()))?;
        }
        claim.create(owner).map_err(|error| {
            let message = format!("cannot create {}: {error}; choose another place with -o", path.display());
            std::io::Error::new(error.kind(), message)
        })?;
        Ok(claim)
    }

    fn with_default_name(owner: Option<&SudoUser>) -> Result<Self> {
        let host = nix::unistd::gethostname()?.to_string_lossy().replace('/', "_");
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        // A launcher may start one of us for each rank, all in the same second.
        let mut suffixes = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
        loop {
            let name = format!("gpu-trace-{host}-{time}{}.db", suffixes.next().unwrap_or_default());
            match Self::new(Some(name.as_ref()), false, owner) {
                Err(error) if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::AlreadyExists) => {}
                result => return result,
            }
        }
    }

    fn set_aside(&mut self) -> std::io::Result<()> {
        let aside = TempDir::with_prefix_in(".gpu-trace-", self.path.parent().unwrap_or(Path::new(".")))?;
        let folder = self.aside.insert(aside).path().to_owned();
        let mut present = self.files().into_iter().filter(|(_, path)| path.symlink_metadata().is_ok());
        present.try_for_each(|(name, path)| fs::rename(path, folder.join(name)))
    }

    fn create(&mut self, owner: Option<&SudoUser>) -> std::io::Result<()> {
        // This follows no link.
        let file = File::create_new(&self.path)?;
        self.is_created = true;
        // SQLite would write to these, and anyone may have put them there.
        for (_, beside) in &self.files()[1..] {
            fs::remove_file(beside).or_else(|error| beside.symlink_metadata().map_or(Ok(()), |_| Err(error)))?;
        }
        if let Some(Err(error)) = owner.map(|owner| fchown(&file, Some(owner.uid().into()), Some(owner.gid().into()))) {
            log::warn!("{} will belong to root: {error}", self.path.display());
        }
        Ok(())
    }

    /// Each one's name while it is set aside, and its path.
    fn files(&self) -> Vec<(PathBuf, PathBuf)> {
        files_of(Path::new("old")).into_iter().zip(files_of(&self.path)).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn keep(mut self) -> PathBuf {
        (self.aside, self.is_created) = (None, false);
        self.path.clone()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        for (name, path) in self.files() {
            if self.is_created {
                let _ = fs::remove_file(&path);
            }
            if let Some(aside) = &self.aside {
                let _ = fs::rename(aside.path().join(name), path);
            }
        }
    }
}
