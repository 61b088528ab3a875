//! Tells an instruction's encoding, opcode and length, without running it.

use super::{Bus, MemoryFault};
use std::fmt;

/// Operand codes that stand for the instruction's second word.
pub const SDWA: u32 = 249;
pub const DPP: u32 = 250;
pub const LITERAL: u32 = 255;

/// The `count` bits of `word` that start at bit `low`.
pub const fn bits(word: u32, low: u32, count: u32) -> u32 {
    word >> low & ((1 << count) - 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Sop1,
    Sop2,
    Sopc,
    Sopk,
    Sopp,
    Smem,
    Vop1,
    Vop2,
    Vopc,
    Vop3,
    Vop3p,
    Ds,
    Flat,
    Mubuf,
    Mtbuf,
    Mimg,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub encoding: Encoding,
    pub opcode: u32,
    pub first: u32,
    /// More fields, or a literal constant.
    pub second: Option<u32>,
}

impl Instruction {
    pub fn decode<E>(first: u32, fetch_second: impl FnOnce() -> Result<u32, E>) -> Result<Self, E> {
        use Encoding::*;
        let field = |low, count| bits(first, low, count);
        let (encoding, opcode) = match first >> 23 {
            0x000..=0x0f7 => (Vop2, field(25, 6)),
            0x0f8..=0x0fb => (Vopc, field(17, 8)),
            0x0fc..=0x0ff => (Vop1, field(9, 8)),
            0x100..=0x15f => (Sop2, field(23, 7)),
            0x160..=0x17c => (Sopk, field(23, 5)),
            0x17d => (Sop1, field(8, 8)),
            0x17e => (Sopc, field(16, 7)),
            0x17f => (Sopp, field(16, 7)),
            0x180..=0x187 => (Smem, field(18, 8)),
            0x1a0..=0x1a6 => (Vop3, field(16, 10)),
            0x1a7 => (Vop3p, field(16, 7)),
            0x1b0..=0x1b7 => (Ds, field(17, 8)),
            0x1b8..=0x1bf => (Flat, field(18, 7)),
            0x1c0..=0x1c7 => (Mubuf, field(18, 7)),
            0x1d0..=0x1d7 => (Mtbuf, field(15, 4)),
            0x1e0..=0x1e7 => (Mimg, field(18, 7)),
            _ => (Unknown, 0),
        };
        let has_second = match encoding {
            Vop2 if matches!(opcode, 0x17 | 0x18 | 0x24 | 0x25) => true, // v_madmk and v_madak
            Vop1 | Vop2 | Vopc => matches!(field(0, 9), SDWA | DPP | LITERAL),
            Sop2 | Sopc => field(0, 8) == LITERAL || field(8, 8) == LITERAL,
            Sop1 => field(0, 8) == LITERAL,
            Sopk => opcode == 20, // s_setreg_imm32_b32
            Sopp | Unknown => false,
            Smem | Vop3 | Vop3p | Ds | Flat | Mubuf | Mtbuf | Mimg => true,
        };
        Ok(Self {
            encoding,
            opcode,
            first,
            second: has_second.then(fetch_second).transpose()?,
        })
    }

    pub fn size(&self) -> u64 {
        if self.second.is_some() { 8 } else { 4 }
    }

    /// A field, with bits numbered through both words as AMD's manual does.
    pub fn field(&self, low: u32, count: u32) -> u32 {
        if low < 32 {
            bits(self.first, low, count)
        } else {
            bits(self.literal(), low - 32, count)
        }
    }

    pub fn flag(&self, bit: u32) -> bool {
        self.field(bit, 1) == 1
    }

    pub fn literal(&self) -> u32 {
        self.second.unwrap_or(0)
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let encoding = format!("{:?}", self.encoding).to_uppercase();
        write!(
            f,
            "{encoding} opcode {:#x} ({:08x}",
            self.opcode, self.first
        )?;
        if let Some(second) = self.second {
            write!(f, " {second:08x}")?;
        }
        write!(f, ")")
    }
}

const LINE_BYTES: usize = 256;
const LINES: usize = 128;

struct Line {
    number: u64,
    bytes: [u8; LINE_BYTES],
}

/// A direct-mapped instruction cache. It lasts for one dispatch, so it never holds unloaded code.
pub struct CodeCache(Vec<Option<Box<Line>>>);

impl CodeCache {
    pub fn new() -> Self {
        Self((0..LINES).map(|_| None).collect())
    }

    pub fn fetch(&mut self, pc: u64, bus: &mut dyn Bus) -> Result<Instruction, MemoryFault> {
        Instruction::decode(self.word(pc, bus)?, || self.word(pc.wrapping_add(4), bus))
    }

    fn word(&mut self, address: u64, bus: &mut dyn Bus) -> Result<u32, MemoryFault> {
        let number = address / LINE_BYTES as u64;
        let line = match &mut self.0[number as usize % LINES] {
            Some(line) if line.number == number => line,
            slot => {
                let mut line = Box::new(Line {
                    number,
                    bytes: [0; LINE_BYTES],
                });
                bus.fetch(number * LINE_BYTES as u64, &mut line.bytes)?;
                slot.insert(line)
            }
        };
        Ok(u32::from_le_bytes(
            line.bytes.as_chunks().0[address as usize % LINE_BYTES / 4],
        ))
    }
}
