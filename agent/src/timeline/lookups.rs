//! A program that opens HIP or roctx itself calls it sooner than the scout can look. But first it must look a function
//! up, so a preloaded agent stands in for `dlsym`.

use super::{scout::Hooks, wants};
use gpu_trace_common::timeline::{HIP_CALLS, MARKERS};
use std::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    panic::catch_unwind,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// How a name starts, and the libraries that may have come with it. Other lookups can be made in the middle of a
/// library's own start, when it is not safe to call it.
const TELLING: [(&[u8], u64); 3] = [(b"hip", HIP_CALLS), (b"roctx", MARKERS), (b"PyInit_", HIP_CALLS | MARKERS)];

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
    if TELLING.iter().any(|&(start, libraries)| name.starts_with(start) && wants(libraries & !Hooks::ever_met())) {
        // The scout takes them over.
        let _ = catch_unwind(|| Hooks::default().look(|_, _| {}));
    }
    if REAL.load(Relaxed) == 0 {
        // SAFETY: both texts end in a zero. Every glibc for x86-64 has this version.
        REAL.store(unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) } as _, Relaxed);
    }
    REAL.load(Relaxed)
}
