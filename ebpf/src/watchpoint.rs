//! Doorbell writes that go around the runtime, caught by a hardware watchpoint.

use crate::{doorbell, helpers::user, process::Caller};
use aya_ebpf::{
    bindings::{bpf_perf_event_data, pt_regs},
    macros::map,
    maps::LruHashMap,
};
use gpu_trace_common::{
    record::Frame,
    store::{CODE_BYTES, stored_value},
};

/// The address of the queue, by the pid and the address of its doorbell. The collector fills it.
#[map]
static WATCHED: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
pub fn hit(caller: &Caller, event: &bpf_perf_event_data) {
    let Some(queue) = WATCHED.get_ptr([caller.pid.into(), event.addr]) else { return };
    let pt_regs { rip, rsp, rbp, .. } = event.regs;
    // SAFETY: a map entry outlives a running program.
    doorbell::written(caller, unsafe { *queue }, value(event), &Frame { pc: rip, sp: rsp, bp: rbp });
}

#[inline(never)]
fn value(event: &bpf_perf_event_data) -> Option<u64> {
    let pt_regs { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, rip, .. } = event.regs;
    let registers = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    stored_value(&user(rip.wrapping_sub(CODE_BYTES as u64))?, &registers, event.addr)
}
