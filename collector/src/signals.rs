//! The signals that end a recording without a command, or a watch.

use std::os::fd::AsFd;

use anyhow::Result;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::inherited;

pub struct Signals {
    descriptor: AsyncFd<SignalFd>,
}

/// Those that ask a program to end.
pub fn endings() -> SigSet {
    let mut endings = Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT;
    let is_under_nohup = inherited::was_ignored(Signal::SIGHUP);
    if !is_under_nohup {
        endings.add(Signal::SIGHUP);
    }
    endings
}

impl Signals {
    /// Threads inherit the mask, so this must come before any is started.
    pub fn catch() -> Result<Self> {
        let caught = endings();
        // A file that outgrows its limit then gives an error, like a full disk. The other two are a scheduler's notice
        // to every process of a job, which goes on.
        (caught | Signal::SIGXFSZ | Signal::SIGUSR1 | Signal::SIGUSR2).thread_block()?;
        let descriptor =
            SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: it owns its descriptor, and never changes it.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        Ok(Self {
            descriptor: descriptor.map_err(std::io::Error::from)?,
        })
    }

    /// Leaves the signal for [`Self::next`].
    pub fn is_pending(&self) -> bool {
        poll(
            &mut [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)],
            PollTimeout::ZERO,
        ) == Ok(1)
    }

    pub async fn next(&mut self) {
        let read = |descriptor: &SignalFd| {
            descriptor
                .read_signal()?
                .ok_or(std::io::ErrorKind::WouldBlock.into())
        };
        // If they cannot be read, nothing else could end the recording either.
        let _ = self.descriptor.async_io(Interest::READABLE, read).await;
    }
}
