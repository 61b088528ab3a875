//! Instructions on pairs of values. Most run an ordinary instruction once for each half.

use super::alu::Alu;
use super::operands::{Fill, Operands, Slice, Source, as_float, as_lane};
use super::{V_MOV_B32, compute, table};
use crate::isa::decode::{Encoding, Instruction, bits};
use crate::isa::number::Type::{self, F16, F32, I16, I32, U16, U32};
use crate::isa::number::fma_f32;
use crate::isa::wave::{LANES, Step, Stop, Wave};
use std::array::from_fn;

/// How one half of the result reads its sources, with a bit for each source.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Half {
    reads_high: u32,
    negates: u32,
}

impl Half {
    fn of(self, sources: [Source; 3], index: usize, width: u32) -> Source {
        let [high, negate] = [self.reads_high, self.negates].map(|flags| flags >> index & 1 == 1);
        Source {
            negate,
            ..select(sources[index], width, high)
        }
    }
}

const STRAIGHT: [Half; 2] = [
    Half {
        reads_high: 0,
        negates: 0,
    },
    Half {
        reads_high: 0b111,
        negates: 0,
    },
];

pub fn execute(wave: &mut Wave, operands: &mut Operands, instruction: &Instruction) -> Step {
    let field = |low, count| instruction.field(low, count);
    let halves = match instruction.encoding {
        Encoding::Vop3p => [
            Half {
                reads_high: field(11, 3),
                negates: field(61, 3),
            },
            Half {
                reads_high: field(59, 2) | field(14, 1) << 2,
                negates: field(8, 3),
            },
        ],
        _ => STRAIGHT,
    };
    let (opcode, width) = match operands.opcode {
        0x380 => (0x205, 16),         // v_pk_mad_i16
        0x381 => (0x129, 16),         // v_pk_mul_lo_u16
        0x382 => (0x29e, 16),         // v_pk_add_i16
        0x383 => (0x29f, 16),         // v_pk_sub_i16
        0x384 => (0x12a, 16),         // v_pk_lshlrev_b16
        0x385 => (0x12b, 16),         // v_pk_lshrrev_b16
        0x386 => (0x12c, 16),         // v_pk_ashrrev_i16
        0x387 => (0x130, 16),         // v_pk_max_i16
        0x388 => (0x132, 16),         // v_pk_min_i16
        0x389 => (0x204, 16),         // v_pk_mad_u16
        0x38a => (0x126, 16),         // v_pk_add_u16
        0x38b => (0x127, 16),         // v_pk_sub_u16
        0x38c => (0x12f, 16),         // v_pk_max_u16
        0x38d => (0x131, 16),         // v_pk_min_u16
        0x38e | 0x13c => (0x206, 16), // v_pk_fma_f16, v_pk_fmac_f16
        0x38f => (0x11f, 16),         // v_pk_add_f16
        0x390 => (0x122, 16),         // v_pk_mul_f16
        0x391 => (0x12e, 16),         // v_pk_min_f16
        0x392 => (0x12d, 16),         // v_pk_max_f16
        0x3b0 => (0x1cb, 32),         // v_pk_fma_f32
        0x3b1 => (0x105, 32),         // v_pk_mul_f32
        0x3b2 => (0x101, 32),         // v_pk_add_f32
        0x3b3 => (V_MOV_B32, 32),     // v_pk_mov_b32
        0x3a0..=0x3a2 => return mixed_fma(wave, operands, halves),
        0x3a3 | 0x137 => return dot2(wave, operands, halves, F16, F32), // v_dot2_f32_f16, v_dot2c_f32_f16
        0x3a6 | 0x138 => return dot2(wave, operands, halves, I16, I32), // v_dot2_i32_i16, v_dot2c_i32_i16
        0x3a7 => return dot2(wave, operands, halves, U16, U32),         // v_dot2_u32_u16
        0x3a8..=0x3ab if halves != STRAIGHT => return Err(Stop::Unsupported("modifier")),
        other => return compute(wave, operands, other),
    };
    let sources = operands.sources;
    let mut run = |half: Half, first: usize| {
        for (operand, index) in operands.sources.iter_mut().zip(first..3) {
            *operand = half.of(sources, index, width);
        }
        table::compute(&Alu { wave, operands }, opcode).map(|output| output.lanes)
    };
    let low = run(halves[0], 0)?;
    // The move takes its high half from its second source.
    let high = if opcode == V_MOV_B32 {
        run(halves[0], 1)?
    } else {
        run(halves[1], 0)?
    };
    operands.write(
        wave,
        &from_fn(|lane| low[lane] & 0xffff_ffff | high[lane] << width),
        2 * width,
    )
}

/// One half of a source.
fn select(source: Source, width: u32, high: bool) -> Source {
    const ZERO: u32 = 128;
    const MINUS_ONE: u32 = 193;
    match source.code {
        _ if width == 16 => Source {
            slice: Slice::word(high),
            ..source
        },
        _ if !high => source,
        MINUS_ONE..=208 => Source {
            code: MINUS_ONE,
            ..source
        },
        ZERO..256 => Source {
            code: ZERO,
            ..source
        },
        register => Source {
            code: register + 1,
            ..source
        },
    }
}

/// Adds the product of the low halves and that of the high halves to the third source.
fn dot2(
    wave: &mut Wave,
    operands: &mut Operands,
    halves: [Half; 2],
    factor: Type,
    sum: Type,
) -> Step {
    let sources = operands.sources;
    let mut inputs = [[0; LANES]; 5];
    let [factors @ .., addend] = &mut inputs;
    for (half, pair) in halves.into_iter().zip(factors.chunks_mut(2)) {
        for (index, lanes) in pair.iter_mut().enumerate() {
            operands.sources[index] = half.of(sources, index, 16);
            operands.read(wave, index, factor, lanes)?;
        }
    }
    operands.read(wave, 2, sum, addend)?;
    let output = Alu { wave, operands }.apply(&inputs, sum, |[a, b, c, d, addend]| match sum {
        F32 => as_lane(as_float(a) * as_float(b) + as_float(c) * as_float(d) + as_float(addend)),
        _ => a * b + c * d + addend,
    })?;
    operands.write(wave, &output.lanes, output.width)
}

/// `v_fma_mix_f32`, `v_fma_mixlo_f16` and `v_fma_mixhi_f16`, whose second modifiers mean "is an f16" and "absolute".
fn mixed_fma(wave: &mut Wave, operands: &mut Operands, [first, second]: [Half; 2]) -> Step {
    let mut types = [F32; 3];
    for ((index, source), ty) in (0..).zip(&mut operands.sources).zip(&mut types) {
        source.absolute = bits(second.negates, index, 1) == 1;
        if bits(second.reads_high, index, 1) == 1 {
            *ty = F16;
            source.slice = Slice::word(bits(first.reads_high, index, 1) == 1);
        }
    }
    let result = if operands.opcode == 0x3a0 { F32 } else { F16 };
    if result == F16 {
        operands.target_slice = Slice::word(operands.opcode == 0x3a2);
        operands.fill = Fill::Keep;
    }
    let output = Alu { wave, operands }.mixed(types, result, |inputs| {
        as_lane(fma_f32(inputs.map(as_float)))
    })?;
    operands.write(wave, &output.lanes, output.width)
}
