//! The signals that ask a program to end. tokio's own would not say who sent one.

use std::os::fd::AsFd;

use anyhow::Result;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};
use procfs::process::Process;
use tokio::io::{Interest, unix::AsyncFd};

pub struct Signals {
    descriptor: AsyncFd<SignalFd>,
    /// What we were started with, for the command to start with.
    pub original_mask: SigSet,
}

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    /// A key such as Ctrl-C, which reaches all of the terminal's job.
    pub from_keyboard: bool,
}

impl Signals {
    /// Threads inherit the mask, so this must come before any is started.
    pub fn catch() -> Result<Self> {
        let mut caught = Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT;
        let is_under_nohup = Process::myself()?.status()?.sigign & 1 << (libc::SIGHUP - 1) != 0;
        if !is_under_nohup {
            caught.add(Signal::SIGHUP);
        }
        // A file that outgrows its limit then gives an error, like a full disk.
        let original_mask = (caught | Signal::SIGXFSZ).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let descriptor = SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: it owns its descriptor, and never changes it.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        Ok(Self { descriptor: descriptor.map_err(std::io::Error::from)?, original_mask })
    }

    /// Leaves the signal for [`Self::next`].
    pub fn is_pending(&self) -> bool {
        poll(&mut [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub async fn next(&mut self) -> Received {
        let read = |descriptor: &SignalFd| descriptor.read_signal()?.ok_or(std::io::ErrorKind::WouldBlock.into());
        let info = self.descriptor.async_io(Interest::READABLE, read).await;
        // If they cannot be read, nothing else could end the recording either.
        let (number, code) = info.map_or((libc::SIGTERM, libc::SI_USER), |info| (info.ssi_signo as i32, info.ssi_code));
        let signal = Signal::try_from(number).unwrap_or(Signal::SIGTERM);
        Received { signal, from_keyboard: code == libc::SI_KERNEL && signal != Signal::SIGHUP }
    }
}
