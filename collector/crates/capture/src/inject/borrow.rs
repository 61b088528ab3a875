//! Chooses a thread that holds none of the C library's locks, and sends it through the stub.

use std::{cell::OnceCell, fs::File, os::unix::fs::FileExt, time::Duration};

use anyhow::{Context, Result, ensure};
use gpu_trace_process::outside::{Memory, ProcessHandle, Runtime, Spinners, StopError, Stopped};
use libc::user_regs_struct as Registers;
use procfs::process::MMapPath;

use super::{
    glibc::Glibc,
    stub::{RED_ZONE, STACK_BYTES},
};

/// `AMDKFD_IOC_WAIT_EVENTS`, without its size.
const WAIT_EVENTS: u64 = 0x4b0c;
/// `mov rax, 15; syscall`, to which a signal handler returns.
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
const MAX_STACK_SEARCHED: u64 = 256 << 10;

/// A safe point is where a thread may be borrowed, the best first. None of them waits for a signal
/// to interrupt it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SafePoint {
    /// It waits for the driver's events, as the runtime's own thread almost always does.
    WaitsForGpu,
    /// It waits for a condition or a semaphore. A mutex waits in another way, and may be one of
    /// `malloc`'s.
    WaitsForThread,
    Sleeps,
    /// It runs. That is safe only in the runtime's own code, which polls if it has no interrupts.
    Runs,
}

impl SafePoint {
    fn of_call(number: i64, second_argument: u64) -> Option<Self> {
        match number {
            libc::SYS_ioctl if second_argument & 0xffff == WAIT_EVENTS => Some(Self::WaitsForGpu),
            libc::SYS_futex if second_argument & 0x7f == libc::FUTEX_WAIT_BITSET as u64 => {
                Some(Self::WaitsForThread)
            }
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Some(Self::Sleeps),
            _ => None,
        }
    }

    /// Where the thread is now. Looking does not disturb it.
    pub fn of_thread(target: &ProcessHandle, tid: u32) -> Option<Self> {
        Self::of_line(&target.read(&format!("task/{tid}/syscall")).ok()?)
    }

    /// Parses a line of `/proc/PID/task/TID/syscall`.
    fn of_line(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        match words.next()? {
            "running" => Some(Self::Runs),
            number => Self::of_call(
                number.parse().ok()?,
                u64::from_str_radix(words.nth(1)?.get(2..)?, 16).ok()?,
            ),
        }
    }
}

/// The threads that seem to be in a safe place, the best first.
pub fn candidates(target: &ProcessHandle) -> Result<Vec<(SafePoint, u32)>> {
    let tids = target
        .process()
        .tasks()?
        .flatten()
        .map(|task| task.tid as u32);
    let point = |tid| Some((SafePoint::of_thread(target, tid)?, tid));
    let mut found: Vec<_> = tids.filter_map(point).collect();
    // While the main thread is traced, even the signals that the process ignores wake its threads.
    found.sort_by_key(|&(point, tid)| (tid == target.pid(), point, tid));
    Ok(found)
}

/// Stops a candidate, unless it has left its place since, or runs between system calls that a stop could disturb.
/// `spinners` is filled in for the first that runs.
pub fn stop_at(
    target: &ProcessHandle,
    point: SafePoint,
    tid: u32,
    spinners: &OnceCell<Spinners>,
) -> Result<Stopped, StopError> {
    let is_busy = point == SafePoint::Runs
        && !spinners
            .get_or_init(|| Spinners::find(target))
            .include(target, tid);
    if is_busy || SafePoint::of_thread(target, tid) != Some(point) {
        return Err(StopError::Busy);
    }
    // There is no limit, as the thread must not go on while its stack is written to.
    Stopped::new(tid, Duration::MAX)
}

/// An injection holds all that is needed to send a stopped thread through the stub.
pub struct Injection<'a> {
    pub memory: &'a Memory,
    pub glibc: &'a Glibc,
    pub runtime: &'a Runtime,
    /// The target's memory, open for writing.
    pub writable: &'a File,
    pub stub: &'a [u8],
    pub stub_address: u64,
}

impl Injection<'_> {
    /// Until the last step the thread is as it was. After it, the thread restores itself.
    pub fn send(&self, thread: &Stopped) -> Result<()> {
        self.check(&thread.registers)?;
        let resumption = thread.resumption();
        let rsp = resumption.rsp - RED_ZONE - 8;
        self.writable
            .write_all_at(self.stub, self.stub_address)
            .context("its code cannot be written to")?;
        self.writable
            .write_all_at(&resumption.rip.to_ne_bytes(), rsp)
            .context("a stack cannot be written to")?;
        Ok(thread.set_registers(Registers {
            rip: self.stub_address,
            rsp,
            ..resumption
        })?)
    }

    fn check(
        &self,
        &Registers {
            orig_rax,
            rsi,
            rip,
            rsp,
            fs_base,
            ..
        }: &Registers,
    ) -> Result<()> {
        let is_in_runtime = self
            .memory
            .mapping(rip)
            .is_some_and(|map| map.pathname == MMapPath::Path(self.runtime.path.clone()));
        let point = match orig_rax.cast_signed() {
            ..0 => is_in_runtime.then_some(SafePoint::Runs),
            number => SafePoint::of_call(number, rsi).filter(|_| self.glibc.contains(rip)),
        };
        let point = point.context("each had moved on")?;

        // A coroutine's stack may be tiny. glibc keeps a thread's own data at the top of its stack.
        let stack = self.memory.mapping(rsp).context("each had moved on")?;
        let (bottom, top) = stack.address;
        let has_room = stack.pathname == MMapPath::Stack
            || ((rsp..top).contains(&fs_base) && rsp - bottom >= STACK_BYTES);
        ensure!(has_room, "their stacks are too small");

        // A signal handler may have interrupted anything. None can call the runtime.
        if point != SafePoint::WaitsForGpu {
            let stack = self
                .memory
                .bytes(rsp & !7, (top - (rsp & !7)).min(MAX_STACK_SEARCHED))?;
            let mut returns = stack
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u64::from_ne_bytes)
                .filter(|&word| self.glibc.contains(word));
            ensure!(
                !returns.any(|word| self.memory.get(word).ok() == Some(SIGRETURN)),
                "they are in signal handlers"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_waits_are_safe() {
        let point = |call| SafePoint::of_line(&format!("{call} 0x0 0x0 0x0 0x0 0x7ffc 0x7f00\n"));
        assert_eq!(point("16 0x3 0xc0184b0c"), Some(SafePoint::WaitsForGpu));
        assert_eq!(point("202 0x5500 0x189"), Some(SafePoint::WaitsForThread));
        assert_eq!(point("230 0x0 0x0"), Some(SafePoint::Sleeps));
        assert_eq!(SafePoint::of_line("running\n"), Some(SafePoint::Runs));
        // Another ioctl, a mutex, read, epoll_wait, pause, and a page fault.
        for call in [
            "16 0x3 0xc0284b16",
            "202 0x5500 0x80",
            "0 0x0 0x10",
            "232 0x4 0x10",
            "34 0x0 0x0",
            "-1 0x7ffc 0x1",
        ] {
            assert_eq!(point(call), None, "{call}");
        }
    }
}
