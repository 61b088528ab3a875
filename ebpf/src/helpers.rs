//! Safe forms of the kernel's helpers.

use aya_ebpf::{
    EbpfContext,
    helpers::{self, generated},
};
use core::{ffi::c_void, hint::black_box, ops::ControlFlow};
use gpu_trace_common::record::TaskName;
use zerocopy::FromBytes;

pub fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { generated::bpf_ktime_get_boot_ns() }
}

pub fn current_task() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { generated::bpf_get_current_task() }
}

pub fn thread_name() -> TaskName {
    helpers::bpf_get_current_comm().unwrap_or_default()
}

pub fn cookie(context: &impl EbpfContext) -> u64 {
    // SAFETY: the pointer is the program's own context.
    unsafe { generated::bpf_get_attach_cookie(context.as_ptr()) }
}

#[inline(always)]
pub fn kernel<T: FromBytes>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes are a `T`.
    unsafe { helpers::bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T) }.ok()
}

/// Fails on a page that is not resident, as probes cannot fault one in.
#[inline(always)]
pub fn user<T: FromBytes>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes are a `T`.
    unsafe { helpers::bpf_probe_read_user(address as *const T) }.ok()
}

#[inline(always)]
pub fn user_bytes(address: u64, bytes: &mut [u8]) -> bool {
    // SAFETY: the helper checks the address.
    unsafe { helpers::bpf_probe_read_user_buf(address as *const u8, bytes) }.is_ok()
}

/// Returns the string's length, without the zero that ends it.
#[inline(always)]
pub fn user_string(address: u64, bytes: &mut [u8]) -> Option<usize> {
    // SAFETY: the helper checks the address.
    unsafe { helpers::bpf_probe_read_user_str_bytes(address as *const u8, bytes) }
        .ok()
        .map(<[u8]>::len)
}

/// Runs `work` in a stack frame of its own. Older kernels give a whole chain of calls 512 bytes.
#[inline(always)]
pub fn apart(work: impl FnOnce()) {
    // Linux 6.18 refuses a function that happens to leave a stack address in its result register.
    #[inline(never)]
    fn call(work: impl FnOnce()) -> u64 {
        work();
        black_box(0)
    }
    black_box(call(work));
}

/// Runs `step` up to `times` times. The verifier would walk every turn of an ordinary loop, and give up.
#[inline(always)]
pub fn repeat<F: FnMut() -> ControlFlow<()>>(times: u32, mut step: F) {
    extern "C" fn call<F: FnMut() -> ControlFlow<()>>(_turn: u64, step: &mut F) -> u64 {
        if step().is_break() { 1 } else { 0 }
    }
    // SAFETY: `call` has the signature that `bpf_loop` expects, and gets the closure that it was made for.
    unsafe { generated::bpf_loop(times, call::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}
