//! Hears of the allocations that HIP refuses in a call which does not come through our hooks in its dispatch table.
//!
//! A program's first call has passed that table by the time that it starts the runtime, which loads the agent. HIP looks
//! for a tracer's callback only after that start. So the agent borrows the callback for one call, if no other tool has it.
//! HIP 5 has no table, and there the agent keeps the callback until the recording ends or another tool takes it.

use crate::{
    api_trace::{PAUSES, call_context, libraries::Library, wants},
    crash::blocks,
};
use std::{
    ffi::CStr,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

const SETTER_NAME: &CStr = c"hipRegisterTracerCallback";
/// The arguments start at this word of `hip_api_trace_data_t`.
const ARGUMENTS: usize = 2;

type Handler = unsafe extern "C" fn(u32, *const u64);

struct Hip {
    /// This is the variable in which HIP keeps the callback.
    slot: &'static AtomicUsize,
    set_callback: extern "C" fn(usize),
    version: extern "C" fn(&mut u32) -> u32,
    /// It returns the thread's last error, and does not clear it.
    last_error: extern "C" fn() -> u32,
    has_table: bool,
}

static HIP: OnceLock<Option<Hip>> = OnceLock::new();

/// Sets the callback, unless another tool has one.
pub fn borrow(library: &Library, has_table: bool) {
    if let Some(hip) = HIP.get_or_init(|| Hip::find(library, has_table))
        && hip.slot.load(Relaxed) == 0
    {
        (hip.set_callback)(ours());
    }
}

impl Hip {
    fn find(library: &Library, has_table: bool) -> Option<Self> {
        // There is no getter. The setter stores its argument, directly or after it has loaded the variable's address.
        let variables = library.variables_named_by(SETTER_NAME, |opcode| {
            matches!(opcode, [0x48, 0x89, 0x3d] | [0x48, 0x8d, 0x05])
        })?;
        let slot = variables.first()?;
        // SAFETY: those are their types.
        unsafe {
            Some(Self {
                slot,
                set_callback: library.function(SETTER_NAME)?,
                version: library.function(c"hipRuntimeGetVersion")?,
                last_error: library.function(c"hipPeekAtLastError")?,
                has_table,
            })
        }
    }

    /// Returns the word of `hip_api_trace_data_t` at which its two handlers start, if the call that has begun can be
    /// followed. They lie behind the arguments of HIP's largest function, so only a known release will do.
    fn handlers_word(&self) -> Option<usize> {
        let mut version = 0;
        (self.version)(&mut version);
        // From HIP 7 an earlier error outlasts a call that succeeds, and would be taken for that call's.
        if (self.last_error)() != 0 {
            return None;
        }
        // This is 100 times the major number, plus the minor.
        match version / 100_000 {
            504..=507 => Some(107),
            600..=702 => Some(192),
            _ => None,
        }
    }
}

/// The words of a function's recorded arguments whose product is the bytes that it allocates. Each pointer among those
/// is followed by what it points to.
fn size_words(function: u32) -> Option<&'static [usize]> {
    // These are values of `hip_api_id_t`, which never change.
    const EXT_MALLOC_WITH_FLAGS: u32 = 64;
    const MALLOC: u32 = 108;
    const MALLOC_3D: u32 = 109;
    const MALLOC_MANAGED: u32 = 113;
    const MALLOC_PITCH: u32 = 115;
    const MEM_ALLOC_PITCH: u32 = 118;
    const MALLOC_ASYNC: u32 = 307;
    const MALLOC_FROM_POOL_ASYNC: u32 = 308;
    const MEM_CREATE: u32 = 322;
    match function {
        MALLOC
        | EXT_MALLOC_WITH_FLAGS
        | MALLOC_MANAGED
        | MALLOC_ASYNC
        | MALLOC_FROM_POOL_ASYNC
        | MEM_CREATE => Some(&[2]),
        MALLOC_PITCH | MEM_ALLOC_PITCH => Some(&[4, 5]),
        MALLOC_3D => Some(&[5, 6, 7]),
        _ => None,
    }
}

fn ours() -> usize {
    callback as *const () as usize
}

/// HIP asks whether to trace something. For a call, `data` is a `hip_api_trace_data_t` that is yet to be filled in.
unsafe extern "C" fn callback(domain: u32, function: u32, data: *mut u64) -> i32 {
    const CALLS: u32 = 3;
    const ACCEPTED: i32 = 0;
    const DECLINED: i32 = -1;
    let Some(Some(hip)) = HIP.get().filter(|_| domain == CALLS) else {
        return DECLINED;
    };
    if hip.has_table || !wants(PAUSES) {
        let _ = hip.slot.compare_exchange(ours(), 0, Relaxed, Relaxed);
    }
    if size_words(function).is_none() {
        return DECLINED;
    }
    let Some(word) = call_context::unrecorded(|| hip.handlers_word()) else {
        return DECLINED;
    };
    // SAFETY: the release is one whose layout is known. The first word is a correlation id, where 0 means none.
    unsafe {
        data.write(0);
        let handlers = data.add(word).cast::<Handler>();
        handlers.write(on_enter);
        handlers.add(1).write(on_exit);
    }
    ACCEPTED
}

/// HIP records the arguments only for a tracer that has this handler.
unsafe extern "C" fn on_enter(_function: u32, _data: *const u64) {
    blocks::hip_allocation_begins();
}

unsafe extern "C" fn on_exit(function: u32, data: *const u64) {
    let (Some(Some(hip)), Some(words)) = (HIP.get(), size_words(function)) else {
        return;
    };
    // SAFETY: HIP has recorded the arguments of that function there.
    let argument = |&word: &usize| unsafe { data.add(ARGUMENTS + word).read() };
    let bytes = words.iter().map(argument).fold(1, u64::saturating_mul);
    let status = call_context::unrecorded(|| (hip.last_error)());
    blocks::hip_allocation_ended(bytes, status);
}
