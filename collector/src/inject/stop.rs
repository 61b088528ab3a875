//! Stops one thread for a moment, in such a way that it goes on rightly whenever we die.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail, ensure};
use libc::user_regs_struct as Registers;
use nix::{sys::ptrace, unistd::Pid};

/// A thread stops only when it gets a CPU, and not at all while it is stuck in the kernel.
const PATIENCE: Duration = Duration::from_millis(500);

// The kernel's own results, with which it restarts an interrupted system call.
const RESTART: i64 = -512;
const RESTART_ALWAYS: i64 = -513;
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_BLOCK: i64 = -516;
const SYSCALL_BYTES: u64 = 2;

/// These give EINTR after any stop, and have then done nothing.
const NOT_RESTARTED: [i64; 15] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
];

pub struct Stopped {
    pub tid: Pid,
    pub registers: Registers,
}

/// The thread may not be traced, or has a tracer.
#[derive(Debug, thiserror::Error)]
#[error("it may not be traced")]
pub struct Forbidden;

/// The thread did not stop for us, this time.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Missed(&'static str);

/// Calls `act` while the thread is stopped.
pub fn stopped<T: Send>(tid: u32, act: impl FnOnce(&Stopped) -> Result<T> + Send) -> Result<T> {
    let trace = || {
        let tid = Pid::from_raw(tid.cast_signed());
        ptrace::seize(tid, ptrace::Options::empty()).map_err(|errno| match errno {
            nix::Error::EPERM => anyhow!(Forbidden),
            _ => anyhow!(Missed("a thread has ended")),
        })?;
        let stopped = Stopped::wait(tid)?;
        let result = stopped.undo_interruption().and_then(|()| act(&stopped));
        let _ = ptrace::detach(tid, None);
        result
    };
    // A thread of its own is the tracer. When that ends, the kernel lets go, and delivers a signal that was caught.
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, trace)?.join().unwrap_or_else(|_| bail!("a fault"))
    })
}

impl Stopped {
    /// Never with `waitpid`, after which a signal would be lost if we died.
    fn wait(tid: Pid) -> Result<Self> {
        ptrace::interrupt(tid).map_err(|_| Missed("a thread has ended"))?;
        let deadline = Instant::now() + PATIENCE;
        let cause = loop {
            if let Ok(cause) = ptrace::getsiginfo(tid) {
                break cause;
            }
            ensure!(Instant::now() < deadline, Missed("a thread did not stop"));
            thread::sleep(Duration::from_micros(50));
        };
        ensure!(cause.si_code >> 8 == libc::PTRACE_EVENT_STOP, Missed("a signal came between"));
        ensure!(cause.si_signo == libc::SIGTRAP, Missed("it is stopped"));
        Ok(Self { tid, registers: ptrace::getregs(tid)? })
    }

    /// The thread may have gone on into another call since it was chosen.
    fn undo_interruption(&self) -> Result<()> {
        let Registers { orig_rax: call, rax: result, .. } = self.registers;
        if result.cast_signed() == -i64::from(libc::EINTR) && NOT_RESTARTED.contains(&call.cast_signed()) {
            ptrace::setregs(self.tid, Registers { rax: RESTART_UNLESS_HANDLED.cast_unsigned(), ..self.registers })?;
        }
        Ok(())
    }

    /// The registers with which the kernel would have let it go on.
    pub fn resumption(&self) -> Registers {
        let Registers { orig_rax: call, rax: result, rip, .. } = self.registers;
        let (rax, rip) = match result.cast_signed() {
            _ if call.cast_signed() < 0 => (result, rip),
            RESTART | RESTART_ALWAYS | RESTART_UNLESS_HANDLED => (call, rip - SYSCALL_BYTES),
            RESTART_BLOCK => (libc::SYS_restart_syscall.cast_unsigned(), rip - SYSCALL_BYTES),
            _ => (result, rip),
        };
        Registers { rax, rip, orig_rax: u64::MAX, ..self.registers }
    }

    /// The `index`th of its seccomp filters, or the error's number.
    pub fn seccomp_filter(&self, index: usize) -> nix::Result<Vec<libc::sock_filter>> {
        const GET_FILTER: libc::c_uint = 0x420c;
        let mut filter = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: there is room for the longest filter.
        let length = unsafe { libc::ptrace(GET_FILTER, self.tid.as_raw(), index, filter.as_mut_ptr()) };
        filter.truncate(nix::Error::result(length)? as usize);
        Ok(filter)
    }
}
