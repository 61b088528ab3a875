//! A running command. Every wait for it has a deadline, and it does not outlive its test.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::Truth;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Dropping it kills the command's process group, and fails the test if the queue protocol was broken.
pub struct Child {
    process: process::Child,
    command: String,
    stdout: PathBuf,
    stderr: PathBuf,
    truth: Option<PathBuf>,
    deadline: Instant,
    ready_lines_seen: usize,
    pub(crate) expects_violation: bool,
}

/// A command that has ended. It displays as all that a failed assertion should show.
pub struct Finished {
    pub pid: u32,
    /// As a shell shows it: the exit status, or 128 plus the signal.
    pub code: i32,
    /// The signal that ended it, if one did.
    pub signal: Option<Signal>,
    pub stdout: String,
    pub stderr: String,
    /// What the simulated device did. There is none on hardware, or for a command on the host.
    pub truth: Option<Truth>,
    command: String,
}

impl Child {
    #[track_caller]
    pub(crate) fn spawn(
        mut command: process::Command,
        log: &Path,
        truth: Option<PathBuf>,
        limit: Duration,
    ) -> Self {
        // Files, as a pipe would fill up, or be held open by a process that stays behind.
        let stdout = log.with_extension("stdout");
        let stderr = log.with_extension("stderr");
        let create = |path| File::create(path).expect("a file for a command's output");
        command
            .stdout(create(&stdout))
            .stderr(create(&stderr))
            .process_group(0);
        // Ctrl-C does not reach a group of its own, so the command dies with the thread that started it.
        // SAFETY: prctl is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let process = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let command = format!("{command:?}");
        let deadline = Instant::now() + limit;
        Self {
            process,
            command,
            stdout,
            stderr,
            truth,
            deadline,
            ready_lines_seen: 0,
            expects_violation: false,
        }
    }

    /// For a command on the simulated device, this is gpu-sim's.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// What the simulated device has done so far.
    pub fn truth(&self) -> Option<Truth> {
        self.truth.as_deref().map(|log| Truth::parse(&read(log)))
    }

    /// How long that log is. Unlike reading it, this takes no longer as a busy program makes it grow.
    pub fn truth_bytes(&self) -> Option<u64> {
        self.truth
            .as_deref()
            .map(|log| log.metadata().map_or(0, |log| log.len()))
    }

    pub fn is_running(&self) -> bool {
        self.ending().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        signal::kill(self.id(), signal).expect("a child that is not reaped can be signalled");
    }

    /// Signals all its processes, as a terminal does on Ctrl-C.
    pub fn signal_group(&self, signal: Signal) {
        signal::killpg(self.id(), signal).expect("a child that is not reaped keeps its group");
    }

    /// The pid of each whole line `LABEL PID` that it has written so far.
    pub fn printed_pids(&self, label: &str) -> Vec<u32> {
        let start = format!("{label} ");
        // HIP's report of a fault leaves its last line open, so the label need not begin a line.
        self.stdout()
            .split_inclusive('\n')
            .filter_map(|line| {
                line.split_once(start.as_str())?
                    .1
                    .strip_suffix('\n')?
                    .parse()
                    .ok()
            })
            .collect()
    }

    /// Waits for the next line `READY PID` on its standard output, and returns that pid.
    #[track_caller]
    pub fn wait_ready(&mut self) -> u32 {
        let pid = self.wait_for("a READY line", || {
            self.printed_pids("READY")
                .get(self.ready_lines_seen)
                .copied()
        });
        self.ready_lines_seen += 1;
        pid
    }

    /// Waits until `text` is on its standard output or standard error.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        self.wait_until(&format!("{text:?}"), || {
            self.stdout().contains(text) || self.stderr().contains(text)
        });
    }

    /// Waits until `condition` holds. The test fails if the command ends first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        self.wait_for(what, || condition().then_some(()));
    }

    /// Like [`Self::wait_until`], for a value.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            // Asked before looking, so that what it did just before it ended still counts.
            let ending = self.ending();
            if let Some(found) = look() {
                return found;
            }
            if let Some((code, _)) = ending {
                panic!("ended with status {code} before {what}: {self}");
            }
            assert!(
                Instant::now() < self.deadline,
                "the deadline passed while waiting for {what}: {self}"
            );
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Waits for its end. Processes that it left behind live until this is dropped.
    #[track_caller]
    pub fn wait(&self) -> Finished {
        let (code, signal) = self.wait_for("its end", || self.ending());
        let stdout = self.stdout();
        let stderr = self.stderr();
        let truth = self.truth();
        Finished {
            pid: self.pid(),
            code,
            signal,
            stdout,
            stderr,
            truth,
            command: self.command.clone(),
        }
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.pid().cast_signed())
    }

    /// Does not reap it, so that its pid cannot pass to another process while signals may still be sent.
    fn ending(&self) -> Option<(i32, Option<Signal>)> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.id()), flags).expect("the status of a child") {
            WaitStatus::Exited(_, code) => Some((code, None)),
            WaitStatus::Signaled(_, signal, _) => Some((128 + signal as i32, Some(signal))),
            _ => None,
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        signal::killpg(self.id(), Signal::SIGKILL).ok();
        self.process.kill().ok();
        // A process that is stuck in a driver survives SIGKILL, and must not hang the whole run.
        let deadline = Instant::now() + Duration::from_secs(30);
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
        if let Some(log) = self
            .truth
            .as_deref()
            .filter(|_| !self.expects_violation && !thread::panicking())
            .map(read)
            && let violations @ [first, ..] = &Truth::violations_in(&log)[..]
        {
            panic!(
                "the queue protocol was broken {} times, first with {first}, by {self}",
                violations.len()
            );
        }
    }
}

impl Finished {
    /// Fails the test unless the command succeeded.
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert!(self.code == code, "expected status {code}, got {self}");
        self
    }
}

impl fmt::Display for Child {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        describe(formatter, &self.command, &self.stdout(), &self.stderr())
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "status {} from ", self.code)?;
        describe(formatter, &self.command, &self.stdout, &self.stderr)
    }
}

fn describe(
    formatter: &mut fmt::Formatter,
    command: &str,
    stdout: &str,
    stderr: &str,
) -> fmt::Result {
    const LAST_LINES: usize = 60;
    writeln!(formatter, "{command}")?;
    for (name, text) in [("stdout", stdout), ("stderr", stderr)] {
        let left_out = text.lines().count().saturating_sub(LAST_LINES);
        writeln!(formatter, "--- {name}, from line {}", left_out + 1)?;
        text.lines()
            .skip(left_out)
            .try_for_each(|line| writeln!(formatter, "{line}"))?;
    }
    Ok(())
}

/// A file that is not there yet is empty.
fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
