//! Where an export goes. It is drafted in a hidden folder, and takes its name only once it is whole.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use gpu_trace_rocpd::files_of;
use nix::sys::signal::{SigSet, Signal, raise};
use tempfile::TempDir;

use super::{Owner, draft_folder, exists_error};
use crate::lock;

/// This is the file or folder of an export, from the check of its name until it is published.
pub struct ExportOutput {
    path: PathBuf,
    is_folder: bool,
    /// The files that it stands in place of. Those that exist may be replaced.
    claimed: Vec<PathBuf>,
    replace: bool,
    hidden: TempDir,
}

impl ExportOutput {
    /// With `files`, it is a folder. Whatever that holds besides them is left alone.
    /// A name without an extension is a folder in it.
    pub fn claim(
        path: &Path,
        files: Option<Vec<String>>,
        inputs: &[PathBuf],
        replace: bool,
    ) -> Result<Self> {
        let is_folder = files.is_some();
        let shown = path.display();
        ensure!(
            !is_folder || !path.exists() || path.is_dir(),
            "{shown} is not a folder; give -o a folder for the files"
        );
        let claimed = match files {
            Some(files) => files.iter().map(|file| path.join(file)).collect(),
            None => files_of(path).to_vec(),
        };
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let inputs: Vec<_> = inputs
            .iter()
            .filter_map(|input| input.canonicalize().ok())
            .collect();
        let files = inputs.iter().flat_map(|input| files_of(input));
        let folders = inputs
            .iter()
            .flat_map(|input| input.ancestors().filter(|_| is_folder).map(Path::to_owned));
        let inputs: Vec<_> = files
            .chain(folders)
            .filter_map(|input| identity(&input))
            .collect();
        for old in claimed.iter().filter(|old| old.symlink_metadata().is_ok()) {
            let shown = old.display();
            lock::refuse_if_recorded(old)?;
            let is_input = identity(old).is_some_and(|old| inputs.contains(&old));
            ensure!(
                !is_input,
                "{shown} is an input, and is never overwritten; choose another name with -o"
            );
            ensure!(
                old.is_file() || !old.exists() || is_folder && old.extension().is_none(),
                "{shown} is not a file; give -o a file name"
            );
            ensure!(replace, exists_error(old));
        }
        let absolute = path::absolute(path)?;
        let place = if path.is_dir() {
            &absolute
        } else {
            absolute.parent().unwrap_or(&absolute)
        };
        let hidden = draft_folder(place)
            .with_context(|| format!("cannot create {shown}; choose another place with -o"))?;
        let output = Self {
            path: path.to_owned(),
            is_folder,
            claimed,
            replace,
            hidden,
        };
        if is_folder {
            fs::create_dir(output.draft())?;
        }
        Ok(output)
    }

    /// Has the draft removed if the program is told to end. Must come before any other thread is started.
    pub fn discard_on_signal(&self) -> Result<()> {
        let ignored = procfs::process::Process::myself()
            .and_then(|it| it.status())
            .map_or(0, |it| it.sigign);
        let ends = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter();
        let ends: SigSet = ends
            .filter(|&signal| ignored & 1 << (signal as i32 - 1) == 0)
            .collect();
        // A file that outgrows its limit then gives an error, like a full disk.
        (ends | Signal::SIGXFSZ).thread_block()?;
        let hidden = self.hidden.path().to_owned();
        thread::spawn(move || {
            let signal = ends.wait()?;
            // The export goes on meanwhile, and may add a file.
            let _ = fs::remove_dir_all(&hidden).or_else(|_| fs::remove_dir_all(&hidden));
            ends.thread_unblock().and_then(|()| raise(signal))
        });
        Ok(())
    }

    /// A file that does not exist yet, or an empty folder.
    pub fn draft(&self) -> PathBuf {
        self.scratch("draft")
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.hidden.path().join(name)
    }

    /// Renames what the draft holds, if that is a folder.
    pub fn prefix_files(&self, prefix: &str) -> Result<()> {
        let draft = self.draft();
        let files = if self.is_folder {
            fs::read_dir(&draft)?.collect::<Result<_, _>>()?
        } else {
            Vec::new()
        };
        for file in files {
            fs::rename(
                file.path(),
                draft.join(format!("{prefix}{}", file.file_name().display())),
            )?;
        }
        Ok(())
    }

    /// Returns what it wrote, which for a folder is what it put in there.
    pub fn publish(self, owner: Option<Owner>) -> Result<Vec<PathBuf>> {
        let draft = self.draft();
        let mut moves = vec![(draft.clone(), self.path.clone())];
        if self.is_folder {
            for file in fs::read_dir(&draft)? {
                let name = file?.file_name();
                moves.push((draft.join(&name), self.path.join(name)));
            }
        }
        let mut written: Vec<_> = moves[usize::from(self.is_folder)..]
            .iter()
            .map(|(_, path)| path.clone())
            .collect();
        written.sort();
        if let Some(owner) = owner {
            hand_over(&draft, owner);
        }
        if self.is_folder && self.path.is_dir() {
            moves.remove(0);
        } else {
            moves.truncate(1);
        }
        if let Some(old) = self
            .claimed
            .iter()
            .find(|old| !self.replace && old.symlink_metadata().is_ok())
        {
            bail!(exists_error(old));
        }
        // A recording may have begun meanwhile.
        for old in &self.claimed {
            lock::refuse_if_recorded(old)?;
        }
        // What is left of an older export would pass for a part of this one.
        for old in &self.claimed {
            match old.symlink_metadata() {
                Ok(kind) if kind.is_dir() => fs::remove_dir_all(old)?,
                Ok(_) if moves.iter().all(|(_, target)| target != old) => fs::remove_file(old)?,
                _ => {}
            }
        }
        for (new, target) in moves {
            fs::rename(new, target)?;
        }
        Ok(written)
    }
}

fn hand_over(path: &Path, owner: Owner) {
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        hand_over(&entry.path(), owner);
    }
    // Not every file system has owners.
    let _ = owner.take_path(path);
}
