//! A code object's ELF file, and the functions in it.

use std::{collections::BTreeSet, os::unix::fs::FileExt, sync::Arc};

use anyhow::{Context, Result, ensure};
use object::{
    LittleEndian, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind, elf::EM_AMDGPU, read::elf::ElfFile64,
};
use rangemap::RangeSet;

use crate::{
    outside::{Target, code::Place, deadline},
    sampling::rows::Code,
    tracees::PATIENCE,
};

const MAX_BYTES: u64 = 1 << 30;

pub type Elf<'a> = ElfFile64<'a, LittleEndian>;

pub fn read(code: &Code, target: Option<Arc<Target>>) -> Result<Vec<u8>> {
    let (uri, place) = (&code.info.uri, Place::parse(&code.info.uri)?);
    let size: Option<u64> = uri.rsplit_once("&size=").and_then(|(_, size)| size.parse().ok());
    if size == Some(code.image.len() as u64) {
        return Ok(code.image.clone());
    }
    let buffer = |size: u64| {
        ensure!(size <= MAX_BYTES, "it has {size} bytes, which is too many");
        Ok(vec![0; size as usize])
    };
    let read = move || match place {
        Place::File { path, offset } => {
            // A process that was gone too soon most likely had our files.
            let target = target.map_or_else(|| Target::open(std::process::id()).map(Arc::new), Ok)?;
            let file = target.open_file(&path).context("cannot open it")?;
            let mut bytes = buffer(size.unwrap_or(file.metadata()?.len().saturating_sub(offset)))?;
            file.read_exact_at(&mut bytes, offset)?;
            Ok(bytes)
        }
        Place::Memory { address } => {
            let mut bytes = buffer(size.context("its size is unknown")?)?;
            target.context("its process has ended")?.memory()?.read_into(address, &mut bytes)?;
            Ok(bytes)
        }
    };
    deadline::within(4 * PATIENCE, read)?
}

/// The file may have been rebuilt, or the memory reused.
pub fn parse<'a>(bytes: &'a [u8], code: &Code) -> Result<Elf<'a>> {
    let is_what_was_loaded = |elf: &Elf| {
        let end = elf.segments().map(|segment| segment.address().saturating_add(segment.size())).max();
        elf.elf_header().e_machine.get(LittleEndian) == EM_AMDGPU && end == Some(code.info.load_size)
    };
    Elf::parse(bytes).ok().filter(is_what_was_loaded).context("it has changed since it was loaded")
}

/// The address and bytes of each function that has one of `offsets`, and is not `done` yet. They are from then on.
pub fn functions<'a>(elf: &Elf<'a>, offsets: &BTreeSet<u64>, done: &mut RangeSet<u64>) -> Vec<(u64, &'a [u8])> {
    let symbols = || elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Text);
    let starts: BTreeSet<_> = symbols().map(|symbol| symbol.address()).collect();
    let function = |symbol: object::read::elf::ElfSymbol64<'a, '_, LittleEndian>| {
        let (start, section) = (symbol.address(), elf.section_by_index(symbol.section_index()?).ok()?);
        // Kernels that were written in assembly often state no size.
        let next = || starts.range(start.checked_add(1)?..).next().copied();
        let end = if symbol.size() > 0 { start.checked_add(symbol.size()) } else { next() };
        let range = start..end.unwrap_or(u64::MAX).min(section.address().checked_add(section.size())?);
        if range.is_empty() || offsets.range(range.clone()).next().is_none() || done.overlaps(&range) {
            return None;
        }
        let bytes = section.data_range(start, range.end - start).ok()??;
        done.insert(range);
        Some((start, bytes))
    };
    symbols().filter_map(function).collect()
}
