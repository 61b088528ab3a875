//! Allocating memory, and mapping it to GPUs.

use std::rc::{Rc, Weak};

use nix::errno::Errno;

use super::Machine;
use super::abi::{AllocMemory, MapMemory};
use super::process::Process;
use crate::gpu::Gpu;
use crate::memory::{Backing, Extent, Mapping};

pub const VRAM: u32 = 1 << 0;
pub const GTT: u32 = 1 << 1;
const USERPTR: u32 = 1 << 2;
const DOORBELL: u32 = 1 << 3;
const MMIO: u32 = 1 << 4;
pub const WRITABLE: u32 = 1 << 31;

pub struct Buffer {
    pub backing: Backing,
    address: u64,
    size: u64,
    writable: bool,
    /// The GPUs that it is mapped to.
    gpus: u8,
}

/// The buffers in device memory, of all processes.
#[derive(Default)]
pub struct Vram(Vec<Weak<Extent>>);

impl Vram {
    pub fn available(&mut self, gpu: Gpu) -> u64 {
        self.0.retain(|extent| extent.strong_count() > 0);
        let used = self
            .0
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|extent| extent.device.get() == Some(gpu));
        gpu.vram_bytes
            .saturating_sub(used.map(|extent| extent.size()).sum())
    }
}

impl Process {
    pub fn allocate(&mut self, machine: &mut Machine, args: &mut AllocMemory) -> Result<(), Errno> {
        let gpu = machine.gpu(args.gpu_id)?;
        if args.size == 0 || args.address.checked_add(args.size).is_none() {
            return Err(Errno::EINVAL);
        }
        let backing = match args.flags & (VRAM | GTT | USERPTR | DOORBELL | MMIO) {
            USERPTR => Backing::Host(args.mmap_offset),
            VRAM if args.size > machine.vram.available(gpu) => return Err(Errno::ENOMEM),
            kind @ (VRAM | GTT) => {
                let extent = machine.memory.allocate(args.size).ok_or(Errno::ENOMEM)?;
                if kind == VRAM {
                    extent.device.set(Some(gpu));
                    machine.vram.0.push(Rc::downgrade(&extent));
                }
                Backing::Shared(extent)
            }
            DOORBELL => Backing::Shared(self.doorbell_page(machine, gpu)?),
            MMIO => Backing::Shared(machine.registers.allocate(args.size).ok_or(Errno::ENOMEM)?),
            _ => return Err(Errno::EINVAL),
        };
        if let Backing::Shared(extent) = &backing {
            if args.size > extent.size() {
                return Err(Errno::EINVAL);
            }
            args.mmap_offset = extent.file_offset();
        }
        args.handle = self.add_buffer(
            gpu,
            backing,
            args.address,
            args.size,
            args.flags & WRITABLE != 0,
        );
        Ok(())
    }

    /// Returns its handle.
    pub fn add_buffer(
        &mut self,
        gpu: Gpu,
        backing: Backing,
        address: u64,
        size: u64,
        writable: bool,
    ) -> u64 {
        self.buffers_made += 1;
        let handle = u64::from(gpu.id()) << 32 | u64::from(self.buffers_made);
        self.buffers.insert(
            handle,
            Buffer {
                backing,
                address,
                size,
                writable,
                gpus: 0,
            },
        );
        handle
    }

    pub fn free(&mut self, handle: u64) -> Result<(), Errno> {
        self.set_gpus(handle, |_| 0)?;
        self.buffers.remove(&handle);
        Ok(())
    }

    pub fn map(
        &mut self,
        machine: &Machine,
        args: &mut MapMemory,
        mapped: bool,
    ) -> Result<(), Errno> {
        let mut named = 0;
        for id in self.copy_in(args.gpu_ids, args.count)? {
            named |= machine.gpu(id)?.bit();
        }
        self.set_gpus(args.handle, |gpus| {
            if mapped { gpus | named } else { gpus & !named }
        })?;
        args.done = args.count;
        Ok(())
    }

    fn set_gpus(&mut self, handle: u64, change: impl FnOnce(u8) -> u8) -> Result<(), Errno> {
        let buffer = self.buffers.get_mut(&handle).ok_or(Errno::EINVAL)?;
        let Buffer {
            address,
            size,
            writable,
            gpus: before,
            ..
        } = *buffer;
        let gpus = change(before);
        buffer.gpus = gpus;
        if gpus != 0 {
            let backing = buffer.backing.clone();
            self.space.mappings.insert(
                address,
                Mapping {
                    backing,
                    offset: 0,
                    size,
                    writable,
                    gpus,
                },
            );
        } else if before != 0 {
            self.space.mappings.remove(&address);
        }
        Ok(())
    }
}
