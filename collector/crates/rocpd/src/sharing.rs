//! Lets a recording be written and read where SQLite cannot keep programs apart.
//!
//! **Problem.** SQLite needs POSIX locks, which Lustre and NFS can be mounted without. While a file has a log, SQLite
//! also needs all who have it open to share memory, which programs on different hosts do not.
//!
//! **Method.** Without locks, the writer takes the file to be its own, and keeps the log's index in its memory. A
//! reader that cannot count on being seen by the writer copies the file and then its log, and reads the copies.
//!
//! **Invariant.** The writer changes the file only by copying pages from the log. It adds to the log until it starts
//! that over, and then writes a new header first. So if the log has one header from before the first copy until after
//! the second, every page that changed meanwhile is in the copy of the log, which overrides the file's.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    sys::statfs::statfs,
};
use rusqlite::{Connection, OpenFlags, config::DbConfig};

use crate::{checkpoint::LOG_HEADER_BYTES, files_of};

/// The log starts over once a second, so a copy that fails this often takes longer than that.
const MAX_COPIES: usize = 8;

/// Whether the file's file system has POSIX locks. This closes a descriptor of the file, and so must come before
/// SQLite opens it.
pub fn has_locks(path: &Path) -> io::Result<bool> {
    // Nobody else locks this byte for writing.
    const TRIAL: libc::flock = libc::flock {
        l_type: libc::F_RDLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 1 << 41,
        l_len: 1,
        l_pid: 0,
    };
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    Ok(matches!(
        fcntl(&file, FcntlArg::F_SETLK(&TRIAL)),
        Ok(_) | Err(Errno::EAGAIN | Errno::EACCES)
    ))
}

/// Opens a database that nobody else changes. SQLite then takes no lock, and keeps the log's index in memory.
pub fn open_alone(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags_and_vfs(path, flags, c"unix-none")?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(connection)
}

/// Says, without a lock, that a file is being recorded. The flag is the sticky bit, which Linux gives no meaning on a
/// regular file. Every host sees it, but it outlasts a recorder that is killed.
pub fn set_recording_flag(file: &File, is_set: bool) -> io::Result<()> {
    let mode = file.metadata()?.mode() & !libc::S_ISVTX;
    let flag = if is_set { libc::S_ISVTX } else { 0 };
    file.set_permissions(fs::Permissions::from_mode(mode | flag))
}

pub fn has_recording_flag(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|file| file.is_file() && file.mode() & libc::S_ISVTX != 0)
}

/// Whether a program on another host may be writing the file.
pub(crate) fn is_on_network(path: &Path) -> bool {
    const NFS: i64 = 0x6969;
    const LUSTRE: i64 = 0x0bd0_0bd0;
    const GPFS: i64 = 0x4750_4653;
    const BEEGFS: i64 = 0x1983_0326;
    const CEPH: i64 = 0x00c3_6400;
    const CIFS: i64 = 0xff53_4d42;
    const SMB2: i64 = 0xfe53_4d42;
    statfs(path).is_ok_and(|system| {
        [NFS, LUSTRE, GPFS, BEEGFS, CEPH, CIFS, SMB2].contains(&system.filesystem_type().0)
    })
}

/// Copies a recording that may be growing, with its log, as it was at one commit.
pub(crate) fn copy(from: &Path, to: &Path) -> Result<()> {
    for _ in 0..MAX_COPIES {
        let is_sound = try_copy(from, to, || {}).with_context(|| {
            format!(
                "it is unfinished, and so is read from a copy, which cannot be made in {}; set TMPDIR to a folder with room",
                std::env::temp_dir().display()
            )
        })?;
        if is_sound {
            return Ok(());
        }
    }
    bail!(
        "it is being recorded, and changes faster than it can be copied from this file system; read it once the recording has ended"
    )
}

/// Returns whether the copy is sound. `between` runs after the file is copied, and before its log is.
pub(crate) fn try_copy(from: &Path, to: &Path, between: impl FnOnce()) -> io::Result<bool> {
    let [_, log_path, ..] = files_of(from);
    let [_, log_copy, ..] = files_of(to);
    let mut log_copy = File::create(log_copy)?;
    let copy_file = || io::copy(&mut File::open(from)?, &mut File::create(to)?);
    let Some(before) = log_header(&log_path)? else {
        // The recording has ended since the caller looked.
        return copy_file().map(|_| true);
    };
    copy_file()?;
    between();
    if let Some(mut log) = open_if_there(&log_path)? {
        io::copy(&mut log, &mut log_copy)?;
    }
    Ok(log_header(&log_path)? == Some(before))
}

/// The log is opened anew, as only that makes NFS drop what it has cached.
fn log_header(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(log) = open_if_there(path)? else {
        return Ok(None);
    };
    let mut header = Vec::new();
    log.take(LOG_HEADER_BYTES).read_to_end(&mut header)?;
    Ok(Some(header))
}

fn open_if_there(path: &Path) -> io::Result<Option<File>> {
    // A FIFO of that name must not block us.
    let mut options = File::options();
    match options.read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Ok(file) if file.metadata()?.is_file() => Ok(Some(file)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(None),
    }
}
