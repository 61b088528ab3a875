//! How a process that is not our child has ended. Linux tells that from 6.15 on, to whoever held its pidfd.

use std::{
    mem,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
};

/// This is a pidfd, which outlasts its process.
pub struct ExitWatch(OwnedFd);

impl ExitWatch {
    pub fn open(pid: u32) -> Option<Self> {
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        // SAFETY: the descriptor is new, and so nobody else's.
        (descriptor >= 0).then(|| Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    /// It is `None` until the parent has waited for the process, and for ever on an older kernel.
    pub fn status(&self) -> Option<ExitStatus> {
        let wanted = u64::from(libc::PIDFD_INFO_EXIT);
        // SAFETY: the structure holds only numbers.
        let mut info: libc::pidfd_info = unsafe { mem::zeroed() };
        info.mask = wanted;
        // SAFETY: the request states the size of the structure.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        (result == 0 && info.mask & wanted != 0).then(|| ExitStatus::from_raw(info.exit_code))
    }
}
