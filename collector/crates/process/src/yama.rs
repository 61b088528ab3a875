//! Yama, the kernel's module that limits which of a user's own processes they may read and trace.

use std::fs;

/// The scope is the value of `kernel.yama.ptrace_scope`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// A user may read all their processes. A kernel without Yama is the same.
    Own = 0,
    /// A process may be read by its ancestors, and by whoever it has allowed.
    Descendants = 1,
    RootOnly = 2,
    Nobody = 3,
}

impl Scope {
    pub fn of_this_host() -> Self {
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        match scope.trim() {
            "1" => Self::Descendants,
            "2" => Self::RootOnly,
            "3" => Self::Nobody,
            _ => Self::Own,
        }
    }

    /// What to do about a process that may not be read.
    pub fn advice(self, is_root: bool) -> &'static str {
        match (self, is_root) {
            (Self::Nobody, _) => "reboot with kernel.yama.ptrace_scope below 3",
            (Self::Descendants, false) => {
                "run gpu-trace with sudo, or start your job with `gpu-trace run --allow-dump`"
            }
            (Self::Descendants, true) => {
                "give gpu-trace CAP_SYS_PTRACE, or start the job with `gpu-trace run --allow-dump`"
            }
            (_, false) => "run gpu-trace with sudo",
            (_, true) => "give gpu-trace CAP_SYS_PTRACE, or run it outside this container",
        }
    }
}
