//! Shares the terminal with a command that has made a process group of its own.
//!
//! In our place the command would lead the job's group, and use the terminal along with the rest of a pipeline. But a
//! terminal serves one group at a time. Without a pipeline the command's group has it. In a pipeline it goes to the
//! group that the kernel has last stopped for using it.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use nix::{
    sys::stat::fstat,
    unistd::{Pid, getpgid, getpgrp, getsid, tcgetpgrp, tcsetpgrp},
};

use super::{
    system,
    witness::{Group, Witness},
};

/// What the kernel sends to a group that uses the terminal from the background.
pub const ACCESS_SIGNALS: [i32; 2] = [libc::SIGTTIN, libc::SIGTTOU];

pub struct Terminal {
    device: File,
    is_in_pipeline: bool,
    /// The command's group, once it has had the terminal.
    borrower: Option<Pid>,
    /// It stands in the command's group, as we do not hear of a stop of the command's children.
    witness: Option<Witness>,
}

impl Terminal {
    pub fn open() -> Option<Self> {
        Some(Self {
            device: File::open("/dev/tty").ok()?,
            is_in_pipeline: is_pipe(io::stdout().as_fd()) || is_pipe(io::stderr().as_fd()),
            borrower: None,
            witness: None,
        })
    }

    pub fn is_ours(&self) -> bool {
        tcgetpgrp(&self.device) == Ok(getpgrp())
    }

    /// Whether the rest of a pipeline is in the background for the command's sake.
    pub fn is_lent_by_pipeline(&self) -> bool {
        self.is_in_pipeline
            && self
                .borrower
                .is_some_and(|group| tcgetpgrp(&self.device) == Ok(group))
    }

    /// Lends the terminal to the command's group if that is due. Returns whether it has continued the group.
    pub fn offer(&mut self, group: Pid, words: &[OsString]) -> bool {
        let can_have_it = getpgid(Some(group)) == Ok(group) && getsid(Some(group)) == getsid(None);
        if !can_have_it || !self.is_ours() {
            return false;
        }
        if self.is_in_pipeline && self.witness.is_none() {
            // Whoever was stopped before the witness came tries again, and is seen then.
            self.witness = Witness::start(words, Group::Other(group)).ok();
            if self.witness.is_none() {
                return false;
            }
        } else if self.is_wanted() && tcsetpgrp(&self.device, group).is_ok() {
            self.borrower = Some(group);
        } else {
            return false;
        }
        system::send_to_group(group, libc::SIGCONT);
        true
    }

    /// Returns the terminal to the rest of a pipeline, if the command has it, and continues whoever was stopped for it.
    pub fn take_back(&self) -> bool {
        let is_back = self.is_lent_by_pipeline() && tcsetpgrp(&self.device, getpgrp()).is_ok();
        if is_back {
            system::send_to_group(getpgrp(), libc::SIGCONT);
        }
        is_back
    }

    fn is_wanted(&mut self) -> bool {
        let Some(witness) = &mut self.witness else {
            return true;
        };
        let signals = witness.report().unwrap_or_default();
        signals.iter().any(|number| ACCESS_SIGNALS.contains(number))
    }
}

/// Some shells join a pipeline with sockets.
fn is_pipe(stream: BorrowedFd) -> bool {
    fstat(stream)
        .is_ok_and(|file| [libc::S_IFIFO, libc::S_IFSOCK].contains(&(file.st_mode & libc::S_IFMT)))
}
