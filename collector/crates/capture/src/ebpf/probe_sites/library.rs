//! The parts of the runtime's ELF file that probe placement needs. Addresses are the file's own.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use gpu_trace_process::elf::{self, UnwindTables};
use iced_x86::{Decoder, DecoderOptions, Instruction};
use object::{
    LittleEndian, Object, ObjectSection, RelocationFlags, elf::R_X86_64_RELATIVE,
    read::elf::ElfFile64,
};

/// The runtime has a few megabytes, and a hundred with its debug information.
const MAX_BYTES: u64 = 512 << 20;

pub fn read(file: &File) -> Result<Vec<u8>> {
    let length = file.metadata()?.len();
    ensure!(
        length <= MAX_BYTES,
        "it has {length} bytes, which is too many"
    );
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// A library is the runtime's parsed ELF file, with its code at hand.
pub struct Library<'a> {
    elf: ElfFile64<'a, LittleEndian>,
    pub code: Range<u64>,
    code_bytes: &'a [u8],
    code_offset: u64,
}

impl<'a> Library<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let elf = ElfFile64::parse(bytes)?;
        let text = elf.section_by_name(".text").context("it has no code")?;
        let (code_offset, _) = text.file_range().context("it has no code")?;
        let start = text.address();
        let code_bytes = text.data()?;
        Ok(Self {
            code: start..start.saturating_add(code_bytes.len() as u64),
            code_bytes,
            code_offset,
            elf,
        })
    }

    pub fn export(&self, name: &str) -> Option<u64> {
        elf::export(&self.elf, name)
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.code
            .contains(&address)
            .then(|| address - self.code.start + self.code_offset)
    }

    /// Decodes from `address` on, up to the first bytes that are no instruction.
    pub fn instructions(&self, address: u64) -> impl Iterator<Item = Instruction> + use<'a> {
        let bytes = self
            .code_bytes
            .get(address.wrapping_sub(self.code.start) as usize..)
            .unwrap_or_default();
        let decoder = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE);
        decoder
            .into_iter()
            .take_while(|instruction| !instruction.is_invalid())
    }

    /// The address after the function at `address`. The library may be stripped, but it cannot do
    /// without its unwind tables.
    pub fn function_end(&self, address: u64) -> Result<u64> {
        let section = |name| {
            self.elf
                .section_by_name(name)
                .context("it has no unwind tables")
        };
        let index = section(".eh_frame_hdr")?;
        let frames = section(".eh_frame")?;
        let tables = UnwindTables::new(
            (frames.address(), frames.data()?),
            (index.address(), index.data()?),
        );
        Ok(tables
            .indexed_entry(address)
            .context("its end is not in the unwind tables")?
            .end_address())
    }

    /// The constants that hold pointers, as they would be if it were loaded at 0: their address, and the words.
    pub fn pointer_constants(&self) -> Option<(u64, Vec<u64>)> {
        let section = self.elf.section_by_name(".data.rel.ro")?;
        let mut words: Vec<_> = section
            .data()
            .ok()?
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect();
        for (address, relocation) in self.elf.dynamic_relocations()? {
            if relocation.flags()
                == (RelocationFlags::Elf {
                    r_type: R_X86_64_RELATIVE,
                })
                && let Some(word) =
                    words.get_mut((address.wrapping_sub(section.address()) / 8) as usize)
            {
                *word = relocation.addend() as u64;
            }
        }
        Some((section.address(), words))
    }

    /// Where its variables are.
    pub fn variables(&self) -> impl Iterator<Item = Range<u64>> {
        let sections = [".data", ".bss"]
            .into_iter()
            .filter_map(|name| self.elf.section_by_name(name));
        sections.map(|section| section.address()..section.address().saturating_add(section.size()))
    }
}
