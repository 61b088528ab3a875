//! Stops one running thread for a moment, as nothing else shows its registers.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{sys::ptrace, unistd::Pid};

/// A thread stops only when it gets a CPU, and not at all while it is stuck in the kernel.
const STOP_PATIENCE: Duration = Duration::from_millis(500);
/// The thread goes on after this long, even if reading its stack blocks.
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Calls `look` with the registers of a thread that is stopped meanwhile.
pub fn paused<T>(tid: u32, look: impl FnOnce(&libc::user_regs_struct) -> T) -> Result<T> {
    let (stopped, registers) = mpsc::channel();
    let (looked, done) = mpsc::channel::<()>();
    // A thread of its own is the tracer: however it ends, the kernel then lets go of the other.
    let tracer = thread::Builder::new().name("pause".into()).spawn(move || {
        let tid = Pid::from_raw(tid.cast_signed());
        let registers = stop(tid);
        let is_stopped = registers.is_ok();
        if stopped.send(registers).is_ok() && is_stopped {
            let _ = done.recv_timeout(LONGEST_PAUSE);
        }
        resume(tid);
    })?;
    let result = registers.recv()?.map(|registers| look(&registers));
    drop(looked);
    let _ = tracer.join();
    result
}

/// Asks for the registers until they come. `waitpid` could take the exit status of a child that is being recorded.
fn stop(tid: Pid) -> Result<libc::user_regs_struct> {
    ptrace::seize(tid, ptrace::Options::empty()).context("it has a debugger, or may not be traced")?;
    ptrace::interrupt(tid)?;
    let deadline = Instant::now() + STOP_PATIENCE;
    loop {
        if let Ok(registers) = ptrace::getregs(tid) {
            return Ok(registers);
        }
        ensure!(Instant::now() < deadline, "it did not stop");
        thread::sleep(Duration::from_micros(50));
    }
}

/// The thread may have stopped for a signal instead, which it must still get.
fn resume(tid: Pid) {
    let Ok(cause) = ptrace::getsiginfo(tid) else { return };
    let signal = if cause.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { cause.si_signo as usize };
    // SAFETY: this request takes a number and no pointer. nix's wrapper cannot pass on a real-time signal.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.as_raw(), 0usize, signal) };
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use procfs::process::Process;

    use super::*;

    #[test]
    fn a_look_that_blocks_does_not_keep_the_thread_stopped() {
        let mut child = Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        let (process, deadline) = (Process::new(child.id() as i32).unwrap(), Instant::now() + Duration::from_secs(60));
        let is_free = || process.status().is_ok_and(|status| status.tracerpid == 0 && !status.state.starts_with('t'));
        let freed = paused(child.id(), |registers| {
            while !is_free() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
            registers.rip != 0 && is_free()
        });
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(freed.unwrap());
    }
}
