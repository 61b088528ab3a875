//! What a process that stays on for weeks asks of its allocator and its limits.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// This must be called before any thread starts.
pub fn prepare() {
    // Each poll starts short-lived threads, and each of those could leave an arena behind. A fixed threshold keeps
    // large blocks, such as a library's unwinding tables, in mappings of their own.
    #[cfg(target_env = "gnu")]
    for (option, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: it takes no pointer.
        unsafe { libc::mallopt(option, value) };
    }
    // Each watched process takes a few descriptors, and one for each GPU.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

/// Returns to the system what loading eBPF, or taking evidence, has left free.
pub fn shrink() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::malloc_trim(0)
    };
}
