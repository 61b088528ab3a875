//! Every way in which a program comes by a signal. A kernel can change one through its handle, so a replay must know them.

use super::memory::noted;
use crate::{
    hsa::{
        Gpu, Signal, Status, Tables,
        table::{AMD, Any, Entry, SIGNAL_CREATE},
    },
    replay::AllocationTracker,
};

type Created = *mut Option<Signal>;
const AMD_CREATE: Entry<unsafe extern "C" fn(i64, u32, Any, u64, Created) -> Status> =
    Entry::new(AMD, 33);
const IPC_ATTACH: Entry<unsafe extern "C" fn(Any, Created) -> Status> = Entry::new(AMD, 35);
const VALUE_POINTER: Entry<unsafe extern "C" fn(Option<Signal>, *mut usize) -> Status> =
    Entry::new(AMD, 45);

pub fn install(tables: &mut Tables) {
    tables.replace(SIGNAL_CREATE, create);
    tables.replace(AMD_CREATE, create_with_attributes);
    tables.replace(IPC_ATTACH, attach);
    tables.replace(VALUE_POINTER, value_pointer);
}

fn note_created(tracker: &mut AllocationTracker, signal: Option<Signal>) {
    if let Some(signal) = signal {
        tracker.signal_created(signal);
    }
}

unsafe extern "C" fn create(
    value: i64,
    count: u32,
    consumers: *const Gpu,
    signal: Created,
) -> Status {
    // SAFETY: the program's own arguments, here and in each hook below. A call that succeeds has written its result.
    unsafe {
        let call = || SIGNAL_CREATE.original()(value, count, consumers, signal);
        noted(call, |tracker| note_created(tracker, *signal))
    }
}

unsafe extern "C" fn create_with_attributes(
    value: i64,
    count: u32,
    consumers: Any,
    attributes: u64,
    signal: Created,
) -> Status {
    // SAFETY: as in `create`.
    unsafe {
        let call = || AMD_CREATE.original()(value, count, consumers, attributes, signal);
        noted(call, |tracker| note_created(tracker, *signal))
    }
}

unsafe extern "C" fn attach(handle: Any, signal: Created) -> Status {
    // SAFETY: as in `create`.
    unsafe {
        noted(
            || IPC_ATTACH.original()(handle, signal),
            |tracker| note_created(tracker, *signal),
        )
    }
}

unsafe extern "C" fn value_pointer(signal: Option<Signal>, address: *mut usize) -> Status {
    // SAFETY: as in `create`.
    unsafe {
        let note = |tracker: &mut AllocationTracker| {
            if let Some(signal) = signal {
                tracker.signal_exposed(signal, *address);
            }
        };
        noted(|| VALUE_POINTER.original()(signal, address), note)
    }
}
