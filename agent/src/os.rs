//! Threads, locks and time.

use gpu_trace_common::record::{Frame, STACK_BYTES, TaskName};
use nix::{
    sys::{
        signal::{SigSet, SigmaskHow},
        uio::{RemoteIoVec, process_vm_readv},
    },
    time::{ClockId, clock_gettime},
};
use std::{
    arch::asm,
    io::{self, IoSliceMut},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

/// After a panic the agent still needs its locks, to hand the queues back.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn now() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

pub fn thread_id() -> u32 {
    nix::unistd::gettid().as_raw() as u32
}

pub fn thread_name() -> TaskName {
    let mut name = TaskName::default();
    // SAFETY: the kernel writes 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// What the collector needs to unwind this thread's stack. Unwinding it here would take the loader's lock.
#[inline(never)]
pub fn stack() -> (Frame, Vec<u8>) {
    let (pc, sp, bp): (u64, u64, u64);
    // SAFETY: only reads registers.
    unsafe { asm!("mov rdx, rbp", "mov rcx, rsp", "lea rax, [rip]", out("rax") pc, out("rcx") sp, out("rdx") bp) };
    // The kernel stops at the stack's end, where a copy of our own would fault.
    let (mut stack, from) = (vec![0; STACK_BYTES], [RemoteIoVec { base: sp as usize, len: STACK_BYTES }]);
    let copied = process_vm_readv(nix::unistd::getpid(), &mut [IoSliceMut::new(&mut stack)], &from);
    stack.truncate(copied.unwrap_or(0));
    (Frame { pc, sp, bp }, stack)
}

/// Starts a thread to which none of the program's signals can be delivered.
pub fn spawn_deaf(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    mask.thread_set_mask()?;
    spawned.map(drop)
}

pub fn on_fork_and_exit(in_child: extern "C" fn(), at_exit: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the functions stay valid.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
}
