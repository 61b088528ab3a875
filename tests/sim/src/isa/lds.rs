//! The DS instructions: local data share, permutes between lanes, and the grid barrier.

use super::access::Part::{High, Low, Whole};
use super::access::{self, Atomic, Format, Operation, Place};
use super::decode::{Instruction, bits};
use super::wave::{LANES, Shared, Step, Stop, UNKNOWN_OPCODE, Wave, lanes_of};

pub fn execute(wave: &mut Wave, instruction: &Instruction, shared: &mut Shared) -> Step {
    if instruction.flag(16) {
        return global_wave_sync(wave, instruction, shared.grid_barrier);
    }
    let opcode = instruction.opcode;
    let offset = instruction.field(0, 16);
    let bank = if instruction.flag(25) {
        wave.first_accumulator
    } else {
        0
    };
    let [data, data2, target] = [40, 48, 56].map(|low| bank + instruction.field(low, 8));
    let addresses = *wave.row(instruction.field(32, 8))?;
    let places = |offset: u32| addresses.map(|address| Place::Lds(address.wrapping_add(offset)));
    let named_lane = |lane: usize| addresses[lane].wrapping_add(offset) as usize / 4 % LANES;

    let dwords = if opcode & 64 == 0 { 1 } else { 2 };
    // The instructions that access two places count each offset in elements, or in rows of 64.
    let both =
        |stride: u32| [0, 8].map(|low| places(instruction.field(low, 8) * stride * 4 * dwords));
    let write_both = |wave: &mut Wave, shared: &mut Shared, [first, second]: [_; 2]| {
        access::store(wave, shared, &first, Format::dwords(dwords), data)?;
        access::store(wave, shared, &second, Format::dwords(dwords), data2)
    };
    let read_both = |wave: &mut Wave, shared: &mut Shared, [first, second]: [_; 2]| {
        access::load(wave, shared, &first, Format::dwords(dwords), target)?;
        access::load(
            wave,
            shared,
            &second,
            Format::dwords(dwords),
            target + dwords,
        )
    };
    let write = |wave, shared, format| access::store(wave, shared, &places(offset), format, data);
    let read = |wave, shared, format| access::load(wave, shared, &places(offset), format, target);
    let d16 = if opcode % 2 == 1 { High } else { Low };

    match opcode {
        13 | 77 => write(wave, shared, Format::dwords(dwords)), // ds_write_b32, ds_write_b64
        14 | 78 => write_both(wave, shared, both(1)),           // ds_write2
        15 | 79 => write_both(wave, shared, both(64)),          // ds_write2st64
        20 => Ok(()),                                           // ds_nop
        30 | 31 => write(wave, shared, Format::unsigned(opcode - 29, Whole)), // ds_write_b8, ds_write_b16
        54 | 118 => read(wave, shared, Format::dwords(dwords)), // ds_read_b32, ds_read_b64
        55 | 119 => read_both(wave, shared, both(1)),           // ds_read2
        56 | 120 => read_both(wave, shared, both(64)),          // ds_read2st64
        57 => read(wave, shared, Format::signed(1, Whole)),     // ds_read_i8
        58 => read(wave, shared, Format::unsigned(1, Whole)),   // ds_read_u8
        59 => read(wave, shared, Format::signed(2, Whole)),     // ds_read_i16
        60 => read(wave, shared, Format::unsigned(2, Whole)),   // ds_read_u16
        61 if offset < 0xc000 => gather(wave, bank + instruction.field(32, 8), target, |lane| {
            swizzle(offset, lane)
        }), // ds_swizzle_b32
        62 => scatter(wave, data, target, named_lane),          // ds_permute_b32
        63 => gather(wave, data, target, named_lane),           // ds_bpermute_b32
        84 | 85 => write(wave, shared, Format::unsigned(opcode - 83, High)), // ds_write_b8_d16_hi, ds_write_b16_d16_hi
        86 | 87 => read(wave, shared, Format::unsigned(1, d16)),             // ds_read_u8_d16
        88 | 89 => read(wave, shared, Format::signed(1, d16)),               // ds_read_i8_d16
        90 | 91 => read(wave, shared, Format::unsigned(2, d16)),             // ds_read_u16_d16
        222 | 223 => write(wave, shared, Format::dwords(opcode - 219)), // ds_write_b96, ds_write_b128
        254 | 255 => read(wave, shared, Format::dwords(opcode - 251)),  // ds_read_b96, ds_read_b128
        _ => {
            let operation = atomic_operation(opcode)?;
            let (data, extra) = if operation == Operation::CompareSwap {
                (data2, data)
            } else {
                (data, data2)
            };
            let result = (opcode & 32 != 0).then_some(target);
            Atomic {
                operation,
                dwords,
                data,
                extra,
                result,
            }
            .run(wave, shared, &places(offset))
        }
    }
}

