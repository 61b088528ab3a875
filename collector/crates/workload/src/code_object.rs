//! Wraps the kernel in the least that a runtime loads: a code object of version 4, without metadata.
//!
//! Every part has a fixed place, and its address is its offset in the file.

use gpu_trace_common::{gfx::Architecture, isa::NO_OPERATION};
use object::{
    LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice,
    elf::{self, FileHeader64, Ident, ProgramHeader64, SectionHeader64, Sym64},
};
use zerocopy::IntoBytes;

use crate::kernel;

const SEGMENTS: u64 = 0x40;
const SYMBOLS: u64 = 0x100;
const HASH: u64 = SYMBOLS + 3 * size_of::<Sym64<LE>>() as u64;
const STRINGS: u64 = 0x180;
const DYNAMIC: u64 = 0x200;
const DESCRIPTOR: u64 = 0x280;
const CODE: u64 = 0x300;
/// The GPU fetches instructions ahead, so padding follows the code up to here.
const LOADED_END: u64 = 0x1000;
/// The sections that only the file has: a copy of the symbols and their names, and then the table of all sections.
const FILE_SYMBOLS: u64 = LOADED_END;
const FILE_STRINGS: u64 = 0x1080;
const SECTIONS: u64 = 0x1100;

/// The names of the symbols and of the sections.
const NAMES: &str =
    "\0add_one\0add_one.kd\0.dynsym\0.hash\0.dynstr\0.dynamic\0.rodata\0.text\0.symtab\0.strtab\0";

// Positions in the table of sections.
const DYNSYM: u16 = 1;
const DYNSTR: u16 = 3;
const RODATA: u16 = 5;
const TEXT: u16 = 6;
const STRTAB: u16 = 8;

/// The code object for a GPU such as `gfx942`, if it is one that is known by name.
pub fn build(target: &str) -> Option<Vec<u8>> {
    let architecture = Architecture::of(target);
    let flags = architecture.elf_flags?;
    let set = architecture.instruction_set?;

    let descriptor = kernel::descriptor(set, (CODE - DESCRIPTOR) as i64);
    let mut code = kernel::code(set).to_vec();
    let symbols = [
        Sym64::default(),
        symbol(
            kernel::NAME,
            elf::STT_FUNC,
            TEXT,
            CODE,
            size_of_val(&code[..]),
        ),
        symbol(
            "add_one.kd",
            elf::STT_OBJECT,
            RODATA,
            DESCRIPTOR,
            size_of_val(&descriptor),
        ),
    ];
    code.resize(
        (LOADED_END - CODE) as usize / size_of::<u32>(),
        NO_OPERATION,
    );
    let symbols = bytes_of_slice(&symbols);
    // One bucket, whose chain runs from the last symbol to the first.
    let hash: [u32; 6] = [1, 3, 2, 0, 0, 1];
    let dynamic = [
        [elf::DT_SYMTAB as u64, SYMBOLS],
        [elf::DT_SYMENT as u64, size_of::<Sym64<LE>>() as u64],
        [elf::DT_HASH as u64, HASH],
        [elf::DT_STRTAB as u64, STRINGS],
        [elf::DT_STRSZ as u64, NAMES.len() as u64],
        [elf::DT_NULL as u64, 0],
    ];
    let parts = [
        (".dynsym", elf::SHT_DYNSYM, SYMBOLS, symbols),
        (".hash", elf::SHT_HASH, HASH, hash.as_bytes()),
        (".dynstr", elf::SHT_STRTAB, STRINGS, NAMES.as_bytes()),
        (".dynamic", elf::SHT_DYNAMIC, DYNAMIC, dynamic.as_bytes()),
        (
            ".rodata",
            elf::SHT_PROGBITS,
            DESCRIPTOR,
            descriptor.as_bytes(),
        ),
        (".text", elf::SHT_PROGBITS, CODE, code.as_bytes()),
        (".symtab", elf::SHT_SYMTAB, FILE_SYMBOLS, symbols),
        (".strtab", elf::SHT_STRTAB, FILE_STRINGS, NAMES.as_bytes()),
    ];
    let segments = [
        segment(elf::PT_LOAD, elf::PF_R, 0, CODE),
        segment(elf::PT_LOAD, elf::PF_R | elf::PF_X, CODE, LOADED_END - CODE),
        segment(
            elf::PT_DYNAMIC,
            elf::PF_R,
            DYNAMIC,
            size_of_val(&dynamic) as u64,
        ),
    ];

    let mut file = bytes_of(&header(flags, segments.len(), 1 + parts.len())).to_vec();
    let mut append = |offset: u64, bytes: &[u8]| {
        assert!(file.len() <= offset as usize, "the parts overlap");
        file.resize(offset as usize, 0);
        file.extend(bytes);
    };
    append(SEGMENTS, bytes_of_slice(&segments));
    let mut sections = vec![0; size_of::<SectionHeader64<LE>>()];
    for (name, kind, offset, bytes) in parts {
        append(offset, bytes);
        sections.extend(bytes_of(&section(name, kind, offset, bytes.len())));
    }
    append(SECTIONS, &sections);
    Some(file)
}

