//! A program that runs while a benchmark does something else.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::shell::Run;

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// It is killed when dropped.
pub struct Background {
    child: Child,
    log: PathBuf,
    answers: Option<BufReader<UnixStream>>,
}

impl Background {
    /// Both of its outputs go to `log`. Its input stays open until [`Self::finish`].
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        Self::spawn(command.stdout(file.try_clone()?).stderr(file), log, None)
    }

    /// Its standard output is for [`Self::hear`], which waits without waking up.
    pub fn converse(mut command: Command, log: PathBuf) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Self::spawn(
            command
                .stdout(OwnedFd::from(theirs))
                .stderr(File::create(&log)?),
            log,
            Some(ours),
        )
    }

    fn spawn(command: &mut Command, log: PathBuf, answers: Option<UnixStream>) -> Result<Self> {
        let child = command
            .stdin(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self {
            answers: answers.map(BufReader::new),
            child,
            log,
        })
    }

    pub fn say(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(
            self.child.stdin.as_mut().context("its input has ended")?,
            "{line}"
        )?)
    }

    pub fn hear(&mut self) -> Result<String> {
        let mut line = String::new();
        let answers = self.answers.as_mut().context("its output goes to a file")?;
        answers
            .read_line(&mut line)
            .context("a program does not answer")?;
        ensure!(
            !line.is_empty(),
            "a program has ended after this output:\n{}",
            fs::read_to_string(&self.log)?
        );
        Ok(line)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the rest of the first line that has `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        let start = Instant::now();
        loop {
            let is_running = self.child.try_wait()?.is_none();
            let output = fs::read_to_string(&self.log)?;
            if let Some((rest, _)) = output
                .split_once(text)
                .and_then(|(_, after)| after.split_once('\n'))
            {
                return Ok(rest.to_owned());
            }
            ensure!(
                is_running && start.elapsed() < WAIT_TIMEOUT,
                "there is no {text:?} in this output:\n{output}"
            );
            sleep(Duration::from_millis(1));
        }
    }

    /// Like [`Self::finish`], after a Ctrl-C for `pid`. It is repeated, as bpftrace can miss one.
    pub fn interrupt(mut self, pid: u32) -> Result<String> {
        drop(self.child.stdin.take());
        let start = Instant::now();
        let mut due = Duration::ZERO;
        while self.child.try_wait()?.is_none() {
            ensure!(due < WAIT_TIMEOUT, "process {pid} does not stop");
            if start.elapsed() >= due {
                // It may have ended just now.
                let _ = signal(pid, "INT");
                due += Duration::from_secs(3);
            }
            sleep(Duration::from_millis(1));
        }
        self.finish()
    }

    /// Waits for it to succeed, and returns its output.
    pub fn finish(mut self) -> Result<String> {
        let status = self.child.wait()?;
        let mut output = fs::read_to_string(&self.log)?;
        self.answers
            .take()
            .map(|mut rest| rest.read_to_string(&mut output))
            .transpose()?;
        ensure!(
            status.success(),
            "a program failed ({status}) after this output:\n{output}"
        );
        Ok(output)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn signal(pid: u32, name: &str) -> Result<()> {
    Command::new("sh")
        .args(["-c", &format!("kill -{name} {pid}")])
        .run()
}
