//! A process names the files that we open for it. Root must not read more of them than the process could.

use std::{io, thread};

use nix::{errno::Errno, unistd::geteuid};
use procfs::process::Process;

/// These are the credentials with which a process's files are opened.
pub enum Rights {
    /// Our own will do, as we have no right that the process lacks.
    Ours,
    User {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
    },
}

impl Rights {
    pub fn of(process: &Process) -> procfs::ProcResult<Self> {
        const DAC_OVERRIDE: u64 = 1 << 1;
        if !geteuid().is_root() {
            return Ok(Self::Ours);
        }
        // The real ids, which running a setuid program does not change.
        let status = process.status()?;
        Ok(match status.ruid {
            0 if status.capeff & DAC_OVERRIDE != 0 => Self::Ours,
            uid => Self::User {
                uid,
                gid: status.rgid,
                groups: status.groups,
            },
        })
    }

    pub fn apply<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let Self::User { uid, gid, groups } = self else {
            return work();
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new()
                .spawn_scoped(scope, || assume(*uid, *gid, groups).and_then(|()| work()));
            thread?
                .join()
                .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
        })
    }
}

/// Takes on the credentials for this thread alone, and for good. The C library's functions would
/// change every thread.
fn assume(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let mut header = [CAPABILITY_VERSION_3, 0];
    let no_capabilities = [0u32; 6];
    // SAFETY: the kernel reads the list, the header and two sets of three words, and writes only to the header.
    unsafe {
        Errno::result(libc::syscall(
            libc::SYS_setgroups,
            groups.len(),
            groups.as_ptr(),
        ))?;
        for (call, id) in [(libc::SYS_setfsgid, gid), (libc::SYS_setfsuid, uid)] {
            // It reports no failure, but returns the id from before.
            libc::syscall(call, id);
            if libc::syscall(call, id) != i64::from(id) {
                return Err(Errno::EPERM.into());
            }
        }
        Errno::result(libc::syscall(
            libc::SYS_capset,
            header.as_mut_ptr(),
            no_capabilities.as_ptr(),
        ))?;
    }
    Ok(())
}
