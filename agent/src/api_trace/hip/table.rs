//! From HIP 6, every export jumps through a dispatch table. Hooking that leaves the one tracer callback to others.

use super::{Call, TRAITS, copies, graphs};
use crate::{
    api_trace::{
        libraries::{Library, Original},
        library_watcher::{Found, Route},
        wants,
    },
    crash::blocks,
    os,
    stacks::{HipEntry, Registers},
    stubs::{AnyFunction, Stacked, Stubs, stubs},
};
use gpu_trace_common::{
    hip::{COUNT, FUNCTIONS},
    timeline::{COPIES, HIP_CALLS, PER_THREAD_STREAM, STACKS},
};
use std::{
    ffi::{CStr, c_char},
    mem::transmute,
    sync::{OnceLock, atomic::AtomicUsize},
};

/// A table of HIP 6.0 is longer, and the compiler's table far shorter.
const FEWEST_ENTRIES: usize = 400;
const STUBS: Stubs = Stubs(stubs);

static ORIGINALS: [Original; COUNT] = [const { Original::new() }; COUNT];

/// This is `hipStreamIsCapturing`.
static IS_CAPTURING: OnceLock<Option<extern "C" fn(u64, &mut u32) -> u32>> = OnceLock::new();

struct Table {
    slots: &'static [AtomicUsize],
    /// Otherwise only the functions that allocate are hooked, and those that copy if it `traces_copies`.
    traces_all: bool,
    traces_copies: bool,
}

pub fn find(library: &Library) -> Found {
    // SAFETY: that is its type. The first call of any function fills the table in.
    unsafe { library.function::<extern "C" fn(u32) -> *const c_char>(c"hipApiName") }
        .map(|name_of| name_of(0));
    let table = library
        .dispatch_table(FEWEST_ENTRIES..=4 * COUNT)
        .ok_or("its HIP has no dispatch table")?;
    // SAFETY: that is its type.
    IS_CAPTURING.get_or_init(|| unsafe { library.function(c"hipStreamIsCapturing") });
    graphs::find_queries(library);
    let uses_its_slot = |name: &CStr| {
        let slot = FUNCTIONS
            .iter()
            .position(|function| function.name.as_bytes() == name.to_bytes());
        library.address(name).zip(slot).is_some_and(|(code, slot)| {
            os::peek(code, 512)
                .array_windows()
                .any(|bytes| u32::from_le_bytes(*bytes) as usize == 8 + 8 * slot)
        })
    };
    match [
        c"hipGraphLaunch",
        c"hipLaunchKernel",
        c"hipStreamSynchronize",
    ]
    .into_iter()
    .all(uses_its_slot)
    {
        true => Ok(Box::new(Table {
            slots: table,
            traces_all: wants(HIP_CALLS | STACKS),
            traces_copies: wants(COPIES),
        })),
        false => Err("its HIP has a dispatch table in an unknown order"),
    }
}

/// Whether the stream's work goes into a graph. The thread must be in a recorded call, so that this one is not.
pub fn is_capturing(stream: u64) -> bool {
    let mut status = 0;
    if let Some(Some(ask)) = IS_CAPTURING.get().filter(|_| stream >= PER_THREAD_STREAM) {
        ask(stream, &mut status);
    }
    status != 0
}

impl Table {
    fn each(&self, change: fn(&Original, &AtomicUsize, usize)) {
        for (function, slot) in self.slots.iter().enumerate().take(COUNT) {
            let traits = &TRAITS[function];
            let copies = self.traces_copies && traits.copies.is_some();
            if self.traces_all || copies || !traits.allocates.is_empty() {
                change(&ORIGINALS[function], slot, STUBS.address(function));
            }
        }
    }
}

impl Route for Table {
    fn hook(&self) {
        self.each(Original::hook);
    }

    fn unhook(&self) {
        self.each(Original::unhook);
    }
}

/// There is one stub for each function. Each leaves the arguments alone, and adds an address inside itself as a third
/// float.
#[unsafe(naked)]
extern "C" fn stubs() {
    stubs!(COUNT, "movq xmm2, r11", "jmp {hook}", hook = sym hook,)
}

unsafe extern "C-unwind" fn hook(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    x: f64,
    y: f64,
    stub: f64,
    stacked: Stacked,
) -> u64 {
    let function = STUBS.number(stub.to_bits() as usize);
    let word = |at: usize| {
        [a, b, c, d, e, f]
            .get(at)
            .copied()
            .unwrap_or_else(|| stacked.0[at - 6])
    };
    let traits = &TRAITS[function];
    let stream = FUNCTIONS[function].stream.map(word);
    let mut entry = None;
    if wants(STACKS) {
        entry = HipEntry::new(function, Registers::here());
    }
    let graph_call = traits.graph_call.filter(|_| entry.is_some());
    if let Some(graph_call) = graph_call {
        graph_call.begins(a);
    }
    let call = Call::enter(function, stream, a);
    // SAFETY: it gets every register and word that it can have been given, and ignores those that it does not take.
    let original = || unsafe {
        transmute::<usize, AnyFunction>(ORIGINALS[function].get())(a, b, c, d, e, f, x, y, stacked)
    };
    let result = match (traits.allocates, traits.copies) {
        ([], None) => original(),
        // SAFETY: the program's own arguments.
        ([], Some(signature)) => unsafe {
            copies::record(signature, [a, b, c, d, e, f], call, &original)
        },
        (sizes, _) => {
            let bytes = sizes
                .iter()
                .map(|&at| word(at))
                .fold(1, u64::saturating_mul);
            blocks::hip_allocation_begins();
            let result = original();
            blocks::hip_allocation_ended(bytes, result as u32);
            result
        }
    };
    if let Some(graph_call) = graph_call.filter(|_| result as u32 == 0) {
        // SAFETY: the program's own arguments, which HIP has accepted.
        unsafe { graph_call.succeeded([a, b, c, d, e, f], traits.stream(stream, a)) };
    }
    if let Some(call) = call {
        call.exit(result);
    }
    result
}
