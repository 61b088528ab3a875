//! A code object's ELF file, and the functions in it.

use std::{collections::BTreeSet, os::unix::fs::FileExt, sync::Arc};

use anyhow::{Context, Result, ensure};
use gpu_trace_common::hsa::KernelDescriptor;
use gpu_trace_model::{
    samples::Code,
    symbols::{Layout, Symbols},
};
use gpu_trace_process::outside::{ProcessHandle, code::CodeSource, deadline};
use object::{
    LittleEndian, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind,
    elf::{EM_AMDGPU, FileHeader64, PF_X},
    read::elf::{ElfFile64, FileHeader},
};
use rangemap::RangeSet;

use crate::tracees::READ_TIMEOUT;

const MAX_BYTES: u64 = 1 << 30;
/// At most this many bytes of one code object's functions are listed at a time.
const MAX_LISTED_BYTES: usize = 16 << 20;
/// The CPU reads device memory slowly.
const MAX_LOADED_BYTES: u64 = 4 << 20;
/// This much of an image's start has room for the program headers.
const HEAD_BYTES: u64 = 1024;

/// This is the parsed ELF file of a code object.
pub type Elf<'a> = ElfFile64<'a, LittleEndian>;

pub fn read(code: &Code, target: Option<Arc<ProcessHandle>>) -> Result<Vec<u8>> {
    let uri = &code.info.uri;
    let place = CodeSource::parse(&code.info.uri)?;
    let size: Option<u64> = uri
        .rsplit_once("&size=")
        .and_then(|(_, size)| size.parse().ok());
    if size == Some(code.image.len() as u64) {
        return Ok(code.image.clone());
    }
    let buffer = |size: u64| {
        ensure!(size <= MAX_BYTES, "it has {size} bytes, which is too many");
        Ok(vec![0; size as usize])
    };
    let target = target.context("its process has ended")?;
    let read = move || match place {
        CodeSource::File { path, offset } => {
            let file = target.open_file(&path).context("cannot open it")?;
            let mut bytes = buffer(size.unwrap_or(file.metadata()?.len().saturating_sub(offset)))?;
            file.read_exact_at(&mut bytes, offset)?;
            Ok(bytes)
        }
        CodeSource::Memory { address } => {
            let mut bytes = buffer(size.context("its size is unknown")?)?;
            target.memory()?.read_into(address, &mut bytes)?;
            Ok(bytes)
        }
    };
    deadline::within(4 * READ_TIMEOUT, read)?
}

/// Checks that the bytes are still those of `code`, as the file may have been rebuilt, or the
/// memory reused.
pub fn parse<'a>(bytes: &'a [u8], code: &Code) -> Result<Elf<'a>> {
    let is_what_was_loaded = |elf: &Elf| {
        let end = elf
            .segments()
            .map(|segment| segment.address().saturating_add(segment.size()))
            .max();
        elf.elf_header().e_machine.get(LittleEndian) == EM_AMDGPU
            && end == Some(code.info.load_size)
    };
    Elf::parse(bytes)
        .ok()
        .filter(is_what_was_loaded)
        .context("it has changed since it was loaded")
}

/// The address and bytes of each function that has one of `offsets`, and is not in `done` yet. Each
/// is added to `done`.
pub fn functions<'a>(
    elf: &Elf<'a>,
    offsets: &BTreeSet<u64>,
    done: &mut RangeSet<u64>,
) -> Vec<(u64, Vec<u8>)> {
    let symbols = || {
        elf.symbols()
            .chain(elf.dynamic_symbols())
            .filter(|symbol| symbol.kind() == SymbolKind::Text)
    };
    let starts: BTreeSet<_> = symbols().map(|symbol| symbol.address()).collect();
    let mut room = MAX_LISTED_BYTES;
    let function = |symbol: object::read::elf::ElfSymbol64<'a, '_, LittleEndian>| {
        let start = symbol.address();
        let section = elf.section_by_index(symbol.section_index()?).ok()?;
        // Kernels that were written in assembly often state no size.
        let next = || starts.range(start.checked_add(1)?..).next().copied();
        let end = if symbol.size() > 0 {
            start.checked_add(symbol.size())
        } else {
            next()
        };
        let range = start
            ..end
                .unwrap_or(u64::MAX)
                .min(section.address().checked_add(section.size())?);
        if range.is_empty()
            || offsets.range(range.clone()).next().is_none()
            || done.overlaps(&range)
        {
            return None;
        }
        let bytes = section.data_range(start, range.end - start).ok()??;
        room = room.checked_sub(bytes.len())?;
        done.insert(range);
        Some((start, bytes.to_vec()))
    };
    symbols().filter_map(function).collect()
}

/// Like [`functions`], from the copy that the GPU runs. That has no DWARF, and says only where kernels begin.
pub fn loaded_functions(
    code: &Code,
    target: Option<Arc<ProcessHandle>>,
    offsets: BTreeSet<u64>,
    done: &mut RangeSet<u64>,
) -> Result<Vec<(u64, Vec<u8>)>> {
    let delta = code.info.load_delta;
    let target = target.context("its process has ended")?;
    let read = move || {
        let memory = target.memory()?;
        let symbols = Symbols::read(Layout::Loaded, |at, bytes| {
            memory.read_into(delta.wrapping_add(at), bytes)
        })?;
        let head = memory.bytes(delta, HEAD_BYTES)?;
        let segments =
            FileHeader64::<LittleEndian>::parse(&*head)?.program_headers(LittleEndian, &*head)?;
        let text = segments
            .iter()
            .find(|it| it.p_flags.get(LittleEndian) & PF_X != 0)
            .context("it has no code")?;
        let first = text.p_vaddr.get(LittleEndian);
        let size = text.p_memsz.get(LittleEndian);
        let entry = |&at: &u64| {
            let descriptor: KernelDescriptor = memory.get(delta.wrapping_add(at)).ok()?;
            Some(at.wrapping_add_signed(descriptor.entry_offset))
        };
        let bounds = symbols
            .kernels
            .keys()
            .filter_map(entry)
            .filter(|entry| entry.wrapping_sub(first) < size);
        let bounds = Vec::from_iter(
            bounds
                .chain([first, first.saturating_add(size)])
                .collect::<BTreeSet<_>>(),
        );
        let mut room = MAX_LOADED_BYTES;
        let sampled = bounds
            .array_windows()
            .filter(|&&[start, end]| offsets.range(start..end).next().is_some());
        let function = |&[start, end]: &[u64; 2]| {
            room = room
                .checked_sub(end - start)
                .context("its kernels are too large")?;
            anyhow::Ok((start, memory.bytes(delta.wrapping_add(start), end - start)?))
        };
        sampled.map(function).collect::<Result<Vec<_>>>()
    };
    let functions = deadline::within(READ_TIMEOUT, read)??;
    done.extend(
        functions
            .iter()
            .map(|(start, bytes)| *start..start + bytes.len() as u64),
    );
    Ok(functions)
}
