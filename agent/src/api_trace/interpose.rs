//! The functions that a preloaded agent stands in for, as the program goes on from them sooner than the library watcher can look.
//!
//! One that opens HIP or roctx itself must look a function up before it can call it. And a profiler that sets roctx's
//! callback takes ours away.

use super::{libraries::Library, library_watcher::Hooks, wants};
use gpu_trace_common::timeline::{HIP_CALLS, MARKERS};
use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    mem::transmute,
    panic::catch_unwind,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// How a name starts, and the libraries that may have come with it. Other lookups can be made in the middle of a
/// library's own start, when it is not safe to call it.
const TELLING: [(&[u8], u64); 3] = [
    (b"hip", HIP_CALLS),
    (b"roctx", MARKERS),
    (b"PyInit_", HIP_CALLS | MARKERS),
];

/// It jumps to the real one, which tells from its return address who is asking.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(_library: *mut c_void, _name: *const c_char) -> *mut c_void {
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "push rax",
        "mov rdi, rsi",
        "call {before}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        before = sym before,
    )
}

/// Returns the real `dlsym`. An allocator or a sanitizer may be asking before anything is set up.
unsafe extern "C" fn before(name: *const c_char) -> usize {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the program's own argument, which `dlsym` is about to read.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if TELLING
        .iter()
        .any(|&(start, libraries)| name.starts_with(start) && wants(libraries & !Hooks::ever_met()))
    {
        hook_now();
    }
    if REAL.load(Relaxed) == 0 {
        // SAFETY: both texts end in a zero. Every glibc for x86-64 has this version.
        REAL.store(
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) }
                as _,
            Relaxed,
        );
    }
    REAL.load(Relaxed)
}

#[unsafe(export_name = "roctxRegisterTracerCallback")]
unsafe extern "C" fn set_roctx_callback(callback: usize) {
    const NAME: &CStr = c"roctxRegisterTracerCallback";
    // SAFETY: that is its type, and the program's own argument.
    unsafe {
        let next = transmute::<*mut c_void, Option<unsafe extern "C" fn(usize)>>(libc::dlsym(
            libc::RTLD_NEXT,
            NAME.as_ptr(),
        ));
        // The caller may be in a library that was opened locally, and roctx with it.
        if let Some(set) = next.or_else(|| Library::pin(c"libroctx64.so.4")?.function(NAME)) {
            set(callback);
        }
    }
    hook_now();
}

/// The library watcher takes the hooks over.
fn hook_now() {
    let _ = catch_unwind(|| Hooks::default().look(|_, _| {}));
}
