//! Starting, finding and ending processes.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid};
use rustix::process::{WaitOptions, wait};

/// Forks a helper called `name`. Returns its pid, or `None` in the helper.
pub fn fork(name: &str) -> Result<Option<Pid>> {
    // SAFETY: the simulator has only one thread, so the child may do anything.
    match unsafe { nix::unistd::fork() }.with_context(|| format!("cannot start {name}"))? {
        ForkResult::Parent { child } => Ok(Some(child)),
        ForkResult::Child => {
            let _ = prctl::set_name(&std::ffi::CString::new(name)?);
            // A helper ends when the simulator does, and cleans up first.
            let _ = SigSet::all().thread_block();
            Ok(None)
        }
    }
}

/// Makes this process the parent of its orphaned descendants, and able to wait for them.
pub fn adopt_orphans() -> Result<()> {
    restore_default(libc::SIGCHLD);
    prctl::set_child_subreaper(true).context("cannot become a subreaper")
}

/// A number from `/proc/PID/status`.
pub fn status_field(pid: u32, name: &str) -> Option<u64> {
    status_word(pid, name)?.parse().ok()
}

/// A process's pid in its own namespace.
pub fn inner_pid(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pids = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?;
    pids.split_whitespace().last()?.parse().ok()
}

/// Whether the thread has `CAP_SYS_ADMIN`.
pub fn is_administrator(tid: u32) -> bool {
    has_capability(tid, 21)
}

/// Whether a thread has `CAP_PERFMON`, or what stands in for it.
pub fn may_monitor(tid: u32) -> bool {
    has_capability(tid, 38) || is_administrator(tid)
}

fn has_capability(tid: u32, bit: u8) -> bool {
    status_word(tid, "CapEff")
        .and_then(|set| u64::from_str_radix(&set, 16).ok())
        .is_some_and(|set| set >> bit & 1 != 0)
}

fn status_word(pid: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(':')?
            .split_whitespace()
            .next()
            .map(String::from)
    })
}

/// Reaps every child that has ended, and returns the status of `wanted` if it is among them.
pub fn reap(wanted: Pid) -> Option<ExitStatus> {
    let mut found = None;
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if pid.as_raw_pid() == wanted.as_raw() {
            found = Some(ExitStatus::from_raw(status.as_raw()));
        }
    }
    found
}

/// Kills and reaps all descendants, a generation at a time. Only children are signalled, since their pids cannot be
/// reused before they are reaped; [`adopt_orphans`] makes children of the rest.
pub fn kill_descendants() {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let children =
            pids.filter(|&pid| status_field(pid, "PPid") == Some(std::process::id().into()));
        let results: Vec<_> = children
            .map(|pid| kill(Pid::from_raw(pid as i32), Signal::SIGKILL))
            .collect();
        if !results.is_empty() && results.iter().all(|result| *result == Err(Errno::EPERM)) {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Ends this process in the way that `status` describes.
pub fn exit_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // The core dump of interest is the command's.
        let _ = prctl::set_dumpable(false);
        restore_default(signal);
        // SAFETY: raising a signal touches no memory.
        unsafe { libc::raise(signal) };
        let _ = SigSet::all().thread_unblock();
        // The first process of a pid namespace survives its own signals.
        std::process::exit(128 + signal);
    }
    std::process::exit(status.code().unwrap_or(1))
}

fn restore_default(signal: i32) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Asks for exact timers and a short time slice. Since Linux 6.12 a thread with a short slice preempts others as it
/// wakes, which matters beside a program that spins while it waits for the GPU. Either may be refused.
pub fn wake_promptly() {
    let _ = prctl::set_timerslack(1000);
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the structure, which states its own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}
