//! Where rows end: in the file for as long as it has room, and after that in a count of what was lost.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Error, Result, anyhow};
use nix::sys::{
    resource::{Resource, getrlimit},
    statvfs::statvfs,
};

use super::{Plan, recorder::Stopped, weight};
use crate::{
    event::now,
    report::{Summary, counted},
    rocpd::{self, Header, Writer},
    row::{LaunchOutcome, Row},
    sampling::rows::Sampling,
};

/// What the last rows may add to the file, as each table grows by whole pages.
const LAST_BYTES: u64 = 160 << 10;
/// Samples leave this part of `--max-size` for their instructions, which come later.
const LISTINGS_PART: u64 = 16;
/// Enough for one small transaction.
const RESERVE_BYTES: usize = 96 << 10;

pub struct Sink {
    path: PathBuf,
    writer: Result<Writer, Error>,
    summary: Summary,
    max_size: Option<u64>,
    /// We wait for a command anyway, so what it does without a file can be counted.
    outlasts_the_file: bool,
    /// Keeps room on the disk, to say in the file what a full one has cost.
    reserve: Option<File>,
    /// The size of the file at the last commit, and the most that rows have added since.
    bytes: u64,
    has_reached_limit: bool,
    /// Of the rows so far, and of those that are committed.
    all: Count,
    safe: Count,
}

#[derive(Clone, Copy, Default)]
struct Count {
    /// Known only at a commit, as a kernel may take several rows.
    kernels: u64,
    others: u64,
    /// Those that never became rows.
    lost: u64,
}

impl Sink {
    pub fn create(file: &Path, header: &Header, plan: &Plan) -> Result<Self> {
        let writer = Writer::create(file, header).map_err(|error| with_cause(error, file))?;
        let (bytes, writer) = (writer.bytes()?, Ok(writer));
        let reserve = tempfile::tempfile_in(folder_of(file)).ok();
        let reserve = reserve.filter(|mut reserve| reserve.write_all(&[0xff; RESERVE_BYTES]).is_ok());
        let (summary, has_reached_limit, all, safe) = Default::default();
        let (path, max_size, outlasts_the_file) = (file.to_owned(), plan.max_size, !plan.command.is_empty());
        Ok(Self { path, writer, summary, max_size, outlasts_the_file, reserve, bytes, has_reached_limit, all, safe })
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn add(&mut self, row: &Row) -> Result<(), Stopped> {
        if let Some(limit) = self.max_size.filter(|_| self.writer.is_ok()) {
            self.make_room(row, limit)?;
        }
        match row {
            Row::Lost { count, .. } => self.all.lost = self.all.lost.saturating_add(*count),
            _ => self.all.others += weight::records(row),
        }
        self.summary.add(row);
        self.write(|writer| writer.write(row))
    }

    pub fn commit(&mut self) -> Result<(), Stopped> {
        self.write(Writer::commit)?;
        if let Ok(writer) = &self.writer {
            (self.safe, self.bytes) = (self.count(), writer.bytes().unwrap_or(self.bytes));
        }
        Ok(())
    }

    fn count(&self) -> Count {
        Count { kernels: self.summary.totals().kernels, ..self.all }
    }

    fn make_room(&mut self, row: &Row, limit: u64) -> Result<(), Stopped> {
        let spared = if matches!(row, Row::Sampling(Sampling::Samples(_))) { limit / LISTINGS_PART } else { 0 };
        let needed = weight::bytes(row);
        // A launch belongs with the dispatch before it.
        let fits = |bytes| {
            bytes + needed + spared + LAST_BYTES < limit
                || matches!(row, Row::Launch(it) if it.outcome == LaunchOutcome::Timed)
        };
        if !fits(self.bytes) {
            self.commit()?;
        }
        if fits(self.bytes) {
            self.bytes += needed;
            return Ok(());
        }
        if std::mem::replace(&mut self.has_reached_limit, true) {
            return Err(Stopped);
        }
        let remark = format!("The recording has ended at its --max-size of {}.", counted(limit, "byte"));
        log::warn!("{remark}");
        let remark = Row::Remark(remark);
        self.summary.add(&remark);
        self.write(|writer| writer.write(&remark)).and(Err(Stopped))
    }

    fn write(&mut self, work: impl FnOnce(&mut Writer) -> Result<()>) -> Result<(), Stopped> {
        if let Ok(writer) = &mut self.writer
            && let Err(error) = work(writer)
        {
            let error = with_cause(error, &self.path);
            if self.outlasts_the_file {
                log::warn!("The command runs on, and its records are only counted: {error:#}.");
            }
            self.writer = Err(error);
        }
        if self.writer.is_ok() || self.outlasts_the_file { Ok(()) } else { Err(Stopped) }
    }

    pub fn finish(mut self) -> Result<Summary> {
        // Apart, so that it is known which of the two has failed.
        let _ = self.write(Writer::commit);
        let all = self.count();
        let safe = if self.writer.is_ok() { all } else { self.safe };
        let reserve = self.reserve.filter(|_| self.writer.is_err());
        let finished = self.writer.and_then(|writer| writer.finish(now()).map_err(|it| with_cause(it, &self.path)));
        let Err(error) = finished else { return Ok(self.summary) };

        drop(reserve);
        let kernels = all.kernels.saturating_sub(safe.kernels);
        let others = (all.others - safe.others).saturating_add(all.lost - safe.lost);
        let losses = [("kernels could not be written", kernels), ("other records could not be written", others)];
        let is_noted = rocpd::note_failure(&self.path, &losses, &format!("The recording failed: {error:#}.")).is_ok();
        let (path, held) = (self.path.display(), counted(safe.kernels, "kernel"));
        let log = format!("{path}-wal");
        Err(anyhow!(
            "{error:#}. It holds the first {held}{}. {} and {} were lost{}",
            if Path::new(&log).exists() { format!(", together with {log}") } else { String::new() },
            counted(kernels, "kernel"),
            counted(others, "other record"),
            if is_noted { "" } else { ", which the file could not be made to say" },
        ))
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// SQLite calls most of these an I/O error.
fn with_cause(error: Error, file: &Path) -> Error {
    const A_FEW_PAGES: u64 = 64 << 10;
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    let is_full =
        statvfs(folder_of(file)).is_ok_and(|disk| disk.blocks_available() * disk.fragment_size() < A_FEW_PAGES);
    let cause = match (code, getrlimit(Resource::RLIMIT_FSIZE)) {
        (None, _) => return error,
        (Some(code), _) if is_full || code == rusqlite::ErrorCode::DiskFull => "the disk is full".into(),
        (Some(rusqlite::ErrorCode::SystemIoFailure), Ok((limit, _))) if limit != libc::RLIM_INFINITY => {
            format!("files may have only {} here (`ulimit -f`)", counted(limit, "byte"))
        }
        _ => return error,
    };
    anyhow!("cannot write {}: {cause}; choose another place with -o, or give --max-size", file.display())
}
