//! Marks a file as being recorded, so that no gpu-trace replaces it, on this host or another.
//!
//! The mark is a lock on one byte, far from SQLite's. It belongs to one opening of the file, so SQLite's own unlocking
//! leaves it alone, and it ends with its process.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use anyhow::{Result, ensure};
use gpu_trace_rocpd::files_of;
use nix::fcntl::{FcntlArg, fcntl};

const MARK: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 1 << 40,
    l_len: 1,
    l_pid: 0,
};

/// The mark lasts until `file` is closed. That also drops this process's SQLite locks on the file.
pub fn mark(file: &File) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&MARK)).map(drop)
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
    let Some(file) = open(database, File::options().read(true)) else {
        // Another user's file cannot be asked, but it has a log while it grows.
        let [_, log, ..] = files_of(database);
        return database.symlink_metadata().is_ok_and(|it| it.is_file()) && log.exists();
    };
    let mut holder = MARK;
    fcntl(&file, FcntlArg::F_OFD_GETLK(&mut holder)).is_ok()
        && holder.l_type != libc::F_UNLCK as libc::c_short
}

/// For a file or a folder that is about to be replaced.
pub fn refuse_if_recorded(path: &Path) -> Result<()> {
    ensure!(
        !is_recorded(path),
        "{} is being recorded, and is never replaced; choose another name",
        path.display()
    );
    if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        for entry in fs::read_dir(path)? {
            refuse_if_recorded(&entry?.path())?;
        }
    }
    Ok(())
}
