//! Loads the HSA runtime, and declares the functions of `hsa.h` and `hsa_ext_amd.h` that are used.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    mem::transmute,
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr::NonNull,
};

use gpu_trace_common::hsa::Queue;

use crate::Failure;

pub type Status = u32;
/// An agent, a pool, a signal or the like, each of which is a structure of one word.
pub type Handle = u64;
pub type Collect = extern "C" fn(Handle, &mut Vec<Handle>) -> Status;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Holds the runtime's entry points.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            pub fn load(path: &Path) -> Result<Self, Failure> {
                let library = open(path).map_err(|why| {
                    eprintln!("{why}");
                    Failure::CannotLoad
                })?;
                Ok(Self {$($name: {
                    let address = find(library, stringify!($name))?;
                    // SAFETY: the list below gives each function the type that the headers do.
                    unsafe { transmute::<NonNull<c_void>, unsafe extern "C" fn($($argument),*) $(-> $result)?>(address) }
                },)*})
            }
        }
    };
}

functions! {
    hsa_init() -> Status;
    hsa_system_get_info(u32, *mut c_void) -> Status;
    hsa_iterate_agents(Collect, &mut Vec<Handle>) -> Status;
    hsa_agent_get_info(Handle, u32, *mut c_void) -> Status;
    hsa_amd_agent_iterate_memory_pools(Handle, Collect, &mut Vec<Handle>) -> Status;
    hsa_amd_memory_pool_get_info(Handle, u32, *mut c_void) -> Status;
    hsa_amd_memory_pool_allocate(Handle, usize, u32, &mut *mut u32) -> Status;
    hsa_amd_agents_allow_access(u32, &Handle, *const u32, *mut u32) -> Status;
    hsa_amd_memory_async_copy(*mut u32, Handle, *mut u32, Handle, usize, u32, *const Handle, Handle) -> Status;
    hsa_signal_create(i64, u32, *const Handle, &mut Handle) -> Status;
    hsa_signal_load_scacquire(Handle) -> i64;
    hsa_signal_store_screlease(Handle, i64);
    hsa_signal_wait_scacquire(Handle, u32, i64, u64, u32) -> i64;
    hsa_queue_create(Handle, u32, u32, *const c_void, *mut c_void, u32, u32, &mut *mut Queue) -> Status;
    hsa_amd_profiling_set_profiler_enabled(*mut Queue, i32) -> Status;
    hsa_queue_load_read_index_scacquire(*mut Queue) -> u64;
    hsa_queue_add_write_index_screlease(*mut Queue, u64) -> u64;
    hsa_code_object_reader_create_from_memory(*const u8, usize, &mut Handle) -> Status;
    hsa_executable_create_alt(u32, u32, *const c_char, &mut Handle) -> Status;
    hsa_executable_load_agent_code_object(Handle, Handle, Handle, *const c_char, *mut Handle) -> Status;
    hsa_executable_freeze(Handle, *const c_char) -> Status;
    hsa_executable_get_symbol_by_name(Handle, *const c_char, &Handle, &mut Handle) -> Status;
    hsa_executable_symbol_get_info(Handle, u32, *mut c_void) -> Status;
}

/// Loads one of ROCm's libraries for good. The error is the loader's own text.
pub fn open(path: &Path) -> Result<NonNull<c_void>, String> {
    let name = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the name ends in a zero, and this process exists to run that ROCm.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    NonNull::new(library).ok_or_else(|| {
        // SAFETY: after a failure, `dlerror` gives a string that lasts until this thread's next call.
        let why = unsafe { CStr::from_ptr(libc::dlerror()) };
        why.to_string_lossy().into()
    })
}

fn find(library: NonNull<c_void>, name: &str) -> Result<NonNull<c_void>, Failure> {
    let terminated = format!("{name}\0");
    // SAFETY: the library is open, and the name ends in a zero.
    let address = unsafe { libc::dlsym(library.as_ptr(), terminated.as_ptr().cast()) };
    NonNull::new(address).ok_or_else(|| Failure::Lacks(name.into()))
}

/// Calls a function of the runtime that returns a status.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match ($api.$name)($($argument),*) {
            0 => Ok(()),
            status => Err($crate::Failure::Refused { call: stringify!($name).into(), status }),
        }
    };
}
pub(super) use call;
