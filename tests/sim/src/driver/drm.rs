//! The ioctls of the render nodes (`drm.h`, `amdgpu_drm.h`): what libdrm asks at start-up, and what the runtime's
//! virtual-memory API maps buffers with. libdrm takes all the nodes for one device, so no call depends on the GPU.

use std::collections::BTreeMap;
use std::rc::Rc;

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::Machine;
use super::abi::{fill, with};
use super::process::Process;
use crate::gpu::TICK_NS;
use crate::layout::layouts;
use crate::memory::{Backing, Extent, Mapping};

const VERSION: u8 = 0x00;
const GET_CLIENT: u8 = 0x05;
const GEM_CLOSE: u8 = 0x09;
const PRIME_FD_TO_HANDLE: u8 = 0x2e;
const GEM_MMAP: u8 = 0x41;
const INFO: u8 = 0x45;
const GEM_METADATA: u8 = 0x46;
const GEM_VA: u8 = 0x48;
const GEM_OP: u8 = 0x50;

const INFO_ACCEL_WORKING: u32 = 0x00;
const INFO_DEVICE: u32 = 0x16;
const FAMILY_AI: u32 = 141;
const METADATA_SET: u32 = 1;
const OP_DESCRIBE: u32 = 0;
const DOMAIN_GTT: u64 = 2;
const DOMAIN_VRAM: u64 = 4;
const VA_MAP: u32 = 1;
const VA_UNMAP: u32 = 2;
const PAGE_WRITABLE: u32 = 1 << 2;

layouts! {
    /// Each string is its length and its address.
    Version[64] { numbers: [u32; 4], strings: [[u64; 2]; 3] }
    Client[8] { index: u32, authenticated: u32 }
    Info[16] { answer: u64, size: u32, query: u32 }
    DeviceInfo[168] {
        device: u32, revisions: [u32; 3], family: u32, unused0: [u32; 2], counter_khz: u32, unused1: [u64; 14],
        addresses: [u64; 2], address_alignment: u32, unused2: u32,
    }
    PrimeHandle[12] { handle: u32, flags: u32, fd: u32 }
    /// The bytes follow.
    GemMetadata[28] { handle: u32, operation: u32, unused: [u32; 4], bytes: u32 }
    GemOp[16] { handle: u32, operation: u32, answer: u64 }
    GemVa[40] { handle: u32, padding: u32, operation: u32, flags: u32, address: u64, offset: u64, size: u64 }
}

/// The buffers that a process has imported.
#[derive(Default)]
pub struct Gem {
    handles: BTreeMap<u32, Rc<Extent>>,
    /// How often each address is mapped: once for every GPU.
    map_counts: BTreeMap<u64, u32>,
}

impl Gem {
    fn get(&self, handle: u32) -> Result<&Rc<Extent>, Errno> {
        self.handles.get(&handle).ok_or(Errno::ENOENT)
    }

    /// A buffer keeps its handle when it is imported again.
    fn import(&mut self, extent: Rc<Extent>) -> u32 {
        let known = self
            .handles
            .iter()
            .find(|(_, other)| Rc::ptr_eq(other, &extent))
            .map(|(&handle, _)| handle);
        let handle = known.unwrap_or_else(|| {
            self.handles
                .last_key_value()
                .map_or(1, |(last, _)| last + 1)
        });
        self.handles.insert(handle, extent);
        handle
    }
}

pub fn ioctl(
    process: &mut Process,
    machine: &Machine,
    number: u8,
    argument: &mut [u8],
) -> Result<(), Errno> {
    match number {
        VERSION => with(argument, |args| version(process, args)),
        GET_CLIENT => fill(argument, |args: &mut Client| args.authenticated = 1),
        INFO => with(argument, |args| info(process, machine, args)),
        PRIME_FD_TO_HANDLE => with(argument, |args: &mut PrimeHandle| {
            machine
                .exports
                .find(process.pid, args.fd)
                .map(|extent| args.handle = process.gem.import(extent))
        }),
        GEM_MMAP => with(argument, |word: &mut u64| {
            process
                .gem
                .get(*word as u32)
                .map(|extent| *word = extent.file_offset())
        }),
        GEM_VA => with(argument, |args| change_mapping(process, args)),
        GEM_METADATA => metadata(process, argument),
        GEM_OP => with(argument, |args| describe(process, args)),
        GEM_CLOSE => with(argument, |handle| {
            process
                .gem
                .handles
                .remove(handle)
                .map(drop)
                .ok_or(Errno::EINVAL)
        }),
        _ => Err(Errno::EINVAL),
    }
}

