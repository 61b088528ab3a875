//! Buffers exported as file descriptors, which the runtime's virtual-memory API passes from KFD to DRM.
//!
//! A FUSE server cannot give its client a descriptor. So the calling thread is stopped as its ioctl returns, and made
//! to create a memfd, whose inode then stands for the buffer.

use std::collections::HashMap;
use std::fs::{self, File};
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::rc::{Rc, Weak};

use anyhow::Result;
use nix::errno::Errno;

use super::abi::{ExportDmabuf, with};
use super::process::Process;
use super::{Machine, Reply};
use crate::fuse::{Ioctl, Node};
use crate::host::caller::Caller;
use crate::memory::{Backing, Extent};

/// By inode.
#[derive(Default)]
pub struct Exports(HashMap<u64, Weak<Extent>>);

impl Exports {
    pub fn find(&self, pid: u32, fd: u32) -> Result<Rc<Extent>, Errno> {
        let inode = fs::metadata(format!("/proc/{pid}/fd/{fd}"))
            .map_err(|_| Errno::EBADF)?
            .ino();
        self.0
            .get(&inode)
            .and_then(Weak::upgrade)
            .ok_or(Errno::EINVAL)
    }

    /// Makes the memfd `fd` stand for `extent`.
    fn add(&mut self, pid: u32, fd: u32, extent: &Rc<Extent>) -> std::io::Result<()> {
        let file = File::options()
            .write(true)
            .open(format!("/proc/{pid}/fd/{fd}"))?;
        file.set_len(extent.size())?;
        self.0.retain(|_, extent| extent.strong_count() > 0);
        self.0.insert(file.metadata()?.ino(), Rc::downgrade(extent));
        Ok(())
    }
}

/// Handles EXPORT_DMABUF, reply included.
pub fn export(process: &Process, machine: &mut Machine, kfd: &Node, mut call: Ioctl) -> Result<()> {
    let tid = call.tid;
    let fd_address = call.argument_address + offset_of!(ExportDmabuf, fd) as u64;
    let prepared = with(&mut call.argument, |args: &mut ExportDmabuf| {
        let Some(Backing::Shared(extent)) = process
            .buffers
            .get(&args.handle)
            .map(|buffer| &buffer.backing)
        else {
            return Err(Errno::EINVAL);
        };
        // Until it is filled in, the field doubles as the memfd's empty name.
        args.fd = 0;
        Ok((extent, Caller::seize(tid)?))
    });
    Reply::new(call, prepared.as_ref().map(drop).map_err(|&error| error)).send(kfd)?;
    if let Ok((extent, caller)) = prepared {
        caller.finish(|thread| {
            let fd = thread.call(
                libc::SYS_memfd_create,
                [fd_address, libc::MFD_CLOEXEC.into(), 0, 0],
            )?;
            machine
                .exports
                .add(process.pid, fd, extent)
                .map_err(|_| Errno::EIO)?;
            process.copy_out(fd_address, &[fd])
        });
    }
    Ok(())
}
