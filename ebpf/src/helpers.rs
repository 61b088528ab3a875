//! Safe forms of the kernel's helpers.

use aya_ebpf::{
    EbpfContext,
    helpers::{self, generated},
    macros::map,
    maps::Array,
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

/// As many as the runtime's largest queue has slots.
const MAX_TURNS: u32 = 1 << 17;

/// An array of zeros. Linux 5.15 has no `bpf_loop`, but can call a function for each entry of an array.
#[map]
static TURNS: Array<u64> = Array::with_max_entries(MAX_TURNS, 0);

/// A zero whose value the verifier does not know. A counter in [`repeat`] must start from this, as a recent verifier
/// follows a known number from turn to turn, and does not know when the turns end.
#[inline(always)]
pub fn opaque_zero() -> u64 {
    // The lookup cannot fail, but the verifier would follow a constant for that case too.
    TURNS.get(0).copied().unwrap_or_else(now)
}

/// Runs `step` up to `times` times. The verifier would walk every turn of an ordinary loop, and give up.
#[inline(always)]
pub fn repeat(times: u32, mut step: impl FnMut() -> ControlFlow<()>) {
    if times != 0 {
        // Stopping after the last turn, and not before the next, spares the usual single turn a second call.
        for_each_turn(move |turn| step().is_break() || turn >= times - 1);
    }
}

/// Calls `is_last` with 0, 1 and so on, until it returns true.
#[inline(always)]
fn for_each_turn<F: FnMut(u32) -> bool>(mut is_last: F) {
    extern "C" fn call<F: FnMut(u32) -> bool>(
        _map: u64,
        turn: &u32,
        _value: u64,
        is_last: &mut F,
    ) -> u64 {
        if is_last(*turn) { 1 } else { 0 }
    }
    // SAFETY: an `Array` is its map's definition. `call` has the signature that the helper expects, and gets the
    // closure that it was made for.
    unsafe {
        generated::bpf_for_each_map_elem(
            (&raw const TURNS).cast_mut().cast(),
            call::<F> as *mut c_void,
            (&raw mut is_last).cast(),
            0,
        )
    };
}
