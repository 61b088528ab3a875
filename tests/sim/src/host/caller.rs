//! Making a client's thread run one more system call before its ioctl returns.

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

/// A thread that will stop on its way out of the system call that it is in.
pub struct Caller(Pid);

impl Caller {
    pub fn seize(tid: u32) -> Result<Self, Errno> {
        let tid = Pid::from_raw(tid as i32);
        ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD)?;
        ptrace::interrupt(tid)?;
        Ok(Self(tid))
    }

    /// Call this once the ioctl has its reply. Runs system call `number`, hands its result to `finish`, and lets the
    /// thread go. If either fails, so does the ioctl.
    pub fn finish_with(self, number: i64, arguments: [u64; 2], finish: impl FnOnce(u32) -> Result<(), Errno>) {
        let mut stop_signal = None;
        // This fails only if the thread is killed meanwhile.
        let _ = self.run(number, arguments, finish, &mut stop_signal);
        let _ = ptrace::detach(self.0, stop_signal);
    }

    fn run(
        &self,
        number: i64,
        [rdi, rsi]: [u64; 2],
        finish: impl FnOnce(u32) -> Result<(), Errno>,
        stop_signal: &mut Option<Signal>,
    ) -> Result<(), Errno> {
        self.wait()?;
        let mut saved = ptrace::getregs(self.0)?;
        // No handler may see the borrowed registers.
        let mask = self.swap_signal_mask(u64::MAX)?;
        let rip = saved.rip - SYSCALL_INSTRUCTION_BYTES;
        ptrace::setregs(self.0, libc::user_regs_struct { rax: number as u64, rdi, rsi, rip, ..saved })?;
        let mut entry_and_exit = 2;
        while entry_and_exit > 0 {
            ptrace::syscall(self.0, None)?;
            match self.wait()? {
                WaitStatus::PtraceSyscall(_) => entry_and_exit -= 1,
                WaitStatus::Stopped(_, unblockable) => *stop_signal = Some(unblockable),
                _ => {}
            }
        }
        let result = ptrace::getregs(self.0)?.rax as i64;
        if let Err(error) = u32::try_from(result).map_err(|_| Errno::from_raw(-result as i32)).and_then(finish) {
            saved.rax = -(error as i64) as u64;
        }
        ptrace::setregs(self.0, saved)?;
        self.swap_signal_mask(mask).map(drop)
    }

    /// Only stops are waited for: the death of a process is not reported while its other threads await our replies.
    fn wait(&self) -> Result<WaitStatus, Errno> {
        loop {
            match waitpid(self.0, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(..) | WaitStatus::Signaled(..) => return Err(Errno::ESRCH),
                WaitStatus::StillAlive if self.is_dead() => return Err(Errno::ESRCH),
                WaitStatus::StillAlive => std::thread::sleep(std::time::Duration::from_micros(20)),
                stop => return Ok(stop),
            }
        }
    }

    /// A thread that has exited has no memory.
    fn is_dead(&self) -> bool {
        super::process::status_field(self.0.as_raw() as u32, "VmSize").is_none()
    }

    fn swap_signal_mask(&self, new: u64) -> Result<u64, Errno> {
        let (tid, mut old) = (self.0.as_raw(), 0u64);
        // SAFETY: each request reads or writes the 8 bytes that it is pointed to.
        unsafe {
            Errno::result(libc::ptrace(libc::PTRACE_GETSIGMASK, tid, size_of::<u64>(), &raw mut old))?;
            Errno::result(libc::ptrace(libc::PTRACE_SETSIGMASK, tid, size_of::<u64>(), &raw const new))?;
        }
        Ok(old)
    }
}
