//! The private mount namespace, with the files that the amdgpu driver would add to `/dev` and `/sys`.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{getegid, geteuid};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::topology;
use crate::gpu::Gpu;

pub const KFD_NODE: &str = "/dev/kfd";
/// Goes first in the command's `PATH`.
pub const TOOLS: &str = "/dev/.gpu-sim/bin";
const HOST_DEV: &str = "/dev/.gpu-sim/host";
pub const KERNEL_LOG: &str = "/dev/kmsg";
pub const KFD_DEVICE: &str = "/sys/devices/virtual/kfd/kfd";
pub const KFD_PROCESSES: &str = "/sys/devices/virtual/kfd/kfd/proc";
/// rocminfo 5 runs `lsmod | grep amdgpu`.
const LSMOD: &str = "#!/bin/sh\necho 'Module                  Size  Used by'\necho 'amdgpu                     0  0'\n";

pub fn render_node(gpu: Gpu) -> PathBuf {
    format!("/dev/dri/renderD{}", gpu.render_minor()).into()
}

/// Moves this process into a mount namespace of its own. Without privilege that takes a user namespace too, in which
/// the user stays who they are.
pub fn enter() -> Result<()> {
    let own_entry = fs::read_link("/proc/self").ok();
    ensure!(
        own_entry == Some(std::process::id().to_string().into()),
        "/proc does not show this pid namespace; mount one that does (unshare --mount-proc)"
    );
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        let uid = geteuid();
        let gid = getegid();
        let advice =
            "cannot make a mount namespace; run as root, or allow unprivileged user namespaces";
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS).context(advice)?;
        fs::write("/proc/self/setgroups", "deny").context(advice)?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")).context(advice)?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")).context(advice)?;
    }
    mount(
        None::<&str>,
        "/",
        None::<&str>,
        MsFlags::MS_REC | MsFlags::MS_SLAVE,
        None::<&str>,
    )
    .context("cannot keep mounts from reaching the host; gpu-sim does not run in a chroot")
}

/// Adds the driver's files. The device nodes are empty files, to be mounted on.
pub fn populate(gpus: &[Gpu]) -> Result<()> {
    // The command may become another user, and must still read these files and those that come later.
    umask(Mode::from_bits_truncate(0o022));
    populate_dev(gpus).context("cannot set up /dev")?;
    populate_sys(gpus).context("cannot set up /sys")
}

fn populate_dev(gpus: &[Gpu]) -> Result<()> {
    let host = clone_tree(CWD, Path::new("/dev"))?;
    make_writable("/dev", &["kfd", "dri", "kmsg", "ptmx", ".gpu-sim"])?;
    // ptmx looks for `pts` beside itself, so it does not work when it is mounted alone.
    fs::create_dir_all(HOST_DEV)?;
    attach(&host, Path::new(HOST_DEV))?;
    symlink(".gpu-sim/host/ptmx", "/dev/ptmx")?;

    put(KFD_NODE, "")?;
    gpus.iter().try_for_each(|&gpu| put(render_node(gpu), ""))?;
    let lsmod = Path::new(TOOLS).join("lsmod");
    put(&lsmod, LSMOD)?;
    Ok(fs::set_permissions(lsmod, Permissions::from_mode(0o755))?)
}

fn populate_sys(gpus: &[Gpu]) -> Result<()> {
    make_writable("/sys/devices/virtual", &["kfd"])?;
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1);
    for (path, text) in topology::files(gpus, cpus as u64) {
        put(format!("{KFD_DEVICE}/topology/{path}"), &text)?;
    }
    fs::create_dir(KFD_PROCESSES)?;
    make_writable("/sys/class", &["kfd"])?;
    fs::create_dir("/sys/class/kfd")?;
    symlink("../../devices/virtual/kfd/kfd", "/sys/class/kfd/kfd")?;
    make_writable("/sys/module", &["amdgpu"])?;
    put("/sys/module/amdgpu/initstate", "live\n")
}

/// Makes `to` another name for the mount at `from`.
pub fn bind(from: &Path, to: &Path) -> Result<()> {
    mount(Some(from), to, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("cannot mount {}", to.display()))
}

/// Covers `directory` with a tmpfs that shows all its entries but the `hidden`.
fn make_writable(directory: &str, hidden: &[&str]) -> Result<()> {
    let original = File::open(directory).with_context(|| format!("cannot open {directory}"))?;
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if !hidden.iter().any(|name| entry.file_name() == *name) {
            entries.push((
                entry.file_name(),
                entry.file_type()?.is_dir(),
                fs::read_link(entry.path()).ok(),
            ));
        }
    }
    mount(
        Some("gpu-sim"),
        directory,
        Some("tmpfs"),
        MsFlags::MS_NOSUID,
        Some("mode=755"),
    )
    .with_context(|| format!("cannot mount a tmpfs on {directory}"))?;
    for (name, is_directory, link) in entries {
        let path = Path::new(directory).join(&name);
        if let Some(target) = link {
            symlink(target, path)?;
            continue;
        }
        let tree = match clone_tree(&original, Path::new(&name)) {
            Err(rustix::io::Errno::NOENT) => continue,
            tree => tree.with_context(|| format!("cannot keep {} visible", path.display()))?,
        };
        if is_directory {
            fs::create_dir(&path)?
        } else {
            fs::write(&path, "")?
        }
        attach(&tree, &path)?;
    }
    Ok(())
}

fn clone_tree(directory: impl std::os::fd::AsFd, name: &Path) -> rustix::io::Result<OwnedFd> {
    open_tree(
        directory,
        name,
        OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE,
    )
}

fn attach(tree: &OwnedFd, path: &Path) -> Result<()> {
    move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .with_context(|| format!("cannot mount {}", path.display()))
}

fn put(path: impl AsRef<Path>, text: &str) -> Result<()> {
    let path = path.as_ref();
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
