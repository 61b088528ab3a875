//! The one way to stop a thread of a target. It goes on as if nothing had happened, whenever we die.
//!
//! A stop looks like a signal to the thread's system call. Most calls then restart by themselves, and those that would
//! fail with EINTR are made to restart here. Two effects cannot be undone: a restarted call may begin its timeout anew,
//! and a transfer that is under way returns a short count. So callers choose threads that are in neither: see
//! [`super::Spinners`].

use std::{
    sync::mpsc::{self, Receiver, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use libc::user_regs_struct as Registers;
use nix::{errno::Errno, sys::ptrace, unistd::Pid};
use procfs::process::Process;

/// A thread stops only when it gets a CPU, and not at all while it is stuck in the kernel.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
const SHORTEST_POLL: Duration = Duration::from_micros(50);
const LONGEST_POLL: Duration = Duration::from_millis(5);

// The kernel's own results, with which it restarts an interrupted system call.
const RESTART: i64 = -512;
const RESTART_ALWAYS: i64 = -513;
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_BLOCK: i64 = -516;
const SYSCALL_BYTES: u64 = 2;

/// This error says why a thread could not be stopped, or is stopped no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StopError {
    #[error("it has a debugger, or may not be traced")]
    Forbidden,
    #[error("a thread has ended")]
    Ended,
    #[error("a thread did not stop")]
    Unresponsive,
    #[error("a thread is busy with a system call that a stop could disturb")]
    Busy,
    #[error("a signal came between")]
    Signalled,
    #[error("it is stopped")]
    AlreadyStopped,
    #[error("a thread had gone on")]
    Resumed,
    #[error("gpu-trace cannot start a thread")]
    NoTracer,
}

/// Only the thread that has seized another may use ptrace on it.
type Request = Box<dyn FnOnce(Pid) + Send>;

/// This guard keeps a thread stopped. The thread goes on when it is dropped.
pub struct Stopped {
    pub registers: Registers,
    tracer: Option<(Sender<Request>, JoinHandle<()>)>,
}

impl Stopped {
    /// Stops a thread. It goes on after `limit` at the latest, even if the caller is blocked.
    pub fn new(tid: u32, limit: Duration) -> Result<Self, StopError> {
        let (report, reports) = mpsc::channel();
        let (requests, requested) = mpsc::channel();
        // A thread of its own is the tracer. However that ends, the kernel lets go, and delivers any caught signal.
        let work = move || trace(Pid::from_raw(tid.cast_signed()), limit, &report, &requested);
        let tracer = thread::Builder::new()
            .name("tracer".into())
            .spawn(work)
            .map_err(|_| StopError::NoTracer)?;
        // If we give up, the tracer stays until the thread stops, as it has to restart the thread's call.
        match reports
            .recv_timeout(STOP_TIMEOUT)
            .map_err(|_| StopError::Unresponsive)?
        {
            Ok(registers) => Ok(Self {
                registers,
                tracer: Some((requests, tracer)),
            }),
            Err(error) => {
                let _ = tracer.join();
                Err(error)
            }
        }
    }

    /// The registers with which the kernel would let it go on.
    pub fn resumption(&self) -> Registers {
        let Registers {
            orig_rax: call,
            rax: result,
            rip,
            ..
        } = self.registers;
        let (rax, rip) = match result.cast_signed() {
            _ if call.cast_signed() < 0 => (result, rip),
            RESTART | RESTART_ALWAYS | RESTART_UNLESS_HANDLED => (call, rip - SYSCALL_BYTES),
            RESTART_BLOCK => (
                libc::SYS_restart_syscall.cast_unsigned(),
                rip - SYSCALL_BYTES,
            ),
            _ => (result, rip),
        };
        Registers {
            rax,
            rip,
            orig_rax: u64::MAX,
            ..self.registers
        }
    }

    pub fn set_registers(&self, registers: Registers) -> Result<(), StopError> {
        self.ask(move |tid| ptrace::setregs(tid, registers))?
            .map_err(|_| StopError::Ended)
    }

    /// The `index`th of its seccomp filters, or the error's number.
    pub fn seccomp_filter(&self, index: usize) -> nix::Result<Vec<libc::sock_filter>> {
        const GET_FILTER: libc::c_uint = 0x420c;
        let read = move |tid: Pid| {
            let mut filter = vec![
                libc::sock_filter {
                    code: 0,
                    jt: 0,
                    jf: 0,
                    k: 0
                };
                libc::BPF_MAXINSNS as usize
            ];
            // SAFETY: there is room for the longest filter.
            let length =
                unsafe { libc::ptrace(GET_FILTER, tid.as_raw(), index, filter.as_mut_ptr()) };
            filter.truncate(Errno::result(length)? as usize);
            Ok(filter)
        };
        self.ask(read).unwrap_or(Err(Errno::ESRCH))
    }

    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(Pid) -> T + Send + 'static,
    ) -> Result<T, StopError> {
        let (answer, answers) = mpsc::channel();
        if let Some((requests, _)) = &self.tracer {
            let _ = requests.send(Box::new(move |tid| _ = answer.send(request(tid))));
        }
        answers.recv().map_err(|_| StopError::Resumed)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        if let Some((requests, tracer)) = self.tracer.take() {
            drop(requests);
            let _ = tracer.join();
        }
    }
}

