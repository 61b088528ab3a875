//! Lets the user's own `dump` and `watch` read this process, where Yama would let only its ancestors.
//!
//! The kernel keeps that permission across `exec`, but not across `fork`. So each process that opens the runtime gives it
//! anew, and so does each of its children, as they hold the driver open too.

use gpu_trace_common::link::ALLOW_DUMP_VARIABLE;
use std::{env, sync::Once};

pub fn if_asked() {
    static HANDLER: Once = Once::new();
    if env::var_os(ALLOW_DUMP_VARIABLE).is_some_and(|value| value == "1") {
        allow();
        // SAFETY: the library is never unloaded, so the function stays valid.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(allow)) });
    }
}

/// This fails on a kernel without Yama, which needs no permission.
extern "C" fn allow() {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
}
