//! Buffers that processes share by a handle, which AMD's own build of the driver offers, or as a dmabuf.

use std::rc::{Rc, Weak};

use nix::errno::Errno;

use super::Machine;
use super::abi::{DmabufInfo, ImportDmabuf, IpcExport, IpcImport};
use super::buffers::{GTT, VRAM, WRITABLE};
use super::process::Process;
use crate::gpu::now_ns;
use crate::memory::{Backing, Extent};
use crate::truth::Event;

/// Each buffer, and the flags that its exporter left for importers. A handle is a place in this list, from 1.
#[derive(Default)]
pub struct Shares(Vec<(Weak<Extent>, u32)>);

pub fn export(process: &Process, machine: &mut Machine, args: &mut IpcExport) -> Result<(), Errno> {
    let buffer = process.buffers.get(&args.handle).ok_or(Errno::EINVAL)?;
    let Backing::Shared(extent) = &buffer.backing else {
        return Err(Errno::EINVAL);
    };
    let shares = &mut machine.shares.0;
    let place = shares
        .iter()
        .position(|(other, _)| other.as_ptr() == Rc::as_ptr(extent))
        .unwrap_or_else(|| {
            shares.push((Rc::downgrade(extent), args.flags));
            shares.len() - 1
        });
    args.share = [place as u32 + 1, 0, 0, 0];
    Ok(())
}

pub fn import(process: &mut Process, machine: &Machine, args: &mut IpcImport) -> Result<(), Errno> {
    let (extent, flags) = machine
        .shares
        .0
        .get(args.share[0].wrapping_sub(1) as usize)
        .ok_or(Errno::EINVAL)?;
    let extent = extent.upgrade().ok_or(Errno::EINVAL)?;
    args.mmap_offset = extent.file_offset();
    args.flags = *flags;
    adopt(process, machine, args.gpu_id, extent, args.address).map(|handle| args.handle = handle)
}

pub fn describe_dmabuf(
    process: &Process,
    machine: &Machine,
    args: &mut DmabufInfo,
) -> Result<(), Errno> {
    let extent = machine.exports.find(process.pid, args.fd)?;
    let (gpu, kind) = extent
        .device
        .get()
        .map_or((machine.gpus[0], GTT), |gpu| (gpu, VRAM));
    let metadata = extent.metadata.borrow();
    let room = args.metadata_bytes;
    args.size = extent.size();
    args.gpu_id = gpu.id();
    args.flags = kind | WRITABLE;
    args.metadata_bytes = metadata.len() as u32;
    if room < args.metadata_bytes {
        Err(Errno::EINVAL)
    } else {
        process.copy_out(args.metadata, &metadata)
    }
}

pub fn import_dmabuf(
    process: &mut Process,
    machine: &Machine,
    args: &mut ImportDmabuf,
) -> Result<(), Errno> {
    let extent = machine.exports.find(process.pid, args.fd)?;
    adopt(process, machine, args.gpu_id, extent, args.address).map(|handle| args.handle = handle)
}

fn adopt(
    process: &mut Process,
    machine: &Machine,
    gpu_id: u32,
    extent: Rc<Extent>,
    address: u64,
) -> Result<u64, Errno> {
    let gpu = machine.gpu(gpu_id)?;
    let bytes = extent.size();
    address.checked_add(bytes).ok_or(Errno::EINVAL)?;
    machine.truth.log(
        process.pid,
        gpu,
        Event::IpcImport {
            address,
            bytes,
            time_ns: now_ns(),
        },
    );
    Ok(process.add_buffer(gpu, Backing::Shared(extent), address, bytes, true))
}
