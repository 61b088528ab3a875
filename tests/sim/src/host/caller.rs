//! What a driver can do to the thread that calls it, and a FUSE server can only do with ptrace.

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

/// Puts a thread that waits for a FUSE reply into state D. FUSE waits interruptibly only until the first sign of a
/// signal. A request to stop is such a sign, and leaves no trace once the thread that made it has ended.
pub fn deepen_sleep(tid: u32) {
    let _ = std::thread::spawn(move || Caller::seize(tid).map(drop)).join();
}

/// A thread that will stop on its way out of the system call that it is in.
pub struct Caller {
    tid: Pid,
    stop_signal: Option<Signal>,
}

/// A thread that has stopped there.
pub struct Stopped<'a> {
    caller: &'a mut Caller,
    registers: libc::user_regs_struct,
}

impl Stopped<'_> {
    /// Makes it run a system call.
    pub fn call(&mut self, number: i64, [rdi, rsi, rdx, r10]: [u64; 4]) -> Result<u32, Errno> {
        let tid = self.caller.tid;
        let rip = self.registers.rip - SYSCALL_INSTRUCTION_BYTES;
        ptrace::setregs(
            tid,
            libc::user_regs_struct {
                rax: number as u64,
                rdi,
                rsi,
                rdx,
                r10,
                rip,
                ..self.registers
            },
        )?;
        let mut entry_and_exit = 2;
        while entry_and_exit > 0 {
            ptrace::syscall(tid, None)?;
            match self.caller.wait()? {
                WaitStatus::PtraceSyscall(_) => entry_and_exit -= 1,
                WaitStatus::Stopped(_, unblockable) => self.caller.stop_signal = Some(unblockable),
                _ => {}
            }
        }
        let result = ptrace::getregs(tid)?.rax as i64;
        u32::try_from(result).map_err(|_| Errno::from_raw(-result as i32))
    }
}

impl Caller {
    pub fn seize(tid: u32) -> Result<Self, Errno> {
        let tid = Pid::from_raw(tid as i32);
        ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD).inspect_err(|error| {
            eprintln!("gpu-sim: cannot take hold of thread {tid}, perhaps as it is being debugged: {error}");
        })?;
        ptrace::interrupt(tid)?;
        Ok(Self {
            tid,
            stop_signal: None,
        })
    }

    /// Call this once the ioctl has its reply. Runs `work`, and lets the thread go. If that fails, so does the ioctl.
    pub fn finish(mut self, work: impl FnOnce(&mut Stopped) -> Result<(), Errno>) {
        // This fails only if the thread is killed meanwhile.
        let _ = self.borrow(work);
        let _ = ptrace::detach(self.tid, self.stop_signal);
    }

    fn borrow(
        &mut self,
        work: impl FnOnce(&mut Stopped) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.wait()?;
        let mut registers = ptrace::getregs(self.tid)?;
        // No handler may see the borrowed registers.
        let mask = self.swap_signal_mask(u64::MAX)?;
        if let Err(error) = work(&mut Stopped {
            caller: self,
            registers,
        }) {
            registers.rax = -(error as i64) as u64;
        }
        ptrace::setregs(self.tid, registers)?;
        self.swap_signal_mask(mask).map(drop)
    }

    /// Only stops are waited for: the death of a process is not reported while its other threads await our replies.
    fn wait(&self) -> Result<WaitStatus, Errno> {
        loop {
            match waitpid(self.tid, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(..) | WaitStatus::Signaled(..) => return Err(Errno::ESRCH),
                WaitStatus::StillAlive if self.is_dead() => return Err(Errno::ESRCH),
                WaitStatus::StillAlive => std::thread::sleep(std::time::Duration::from_micros(20)),
                stop => return Ok(stop),
            }
        }
    }

    /// A thread that has exited has no memory.
    fn is_dead(&self) -> bool {
        super::process::status_field(self.tid.as_raw() as u32, "VmSize").is_none()
    }

    fn swap_signal_mask(&self, new: u64) -> Result<u64, Errno> {
        let tid = self.tid.as_raw();
        let mut old = 0u64;
        // SAFETY: each request reads or writes the 8 bytes that it is pointed to.
        unsafe {
            Errno::result(libc::ptrace(
                libc::PTRACE_GETSIGMASK,
                tid,
                size_of::<u64>(),
                &raw mut old,
            ))?;
            Errno::result(libc::ptrace(
                libc::PTRACE_SETSIGMASK,
                tid,
                size_of::<u64>(),
                &raw const new,
            ))?;
        }
        Ok(old)
    }
}
