//! `llvm-objdump` as the disassembler.

use std::{path::Path, process::Command};

use object::elf::{ELFMAG, EM_AMDGPU, ET_REL, SHF_ALLOC, SHF_EXECINSTR, SHT_PROGBITS, SHT_STRTAB};

use super::tools::Texts;

pub fn command(program: &Path, target: &str) -> Command {
    let mut command = Command::new(program);
    command.args([
        "--disassemble",
        "--disassemble-zeroes",
        "--triple=amdgcn-amd-amdhsa",
        &format!("--mcpu={target}"),
        "-",
    ]);
    command
}

/// The least ELF file that has `code` as its text. The target's own would be far larger, and may name a GPU that this
/// LLVM does not know.
pub fn wrap(code: &[u8]) -> Vec<u8> {
    const NAMES: &[u8; 8] = b"\0.text\0\0";
    const HEADER: u64 = 64;
    const NAMES_AT: u64 = 4 * HEADER;
    const AMD_HSA: u8 = 64;
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let section =
        |name, kind, flags: u32, at, size| [pair(name, kind), flags.into(), 0, at, size, 0, 1, 0];
    // 64 bits, little-endian, of code object version 4; then where the three section headers are.
    let identity =
        u64::from_le_bytes([ELFMAG[0], ELFMAG[1], ELFMAG[2], ELFMAG[3], 2, 1, 1, AMD_HSA]);
    let kind = pair(u32::from(ET_REL) | u32::from(EM_AMDGPU) << 16, 1);
    let headers = [
        [
            identity,
            2,
            kind,
            0,
            0,
            HEADER,
            HEADER << 32,
            HEADER << 16 | 3 << 32 | 2 << 48,
        ],
        [0; 8],
        section(
            1,
            SHT_PROGBITS,
            SHF_ALLOC | SHF_EXECINSTR,
            NAMES_AT + NAMES.len() as u64,
            code.len() as u64,
        ),
        section(0, SHT_STRTAB, 0, NAMES_AT, NAMES.len() as u64),
    ];
    headers
        .into_iter()
        .flatten()
        .flat_map(u64::to_le_bytes)
        .chain(*NAMES)
        .chain(code.iter().copied())
        .collect()
}

/// Lines such as `s_endpgm // 000000000010: BF810000`.
pub fn parse(output: &str) -> Texts {
    let instruction = |line: &str| {
        let (text, comment) = line.split_once("// ")?;
        Some((
            usize::from_str_radix(comment.split_once(':')?.0, 16).ok()?,
            text.trim().to_owned(),
        ))
    };
    output.lines().filter_map(instruction).collect()
}
