//! Reads the kernel's own structures, at the offsets that the collector found in its BTF.

use crate::helpers::{self, kernel};
use aya_ebpf::{Global, helpers::bpf_get_current_pid_tgid};
use gpu_trace_common::probe::{KernelOffsets, Settings};

#[unsafe(no_mangle)]
static OFFSETS: Global<KernelOffsets> =
    Global::new(zerocopy::transmute!([0u8; size_of::<KernelOffsets>()]));
#[unsafe(no_mangle)]
pub static SETTINGS: Global<Settings> = Global::new(Settings {
    pid_namespace: 0,
    whole_node: 0,
    ignored_ioctls: 0,
});

/// The kernel's limit, `MAX_PID_NS_LEVEL`.
const MAX_NAMESPACE_DEPTH: u32 = 32;
/// `struct upid` is a number, then a pointer to its namespace.
const UPID_BYTES: u32 = 16;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

/// The running process's and thread's ids, as the collector sees them. 0 if it cannot see them.
#[inline(always)]
pub fn current_ids() -> (u32, u32) {
    if SETTINGS.load().pid_namespace == 0 {
        let ids = bpf_get_current_pid_tgid();
        return ((ids >> 32) as u32, ids as u32);
    }
    (Task::current().pid(), Task::current().id_in_namespace())
}

impl Task {
    pub fn current() -> Self {
        Self(helpers::current_task())
    }

    /// The process's id, as the collector sees it. 0 if it cannot see the process.
    #[inline(always)]
    pub fn pid(self) -> u32 {
        let offsets = OFFSETS.load();
        if SETTINGS.load().pid_namespace == 0 {
            return kernel(self.0, offsets.task_tgid).unwrap_or(0);
        }
        Self(kernel(self.0, offsets.task_group_leader).unwrap_or(0)).id_in_namespace()
    }

    #[inline(never)]
    fn id_in_namespace(self) -> u32 {
        let offsets = OFFSETS.load();
        let pid: u64 = kernel(self.0, offsets.task_thread_pid).unwrap_or(0);
        let deepest: u32 = kernel(pid, offsets.pid_level).unwrap_or(0);
        for level in (1..=MAX_NAMESPACE_DEPTH).take_while(|&level| level <= deepest) {
            let upid = offsets.pid_numbers + level * UPID_BYTES;
            let namespace: u64 = kernel(pid, upid + 8).unwrap_or(0);
            let inode = kernel(namespace, offsets.pid_namespace_ns + offsets.ns_common_inum);
            if inode == Some(SETTINGS.load().pid_namespace) {
                return kernel(pid, upid).unwrap_or(0);
            }
        }
        0
    }

    pub fn parent(self) -> Self {
        Self(kernel(self.0, OFFSETS.load().task_real_parent).unwrap_or(0))
    }

    /// The process's wait status, once its last thread is exiting.
    #[inline(always)]
    pub fn exit_status(self) -> Option<i32> {
        let offsets = OFFSETS.load();
        let signal = kernel(self.0, offsets.task_signal)?;
        if kernel::<i32>(signal, offsets.signal_live)? != 0 {
            return None;
        }
        kernel(signal, offsets.signal_group_exit_code)
    }

    /// Whether `fd` is the GPU driver. The runtime knows it by its name alone, and in a container it may be
    /// another node or a file mounted over that name.
    #[inline(never)]
    pub fn has_kfd_at(self, fd: u32) -> bool {
        self.file_name(fd) == Some(*b"kfd\0")
    }

    #[inline(always)]
    fn file_name(self, fd: u32) -> Option<[u8; 4]> {
        let offsets = OFFSETS.load();
        let table = kernel(kernel(self.0, offsets.task_files)?, offsets.files_fdt)?;
        if fd >= kernel(table, offsets.fdtable_max_fds)? {
            return None;
        }
        let file = kernel(
            kernel::<u64>(table, offsets.fdtable_fd)?.wrapping_add(u64::from(fd) * 8),
            0,
        )?;
        let [mount, mut dentry]: [u64; 2] = kernel(file, offsets.file_path)?;
        if kernel(dentry, offsets.dentry_parent) == Some(dentry) {
            dentry = kernel(
                mount.wrapping_sub(offsets.mount_mnt.into()),
                offsets.mount_mountpoint,
            )?;
        }
        kernel(kernel(dentry, offsets.dentry_name + offsets.qstr_name)?, 0)
    }
}
