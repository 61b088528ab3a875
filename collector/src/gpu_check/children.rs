//! Runs the workload and gpu-trace's own commands, with a bound on every wait.

use std::{
    cell::Cell,
    env,
    ffi::OsString,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{self, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use gpu_trace_workload::{Failure, Order, Scenario};
use nix::{
    sys::{
        signal::{Signal, kill, killpg},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use super::{SUBCOMMAND, assumption::Reason};
use crate::{inherited, signals};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A process that the driver holds outlasts SIGKILL, and is left behind after this long.
const DYING: Duration = Duration::from_secs(1);

/// Holds what all children share: a scratch folder and a deadline.
pub struct Children {
    program: PathBuf,
    runtime: PathBuf,
    folder: TempDir,
    files: Cell<u32>,
    start: Instant,
    timeout: Duration,
    endings: SignalFd,
}

/// A child is one process of ours. Dropping it kills it, with all that it started.
pub struct Child<'a> {
    children: &'a Children,
    name: &'static str,
    process: process::Child,
}

impl Children {
    /// Threads inherit the mask of signals, so this must come before any is started.
    pub fn new(runtime: PathBuf, timeout: Duration) -> Result<Self> {
        let endings = signals::endings();
        endings.thread_block()?;
        Ok(Self {
            program: env::current_exe().context("cannot find gpu-trace's own file")?,
            runtime,
            folder: TempDir::with_prefix("gpu-trace-check-")
                .context("cannot make a temporary folder; TMPDIR names another place")?,
            files: Cell::new(0),
            start: Instant::now(),
            timeout,
            endings: SignalFd::with_flags(
                &endings,
                SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
            )?,
        })
    }

    /// The longest that any one piece of work on the GPU may take.
    pub fn patience(&self) -> Duration {
        self.timeout / 5
    }

    pub fn new_path(&self, extension: &str) -> PathBuf {
        let number = self.files.replace(self.files.get() + 1);
        self.folder.path().join(format!("{number}.{extension}"))
    }

    pub fn order(&self, scenario: Scenario, target: &str) -> Order {
        Order {
            scenario,
            runtime: self.runtime.clone(),
            target: target.into(),
            answer: self.new_path("json"),
            ready: self.new_path("ready"),
            patience: self.patience(),
            lifetime: self.timeout,
        }
    }

    /// The command line of a workload, for `record` to run.
    pub fn workload_command(&self, order: &Order) -> Result<[OsString; 3]> {
        Ok([
            self.program.clone().into(),
            SUBCOMMAND.into(),
            serde_json::to_string(order)?.into(),
        ])
    }

    pub fn start_workload(&self, order: &Order) -> Result<Child<'_>> {
        self.start("the workload", &self.workload_command(order)?[1..])
    }

    /// Starts gpu-trace with these arguments.
    pub fn start(&self, name: &'static str, arguments: &[OsString]) -> Result<Child<'_>> {
        self.require_time()?;
        let log = File::options().create(true).append(true).open(self.log())?;
        let mut command = Command::new(&self.program);
        command.args(arguments).process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log);
        // `record` would run the workload as sudo's caller, who may not be allowed to use the GPU or our folder.
        command.env_remove("SUDO_UID");
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(inherited::restore_signals) };
        Ok(Child {
            children: self,
            name,
            process: command
                .spawn()
                .with_context(|| format!("cannot start {name}"))?,
        })
    }

    /// What the children have written to stderr since the last call.
    pub fn take_remarks(&self) -> String {
        let remarks = fs::read(self.log()).unwrap_or_default();
        let _ = fs::remove_file(self.log());
        String::from_utf8_lossy(&remarks).into()
    }

    fn log(&self) -> PathBuf {
        self.folder.path().join("log")
    }

    fn require_time(&self) -> Result<()> {
        if self.endings.read_signal()?.is_some() {
            bail!("the check was interrupted");
        } else if self.start.elapsed() > self.timeout {
            bail!(Reason::OutOfTime);
        }
        Ok(())
    }
}

impl Child<'_> {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    /// Waits until `condition` holds. If the child ends first, it returns how.
    pub fn wait_until(
        &mut self,
        mut condition: impl FnMut() -> bool,
    ) -> Result<Option<ExitStatus>> {
        loop {
            if condition() {
                return Ok(None);
            } else if let Some(status) = self.process.try_wait()? {
                return Ok(Some(status));
            }
            self.children.require_time()?;
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Closes its input, which releases a workload, and waits for its end.
    pub fn finish(&mut self) -> Result<ExitStatus> {
        self.process.stdin = None;
        Ok(self
            .wait_until(|| false)?
            .expect("only its end ends the wait"))
    }

    pub fn require_success(&mut self) -> Result<()> {
        let status = self.finish()?;
        if !status.success() {
            bail!(Reason::Ended(self.name, status));
        }
        Ok(())
    }

    pub fn interrupt(&mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            kill(self.pid(), Signal::SIGTERM)?;
        }
        Ok(())
    }

    pub fn wait_until_ready(&mut self, order: &Order) -> Result<()> {
        if let Some(status) = self.wait_until(|| order.ready.exists())? {
            self.answer::<serde::de::IgnoredAny>(order)?;
            bail!(Reason::Ended(self.name, status));
        }
        Ok(())
    }

    /// Waits for its end, and returns what the workload in it observed.
    pub fn answer<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        let status = self.finish()?;
        let json = fs::read(&order.answer).unwrap_or_default();
        match serde_json::from_slice::<Result<T, Failure>>(&json) {
            Ok(answer) => Ok(answer.map_err(Reason::from)?),
            Err(_) => bail!(Reason::Ended(self.name, status)),
        }
    }
}

impl Drop for Child<'_> {
    fn drop(&mut self) {
        // Once it has been waited for, its number may be another's.
        if let Ok(None) = self.process.try_wait() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let start = Instant::now();
            while matches!(self.process.try_wait(), Ok(None)) && start.elapsed() < DYING {
                thread::sleep(POLL_INTERVAL);
            }
        }
    }
}
