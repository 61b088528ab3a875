//! Reports code objects as the runtime loads them, in order with the launches that use them.

use crate::{
    events::{Addressed, Urgency, count_dropped, emit_bytes},
    helpers::{opaque_zero, repeat, user, user_bytes, user_string},
    process::Caller,
};
use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, HashMap},
};
use core::ops::ControlFlow::{Break, Continue};
use gpu_trace_common::{
    hsa::{DebugHead, LinkMap},
    probe::Loss,
    record::{CodeImage, CodeLoaded, Record},
};

const MAX_CODE_OBJECTS: u32 = 1 << 16;
const PIECE_BYTES: usize = 8192;
/// The collector reads larger images from the process, which is then unlikely to be gone already.
const MAX_IMAGE_BYTES: u64 = 2 << 20;

/// Room for one record with its tail.
#[repr(C, align(8))]
struct Scratch([u8; 32 + PIECE_BYTES]);

#[repr(C)]
struct Load {
    /// The list's last entry, before this load added to it.
    last_entry: u64,
    scratch: Scratch,
}

/// By thread. Probes can be preempted, so scratch space cannot go by CPU.
#[map]
static LOADS: HashMap<u32, Load> = HashMap::with_max_entries(1024, BPF_F_NO_PREALLOC);
/// Zeros to start an entry from, as it would not fit on the stack.
#[map]
static BLANK_LOAD: Array<Load> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn freezing(caller: &Caller, debug_head: u64) {
    let Some(load) = load_of(caller) else { return };
    let mut entry = user::<DebugHead>(debug_head).map_or(0, |head| head.first);
    repeat(MAX_CODE_OBJECTS, || match user::<LinkMap>(entry) {
        Some(LinkMap { next, .. }) if next != 0 => {
            entry = next;
            Continue(())
        }
        _ => Break(()),
    });
    load.last_entry = entry;
}

#[inline(always)]
pub fn frozen(caller: &Caller, debug_head: u64) {
    let Some(load) = load_of(caller) else {
        return count_dropped(Loss::Other);
    };
    let first = user::<DebugHead>(debug_head).map_or(0, |head| head.first);
    // If the old last entry has been unloaded meanwhile, the whole list is reported again.
    let (mut entry, mut first_new) = (first, first);
    repeat(MAX_CODE_OBJECTS, || {
        let Some(LinkMap { next, .. }) = user(entry) else {
            return Break(());
        };
        if entry == load.last_entry {
            first_new = next;
        }
        entry = next;
        Continue(())
    });
    repeat(MAX_CODE_OBJECTS, || {
        let Some(link) = user::<LinkMap>(first_new) else {
            return Break(());
        };
        report(caller.pid, &link, &mut load.scratch);
        first_new = link.next;
        Continue(())
    });
    let _ = LOADS.remove(caller.tid);
}

#[inline(always)]
fn load_of(caller: &Caller) -> Option<&'static mut Load> {
    if LOADS.get_ptr(caller.tid).is_none() {
        LOADS
            .insert(caller.tid, BLANK_LOAD.get(0)?, BPF_ANY.into())
            .ok()?;
    }
    // SAFETY: only this thread uses its entry.
    LOADS
        .get_ptr_mut(caller.tid)
        .map(|load| unsafe { &mut *load })
}

#[inline(always)]
fn report(pid: u32, link: &LinkMap, scratch: &mut Scratch) {
    let load_delta = link.load_delta;
    let (address, size) = memory_range(link.uri);
    let mut offset = opaque_zero();
    if size <= MAX_IMAGE_BYTES {
        repeat(size.div_ceil(PIECE_BYTES as u64) as u32, || {
            let length = size.wrapping_sub(offset).min(PIECE_BYTES as u64) as usize;
            let fill = |tail: &mut [u8]| {
                user_bytes(address.wrapping_add(offset), &mut tail[..length]).then_some(length)
            };
            scratch.emit(
                pid,
                CodeImage { load_delta, offset },
                Urgency::Routine,
                fill,
            );
            offset += PIECE_BYTES as u64;
            Continue(())
        });
    }
    scratch.emit(pid, CodeLoaded { load_delta }, Urgency::Urgent, |tail| {
        user_string(link.uri, tail)
    });
}

/// The address and size in `memory://PID#offset=0xADDRESS&size=SIZE`, or zeros for any other URI.
#[inline(always)]
fn memory_range(uri: u64) -> (u64, u64) {
    let mut address = opaque_zero();
    let mut size = opaque_zero();
    let mut equals_signs = opaque_zero();
    let mut at = uri;
    if user(uri) == Some(*b"memory:/") {
        repeat(80, || {
            match (user::<u8>(at).unwrap_or(0), equals_signs) {
                (0, _) => return Break(()),
                (b'=' | b'&', _) => equals_signs += 1,
                (digit @ b'0'..=b'9', 1) => address = address << 4 | u64::from(digit - b'0'),
                (digit @ b'a'..=b'f', 1) => address = address << 4 | u64::from(digit - b'a' + 10),
                (digit @ b'0'..=b'9', 3) => {
                    size = size.wrapping_mul(10).wrapping_add((digit - b'0').into())
                }
                _ => {}
            }
            at += 1;
            Continue(())
        });
    }
    (address, size)
}

impl Scratch {
    /// Sends `record`, and after it as many bytes as `fill` says that it has written.
    #[inline(always)]
    fn emit<R: Record>(
        &mut self,
        pid: u32,
        record: R,
        urgency: Urgency,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let header = size_of::<Addressed<R>>();
        const { assert!(size_of::<Addressed<R>>() + PIECE_BYTES <= size_of::<Self>()) };
        // SAFETY: the space is aligned, and large enough as just asserted.
        unsafe {
            self.0
                .as_mut_ptr()
                .cast::<Addressed<R>>()
                .write(Addressed::new(pid, record))
        };
        if let Some(length) = fill(&mut self.0[header..header + PIECE_BYTES]) {
            emit_bytes(&self.0[..header + length.min(PIECE_BYTES)], urgency);
        }
    }
}
