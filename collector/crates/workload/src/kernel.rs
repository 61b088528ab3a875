//! The one kernel, as `llvm-mc` assembles `add_one.s`. It is kept as numbers, so that no build needs an assembler.

use gpu_trace_common::{hsa::KernelDescriptor, isa::InstructionSet};
use zerocopy::FromZeros;

pub const NAME: &str = "add_one";
pub const SOURCE: &str = include_str!("add_one.s");

/// The machine code, with an instruction on each line.
#[rustfmt::skip]
pub fn code(set: InstructionSet) -> &'static [u32] {
    match set {
        InstructionSet::Gfx9 => &[
            0xc006_0100, 0x0000_0000,
            0x7e00_0280,
            0x7e02_0281,
            0xbf8c_c07f,
            0xdd08_8000, 0x0004_0100,
            0xbf81_0000,
        ],
        InstructionSet::Gfx10 => &[
            0xf404_0100, 0xfa00_0000,
            0x7e00_0280,
            0x7e02_0281,
            0xbf8c_c07f,
            0xdcc8_8000, 0x0004_0100,
            0xbf81_0000,
        ],
        InstructionSet::Gfx11 => &[
            0xf404_0100, 0xf800_0000,
            0x7e00_0280,
            0x7e02_0281,
            0xbf89_fc07,
            0xdcd6_0000, 0x0004_0100,
            0xbfb0_0000,
        ],
        InstructionSet::Gfx12 => &[
            0xf400_2100, 0xf800_0000,
            0x7e00_0280,
            0x7e02_0281,
            0xbfc7_0000,
            0xee0d_4004, 0x0088_0000, 0x0000_0000,
            0xbfb0_0000,
        ],
    }
}

/// The descriptor, for code that starts `entry_offset` bytes after it.
pub fn descriptor(set: InstructionSet, entry_offset: i64) -> KernelDescriptor {
    let [rsrc1, rsrc2, properties] = match set {
        InstructionSet::Gfx9 => [0x00ac_0040, 0x84, 0x008],
        InstructionSet::Gfx10 => [0x60ac_0000, 0x84, 0x408],
        InstructionSet::Gfx11 => [0x60ac_0000, 0x9e, 0x408],
        InstructionSet::Gfx12 => [0x600c_0000, 0x84, 0x408],
    };
    KernelDescriptor {
        kernarg_bytes: size_of::<u64>() as u32,
        entry_offset,
        rsrc1,
        rsrc2,
        properties: properties as u16,
        ..KernelDescriptor::new_zeroed()
    }
}
