//! `--allow-dump`: lets all of the user's processes read a command, where Yama would let only its ancestors.

use std::{os::unix::process::CommandExt, process::Command};

use gpu_trace_common::link::ALLOW_DUMP_VARIABLE;

/// The permission is lost at a `fork`, so the agent gives it again in each process that uses a GPU.
pub fn apply_to(command: &mut Command) {
    command.env(ALLOW_DUMP_VARIABLE, "1");
    let allow = || {
        // SAFETY: it takes no pointer. It fails on a kernel without Yama, which needs no permission.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
        Ok(())
    };
    // SAFETY: it only makes a system call.
    unsafe { command.pre_exec(allow) };
}