/// An atomic's opcode is 32 higher if it returns the old value, and 64 higher for 64 bits.
fn atomic_operation(opcode: u32) -> Step<Operation> {
    use Operation::*;
    const FIRST: [Operation; 14] = [
        Add,
        Subtract,
        SubtractFrom,
        Increment,
        Decrement,
        MinSigned,
        MaxSigned,
        MinUnsigned,
        MaxUnsigned,
        And,
        Or,
        Xor,
        MaskOr,
        Swap,
    ];
    Ok(match (opcode, opcode % 32) {
        (..128, index @ ..14) => FIRST[index as usize],
        (..128, 16) => CompareSwap,
        (..128, 18) => MinFloat,
        (..128, 19) => MaxFloat,
        (21 | 53 | 92 | 124, _) => AddFloat,
        (23 | 183, _) => AddHalves,
        (24 | 184, _) => AddBfloats,
        _ => return Err(UNKNOWN_OPCODE),
    })
}

fn swizzle(pattern: u32, lane: usize) -> usize {
    let field = |low, count| bits(pattern, low, count) as usize;
    if field(15, 1) == 1 {
        lane & !3 | field(lane as u32 % 4 * 2, 2)
    } else {
        lane & 32 | (lane & field(0, 5) | field(5, 5)) ^ field(10, 5)
    }
}

/// Each lane reads another's register, or zero if that lane is off.
fn gather(wave: &mut Wave, source: u32, target: u32, from: impl Fn(usize) -> usize) -> Step {
    let exec = wave.exec();
    let values = *wave.row(source)?;
    wave.update_row(target, exec, |lane, _| {
        if exec >> from(lane) & 1 == 1 {
            values[from(lane)]
        } else {
            0
        }
    })
}

fn scatter(wave: &mut Wave, source: u32, target: u32, to: impl Fn(usize) -> usize) -> Step {
    let values = wave.row(source)?;
    let mut received = [0; LANES];
    for lane in lanes_of(wave.exec()) {
        received[to(lane)] = values[lane];
    }
    wave.update_row(target, wave.exec(), |lane, _| received[lane])
}

/// The hardware barrier behind `grid_group::sync` on gfx90a.
#[derive(Default)]
pub struct GridBarrier {
    round: u64,
    arrived: u32,
}

fn global_wave_sync(wave: &mut Wave, instruction: &Instruction, barrier: &mut GridBarrier) -> Step {
    match instruction.opcode {
        153 => return Ok(()), // ds_gws_init: every barrier gives the count again
        157 => {}             // ds_gws_barrier
        _ => return Err(Stop::Unsupported("global data share")),
    }
    let round = barrier.round;
    if wave.grid_round.is_none() {
        let others =
            wave.row(instruction.field(32, 8))?[wave.exec().trailing_zeros() as usize % LANES];
        barrier.arrived += 1;
        if barrier.arrived > others {
            *barrier = GridBarrier {
                round: round + 1,
                arrived: 0,
            };
        }
    }
    if *wave.grid_round.get_or_insert(round) == barrier.round {
        wave.pc = wave.pc.wrapping_sub(instruction.size());
        wave.activity.note_wait();
    } else {
        wave.grid_round = None;
    }
    Ok(())
}
