//! The process between the simulator and the command. It outlives a killed simulator, to end all that the command
//! started: there is no pid namespace to do that, as pids must be the same inside and outside.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, setpgid};

use super::process::{adopt_orphans, exit_as, fork, kill_descendants, reap};

const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// The simulator's end. The keeper ends as the command did, once nothing else is left.
pub struct Keeper {
    pid: Pid,
    /// Carries signals for the command. Closing it kills the command.
    lifeline: PipeWriter,
    signals: SignalFd,
    is_ending: bool,
}

impl Keeper {
    /// Forks the keeper, which waits for [`Keeper::start_command`].
    pub fn fork(command: Command) -> Result<Self> {
        adopt_orphans()?;
        let watched: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
        let callers_mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let (orders, lifeline) = io::pipe()?;
        let Some(pid) = fork("sim-keeper")? else {
            drop(lifeline);
            let status = keep(command, callers_mask, orders).unwrap_or_else(|error| {
                eprintln!("gpu-sim: {error:#}");
                exited(crate::EXIT_FATAL)
            });
            kill_descendants();
            exit_as(status)
        };
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            pid,
            lifeline,
            signals,
            is_ending: false,
        })
    }

    pub fn start_command(&self) {
        self.order(0);
    }

    pub fn kill_command(&self) {
        self.order(Signal::SIGKILL as u8);
    }

    fn order(&self, signal: u8) {
        // If the keeper has gone, SIGCHLD is about to say so.
        let _ = (&self.lifeline).write(&[signal]);
    }

    /// Becomes readable when [`Keeper::handle_signals`] has work.
    pub fn signals(&self) -> &SignalFd {
        &self.signals
    }

    /// Whether the command has ended, or the simulator has been asked to.
    pub fn is_ending(&self) -> bool {
        // The keeper closes its end before it kills what the command has left.
        let mut lifeline = [PollFd::new(self.lifeline.as_fd(), PollFlags::empty())];
        self.is_ending || poll(&mut lifeline, PollTimeout::ZERO) == Ok(1)
    }

    /// Passes signals on, and returns the command's status once it has ended.
    pub fn handle_signals(&mut self) -> Result<Option<ExitStatus>> {
        while let Some(info) = self.signals.read_signal()? {
            let signal = info.ssi_signo as i32;
            self.is_ending |= ![libc::SIGCHLD, libc::SIGUSR1, libc::SIGUSR2].contains(&signal);
            match signal {
                libc::SIGCHLD => {}
                // The terminal sent it to the command too.
                libc::SIGINT | libc::SIGQUIT if info.ssi_code == libc::SI_KERNEL => {}
                signal => self.order(signal as u8),
            }
        }
        Ok(reap(self.pid))
    }
}

fn exited(code: u8) -> ExitStatus {
    ExitStatus::from_raw(i32::from(code) << 8)
}

fn keep(mut command: Command, callers_mask: SigSet, mut orders: PipeReader) -> Result<ExitStatus> {
    let abandoned = Ok(ExitStatus::from_raw(libc::SIGKILL));
    let mut order = [0];
    adopt_orphans()?;
    let ended_children = SignalFd::with_flags(
        &Signal::SIGCHLD.into(),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )?;
    if orders.read(&mut order)? == 0 {
        return abandoned;
    }

    // The command stays in the caller's process group, and so keeps the terminal. The keeper leaves it, to survive a
    // signal to the whole group. A group that was made outside this pid namespace has no number to rejoin it by.
    let group = nix::unistd::getpgrp().as_raw();
    if group != 0 {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        command.process_group(group);
    }
    let prepare = move || {
        Ok(prctl::set_pdeathsig(Signal::SIGKILL).and_then(|()| callers_mask.thread_set_mask())?)
    };
    // SAFETY: the closure only makes system calls.
    let child = match unsafe { command.pre_exec(prepare) }.spawn() {
        Ok(child) => Pid::from_raw(child.id() as i32),
        Err(error) => {
            eprintln!(
                "gpu-sim: cannot run {}: {error}",
                command.get_program().display()
            );
            return Ok(exited(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };

    loop {
        let mut sources =
            [orders.as_fd(), ended_children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::NONE)?;
        if sources[0].any() == Some(true) {
            if orders.read(&mut order)? == 0 {
                return abandoned;
            }
            let _ = kill(child, Signal::try_from(i32::from(order[0]))?);
        }
        ended_children.read_signal()?;
        if let Some(status) = reap(child) {
            return Ok(status);
        }
    }
}
