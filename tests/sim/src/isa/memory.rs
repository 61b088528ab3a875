//! The flat, global, scratch and buffer instructions.

use super::access::Part::{High, Low, Whole};
use super::access::{self, Atomic, Format, Operation, Place, Places};
use super::decode::{Instruction, bits};
use super::number::{Type, ones, sign_extend};
use super::wave::{LANES, Row, Shared, Step, Stop, UNKNOWN_OPCODE, Wave};
use super::{Arch, LDS_APERTURE, SCRATCH_APERTURE};
use std::array::from_fn;

const SWIZZLE_ENABLE: u32 = 1 << 31;
/// The buffer resource for private memory. No other has swizzling, so that marks it.
pub const PRIVATE_RESOURCE: [u32; 4] = [0, SWIZZLE_ENABLE, u32::MAX, 0];

const ZEROS: Row = [0; LANES];

#[derive(Clone, Copy)]
enum Transfer {
    Load(Format),
    Store(Format),
    Atomic(Operation, u32),
}

impl Transfer {
    /// Both encodings use the same opcodes.
    fn of(opcode: u32) -> Step<Self> {
        use Operation::*;
        const INTEGER_ATOMICS: [Operation; 13] = [
            Swap,
            CompareSwap,
            Add,
            Subtract,
            MinSigned,
            MinUnsigned,
            MaxSigned,
            MaxUnsigned,
            And,
            Or,
            Xor,
            Increment,
            Decrement,
        ];
        let d16 = if opcode % 2 == 1 { High } else { Low };
        Ok(match opcode {
            16 => Self::Load(Format::unsigned(1, Whole)), // load_ubyte
            17 => Self::Load(Format::signed(1, Whole)),   // load_sbyte
            18 => Self::Load(Format::unsigned(2, Whole)), // load_ushort
            19 => Self::Load(Format::signed(2, Whole)),   // load_sshort
            20..=23 => Self::Load(Format::dwords(opcode - 19)), // load_dword to load_dwordx4
            24 | 25 => Self::Store(Format::unsigned(1, d16)), // store_byte, store_byte_d16_hi
            26 | 27 => Self::Store(Format::unsigned(2, d16)), // store_short, store_short_d16_hi
            28..=31 => Self::Store(Format::dwords(opcode - 27)), // store_dword to store_dwordx4
            32 | 33 => Self::Load(Format::unsigned(1, d16)), // load_ubyte_d16, load_ubyte_d16_hi
            34 | 35 => Self::Load(Format::signed(1, d16)), // load_sbyte_d16, load_sbyte_d16_hi
            36 | 37 => Self::Load(Format::unsigned(2, d16)), // load_short_d16, load_short_d16_hi
            64..=76 => Self::Atomic(INTEGER_ATOMICS[opcode as usize - 64], 1),
            77 => Self::Atomic(AddFloat, 1),   // atomic_add_f32
            78 => Self::Atomic(AddHalves, 1),  // atomic_pk_add_f16
            79 => Self::Atomic(AddFloat, 2),   // atomic_add_f64
            80 => Self::Atomic(MinFloat, 2),   // atomic_min_f64
            81 => Self::Atomic(MaxFloat, 2),   // atomic_max_f64
            82 => Self::Atomic(AddBfloats, 1), // atomic_pk_add_bf16
            96..=108 => Self::Atomic(INTEGER_ATOMICS[opcode as usize - 96], 2),
            _ => return Err(UNKNOWN_OPCODE),
        })
    }

    fn size(self) -> u32 {
        match self {
            Self::Load(format) | Self::Store(format) => format.size(),
            Self::Atomic(_, dwords) => 4 * dwords,
        }
    }

    fn run(
        self,
        wave: &mut Wave,
        shared: &mut Shared,
        places: &Places,
        [data, target]: [u32; 2],
        returns: bool,
    ) -> Step {
        match self {
            Self::Load(format) => access::load(wave, shared, places, format, target),
            Self::Store(format) => access::store(wave, shared, places, format, data),
            Self::Atomic(operation, dwords) => Atomic {
                operation,
                dwords,
                data,
                extra: data + dwords,
                result: returns.then_some(target),
            }
            .run(wave, shared, places),
        }
    }
}

