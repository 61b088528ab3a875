//! Memory as the GPUs see it: buffers, and the addresses at which a process has mapped them.

mod host;
mod store;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::host::HostMemory;
pub use self::store::{Extent, STORE_BYTES, Store};
use crate::gpu::Gpu;
use crate::isa::MemoryFault;

#[derive(Clone)]
pub enum Backing {
    /// Part of a device node, which both the process and the simulator map.
    Shared(Rc<Extent>),
    /// The process's own pages at this address: a "userptr".
    Host(u64),
}

pub struct Mapping {
    pub backing: Backing,
    /// Where in the backing it starts.
    pub offset: u64,
    pub size: u64,
    pub writable: bool,
    /// The GPUs that can reach it, as a set of [`Gpu::bit`].
    pub gpus: u8,
}

/// The GPU page tables of one process.
pub struct AddressSpace {
    pub host: HostMemory,
    pub mappings: BTreeMap<u64, Mapping>,
    /// With XNACK, a GPU reaches all of the process's memory, mapped or not.
    pub xnack: bool,
}

impl AddressSpace {
    pub fn new(host: HostMemory) -> Self {
        Self {
            host,
            mappings: BTreeMap::new(),
            xnack: false,
        }
    }

    pub fn seen_by(&self, gpu: Gpu) -> Memory<'_> {
        Memory {
            space: self,
            gpu,
            recent: Cell::new(None),
        }
    }
}

/// One GPU's access to an address space.
pub struct Memory<'a> {
    space: &'a AddressSpace,
    gpu: Gpu,
    recent: Cell<Option<(u64, &'a Mapping)>>,
}

enum Place<'a> {
    Shared(&'a Extent, u64),
    Host(u64),
}

impl<'a> Memory<'a> {
    /// The start of the mapping that holds `address`.
    pub fn mapping_start(&self, address: u64) -> Option<u64> {
        self.mapping(address).map(|(start, _)| start)
    }

    pub fn is_on_device(&self, address: u64) -> bool {
        let backing = self.mapping(address).map(|(_, mapping)| &mapping.backing);
        matches!(backing, Some(Backing::Shared(extent)) if extent.device.get().is_some())
    }

    fn mapping(&self, address: u64) -> Option<(u64, &'a Mapping)> {
        let holds = |&(start, mapping): &(u64, &Mapping)| {
            address.wrapping_sub(start) < mapping.size && mapping.gpus & self.gpu.bit() != 0
        };
        let found = self.recent.get().filter(holds).or_else(|| {
            self.space
                .mappings
                .range(..=address)
                .next_back()
                .map(|(&start, mapping)| (start, mapping))
                .filter(holds)
        });
        self.recent.set(found);
        found
    }

    /// Where `address` leads, and how many of the `wanted` bytes follow it there.
    fn translate(
        &self,
        address: u64,
        wanted: usize,
        write: bool,
    ) -> Result<(Place<'a>, usize), MemoryFault> {
        match self.mapping(address) {
            Some((start, mapping)) if mapping.writable || !write => {
                let offset = mapping.offset + (address - start);
                let place = match &mapping.backing {
                    Backing::Shared(extent) => Place::Shared(extent, offset),
                    Backing::Host(base) => Place::Host(base.wrapping_add(offset)),
                };
                Ok((
                    place,
                    wanted.min((mapping.size - (address - start)) as usize),
                ))
            }
            None if self.space.xnack => Ok((Place::Host(address), wanted)),
            _ => Err(MemoryFault { address, write }),
        }
    }

    pub fn read_bytes(&self, mut address: u64, mut bytes: &mut [u8]) -> Result<(), MemoryFault> {
        while !bytes.is_empty() {
            let (place, length) = self.translate(address, bytes.len(), false)?;
            let (part, rest) = bytes.split_at_mut(length);
            match place {
                Place::Shared(extent, offset) => extent.read(offset, part),
                Place::Host(at) => self.space.host.read(at, part).map_err(|_| MemoryFault {
                    address,
                    write: false,
                })?,
            }
            address += length as u64;
            bytes = rest;
        }
        Ok(())
    }

