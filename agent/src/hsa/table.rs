//! The runtime's tables of entry points (`hsa_api_trace.h`). Every exported function jumps through them.

use super::{Executable, Gpu, Queue, Signal, Status};
use gpu_trace_common::hsa::TableVersion;
use std::{
    ffi::{c_char, c_void},
    marker::PhantomData,
    mem::transmute_copy,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

#[repr(C)]
pub struct RootTable {
    version: TableVersion,
    tables: [*mut Table; 2],
}

const _: () = assert!(size_of::<RootTable>() == 32);

#[repr(C)]
struct Table {
    version: TableVersion,
    entries: [usize; 0],
}

const CORE: usize = 0;
const AMD: usize = 1;
const MAX_ENTRIES: usize = 128;
/// The newest major version of the root, core and AMD tables, whose layouts a later one may change.
const NEWEST: [u32; 3] = [3, 2, 2];
/// How many entries each table must have: all those named below, but for the ones marked as later additions.
const REQUIRED: [usize; 2] = [108, 16];

/// Written in `hsa_init`, which happens before every use.
static ORIGINALS: [[AtomicUsize; MAX_ENTRIES]; 2] = [const { [const { AtomicUsize::new(0) }; MAX_ENTRIES] }; 2];

/// The live tables, while the runtime is loading its tools.
pub struct Tables([*mut Table; 2]);

/// A place in a table, which holds a function of type `F`.
#[derive(Clone, Copy)]
pub struct Entry<F> {
    table: usize,
    index: usize,
    since_major: u32,
    signature: PhantomData<F>,
}

impl Tables {
    /// Checks the tables' versions, and saves their entries.
    ///
    /// # Safety
    ///
    /// `root` is the runtime's, and nothing else uses its tables while the result lives.
    pub unsafe fn adopt(root: *const RootTable) -> Result<Self, String> {
        // SAFETY: the caller's promise. Every version of the root starts with this much.
        let RootTable { version, tables } = unsafe { root.read() };
        if version.major > NEWEST[0] {
            return Err(format!("its HSA runtime has version {} of the root table, which is too new", version.major));
        }
        let tables = Self(tables);
        for (table, name) in [(CORE, "core"), (AMD, "AMD")] {
            let (major, length) = tables.version(table);
            if major > NEWEST[table + 1] || length < REQUIRED[table] {
                return Err(format!("its HSA runtime has an unknown {name} table: version {major}, {length} entries"));
            }
            for (index, original) in ORIGINALS[table].iter().enumerate().take(length) {
                // SAFETY: the table says that it is this long.
                original.store(unsafe { tables.slot(table, index).read() }, Relaxed);
            }
        }
        Ok(tables)
    }

    /// Does nothing if this runtime lacks the entry.
    pub fn replace<F: Copy>(&self, entry: Entry<F>, hook: F) {
        let (major, length) = self.version(entry.table);
        if major >= entry.since_major && entry.index < length {
            // SAFETY: the slot is in the table, and `F` is its type of function pointer.
            unsafe { self.slot(entry.table, entry.index).cast::<F>().write(hook) };
        }
    }

    fn version(&self, table: usize) -> (u32, usize) {
        // SAFETY: every table starts with its version.
        let TableVersion { major, bytes, .. } = unsafe { (*self.0[table]).version };
        (major, (bytes as usize).saturating_sub(size_of::<Table>()) / size_of::<usize>())
    }

    fn slot(&self, table: usize, index: usize) -> *mut usize {
        self.0[table].wrapping_add(1).cast::<usize>().wrapping_add(index)
    }
}

impl<F: Copy> Entry<F> {
    const fn new(table: usize, index: usize) -> Self {
        Self { table, index, since_major: 1, signature: PhantomData }
    }

    const fn since(self, since_major: u32) -> Self {
        Self { since_major, ..self }
    }

    /// What the entry held before the agent came: the runtime's function, or another tool's.
    pub fn original(self) -> F {
        let address = ORIGINALS[self.table][self.index].load(Relaxed);
        // SAFETY: the agent runs only after `Tables::adopt`, and calls a later addition only from its hook.
        unsafe { transmute_copy(&address) }
    }
}

type Any = *mut c_void;
type GetInfo<T> = unsafe extern "C" fn(T, u32, Any) -> Status;
pub type AsyncHandler = unsafe extern "C" fn(i64, Any) -> bool;

pub const AGENT_GET_INFO: Entry<GetInfo<Gpu>> = Entry::new(CORE, 6);
pub const QUEUE_CREATE: Entry<unsafe extern "C" fn(Gpu, u32, u32, Any, Any, u32, u32, *mut Queue) -> Status> =
    Entry::new(CORE, 7);
pub const QUEUE_DESTROY: Entry<extern "C" fn(Option<Queue>) -> Status> = Entry::new(CORE, 9);

// Where several entries differ only in memory order, the strongest comes first.
pub const LOAD_READ_INDEX: Entry<extern "C" fn(Queue) -> u64> = Entry::new(CORE, 11);
pub const LOAD_WRITE_INDEX: [Entry<extern "C" fn(Queue) -> u64>; 2] = [Entry::new(CORE, 13), Entry::new(CORE, 14)];
pub const STORE_WRITE_INDEX: [Entry<extern "C" fn(Queue, u64)>; 2] = [Entry::new(CORE, 16), Entry::new(CORE, 15)];
pub const CAS_WRITE_INDEX: [Entry<extern "C" fn(Queue, u64, u64) -> u64>; 4] =
    [Entry::new(CORE, 17), Entry::new(CORE, 18), Entry::new(CORE, 19), Entry::new(CORE, 20)];
pub const ADD_WRITE_INDEX: [Entry<extern "C" fn(Queue, u64) -> u64>; 4] =
    [Entry::new(CORE, 21), Entry::new(CORE, 22), Entry::new(CORE, 23), Entry::new(CORE, 24)];

pub const SIGNAL_CREATE: Entry<unsafe extern "C" fn(i64, u32, *const Gpu, *mut Option<Signal>) -> Status> =
    Entry::new(CORE, 37);
pub const SIGNAL_DESTROY: Entry<extern "C" fn(Option<Signal>) -> Status> = Entry::new(CORE, 38);
pub const SIGNAL_LOAD: [Entry<extern "C" fn(Signal) -> i64>; 2] = [Entry::new(CORE, 40), Entry::new(CORE, 39)];
/// The last two are the silent stores.
pub const SIGNAL_STORE: [Entry<extern "C" fn(Signal, i64)>; 4] =
    [Entry::new(CORE, 42), Entry::new(CORE, 41), Entry::new(CORE, 103), Entry::new(CORE, 102)];
pub const SIGNAL_WAIT: [Entry<extern "C" fn(Signal, u32, i64, u64, u32) -> i64>; 2] =
    [Entry::new(CORE, 44), Entry::new(CORE, 43)];
pub type GroupWait = unsafe extern "C" fn(u64, Any, Any, u32, Any, Any) -> Status;
pub const SIGNAL_GROUP_WAIT: [Entry<GroupWait>; 2] = [Entry::new(CORE, 106), Entry::new(CORE, 107)];

pub const EXECUTABLE_DESTROY: Entry<extern "C" fn(Executable) -> Status> = Entry::new(CORE, 84);
pub const EXECUTABLE_FREEZE: Entry<unsafe extern "C" fn(Executable, *const c_char) -> Status> = Entry::new(CORE, 86);
pub const SYMBOL_GET_INFO: Entry<GetInfo<u64>> = Entry::new(CORE, 93);
pub type Iterate =
    unsafe extern "C" fn(Executable, extern "C" fn(Executable, u64, &mut Vec<u64>) -> Status, Any) -> Status;
pub const ITERATE_SYMBOLS: Entry<Iterate> = Entry::new(CORE, 94);
pub const GET_EXTENSION_TABLE: Entry<unsafe extern "C" fn(u16, u16, usize, Any) -> Status> = Entry::new(CORE, 98);

pub const SET_PROFILING: Entry<extern "C" fn(Queue, i32) -> Status> = Entry::new(AMD, 2);
pub const CONVERT_TICK: Entry<unsafe extern "C" fn(Gpu, u64, *mut u64) -> Status> = Entry::new(AMD, 6);
pub const ASYNC_HANDLER: Entry<unsafe extern "C" fn(Option<Signal>, u32, i64, Option<AsyncHandler>, Any) -> Status> =
    Entry::new(AMD, 7);
pub type ManyWait = unsafe extern "C" fn(u32, Any, Any, Any, u64, u32, Any) -> u32;
/// For any, then for all, which is a later addition.
pub const SIGNAL_MANY_WAIT: [Entry<ManyWait>; 2] = [Entry::new(AMD, 9), Entry::new(AMD, 71).since(2)];
pub type Copying = unsafe extern "C" fn(Any, Gpu, Any, Gpu, usize, u32, Any, Option<Signal>) -> Status;
pub const ASYNC_COPY: Entry<Copying> = Entry::new(AMD, 15);
pub type EngineCopying = unsafe extern "C" fn(Any, Gpu, Any, Gpu, usize, u32, Any, Option<Signal>, u32, bool) -> Status;
/// A later addition.
pub const ASYNC_COPY_ON_ENGINE: Entry<EngineCopying> = Entry::new(AMD, 16).since(2);