/// A register for data, which may be an accumulation register.
fn data_register(wave: &Wave, instruction: &Instruction, low: u32) -> u32 {
    instruction.field(low, 8)
        + if instruction.flag(55) {
            wave.first_accumulator
        } else {
            0
        }
}

fn flat_place(address: u64) -> Place {
    match address & !ones(32) {
        LDS_APERTURE => Place::Lds(address as u32),
        SCRATCH_APERTURE => Place::Private(address as u32),
        _ => Place::Global(address),
    }
}

pub fn flat(wave: &mut Wave, instruction: &Instruction, shared: &mut Shared) -> Step {
    const FLAT: u32 = 0;
    const SCRATCH: u32 = 1;
    const GLOBAL: u32 = 2;
    let transfer = Transfer::of(instruction.opcode)?;
    let vector = instruction.field(32, 8);
    let scalar = Some(instruction.field(48, 7)).filter(|&register| register != 0x7f);
    let offset = sign_extend(instruction.field(0, 13).into(), 13);
    let pointers = |offset: i64| -> Step<[u64; LANES]> {
        let low = wave.row(vector)?;
        let high = wave.row(vector + 1)?;
        Ok(from_fn(|lane| {
            (u64::from(low[lane]) | u64::from(high[lane]) << 32).wrapping_add_signed(offset)
        }))
    };
    let places = match (instruction.field(14, 2), scalar) {
        (SCRATCH, _) if shared.arch == Arch::Gfx942 || !instruction.flag(13) => {
            let has_vector = if shared.arch == Arch::Gfx942 {
                instruction.flag(13)
            } else {
                scalar.is_none()
            };
            let base = scalar
                .map_or(0, |register| wave.scalar(register))
                .wrapping_add(offset as u32);
            if has_vector {
                wave.row(vector)?
            } else {
                &ZEROS
            }
            .map(|index| Place::Private(base.wrapping_add(index)))
        }
        _ if instruction.flag(13) => return Err(Stop::Unsupported("load into LDS")),
        (FLAT, _) => pointers(offset & 0xfff)?.map(flat_place),
        (GLOBAL, None) => pointers(offset)?.map(Place::Global),
        (GLOBAL, Some(register)) => {
            let base = wave.pair(register).wrapping_add_signed(offset);
            wave.row(vector)?
                .map(|index| Place::Global(base.wrapping_add(index.into())))
        }
        _ => return Err(Stop::Unsupported("segment")),
    };
    let registers = [40, 56].map(|low| data_register(wave, instruction, low));
    transfer.run(wave, shared, &places, registers, instruction.flag(16))
}

pub fn buffer(wave: &mut Wave, instruction: &Instruction, shared: &mut Shared) -> Step {
    // buffer_wbl2, buffer_invl2, buffer_wbinvl1 and buffer_wbinvl1_vol: there are no caches.
    if matches!(instruction.opcode, 40 | 41 | 62 | 63) {
        return Ok(());
    }
    let transfer = Transfer::of(instruction.opcode)?;
    if instruction.flag(16) || instruction.flag(13) {
        return Err(Stop::Unsupported("indexed buffer, or load into LDS"));
    }
    let resource = 4 * instruction.field(48, 5);
    let [format, length] = [1, 2].map(|word| wave.scalar(resource + word));
    let scalar_offset = wave.uniform(instruction.field(56, 8), Type::U32, 0)?;
    let base = (wave.pair(resource) & ones(48)) + scalar_offset;
    let offsets = if instruction.flag(12) {
        wave.row(instruction.field(32, 8))?
    } else {
        &ZEROS
    };
    let offsets = offsets.map(|offset| offset.wrapping_add(instruction.field(0, 12)));
    let places = if format & SWIZZLE_ENABLE != 0 {
        // The base counts the bytes of a whole wave, and the offsets those of one lane.
        offsets.map(|offset| Place::Private(offset.wrapping_add((base / LANES as u64) as u32)))
    } else if bits(format, 16, 14) == 0 {
        let fits = |offset| {
            u64::from(offset) + scalar_offset + u64::from(transfer.size()) <= length.into()
        };
        offsets.map(|offset| {
            if fits(offset) {
                Place::Global(base + u64::from(offset))
            } else {
                Place::Nowhere
            }
        })
    } else {
        return Err(Stop::Unsupported("buffer with a stride"));
    };
    let data = data_register(wave, instruction, 40);
    transfer.run(wave, shared, &places, [data, data], instruction.flag(14))
}