fn version(process: &Process, args: &mut Version) -> Result<(), Errno> {
    args.numbers = [3, 57, 0, 0];
    for ([length, address], text) in args.strings.iter_mut().zip(["amdgpu", "0", "AMD GPU"]) {
        if *address != 0 {
            process.copy_out(
                *address,
                &text.as_bytes()[..text.len().min(*length as usize)],
            )?;
        }
        *length = text.len() as u64;
    }
    Ok(())
}

/// Zeros do for all that is not named here.
fn info(process: &Process, machine: &Machine, args: &Info) -> Result<(), Errno> {
    let mut answer = match args.query {
        INFO_ACCEL_WORKING => 1u32.as_bytes().to_vec(),
        INFO_DEVICE => DeviceInfo {
            device: machine.gpus[0].model().pci_device,
            family: FAMILY_AI,
            counter_khz: (1_000_000 / TICK_NS) as u32,
            addresses: [0x20_0000, 1 << 47],
            address_alignment: 4096,
            ..Default::default()
        }
        .as_bytes()
        .to_vec(),
        _ => Vec::new(),
    };
    answer.resize(args.size.min(4096) as usize, 0);
    process.copy_out(args.answer, &answer)
}

/// ROCr 7 notes a number on a buffer that it shares, and the importer checks it.
fn metadata(process: &Process, argument: &mut [u8]) -> Result<(), Errno> {
    let (head, data) = argument
        .split_at_mut_checked(size_of::<GemMetadata>())
        .ok_or(Errno::EINVAL)?;
    with(head, |args: &mut GemMetadata| {
        let mut metadata = process.gem.get(args.handle)?.metadata.borrow_mut();
        if args.operation == METADATA_SET {
            *metadata = data
                .get(..args.bytes as usize)
                .ok_or(Errno::EINVAL)?
                .to_vec();
        }
        data.get_mut(..metadata.len())
            .ok_or(Errno::EINVAL)?
            .copy_from_slice(&metadata);
        args.bytes = metadata.len() as u32;
        Ok(())
    })
}

/// Gives a buffer's size, alignment, domain and flags.
fn describe(process: &Process, args: &GemOp) -> Result<(), Errno> {
    let extent = process.gem.get(args.handle)?;
    let domain = if extent.device.get().is_some() {
        DOMAIN_VRAM
    } else {
        DOMAIN_GTT
    };
    match args.operation {
        OP_DESCRIBE => process.copy_out(args.answer, &[extent.size(), 4096, domain, 0]),
        _ => Err(Errno::EINVAL),
    }
}

fn change_mapping(process: &mut Process, args: &GemVa) -> Result<(), Errno> {
    let GemVa {
        address,
        offset,
        size,
        ..
    } = *args;
    let extent = Rc::clone(process.gem.get(args.handle)?);
    match args.operation {
        VA_MAP
            if offset.saturating_add(size) <= extent.size()
                && address.checked_add(size).is_some() =>
        {
            let backing = Backing::Shared(extent);
            let writable = args.flags & PAGE_WRITABLE != 0;
            process.space.mappings.insert(
                address,
                Mapping {
                    backing,
                    offset,
                    size,
                    writable,
                    gpus: u8::MAX,
                },
            );
            *process.gem.map_counts.entry(address).or_default() += 1;
        }
        VA_UNMAP => match process
            .gem
            .map_counts
            .remove(&address)
            .ok_or(Errno::ENOENT)?
        {
            1 => drop(process.space.mappings.remove(&address)),
            count => drop(process.gem.map_counts.insert(address, count - 1)),
        },
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}
