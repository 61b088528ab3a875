//! The system calls of the relay that `nix` offers only for standard signals, and the states of processes.

use std::{mem, ptr};

use nix::{sys::signal::Signal, unistd::Pid};
use procfs::process::Process;

pub enum Change {
    Stopped(Signal),
    Continued,
    /// It is left for its owner to reap, so its pid stays its own.
    Ended,
}

/// What has happened to a child since this was last asked.
pub fn next_change(child: Pid) -> Option<Change> {
    let any = libc::WEXITED | libc::WSTOPPED | libc::WCONTINUED;
    let Some((code, status)) = wait(child, any | libc::WNOWAIT) else {
        return Some(Change::Ended);
    };
    match code {
        libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED => Some(Change::Ended),
        libc::CLD_STOPPED => {
            wait(child, libc::WSTOPPED);
            Signal::try_from(status).ok().map(Change::Stopped)
        }
        libc::CLD_CONTINUED => {
            wait(child, libc::WCONTINUED);
            Some(Change::Continued)
        }
        // A stop under our own ptrace belongs to the thread that asked for it.
        _ => None,
    }
}

/// The code and the status of `waitid`, which are 0 if nothing has happened. `None` if there is no such child.
fn wait(child: Pid, flags: i32) -> Option<(i32, i32)> {
    // SAFETY: zeros are a valid `siginfo_t`, and `waitid` fills in the variant that has a status.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        let result = libc::waitid(
            libc::P_PID,
            child.as_raw().cast_unsigned(),
            &raw mut info,
            flags | libc::WNOHANG,
        );
        (result == 0).then(|| (info.si_code, info.si_status()))
    }
}

/// The letter that `ps` shows.
pub fn state(process: Pid) -> Option<char> {
    Some(Process::new(process.as_raw()).ok()?.stat().ok()?.state)
}

pub fn send(process: Pid, number: i32, value: Option<u64>) {
    let value = value.map(|value| libc::sigval {
        sival_ptr: ptr::without_provenance_mut(value as usize),
    });
    // SAFETY: the kernel only copies the value, and follows no pointer.
    unsafe {
        match value {
            Some(value) => libc::sigqueue(process.as_raw(), number, value),
            None => libc::kill(process.as_raw(), number),
        }
    };
}

pub fn send_to_group(group: Pid, number: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::killpg(group.as_raw(), number) };
}