    pub fn write_bytes(&self, mut address: u64, mut bytes: &[u8]) -> Result<(), MemoryFault> {
        while !bytes.is_empty() {
            let (place, length) = self.translate(address, bytes.len(), true)?;
            let (part, rest) = bytes.split_at(length);
            match place {
                Place::Shared(extent, offset) => extent.write(offset, part),
                Place::Host(at) => self.space.host.write(at, part).map_err(|_| MemoryFault {
                    address,
                    write: true,
                })?,
            }
            address += length as u64;
            bytes = rest;
        }
        Ok(())
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, MemoryFault> {
        let mut value = T::new_zeroed();
        self.read_bytes(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn write<T: IntoBytes + Immutable>(
        &self,
        address: u64,
        value: T,
    ) -> Result<(), MemoryFault> {
        self.write_bytes(address, value.as_bytes())
    }

    /// Replaces the 4 or 8 bytes at `address` with `change` of them, and returns the old value.
    pub fn update(
        &self,
        address: u64,
        size: usize,
        change: &dyn Fn(u64) -> u64,
    ) -> Result<u64, MemoryFault> {
        if let (Place::Shared(extent, offset), length) = self.translate(address, size, true)?
            && length == size
            && let Some(old) = extent.update(offset, size, change)
        {
            return Ok(old);
        }
        // Linux has no atomic operation on another process's private pages.
        let mut old = 0u64;
        self.read_bytes(address, &mut old.as_mut_bytes()[..size])?;
        let new = change(old);
        if new != old {
            self.write_bytes(address, &new.as_bytes()[..size])?;
        }
        Ok(old)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::gpu::Chip;

    pub const GPU: Gpu = Gpu {
        index: 0,
        chip: Chip::Gfx90a,
        partitions: 1,
        vram_bytes: 1 << 30,
    };

    /// A space in which [`GPU`] has `size` bytes at each of `starts`.
    pub fn space(starts: &[u64], size: u64) -> AddressSpace {
        let store = Store::map(&Store::sparse_file("test").unwrap(), 4096).unwrap();
        let mut space = AddressSpace::new(HostMemory::open(std::process::id()).unwrap());
        for &start in starts {
            let backing = Backing::Shared(store.allocate(size).unwrap());
            space.mappings.insert(
                start,
                Mapping {
                    backing,
                    offset: 0,
                    size,
                    writable: true,
                    gpus: GPU.bit(),
                },
            );
        }
        space
    }

    #[test]
    fn access_spans_neighbours_and_faults_at_the_first_gap() {
        let space = space(&[0x2000, 0x1000], 0x1000);
        let memory = space.seen_by(GPU);
        memory.write(0x1ffc, 0x1111_1111_2222_2222u64).unwrap();
        assert_eq!(memory.read::<u32>(0x2000), Ok(0x1111_1111));
        assert_eq!(
            memory.read::<u64>(0x2ffc),
            Err(MemoryFault {
                address: 0x3000,
                write: false
            })
        );
        assert_eq!(
            memory.write(0xfff, 0u8),
            Err(MemoryFault {
                address: 0xfff,
                write: true
            })
        );
    }

    #[test]
    fn other_gpus_and_writes_to_read_only_memory_fault() {
        let mut space = space(&[0x1000], 0x1000);
        space.mappings.get_mut(&0x1000).unwrap().writable = false;
        assert!(space.seen_by(GPU).read::<u8>(0x1000).is_ok());
        assert!(space.seen_by(GPU).write(0x1000, 1u8).is_err());
        assert!(
            space
                .seen_by(Gpu { index: 1, ..GPU })
                .read::<u8>(0x1000)
                .is_err()
        );
    }

    #[test]
    fn update_leaves_neighbours_alone() {
        let space = space(&[0x1000], 0x1000);
        let memory = space.seen_by(GPU);
        memory.write(0x1000, [u32::MAX, 7]).unwrap();
        assert_eq!(
            memory.update(0x1000, 4, &|old| old + 1),
            Ok(u32::MAX.into())
        );
        assert_eq!(memory.read(0x1000), Ok([0u32, 7]));
    }
}
