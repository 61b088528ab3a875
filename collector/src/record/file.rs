//! Creates the recording's file. An older one is replaced only on request, and only once recording has begun.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use gpu_trace_process::outside::path_of;
use gpu_trace_rocpd::files_of;
use tempfile::TempDir;

use super::destination::Version;
use crate::{
    lock::{self, Locking, Mark},
    output::{HIDDEN_PREFIX, draft_file, draft_folder, folder_of},
    user::SudoUser,
};

/// A new, empty file. Unless it is kept, everything goes back to how it was.
pub struct Claim {
    /// It is dropped first, while the file is still marked.
    undo: Undo,
    file: RecordedFile,
}

/// No gpu-trace replaces the file until this is dropped, which must be after SQLite has closed it.
pub struct RecordedFile {
    path: PathBuf,
    mark: Mark,
}

struct Undo {
    path: PathBuf,
    /// Holds what the new file replaces.
    aside: Option<TempDir>,
    is_created: bool,
}

impl Claim {
    /// `None` if the name is taken by any other file than `old`.
    pub fn new(
        path: &Path,
        old: Option<Version>,
        owner: Option<&SudoUser>,
    ) -> Result<Option<Self>> {
        let cannot_create = |error| {
            anyhow!(
                "cannot create {}: {error}; choose another place with -o",
                path.display()
            )
        };
        // It is marked before it has its name, so that nobody finds it unmarked. Only its owner may read it.
        let new = draft_file(folder_of(path), None).map_err(cannot_create)?;
        let mark = Mark::new(&new).map_err(cannot_create)?;

        let mut undo = Undo {
            path: path.to_owned(),
            aside: None,
            is_created: false,
        };
        if let Some(old) = old {
            undo.set_aside(old)
                .with_context(|| format!("cannot replace {}", path.display()))?;
        }
        match new.persist_noclobber(path) {
            Ok(_) => {}
            Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => {
                // Another rank has come between, and the old file must not go back over theirs.
                undo.aside = None;
                return Ok(None);
            }
            Err(refusal) => return Err(cannot_create(refusal.error)),
        }
        undo.is_created = true;
        // SQLite would write to these, and anyone may have put them there.
        for beside in &files_of(path)[1..] {
            if beside.symlink_metadata().is_ok() {
                fs::remove_file(beside).map_err(cannot_create)?;
            }
        }
        if let Some(owner) = owner
            && let Err(error) = owner.owner().take_file(mark.file())
        {
            log::warn!("{} will belong to root: {error}", path.display());
        }
        Ok(Some(Self {
            undo,
            file: RecordedFile {
                path: path.to_owned(),
                mark,
            },
        }))
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn keep(mut self) -> RecordedFile {
        self.undo.aside = None;
        self.undo.is_created = false;
        self.file
    }
}

impl RecordedFile {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A job may rename the folder that it runs in. The recording then ends under its new name.
    pub fn follow_move(&mut self) -> Result<()> {
        if lock::is_named(self.mark.file(), &self.path) {
            return Ok(());
        }
        let moved = fs::read_link(path_of(self.mark.file()))
            .ok()
            .filter(|path| lock::is_named(self.mark.file(), path));
        let removed = || {
            format!(
                "{} was removed by another program while it was being recorded",
                self.path.display()
            )
        };
        self.path = moved.with_context(removed)?;
        Ok(())
    }
}

impl Undo {
    /// Does nothing if the file is no longer `old`, or another rank is about to replace it.
    fn set_aside(&mut self, old: Version) -> io::Result<()> {
        let opened = lock::open(&self.path, File::options().write(true));
        let parent = folder_of(&self.path);
        let aside = match opened.as_ref().map(lock::try_lock) {
            Some(Locking::Contested) => return Ok(()),
            // Only one rank can make the folder of this name, which stands in for the lock.
            Some(Locking::Unsupported) => tempfile::Builder::new()
                .prefix(&format!("{HIDDEN_PREFIX}{}", old.name()))
                .rand_bytes(0)
                .tempdir_in(parent),
            Some(Locking::Done) | None => draft_folder(parent),
        };
        let aside = match aside {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
            aside => aside?,
        };
        if Version::of(&self.path) != Some(old) {
            return Ok(());
        }
        let folder = self.aside.insert(aside).path().to_owned();
        for (name, path) in self.files() {
            if path.symlink_metadata().is_ok() {
                fs::rename(path, folder.join(name))?;
            }
        }
        Ok(())
    }

    /// Each one's name while it is set aside, and its path. The database is last, as its name guards the others.
    fn files(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> + use<> {
        files_of(Path::new("old"))
            .into_iter()
            .zip(files_of(&self.path))
            .rev()
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        for (name, path) in self.files() {
            let is_back = self
                .aside
                .as_ref()
                .is_some_and(|aside| fs::rename(aside.path().join(name), &path).is_ok());
            if self.is_created && !is_back {
                let _ = fs::remove_file(path);
            }
        }
    }
}
