//! The operands of a vector instruction, in any of its encodings, with their modifiers.
//!
//! Reading widens every integer to `i64` and every float to `f64`, and writing narrows them again. So one
//! expression serves all the widths of an operation, and clamping sees the exact result.

use crate::isa::decode::{DPP, Encoding, Instruction, LITERAL, SDWA, bits};
use crate::isa::number::{Type, flush_f32_denormal, from_half, ones, sign_extend, to_half};
use crate::isa::wave::{LANES, M0, Step, Stop, UNKNOWN_OPCODE, VCC, Wave};
use std::array::from_fn;

/// The operand code of v0.
pub const VECTOR: u32 = 256;

/// A widened value for each lane: an integer, or the bits of an `f64`.
pub type Lanes = [i64; LANES];

pub fn as_float(lane: i64) -> f64 {
    f64::from_bits(lane as u64)
}

pub fn as_lane(value: f64) -> i64 {
    value.to_bits() as i64
}

/// Some bits of a register.
#[derive(Clone, Copy)]
pub struct Slice {
    pub low: u32,
    pub count: u32,
}

impl Slice {
    pub fn word(high: bool) -> Option<Self> {
        Some(Self {
            low: 16 * u32::from(high),
            count: 16,
        })
    }

    fn sdwa(select: u32) -> Option<Self> {
        match select {
            0..=3 => Some(Self {
                low: 8 * select,
                count: 8,
            }),
            4 | 5 => Self::word(select == 5),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Source {
    pub code: u32,
    pub slice: Option<Slice>,
    pub sign_extend: bool,
    pub absolute: bool,
    pub negate: bool,
}

/// What becomes of the rest of a register when a slice of it is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    Zero,
    Sign,
    Keep,
}

pub struct Operands {
    /// The opcode of the instruction's VOP3 form.
    pub opcode: u32,
    pub sources: [Source; 3],
    pub literal: u32,
    /// For each lane, the lane whose first source it reads, or none to read zero.
    shuffle: Option<[Option<u8>; LANES]>,
    /// The lanes that are written.
    pub active: u64,
    pub target: u32,
    pub target_slice: Option<Slice>,
    pub fill: Fill,
    /// The scalar registers that take comparisons and carries.
    pub flag_target: u32,
    pub clamp: bool,
    scale: u32,
}

impl Operands {
    pub fn decode(instruction: &Instruction, wave: &Wave) -> Step<Self> {
        let plain = |code| Source {
            code,
            ..Source::default()
        };
        let mut operands = Self {
            opcode: match instruction.encoding {
                Encoding::Vop2 => 0x100 + instruction.opcode,
                Encoding::Vop1 if instruction.opcode < 0x80 => 0x140 + instruction.opcode,
                Encoding::Vop1 => return Err(UNKNOWN_OPCODE),
                Encoding::Vop3p => 0x380 + instruction.opcode,
                _ => instruction.opcode,
            },
            sources: [
                instruction.field(0, 9),
                VECTOR + instruction.field(9, 8),
                VCC,
            ]
            .map(plain),
            literal: instruction.literal(),
            shuffle: None,
            active: wave.exec(),
            target: instruction.field(17, 8),
            target_slice: None,
            fill: Fill::Zero,
            flag_target: VCC,
            clamp: false,
            scale: 0,
        };
        match (instruction.encoding, instruction.field(0, 9)) {
            (Encoding::Vop3 | Encoding::Vop3p, _) => operands.decode_vop3(instruction),
            (_, SDWA) => operands.decode_sdwa(instruction),
            (_, DPP) => operands.decode_dpp(instruction)?,
            _ => {}
        }
        let [_, second, third] = &mut operands.sources;
        match operands.opcode {
            0x104 | 0x116 | 0x123 | 0x137..=0x13c => *third = plain(VECTOR + operands.target), // those that accumulate
            0x117 | 0x124 => (*second, *third) = (plain(LITERAL), *second), // v_madmk
            0x118 | 0x125 => *third = plain(LITERAL),                       // v_madak
            _ => {}
        }
        if wave.indexing {
            operands.add_index(wave.scalar(M0));
        }
        Ok(operands)
    }

    fn decode_vop3(&mut self, instruction: &Instruction) {
        self.target = instruction.field(0, 8);
        self.clamp = instruction.flag(15);
        for (index, source) in (0..).zip(&mut self.sources) {
            source.code = instruction.field(32 + 9 * index, 9);
            source.negate = instruction.flag(61 + index);
        }
        if instruction.encoding == Encoding::Vop3p {
            return;
        }
        self.scale = instruction.field(59, 2);
        // Those with a carry name its registers in the bits where the rest have more modifiers.
        if matches!(self.opcode, 0x119..=0x11e | 0x1e0 | 0x1e1 | 0x1e8 | 0x1e9) {
            self.flag_target = instruction.field(8, 7);
            return;
        }
        self.flag_target = self.target;
        for (index, source) in (0..).zip(&mut self.sources) {
            source.absolute = instruction.flag(8 + index);
            source.slice = Slice::word(true).filter(|_| instruction.flag(11 + index));
        }
        // The older 16-bit instructions clear the high half of their target, but these keep the other half.
        if matches!(self.opcode, 0x1f4..=0x1fc | 0x203..=0x207 | 0x29e | 0x29f) {
            self.target_slice = Slice::word(instruction.flag(14));
            self.fill = Fill::Keep;
        }
    }

    fn decode_sdwa(&mut self, instruction: &Instruction) {
        let registers = [instruction.field(32, 8), instruction.field(9, 8)];
        for ((source, register), low) in self.sources.iter_mut().zip(registers).zip([48, 56]) {
            *source = Source {
                code: if instruction.flag(low + 7) {
                    register
                } else {
                    VECTOR + register
                },
                slice: Slice::sdwa(instruction.field(low, 3)),
                sign_extend: instruction.flag(low + 3),
                negate: instruction.flag(low + 4),
                absolute: instruction.flag(low + 5),
            };
        }
        if instruction.encoding != Encoding::Vopc {
            self.target_slice = Slice::sdwa(instruction.field(40, 3));
            self.fill =
                [Fill::Zero, Fill::Sign, Fill::Keep, Fill::Keep][instruction.field(43, 2) as usize];
            self.clamp = instruction.flag(45);
            self.scale = instruction.field(46, 2);
        } else if instruction.flag(47) {
            self.flag_target = instruction.field(40, 7);
        }
    }

    fn decode_dpp(&mut self, instruction: &Instruction) -> Step {
        self.sources[0].code = VECTOR + instruction.field(32, 8);
        for (source, low) in self.sources.iter_mut().zip([52, 54]) {
            source.negate = instruction.flag(low);
            source.absolute = instruction.flag(low + 1);
        }
        let exec = self.active;
        let zero_if_missing = instruction.flag(51);
        let mut shuffle = [None; LANES];
        for (lane, from) in (0..).zip(&mut shuffle) {
            *from = dpp_source(instruction.field(40, 9), lane)?
                .filter(|from| exec >> from & 1 == 1)
                .map(|from| from as u8);
            let enabled = instruction.flag(60 + lane / 16) && instruction.flag(56 + lane / 4 % 4);
            if !enabled || from.is_none() && !zero_if_missing {
                self.active &= !(1 << lane);
            }
        }
        self.shuffle = Some(shuffle);
        Ok(())
    }

    fn add_index(&mut self, m0: u32) {
        let index = |operand: u32| bits(m0, 12 + operand, 1) * bits(m0, 0, 8);
        for (operand, source) in (0..)
            .zip(&mut self.sources)
            .filter(|(_, source)| source.code >= VECTOR)
        {
            source.code += index(operand);
        }
        self.target += index(3);
    }

    pub fn read(&self, wave: &Wave, index: usize, ty: Type, lanes: &mut Lanes) -> Step {
        let source = &self.sources[index];
        let Some(register) = source.code.checked_sub(VECTOR) else {
            let mut value = [wave.uniform(source.code, ty, self.literal)? as i64];
            source.widen(&mut value, ty, wave);
            *lanes = if ty == Type::Mask {
                from_fn(|lane| value[0] >> lane & 1)
            } else {
                [value[0]; LANES]
            };
            return Ok(());
        };
        for (lane, &low) in lanes.iter_mut().zip(wave.row(register)?) {
            *lane = low.into();
        }
        match ty {
            Type::Mask => return Err(Stop::Unsupported("operand")),
            _ if ty.bits() < 64 => {}
            _ => lanes
                .iter_mut()
                .zip(wave.row(register + 1)?)
                .for_each(|(lane, &high)| *lane |= i64::from(high) << 32),
        }
        if let (0, Some(shuffle)) = (index, &self.shuffle) {
            *lanes = shuffle.map(|from| from.map_or(0, |from| lanes[usize::from(from)]));
        }
        source.widen(lanes, ty, wave);
        Ok(())
    }

    /// Applies the output modifiers, and turns widened values into the bits of `ty`.
    pub fn narrow(&self, lanes: &mut [i64], ty: Type, wave: &Wave) -> Step {
        if self.scale != 0 && ty.is_float() {
            each_float(lanes, |value| {
                value * [1.0, 2.0, 4.0, 0.5][self.scale as usize]
            });
        }
        match (self.clamp, ty.is_float()) {
            (false, _) => {}
            (true, true) => each_float(
                lanes,
                |value| if value > 0.0 { value.min(1.0) } else { 0.0 },
            ),
            (true, false) if ty.bits() < 64 => each(lanes, |value| ty.saturate(value)),
            (true, false) => return Err(Stop::Unsupported("clamp")),
        }
        if ty == Type::F32 && bits(wave.mode, 5, 1) == 0 {
            each_float(lanes, flush_f32_denormal);
        }
        match ty {
            Type::F16 => each(lanes, |value| to_half(as_float(value)) as i64),
            Type::F32 => each(lanes, |value| (as_float(value) as f32).to_bits().into()),
            Type::U16 | Type::I16 => each(lanes, |value| value & 0xffff),
            _ => {}
        }
        Ok(())
    }

    /// Writes narrowed values to the target.
    pub fn write(&self, wave: &mut Wave, lanes: &Lanes, width: u32) -> Step {
        if width == 64 {
            wave.update_row(self.target + 1, self.active, |lane, _| {
                (lanes[lane] >> 32) as u32
            })?;
        }
        let Some(Slice { low, count }) = self.target_slice else {
            return wave.update_row(self.target, self.active, |lane, _| lanes[lane] as u32);
        };
        let mask = (ones(count) << low) as u32;
        wave.update_row(self.target, self.active, |lane, old| {
            let value = (sign_extend(lanes[lane] as u64, count) as u32) << low;
            match self.fill {
                Fill::Zero => value & mask,
                Fill::Sign => value,
                Fill::Keep => value & mask | old & !mask,
            }
        })
    }
}

impl Source {
    fn widen(&self, lanes: &mut [i64], ty: Type, wave: &Wave) {
        match self.slice {
            Some(Slice { low, count }) if self.sign_extend => each(lanes, |value| {
                sign_extend(value as u64 >> low, count) & 0xffff_ffff
            }),
            Some(Slice { low, count }) => each(lanes, |value| value >> low & ones(count) as i64),
            None => {}
        }
        if self.absolute || self.negate {
            let sign = |wanted| i64::from(wanted) << (ty.bits() - 1);
            each(lanes, |value| {
                value & !sign(self.absolute) ^ sign(self.negate)
            });
        }
        match ty {
            Type::U16 => each(lanes, |value| value & 0xffff),
            Type::I16 => each(lanes, |value| (value as i16).into()),
            Type::I32 => each(lanes, |value| (value as i32).into()),
            Type::F16 => each(lanes, |value| as_lane(from_half(value as u64))),
            Type::F32 => each(lanes, |value| as_lane(f32::from_bits(value as u32).into())),
            _ => {}
        }
        if ty == Type::F32 && bits(wave.mode, 4, 1) == 0 {
            each_float(lanes, flush_f32_denormal);
        }
    }
}

fn each(lanes: &mut [i64], change: impl Fn(i64) -> i64) {
    for lane in lanes.iter_mut() {
        *lane = change(*lane);
    }
}

fn each_float(lanes: &mut [i64], change: impl Fn(f64) -> f64) {
    each(lanes, |lane| as_lane(change(as_float(lane))));
}

/// The lane that `lane` reads under a DPP control, if there is one.
fn dpp_source(control: u32, lane: u32) -> Step<Option<u32>> {
    let row = lane & !15;
    let column = lane % 16;
    let amount = control % 16;
    Ok(match control {
        0x000..=0x0ff => Some(lane & !3 | bits(control, lane % 4 * 2, 2)), // quad_perm
        0x101..=0x10f => (column + amount < 16).then_some(lane + amount),  // row_shl
        0x111..=0x11f => column.checked_sub(amount).map(|column| row + column), // row_shr
        0x121..=0x12f => Some(row + (column + 16 - amount) % 16),          // row_ror
        0x130 => (lane < 63).then_some(lane + 1),                          // wave_shl
        0x134 => Some((lane + 1) % 64),                                    // wave_rol
        0x138 => lane.checked_sub(1),                                      // wave_shr
        0x13c => Some((lane + 63) % 64),                                   // wave_ror
        0x140 => Some(lane ^ 15),                                          // row_mirror
        0x141 => Some(lane ^ 7),                                           // row_half_mirror
        0x142 => row.checked_sub(1),                                       // row_bcast:15
        0x143 => (lane >= 32).then_some(31),                               // row_bcast:31
        0x150..=0x15f => Some(row + amount),                               // row_newbcast
        _ => return Err(Stop::Unsupported("DPP control")),
    })
}
