//! Marks a file as being recorded, so that no gpu-trace replaces it, on this host or another.
//!
//! The mark is a lock on one byte, far from SQLite's. It belongs to one opening of the file, so SQLite's own unlocking
//! leaves it alone, and it ends with its process. On a file system without locks it is a flag in the file's mode.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use anyhow::{Result, ensure};
use gpu_trace_rocpd::{files_of, sharing};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
};
use tempfile::NamedTempFile;

const MARK: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 1 << 40,
    l_len: 1,
    l_pid: 0,
};

/// This is what came of an attempt to lock a file's byte.
#[derive(PartialEq)]
pub enum Locking {
    Done,
    Contested,
    Unsupported,
}

/// The lock lasts until `file` is closed. That also drops this process's SQLite locks on the file.
pub fn try_lock(file: &File) -> Locking {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&MARK)) {
        Ok(_) => Locking::Done,
        Err(Errno::EAGAIN | Errno::EACCES) => Locking::Contested,
        Err(_) => Locking::Unsupported,
    }
}

/// A new file is marked as being recorded until this is dropped.
pub struct Mark {
    file: File,
    is_flagged: bool,
}

impl Mark {
    pub fn new(new: &NamedTempFile) -> io::Result<Self> {
        let has_locks = sharing::has_locks(new.path())?;
        let file = new.as_file().try_clone()?;
        let is_locked = try_lock(&file) == Locking::Done;
        // Without modes as well, only the log tells of the recording.
        let is_flagged =
            !(has_locks && is_locked) && sharing::set_recording_flag(&file, true).is_ok();
        Ok(Self { file, is_flagged })
    }

    pub fn file(&self) -> &File {
        &self.file
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        if self.is_flagged {
            let _ = sharing::set_recording_flag(&self.file, false);
        }
    }
}

/// The regular file of that name. No link is followed.
pub fn open(path: &Path, options: &mut OpenOptions) -> Option<File> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    options
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()
}

pub fn is_named(file: &File, path: &Path) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    path.symlink_metadata().is_ok_and(|named| {
        file.metadata()
            .is_ok_and(|open| identity(open) == identity(named))
    })
}

/// Whether `path` is a database that is being recorded, or one of the files that SQLite keeps beside it.
pub fn is_recorded(path: &Path) -> bool {
    let name = path.as_os_str().as_bytes();
    let endings = files_of(Path::new(""));
    let mut databases = endings
        .iter()
        .filter_map(|ending| name.strip_suffix(ending.as_os_str().as_bytes()));
    databases.any(|database| is_marked(Path::new(OsStr::from_bytes(database))))
}

fn is_marked(database: &Path) -> bool {
    let mut holder = MARK;
    let is_asked = open(database, File::options().read(true))
        .is_some_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder)).is_ok());
    if sharing::has_recording_flag(database) {
        return true;
    }
    if is_asked {
        return holder.l_type != libc::F_UNLCK as libc::c_short;
    }
    // Another user's file cannot be asked, nor one without locks, but it has a log while it grows.
    let [_, log, ..] = files_of(database);
    database.symlink_metadata().is_ok_and(|it| it.is_file()) && log.exists()
}

/// A flag outlasts a recorder that was killed, so a message about a flagged file ends with this.
pub fn advice_on_flag(path: &Path) -> &'static str {
    if sharing::has_recording_flag(path) {
        " (its file system has no locks, so if its gpu-trace was killed, remove it yourself)"
    } else {
        ""
    }
}

/// For a file or a folder that is about to be replaced.
pub fn refuse_if_recorded(path: &Path) -> Result<()> {
    ensure!(
        !is_recorded(path),
        "{} is being recorded, and is never replaced; choose another name{}",
        path.display(),
        advice_on_flag(path)
    );
    if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        for entry in fs::read_dir(path)? {
            refuse_if_recorded(&entry?.path())?;
        }
    }
    Ok(())
}
