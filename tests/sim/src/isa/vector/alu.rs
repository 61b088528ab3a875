//! Applies an expression to every lane. Each method is one shape of instruction in the opcode table.

use super::operands::{Lanes, Operands, as_float, as_lane};
use crate::isa::number::Type::{self, F32, I32, I64, Mask, U32};
use crate::isa::number::{ones, sign_extend};
use crate::isa::wave::{LANES, Step, Wave};
use std::array::from_fn;

pub struct Output {
    pub lanes: Lanes,
    pub width: u32,
    pub carries: Option<u64>,
}

pub struct Alu<'a> {
    pub wave: &'a Wave,
    pub operands: &'a Operands,
}

impl Alu<'_> {
    fn read<const N: usize>(&self, types: [Type; N]) -> Step<[Lanes; N]> {
        let mut inputs = [[0; LANES]; N];
        for (index, (lanes, ty)) in inputs.iter_mut().zip(types).enumerate() {
            self.operands.read(self.wave, index, ty, lanes)?;
        }
        Ok(inputs)
    }

    /// Inputs and output of any types, as widened lanes.
    pub fn mixed<const N: usize>(
        &self,
        types: [Type; N],
        output: Type,
        f: impl Fn([i64; N]) -> i64,
    ) -> Step<Output> {
        self.apply(&self.read(types)?, output, f)
    }

    /// For inputs that have been read already.
    pub fn apply<const N: usize>(
        &self,
        inputs: &[Lanes; N],
        output: Type,
        f: impl Fn([i64; N]) -> i64,
    ) -> Step<Output> {
        let mut lanes = [0; LANES];
        let used = LANES - self.operands.active.leading_zeros() as usize;
        for (lane, result) in lanes.iter_mut().enumerate().take(used) {
            *result = f(from_fn(|index| inputs[index][lane]));
        }
        self.operands
            .narrow(&mut lanes[..used], output, self.wave)?;
        Ok(Output {
            lanes,
            width: output.bits(),
            carries: None,
        })
    }

    pub fn int<const N: usize>(&self, ty: Type, f: impl Fn([i64; N]) -> i64) -> Step<Output> {
        self.mixed([ty; N], ty, f)
    }

    pub fn float<const N: usize>(&self, ty: Type, f: impl Fn([f64; N]) -> f64) -> Step<Output> {
        self.mixed([ty; N], ty, |inputs| as_lane(f(inputs.map(as_float))))
    }

    /// A float and an integer that give a float.
    pub fn scale(&self, ty: Type, amount: Type, f: impl Fn(f64, i32) -> f64) -> Step<Output> {
        self.mixed([ty, amount], ty, |[value, amount]| {
            as_lane(f(as_float(value), amount as i32))
        })
    }

    /// Saturates, and turns NaN into zero.
    pub fn float_to_int(&self, from: Type, to: Type, round: impl Fn(f64) -> f64) -> Step<Output> {
        self.mixed([from], to, |[value]| {
            to.saturate(round(as_float(value)) as i64)
        })
    }

    pub fn int_to_float(&self, from: Type, to: Type) -> Step<Output> {
        self.mixed([from], to, |[value]| as_lane(value as f64))
    }

    pub fn byte_to_float(&self, byte: u32) -> Step<Output> {
        self.mixed([U32], F32, |[value]| {
            as_lane((value >> (8 * byte) & 0xff) as f64)
        })
    }

    /// Puts 16 bits made from each of two inputs into one register.
    pub fn pack(&self, ty: Type, half: impl Fn(i64) -> i64) -> Step<Output> {
        self.mixed([ty; 2], U32, |[low, high]| {
            half(low) & 0xffff | (half(high) & 0xffff) << 16
        })
    }

    /// Adds to the third input a `term` of each pair of `width`-bit elements of the other two.
    pub fn sum(&self, ty: Type, width: u32, term: impl Fn(i64, i64) -> i64) -> Step<Output> {
        let element = |value: i64, low| {
            let bits = (value >> low) as u64 & ones(width);
            if ty == I32 {
                sign_extend(bits, width)
            } else {
                bits as i64
            }
        };
        self.int(ty, |[a, b, c]| {
            (0..32)
                .step_by(width as usize)
                .fold(c, |sum, low| sum + term(element(a, low), element(b, low)))
        })
    }

    /// A 32-bit sum or difference that gives its carry, and may take one as a third input.
    pub fn carry<const N: usize>(&self, f: impl Fn([i64; N]) -> i64) -> Step<Output> {
        let types = from_fn(|index| if index == 2 { Mask } else { U32 });
        let carries = self.test(types, |inputs| f(inputs) >> 32 != 0)?;
        Ok(Output {
            carries: Some(carries),
            ..self.mixed(types, U32, f)?
        })
    }

    /// A 64-bit product plus a 64-bit number, with bit 64 of the result as its carry.
    pub fn wide_mad(&self, factor: Type, sum: Type) -> Step<Output> {
        let types = [factor, factor, sum];
        let exact = |value: i64| {
            if sum == I64 {
                i128::from(value)
            } else {
                (value as u64).into()
            }
        };
        let carries = self.test(types, |[a, b, c]| {
            (exact(a.wrapping_mul(b)) + exact(c)) >> 64 != 0
        })?;
        Ok(Output {
            carries: Some(carries),
            ..self.mixed(types, sum, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c))?
        })
    }

    /// The active lanes for which `f` holds.
    pub fn test<const N: usize>(
        &self,
        types: [Type; N],
        f: impl Fn([i64; N]) -> bool,
    ) -> Step<u64> {
        let inputs = self.read(types)?;
        let flags = (0..LANES).rev().fold(0, |flags, lane| {
            flags << 1 | u64::from(f(from_fn(|index| inputs[index][lane])))
        });
        Ok(flags & self.operands.active)
    }
}
