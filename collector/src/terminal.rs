//! Results go to stdout, and remarks to stderr. Either may be a terminal, a file or a pipe that has closed.

use std::{
    io::{self, ErrorKind, IsTerminal, Write},
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use gpu_trace_text::printable;
use log::{Level, LevelFilter};
use serde::Serialize;
use terminal_size::{Height, Width, terminal_size_of};

/// How many lines the live table has on the screen.
static LIVE_LINES: Mutex<usize> = Mutex::new(0);

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) -> Result<()> {
    let _cleared = clear_live();
    match write_out(text) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the result"),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Prints lines to stderr as they are.
pub fn remark(text: &str) {
    let _cleared = clear_live();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// The columns and rows of stdout, if it is a terminal on which the cursor can move.
pub fn size() -> Option<(usize, usize)> {
    if !io::stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
        return None;
    }
    Some(
        terminal_size_of(io::stdout()).map_or((80, 24), |(Width(columns), Height(rows))| {
            (columns.into(), rows.into())
        }),
    )
}

/// Nothing is shortened for a file or a pipe.
pub fn width() -> usize {
    size().map_or(usize::MAX, |(columns, _)| columns)
}

pub fn width_of_remarks() -> usize {
    terminal_size_of(io::stderr()).map_or(usize::MAX, |(Width(columns), _)| columns.into())
}

/// Shows `text` in place of the last one. It must fit the screen. Any other output removes it first.
pub fn show_live(text: &str) {
    let mut lines = live_lines();
    let _ = write_out(&(erase(*lines) + text));
    *lines = text.lines().count();
}

fn clear_live() -> MutexGuard<'static, usize> {
    let mut lines = live_lines();
    let _ = write_out(&erase(std::mem::take(&mut lines)));
    lines
}

fn live_lines() -> MutexGuard<'static, usize> {
    LIVE_LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn erase(lines: usize) -> String {
    if lines == 0 {
        String::new()
    } else {
        format!("\r\x1b[{lines}A\x1b[J")
    }
}

fn write_out(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// Runs `work`, and counts the seconds on a terminal if it takes any.
pub fn with_progress<T>(doing: &str, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let (done, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let start = Instant::now();
            let mut shown = 0;
            while finished.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let line = format!("\r{doing}... {}s", start.elapsed().as_secs());
                shown = line.len();
                remark(&line);
            }
            if shown > 0 {
                remark(&format!("\r{:shown$}\r", ""));
            }
        });
        let _done = done;
        work()
    })
}

/// Makes the `log` macros print remarks: our own and the kernel programs', and other crates' errors.
pub fn log_to_stderr() {
    struct Stderr;

    impl log::Log for Stderr {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("gpu_trace") || metadata.level() == Level::Error
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                let label = if record.level() == Level::Error {
                    "error: "
                } else {
                    ""
                };
                let lines: Vec<_> = record.args().to_string().lines().map(printable).collect();
                remark(&format!("gpu-trace: {label}{}\n", lines.join("\n")));
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