fn trace(
    tid: Pid,
    limit: Duration,
    report: &Sender<Result<Registers, StopError>>,
    requests: &Receiver<Request>,
) {
    let cause = match interrupt(tid) {
        Ok(cause) => cause,
        Err(error) => {
            let _ = report.send(Err(error));
            return;
        }
    };
    let since = Instant::now();
    let is_for_signal = cause.si_code >> 8 != libc::PTRACE_EVENT_STOP;
    let registers = match undo_interruption(tid) {
        Err(_) => Err(StopError::Ended),
        Ok(_) if is_for_signal => Err(StopError::Signalled),
        Ok(_) if cause.si_signo != libc::SIGTRAP => Err(StopError::AlreadyStopped),
        Ok(registers) => Ok(registers),
    };
    if report.send(registers).is_ok() && registers.is_ok() {
        while let Ok(request) = requests.recv_timeout(limit.saturating_sub(since.elapsed())) {
            request(tid);
        }
    }
    let signal = if is_for_signal {
        cause.si_signo as usize
    } else {
        0
    };
    // SAFETY: this request takes a number and no pointer. nix's wrapper cannot pass on a real-time signal.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.as_raw(), 0usize, signal) };
}

/// Returns why the thread has stopped. It polls for that: after `waitpid` a signal would be lost if we died, and that
/// call could also take the exit status of a child that is being recorded.
fn interrupt(tid: Pid) -> Result<libc::siginfo_t, StopError> {
    match ptrace::seize(tid, ptrace::Options::empty()) {
        Ok(()) => ptrace::interrupt(tid).map_err(|_| StopError::Ended)?,
        Err(Errno::EPERM) => return Err(StopError::Forbidden),
        Err(_) => return Err(StopError::Ended),
    }
    let since = Instant::now();
    loop {
        if let Ok(cause) = ptrace::getsiginfo(tid) {
            return Ok(cause);
        }
        if since.elapsed() > LONGEST_POLL && has_ended(tid) {
            return Err(StopError::Ended);
        }
        thread::sleep((since.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_POLL));
    }
}

fn has_ended(tid: Pid) -> bool {
    let stat = Process::new(tid.as_raw()).and_then(|thread| thread.stat());
    !stat.is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// A call that fails with EINTR has done nothing, and can be made again. Only `close` has still closed its file.
/// If a real signal runs a handler now, the kernel turns the result back into EINTR.
fn undo_interruption(tid: Pid) -> nix::Result<Registers> {
    let mut registers = ptrace::getregs(tid)?;
    let call = registers.orig_rax.cast_signed();
    if call >= 0
        && call != libc::SYS_close
        && registers.rax.cast_signed() == -i64::from(libc::EINTR)
    {
        registers.rax = RESTART_UNLESS_HANDLED.cast_unsigned();
        ptrace::setregs(tid, registers)?;
    }
    Ok(registers)
}

#[cfg(test)]
mod tests;