fn header(flags: u32, segments: usize, sections: usize) -> FileHeader64<LE> {
    const OS_ABI_HSA: u8 = 64;
    const CODE_OBJECT_VERSION_4: u8 = 2;
    let half = |value: usize| U16::new(LE, value as u16);
    FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: OS_ABI_HSA,
            abi_version: CODE_OBJECT_VERSION_4,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_DYN),
        e_machine: U16::new(LE, elf::EM_AMDGPU),
        e_version: U32::new(LE, elf::EV_CURRENT.into()),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, SEGMENTS),
        e_shoff: U64::new(LE, SECTIONS),
        e_flags: U32::new(LE, flags),
        e_ehsize: half(size_of::<FileHeader64<LE>>()),
        e_phentsize: half(size_of::<ProgramHeader64<LE>>()),
        e_phnum: half(segments),
        e_shentsize: half(size_of::<SectionHeader64<LE>>()),
        e_shnum: half(sections),
        e_shstrndx: U16::new(LE, STRTAB),
    }
}

fn segment(kind: u32, flags: u32, offset: u64, bytes: u64) -> ProgramHeader64<LE> {
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, offset),
        p_vaddr: U64::new(LE, offset),
        p_paddr: U64::new(LE, offset),
        p_filesz: U64::new(LE, bytes),
        p_memsz: U64::new(LE, bytes),
        p_align: U64::new(LE, 0x100),
    }
}

fn section(name: &str, kind: u32, offset: u64, bytes: usize) -> SectionHeader64<LE> {
    let (flags, address) = match offset {
        CODE => (elf::SHF_ALLOC | elf::SHF_EXECINSTR, offset),
        ..LOADED_END => (elf::SHF_ALLOC, offset),
        _ => (0, 0),
    };
    // A table of symbols also says where its first global one is.
    let (link, info, entry_bytes) = match kind {
        elf::SHT_DYNSYM => (DYNSTR, 1, size_of::<Sym64<LE>>()),
        elf::SHT_SYMTAB => (STRTAB, 1, size_of::<Sym64<LE>>()),
        elf::SHT_HASH => (DYNSYM, 0, size_of::<u32>()),
        elf::SHT_DYNAMIC => (DYNSTR, 0, size_of::<[u64; 2]>()),
        _ => (0, 0, 0),
    };
    SectionHeader64 {
        sh_name: position_of(name),
        sh_type: U32::new(LE, kind),
        sh_flags: U64::new(LE, flags.into()),
        sh_addr: U64::new(LE, address),
        sh_offset: U64::new(LE, offset),
        sh_size: U64::new(LE, bytes as u64),
        sh_link: U32::new(LE, link.into()),
        sh_info: U32::new(LE, info),
        sh_addralign: U64::new(LE, 8),
        sh_entsize: U64::new(LE, entry_bytes as u64),
    }
}

fn symbol(name: &str, kind: u8, section: u16, address: u64, bytes: usize) -> Sym64<LE> {
    Sym64 {
        st_name: position_of(name),
        st_info: elf::STB_GLOBAL << 4 | kind,
        st_other: elf::STV_PROTECTED,
        st_shndx: U16::new(LE, section),
        st_value: U64::new(LE, address),
        st_size: U64::new(LE, bytes as u64),
    }
}

fn position_of(name: &str) -> U32<LE> {
    let before = NAMES.find(&format!("\0{name}\0"));
    U32::new(LE, before.expect("every name is listed") as u32 + 1)
}
