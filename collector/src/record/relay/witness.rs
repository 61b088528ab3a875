//! A process that stands beside the command, and tells gpu-trace which signals it gets.
//!
//! Whoever picks processes must pick it just when they pick the command. So it is our child too, has the command's
//! words in its command line, and has neither gpu-trace's name nor its executable.

use std::{
    env,
    ffi::{CStr, OsString},
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitCode, Stdio},
    time::Duration,
};

use anyhow::Result;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, getppid},
};

use super::{
    POLL_PERIOD,
    system::{self, Change},
};
use crate::inherited;

pub const SUBCOMMAND: &str = "signal-witness";
const NAME: &CStr = c"signal-witness";
/// Run by the loader, the witness is not among the processes of gpu-trace's executable that `pidof` and `killall` find.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// A request is this, or the pid of a stopped command.
const REPORT: i32 = 0;
/// Each other byte from the witness is the number of a signal.
const END_OF_REPORT: u8 = 0;
/// For how many poll periods a report is waited for.
const MAX_POLLS: u32 = 40;

pub struct Witness {
    process: Child,
    socket: UnixStream,
    unanswered: u32,
}

pub enum Group {
    Ours,
    ItsOwn,
    Other(Pid),
}

impl Witness {
    /// The calling thread has all signals blocked, so the witness misses none while it starts.
    pub fn start(words: &[OsString], group: Group) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL_PERIOD))?;
        let mut command = Command::new(LOADER);
        command
            .arg0(SUBCOMMAND)
            .args(["/proc/self/fd/0", SUBCOMMAND, "--"])
            .args(words);
        command
            .stdin(File::open("/proc/self/exe")?)
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null());
        // With a rank in its variables, it would pass for a process of the job.
        command
            .env_clear()
            .envs(env::var_os("LD_LIBRARY_PATH").map(|list| ("LD_LIBRARY_PATH", list)));
        match group {
            Group::Ours => &mut command,
            Group::ItsOwn => command.process_group(0),
            Group::Other(group) => command.process_group(group.as_raw()),
        };
        Ok(Self {
            process: command.spawn()?,
            socket,
            unanswered: 0,
        })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    /// Is readable when there is something to report.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The signals that it has got since the last report, up to this moment.
    pub fn report(&mut self) -> io::Result<Vec<i32>> {
        self.socket.write_all(&REPORT.to_ne_bytes())?;
        self.unanswered += 1;
        let mut signals = Vec::new();
        let mut timeouts = 0;
        while self.unanswered > 0 && timeouts < MAX_POLLS {
            let mut byte = [0];
            match self.socket.read_exact(&mut byte) {
                Ok(()) if byte == [END_OF_REPORT] => self.unanswered -= 1,
                Ok(()) => signals.push(byte[0].into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    timeouts += 1;
                    // The group may have been stopped, and only gpu-trace continued.
                    if let Some(Change::Stopped(_)) = system::next_change(self.pid()) {
                        kill(self.pid(), Signal::SIGCONT)?;
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(signals)
    }

    /// Until the next report, it continues gpu-trace whenever the command is not stopped.
    pub fn wake_us_with(&mut self, command: Pid) -> io::Result<()> {
        self.socket.write_all(&command.as_raw().to_ne_bytes())
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// The command, which is only there to be seen
    #[arg(last = true)]
    _words: Vec<OsString>,
}

/// The witness's own side. It ends when gpu-trace does.
pub fn run() -> Result<ExitCode> {
    prctl::set_name(NAME)?;
    inherited::release_descriptors(&[libc::STDOUT_FILENO])?;
    let mut socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let parent = getppid();
    let mut stopped_command = None;
    loop {
        let timeout: Option<Duration> = stopped_command.map(|_| POLL_PERIOD);
        let mut awaited =
            [socket.as_fd(), signals.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        poll(
            &mut awaited,
            timeout.map_or(Ok(PollTimeout::NONE), PollTimeout::try_from)?,
        )?;
        let mut request = None;
        if awaited[0].any() == Some(true) {
            let mut bytes = [0; 4];
            socket.read_exact(&mut bytes)?;
            request = Some(i32::from_ne_bytes(bytes));
        }
        while let Some(signal) = signals.read_signal()? {
            if signal.ssi_pid.cast_signed() != parent.as_raw() {
                socket.write_all(&[signal.ssi_signo as u8])?;
            }
        }
        match request {
            Some(REPORT) => {
                stopped_command = None;
                socket.write_all(&[END_OF_REPORT])?;
            }
            Some(pid) => stopped_command = Some(Pid::from_raw(pid)),
            None if stopped_command
                .is_some_and(|pid| !matches!(system::state(pid), Some('T' | 't'))) =>
            {
                kill(parent, Signal::SIGCONT)?
            }
            None => {}
        }
    }
}
