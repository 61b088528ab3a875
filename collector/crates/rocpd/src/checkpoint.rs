//! Copies committed rows from the write-ahead log into the file, so that the file is a recording without its log.
//!
//! SQLite's own checkpoints leave a file that is sound only together with the log, in two ways:
//!
//! - It copies pages in rising order. The old pages, which point at the new ones, come first, so a kill at any time
//!   during the copy leaves pointers to nothing. We therefore append the new pages beforehand. Nobody looks at them
//!   until the few old pages have followed.
//! - If a reader still needs an older state, it copies some pages and not others. We then have it copy none.
//!
//! The layouts are those of <https://sqlite.org/fileformat.html>.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::Result;
use rusqlite::{Connection, ErrorCode};

use crate::files_of;

/// Large pages save system calls.
pub const PAGE_BYTES: usize = 16384;
/// Where the file's header has its number of pages.
const PAGE_COUNT_OFFSET: u64 = 28;
pub const LOG_HEADER_BYTES: u64 = 32;
/// A frame of the log is this header, which starts with a page's number, and then that page.
const FRAME_HEADER_BYTES: usize = 24;
const FRAME_BYTES: usize = FRAME_HEADER_BYTES + PAGE_BYTES;

/// What any statement but a checkpoint waits for a lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Says whether the log's rows could be copied into the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Checkpoint {
    Done,
    /// The file stays as it was, and the newer rows are only in the log.
    BlockedByReader,
}

/// Copies the log into the file. It must outlive its connection, as closing any descriptor of a file drops the
/// process's locks on it.
pub struct Checkpointer {
    file: File,
    log: File,
    /// The frames that have been searched for new pages since the last checkpoint.
    searched_frames: u32,
    /// How many checkpoints in a row were blocked.
    blocked: u64,
}

impl Checkpointer {
    /// Opens a recording and its log, which must exist.
    pub fn open(path: &Path) -> io::Result<Self> {
        let [file, log, ..] = files_of(path);
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOFOLLOW);
        Ok(Self {
            file: options.open(file)?,
            log: options.open(log)?,
            searched_frames: 0,
            blocked: 0,
        })
    }

    /// No transaction may be open.
    pub fn run(&mut self, connection: &mut Connection) -> Result<Checkpoint> {
        let (_, frames, copied_frames) =
            connection.query_row("PRAGMA wal_checkpoint(NOOP)", (), |row| {
                <(bool, u32, u32)>::try_from(row)
            })?;
        if copied_frames < frames {
            self.append_new_pages(copied_frames.max(self.searched_frames)..frames)?;
            self.searched_frames = frames;
            if copy_all_or_nothing(connection, self.reader_timeout_ms())?
                == Checkpoint::BlockedByReader
            {
                self.blocked += 1;
                return Ok(Checkpoint::BlockedByReader);
            }
        }
        self.searched_frames = 0;
        self.blocked = 0;
        Ok(Checkpoint::Done)
    }

    /// Queries that follow one another block every checkpoint that does not wait for one to end. But records pile up
    /// during a wait, so a reader that stays is waited for ever more rarely.
    fn reader_timeout_ms(&self) -> i32 {
        match self.blocked {
            0 => 100,
            blocked if blocked.is_power_of_two() => 1000,
            _ => 0,
        }
    }

    fn append_new_pages(&self, frames: std::ops::Range<u32>) -> io::Result<()> {
        let mut old_pages = [0; 4];
        self.file.read_exact_at(&mut old_pages, PAGE_COUNT_OFFSET)?;
        let old_pages = u32::from_be_bytes(old_pages);
        let mut frame = [0; FRAME_BYTES];
        for index in frames {
            self.log.read_exact_at(
                &mut frame,
                LOG_HEADER_BYTES + u64::from(index) * FRAME_BYTES as u64,
            )?;
            // Pages count from 1.
            let page = u32::from_be_bytes([frame[0], frame[1], frame[2], frame[3]]);
            if page > old_pages {
                self.file.write_all_at(
                    &frame[FRAME_HEADER_BYTES..],
                    u64::from(page - 1) * PAGE_BYTES as u64,
                )?;
            }
        }
        Ok(())
    }
}

/// SQLite waits for readers before it copies a page, and looks for an interrupt before each.
fn copy_all_or_nothing(connection: &mut Connection, timeout_ms: i32) -> Result<Checkpoint> {
    let interrupter = connection.get_interrupt_handle();
    connection.busy_handler(Some(move |attempts| {
        if attempts >= timeout_ms {
            interrupter.interrupt();
            return false;
        }
        thread::sleep(Duration::from_millis(1));
        true
    }))?;
    let is_blocked = connection.query_row("PRAGMA wal_checkpoint(FULL)", (), |row| row.get(0));
    connection.busy_timeout(LOCK_TIMEOUT)?;
    match is_blocked {
        Ok(false) => Ok(Checkpoint::Done),
        Err(error) if error.sqlite_error_code() != Some(ErrorCode::OperationInterrupted) => {
            Err(error.into())
        }
        _ => Ok(Checkpoint::BlockedByReader),
    }
}
