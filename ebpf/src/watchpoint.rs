//! Doorbell writes that go around the runtime, caught by a hardware watchpoint.

use crate::{
    doorbell::{self, Ringer},
    helpers::{apart, repeat, user},
    process::Caller,
};
use aya_ebpf::{
    bindings::{bpf_perf_event_data, pt_regs},
    macros::map,
    maps::LruHashMap,
};
use core::ops::ControlFlow::{Break, Continue};
use gpu_trace_common::{
    record::Frame,
    shadow::{MAX_QUEUES, SHADOW_OFF, TracedQueue},
    x86_store::{CODE_BYTES, stored_value},
};

/// By the pid and the address of a doorbell: the addresses of its queue, and of the agent's table of queues or 0.
#[map]
static WATCHED: LruHashMap<[u64; 2], [u64; 2]> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
pub fn hit(caller: &Caller, event: &bpf_perf_event_data) {
    let Some(watched) = WATCHED.get_ptr([caller.pid.into(), event.addr]) else {
        return;
    };
    // SAFETY: a map entry outlives a running program.
    let [queue, table] = unsafe { *watched };
    let pt_regs { rip, rsp, rbp, .. } = event.regs;
    let ringer = Ringer {
        frame: Frame {
            pc: rip,
            sp: rsp,
            bp: rbp,
        },
        reserved: shadow_index(table, queue),
    };
    // An `Option` would leave its payload unwritten, which Linux 5.15 does not let a program load.
    let mut is_known = false;
    let mut stored = 0;
    apart(|| {
        if let Some(value) = value(event) {
            is_known = true;
            stored = value;
        }
    });
    doorbell::written(caller, queue, is_known.then_some(stored), &ringer);
}

/// A program may reserve its slots through our agent, and then the real write index lags.
#[inline(never)]
fn shadow_index(table: u64, queue: u64) -> u64 {
    const ENTRY_BYTES: u64 = size_of::<TracedQueue>() as u64;
    const PAGE_BYTES: u64 = 4096;
    let (mut entry, mut shadow) = (table, 0);
    repeat(if table == 0 { 0 } else { MAX_QUEUES as u32 }, || {
        match user::<TracedQueue>(entry) {
            _ if entry >= table + MAX_QUEUES as u64 * ENTRY_BYTES => return Break(()),
            Some(TracedQueue { address, indices }) if address == queue => {
                shadow = user(indices).unwrap_or(0);
                return Break(());
            }
            Some(_) => entry += ENTRY_BYTES,
            // The agent has never touched this page.
            None => entry = (entry | (PAGE_BYTES - 1)) + 1,
        }
        Continue(())
    });
    shadow & !SHADOW_OFF
}

#[inline(always)]
fn value(event: &bpf_perf_event_data) -> Option<u64> {
    let pt_regs {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rip,
        ..
    } = event.regs;
    let registers = [
        rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15,
    ];
    stored_value(
        &user(rip.wrapping_sub(CODE_BYTES as u64))?,
        &registers,
        event.addr,
    )
}
