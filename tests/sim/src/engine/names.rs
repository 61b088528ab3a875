//! Kernel names, from the dynamic symbols of the code object as it lies in GPU memory.

use std::collections::HashMap;

use crate::layout::layouts;
use crate::memory::Memory;

const PAGE: usize = 4096;
const PT_DYNAMIC: u32 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;

layouts! {
    ElfHeader[64] { magic: [u8; 4], unused0: [u32; 7], segments_offset: u64, unused1: [u16; 8], segments: u16, unused2: [u16; 3] }
    Segment[56] { kind: u32, flags: u32, offset: u64, address: u64, unused: [u64; 2], size: u64, alignment: u64 }
    Symbol[24] { name: u32, unused: u32, value: u64, size: u64 }
}

/// The names of one process's kernel descriptors.
#[derive(Default)]
pub struct KernelNames(HashMap<u64, Option<String>>);

impl KernelNames {
    pub fn get(&mut self, memory: &Memory, descriptor: u64) -> Option<String> {
        self.0
            .entry(descriptor)
            .or_insert_with(|| find(memory, descriptor))
            .clone()
    }

    /// New code may lie at an old address.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

/// An image starts on a page, somewhere between the start of its allocation and the descriptor.
fn find(memory: &Memory, descriptor: u64) -> Option<String> {
    let pages = (memory.mapping_start(descriptor)?..=descriptor / PAGE as u64 * PAGE as u64)
        .rev()
        .step_by(PAGE);
    pages
        .into_iter()
        .find_map(|base| name_in_image(memory, base, descriptor - base))
}

fn name_in_image(memory: &Memory, base: u64, value: u64) -> Option<String> {
    let at = |offset: u64, index: u64, size: usize| {
        base.wrapping_add(offset).wrapping_add(index * size as u64)
    };
    let header = memory
        .read::<ElfHeader>(base)
        .ok()
        .filter(|header| header.magic == *b"\x7fELF")?;
    let dynamic = (0..header.segments.into())
        .map_while(|index| {
            memory
                .read::<Segment>(at(header.segments_offset, index, size_of::<Segment>()))
                .ok()
        })
        .find(|segment| segment.kind == PT_DYNAMIC)?;
    let table = |wanted| {
        let entries = (0..dynamic.size / 16)
            .map_while(|index| memory.read(at(dynamic.address, index, 16)).ok());
        entries
            .into_iter()
            .find_map(|[tag, offset]: [u64; 2]| (tag == wanted).then_some(offset))
    };
    let symbols = table(DT_SYMTAB)?;
    let strings = table(DT_STRTAB)?;
    let [_buckets, count]: [u32; 2] = memory.read(at(table(DT_HASH)?, 0, 0)).ok()?;
    (0..count.into())
        .map_while(|index| {
            memory
                .read::<Symbol>(at(symbols, index, size_of::<Symbol>()))
                .ok()
        })
        .filter(|symbol| symbol.value == value)
        .find_map(|symbol| {
            let bytes = (symbol.name.into()..)
                .map_while(|index| memory.read::<u8>(at(strings, index, 1)).ok());
            let name = String::from_utf8(bytes.take_while(|&byte| byte != 0).collect()).ok()?;
            name.strip_suffix(".kd").map(String::from)
        })
}
