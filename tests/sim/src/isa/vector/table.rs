//! What each vector opcode computes.

use super::alu::{Alu, Output};
use super::operands::as_float;
use crate::isa::number::Type::*;
use crate::isa::number::{
    self, fma_f32, found_bit, mad_f16, mad_f32, max, median, min, ones, sign_extend,
};
use crate::isa::wave::{LANES, Step, UNKNOWN_OPCODE};
use libm::{frexp, ldexp};
use std::cmp::Ordering;
use std::f64::consts::TAU;

pub fn compare(alu: &Alu, opcode: u32) -> Step<u64> {
    // The opcode's low bits say which of less, equal, greater and unordered satisfy it.
    let accepts =
        |order: Option<Ordering>| opcode >> order.map_or(3, |order| order as i32 + 1) & 1 == 1;
    let class = |bits, ty| {
        alu.test([bits, U32], |[a, classes]| {
            classes >> number::class(a as u64, ty) & 1 == 1
        })
    };
    let floats = |ty| {
        alu.test([ty; 2], |[a, b]| {
            accepts(as_float(a).partial_cmp(&as_float(b)))
        })
    };
    let integers = |signed, unsigned| match opcode & 8 {
        0 => alu.test([signed; 2], |[a, b]| accepts(Some(a.cmp(&b)))),
        _ => alu.test([unsigned; 2], |[a, b]| {
            accepts(Some((a as u64).cmp(&(b as u64))))
        }),
    };
    match opcode {
        0x10 | 0x11 => class(U32, F32),
        0x12 | 0x13 => class(U64, F64),
        0x14 | 0x15 => class(U16, F16),
        0x20..=0x3f => floats(F16),
        0x40..=0x5f => floats(F32),
        0x60..=0x7f => floats(F64),
        0xa0..=0xbf => integers(I16, U16),
        0xc0..=0xdf => integers(I32, U32),
        0xe0..=0xff => integers(I64, U64),
        _ => Err(UNKNOWN_OPCODE),
    }
}

pub fn compute(alu: &Alu, opcode: u32) -> Step<Output> {
    match opcode {
        0x100..=0x13f => vop2(alu, opcode - 0x100),
        0x140..=0x1bf => vop1(alu, opcode - 0x140),
        _ => vop3(alu, opcode),
    }
}

fn vop2(alu: &Alu, opcode: u32) -> Step<Output> {
    match opcode {
        0x00 => alu.mixed(
            [U32, U32, Mask],
            U32,
            |[a, b, c]| if c == 1 { b } else { a },
        ), // v_cndmask_b32
        0x01 => alu.float(F32, |[a, b]| a + b), // v_add_f32
        0x02 => alu.float(F32, |[a, b]| a - b), // v_sub_f32
        0x03 => alu.float(F32, |[a, b]| b - a), // v_subrev_f32
        0x04 => alu.float(F64, fma),            // v_fmac_f64
        0x05 => alu.float(F32, |[a, b]| a * b), // v_mul_f32
        0x06 => alu.int(I32, |[a, b]| i24(a) * i24(b)), // v_mul_i32_i24
        0x07 => alu.int(I32, |[a, b]| (i24(a) * i24(b)) >> 32), // v_mul_hi_i32_i24
        0x08 => alu.int(U32, |[a, b]| u24(a) * u24(b)), // v_mul_u32_u24
        0x09 => alu.int(U32, |[a, b]| (u24(a) * u24(b)) >> 32), // v_mul_hi_u32_u24
        0x0a => alu.float(F32, min),            // v_min_f32
        0x0b => alu.float(F32, max),            // v_max_f32
        0x0c => alu.int(I32, least::<2>),       // v_min_i32
        0x0d => alu.int(I32, greatest::<2>),    // v_max_i32
        0x0e => alu.int(U32, least::<2>),       // v_min_u32
        0x0f => alu.int(U32, greatest::<2>),    // v_max_u32
        0x10 => alu.int(U32, |[a, b]| b >> (a & 31)), // v_lshrrev_b32
        0x11 => alu.int(I32, |[a, b]| b >> (a & 31)), // v_ashrrev_i32
        0x12 => alu.int(U32, |[a, b]| b << (a & 31)), // v_lshlrev_b32
        0x13 => alu.int(U32, |[a, b]| a & b),   // v_and_b32
        0x14 => alu.int(U32, |[a, b]| a | b),   // v_or_b32
        0x15 => alu.int(U32, |[a, b]| a ^ b),   // v_xor_b32
        0x16..=0x18 => alu.float(F32, mad_f32), // v_mac_f32, v_madmk_f32, v_madak_f32
        0x19 => alu.carry(|[a, b]| a + b),      // v_add_co_u32
        0x1a => alu.carry(|[a, b]| a - b),      // v_sub_co_u32
        0x1b => alu.carry(|[a, b]| b - a),      // v_subrev_co_u32
        0x1c => alu.carry(|[a, b, c]| a + b + c), // v_addc_co_u32
        0x1d => alu.carry(|[a, b, c]| a - b - c), // v_subb_co_u32
        0x1e => alu.carry(|[a, b, c]| b - a - c), // v_subbrev_co_u32
        0x1f => alu.float(F16, |[a, b]| a + b), // v_add_f16
        0x20 => alu.float(F16, |[a, b]| a - b), // v_sub_f16
        0x21 => alu.float(F16, |[a, b]| b - a), // v_subrev_f16
        0x22 => alu.float(F16, |[a, b]| a * b), // v_mul_f16
        0x23..=0x25 => alu.float(F16, mad_f16), // v_mac_f16, v_madmk_f16, v_madak_f16
        0x26 => alu.int(U16, add),              // v_add_u16
        0x27 => alu.int(U16, subtract),         // v_sub_u16
        0x28 => alu.int(U16, |[a, b]| b - a),   // v_subrev_u16
        0x29 => alu.int(U16, |[a, b]| a * b),   // v_mul_lo_u16
        0x2a => alu.int(U16, |[a, b]| b << (a & 15)), // v_lshlrev_b16
        0x2b => alu.int(U16, |[a, b]| b >> (a & 15)), // v_lshrrev_b16
        0x2c => alu.int(I16, |[a, b]| b >> (a & 15)), // v_ashrrev_i16
        0x2d => alu.float(F16, max),            // v_max_f16
        0x2e => alu.float(F16, min),            // v_min_f16
        0x2f => alu.int(U16, greatest::<2>),    // v_max_u16
        0x30 => alu.int(I16, greatest::<2>),    // v_max_i16
        0x31 => alu.int(U16, least::<2>),       // v_min_u16
        0x32 => alu.int(I16, least::<2>),       // v_min_i16
        0x33 => alu.scale(F16, I16, ldexp),     // v_ldexp_f16
        0x34 => alu.int(U32, add),              // v_add_u32
        0x35 => alu.int(U32, subtract),         // v_sub_u32
        0x36 => alu.int(U32, |[a, b]| b - a),   // v_subrev_u32
        0x39 => alu.sum(I32, 8, i64::wrapping_mul), // v_dot4c_i32_i8
        0x3a => alu.sum(I32, 4, i64::wrapping_mul), // v_dot8c_i32_i4
        0x3b => alu.float(F32, fma_f32),        // v_fmac_f32
        0x3d => alu.int(U32, |[a, b]| !(a ^ b)), // v_xnor_b32
        _ => Err(UNKNOWN_OPCODE),
    }
}

fn vop1(alu: &Alu, opcode: u32) -> Step<Output> {
    let unary = |ty, f: fn(f64) -> f64| alu.float(ty, |[a]| f(a));
    let convert = |from, to| alu.mixed([from], to, |[a]| a);
    let to_int = |from, to| alu.float_to_int(from, to, |a| a);
    let fract = |ty| alu.float(ty, |[a]| number::fract(a, ty));
    let exponent = |from, to| alu.mixed([from], to, |[a]| frexp(as_float(a)).1.into());
    match opcode {
        0x01 => convert(U32, U32),                                 // v_mov_b32
        0x03 => to_int(F64, I32),                                  // v_cvt_i32_f64
        0x04 => alu.int_to_float(I32, F64),                        // v_cvt_f64_i32
        0x05 => alu.int_to_float(I32, F32),                        // v_cvt_f32_i32
        0x06 => alu.int_to_float(U32, F32),                        // v_cvt_f32_u32
        0x07 => to_int(F32, U32),                                  // v_cvt_u32_f32
        0x08 => to_int(F32, I32),                                  // v_cvt_i32_f32
        0x0a => convert(F32, F16),                                 // v_cvt_f16_f32
        0x0b => convert(F16, F32),                                 // v_cvt_f32_f16
        0x0c => alu.float_to_int(F32, I32, |a| (a + 0.5).floor()), // v_cvt_rpi_i32_f32
        0x0d => alu.float_to_int(F32, I32, f64::floor),            // v_cvt_flr_i32_f32
        0x0f => convert(F64, F32),                                 // v_cvt_f32_f64
        0x10 => convert(F32, F64),                                 // v_cvt_f64_f32
        0x11..=0x14 => alu.byte_to_float(opcode - 0x11), // v_cvt_f32_ubyte0 to v_cvt_f32_ubyte3
        0x15 => to_int(F64, U32),                        // v_cvt_u32_f64
        0x16 => alu.int_to_float(U32, F64),              // v_cvt_f64_u32
        0x17 => unary(F64, f64::trunc),                  // v_trunc_f64
        0x18 => unary(F64, f64::ceil),                   // v_ceil_f64
        0x19 => unary(F64, f64::round_ties_even),        // v_rndne_f64
        0x1a => unary(F64, f64::floor),                  // v_floor_f64
        0x1b => fract(F32),                              // v_fract_f32
        0x1c => unary(F32, f64::trunc),                  // v_trunc_f32
        0x1d => unary(F32, f64::ceil),                   // v_ceil_f32
        0x1e => unary(F32, f64::round_ties_even),        // v_rndne_f32
        0x1f => unary(F32, f64::floor),                  // v_floor_f32
        0x20 => unary(F32, f64::exp2),                   // v_exp_f32
        0x21 => unary(F32, f64::log2),                   // v_log_f32
        0x22 | 0x23 => unary(F32, f64::recip),           // v_rcp_f32, v_rcp_iflag_f32
        0x24 => unary(F32, rsqrt),                       // v_rsq_f32
        0x25 => unary(F64, f64::recip),                  // v_rcp_f64
        0x26 => unary(F64, rsqrt),                       // v_rsq_f64
        0x27 => unary(F32, f64::sqrt),                   // v_sqrt_f32
        0x28 => unary(F64, f64::sqrt),                   // v_sqrt_f64
        0x29 => unary(F32, sin_turns),                   // v_sin_f32
        0x2a => unary(F32, cos_turns),                   // v_cos_f32
        0x2b => alu.int(U32, |[a]| !a),                  // v_not_b32
        0x2c => alu.int(U32, |[a]| a.reverse_bits() >> 32), // v_bfrev_b32
        0x2d => alu.int(U32, |[a]| found_bit((a as u32).leading_zeros(), 32)), // v_ffbh_u32
        0x2e => alu.int(U32, |[a]| found_bit(a.trailing_zeros(), 32)), // v_ffbl_b32
        0x2f => alu.int(I32, |[a]| {
            found_bit(((a ^ a >> 31) as u32).leading_zeros(), 32)
        }), // v_ffbh_i32
        0x30 => exponent(F64, I32),                      // v_frexp_exp_i32_f64
        0x31 => unary(F64, mantissa),                    // v_frexp_mant_f64
        0x32 => fract(F64),                              // v_fract_f64
        0x33 => exponent(F32, I32),                      // v_frexp_exp_i32_f32
        0x34 => unary(F32, mantissa),                    // v_frexp_mant_f32
        0x38 => convert(U64, U64),                       // v_mov_b64
        0x39 => alu.int_to_float(U16, F16),              // v_cvt_f16_u16
        0x3a => alu.int_to_float(I16, F16),              // v_cvt_f16_i16
        0x3b => to_int(F16, U16),                        // v_cvt_u16_f16
        0x3c => to_int(F16, I16),                        // v_cvt_i16_f16
        0x3d => unary(F16, f64::recip),                  // v_rcp_f16
        0x3e => unary(F16, f64::sqrt),                   // v_sqrt_f16
        0x3f => unary(F16, rsqrt),                       // v_rsq_f16
        0x40 => unary(F16, f64::log2),                   // v_log_f16
        0x41 => unary(F16, f64::exp2),                   // v_exp_f16
        0x42 => unary(F16, mantissa),                    // v_frexp_mant_f16
        0x43 => exponent(F16, I16),                      // v_frexp_exp_i16_f16
        0x44 => unary(F16, f64::floor),                  // v_floor_f16
        0x45 => unary(F16, f64::ceil),                   // v_ceil_f16
        0x46 => unary(F16, f64::trunc),                  // v_trunc_f16
        0x47 => unary(F16, f64::round_ties_even),        // v_rndne_f16
        0x48 => fract(F16),                              // v_fract_f16
        0x49 => unary(F16, sin_turns),                   // v_sin_f16
        0x4a => unary(F16, cos_turns),                   // v_cos_f16
        _ => Err(UNKNOWN_OPCODE),
    }
}

fn vop3(alu: &Alu, opcode: u32) -> Step<Output> {
    // A division is scale, estimate, refine and fix up, and is correctly rounded. So the last step can simply divide.
    let div_scale = |ty| {
        Ok(Output {
            carries: Some(0),
            ..alu.float(ty, |[a]| a)?
        })
    };
    let div_fixup = |ty| alu.float(ty, |[_, denominator, numerator]| numerator / denominator);
    let mbcnt = |first_lane| {
        let mut output = alu.int(U32, |[_, b]| b)?;
        let masks = alu.int(U32, |[a]| a)?.lanes;
        (first_lane..LANES).for_each(|lane| {
            output.lanes[lane] +=
                i64::from((masks[lane] as u64 & ones((lane - first_lane) as u32)).count_ones())
        });
        Ok(output)
    };
    match opcode {
        0x1c1 => alu.float(F32, mad_f32),                       // v_mad_f32
        0x1c2 => alu.int(I32, |[a, b, c]| i24(a) * i24(b) + c), // v_mad_i32_i24
        0x1c3 => alu.int(U32, |[a, b, c]| u24(a) * u24(b) + c), // v_mad_u32_u24
        0x1c8 => alu.int(U32, |[a, b, c]| a >> (b & 31) & ones(c as u32 % 32) as i64), // v_bfe_u32
        0x1c9 => alu.int(I32, |[a, b, c]| {
            sign_extend((a >> (b & 31)) as u64, c as u32 % 32)
        }), // v_bfe_i32
        0x1ca => alu.int(U32, |[a, b, c]| a & b | !a & c),      // v_bfi_b32
        0x1cb | 0x1e2 => alu.float(F32, fma_f32),               // v_fma_f32, v_div_fmas_f32
        0x1cc | 0x1e3 => alu.float(F64, fma),                   // v_fma_f64, v_div_fmas_f64
        0x1ce => alu.int(U32, |[a, b, c]| (a << 32 | b) >> (c & 31)), // v_alignbit_b32
        0x1cf => alu.int(U32, |[a, b, c]| (a << 32 | b) >> (8 * (c & 3))), // v_alignbyte_b32
        0x1d0 => alu.float(F32, min3),                          // v_min3_f32
        0x1d1 => alu.int(I32, least::<3>),                      // v_min3_i32
        0x1d2 => alu.int(U32, least::<3>),                      // v_min3_u32
        0x1d3 => alu.float(F32, max3),                          // v_max3_f32
        0x1d4 => alu.int(I32, greatest::<3>),                   // v_max3_i32
        0x1d5 => alu.int(U32, greatest::<3>),                   // v_max3_u32
        0x1d6 => alu.float(F32, median),                        // v_med3_f32
        0x1d7 => alu.int(I32, middle),                          // v_med3_i32
        0x1d8 => alu.int(U32, middle),                          // v_med3_u32
        0x1d9 => alu.sum(U32, 8, distance),                     // v_sad_u8
        0x1db => alu.sum(U32, 16, distance),                    // v_sad_u16
        0x1dc => alu.sum(U32, 32, distance),                    // v_sad_u32
        0x1de => div_fixup(F32),                                // v_div_fixup_f32
        0x1df => div_fixup(F64),                                // v_div_fixup_f64
        0x1e0 => div_scale(F32),                                // v_div_scale_f32
        0x1e1 => div_scale(F64),                                // v_div_scale_f64
        0x1e8 => alu.wide_mad(U32, U64),                        // v_mad_u64_u32
        0x1e9 => alu.wide_mad(I32, I64),                        // v_mad_i64_i32
        0x1ea | 0x203 => alu.float(F16, mad_f16),               // v_mad_legacy_f16, v_mad_f16
        0x1eb | 0x204 => alu.int(U16, mad),                     // v_mad_legacy_u16, v_mad_u16
        0x1ec | 0x205 => alu.int(I16, mad),                     // v_mad_legacy_i16, v_mad_i16
        0x1ed => alu.int(U32, permute_bytes),                   // v_perm_b32
        0x1ee | 0x206 => alu.float(F16, fma),                   // v_fma_legacy_f16, v_fma_f16
        0x1ef | 0x207 => div_fixup(F16), // v_div_fixup_legacy_f16, v_div_fixup_f16
        0x1f1 => alu.mixed([U16, U16, U32], U32, mad), // v_mad_u32_u16
        0x1f2 => alu.mixed([I16, I16, I32], I32, mad), // v_mad_i32_i16
        0x1f3 => alu.int(U32, |[a, b, c]| (a ^ b) + c), // v_xad_u32
        0x1f4 => alu.float(F16, min3),   // v_min3_f16
        0x1f5 => alu.int(I16, least::<3>), // v_min3_i16
        0x1f6 => alu.int(U16, least::<3>), // v_min3_u16
        0x1f7 => alu.float(F16, max3),   // v_max3_f16
        0x1f8 => alu.int(I16, greatest::<3>), // v_max3_i16
        0x1f9 => alu.int(U16, greatest::<3>), // v_max3_u16
        0x1fa => alu.float(F16, median), // v_med3_f16
        0x1fb => alu.int(I16, middle),   // v_med3_i16
        0x1fc => alu.int(U16, middle),   // v_med3_u16
        0x1fd => alu.int(U32, |[a, b, c]| (a << (b & 31)).wrapping_add(c)), // v_lshl_add_u32
        0x1fe => alu.int(U32, |[a, b, c]| (a + b) << (c & 31)), // v_add_lshl_u32
        0x1ff => alu.int(U32, |[a, b, c]| a + b + c), // v_add3_u32
        0x200 => alu.int(U32, |[a, b, c]| a << (b & 31) | c), // v_lshl_or_b32
        0x201 => alu.int(U32, |[a, b, c]| a & b | c), // v_and_or_b32
        0x202 => alu.int(U32, |[a, b, c]| a | b | c), // v_or3_b32
        0x208 => alu.mixed([U64, U32, U64], U64, |[a, b, c]| {
            (a << (b & 7)).wrapping_add(c)
        }), // v_lshl_add_u64
        0x280 => alu.float(F64, |[a, b]| a + b), // v_add_f64
        0x281 => alu.float(F64, |[a, b]| a * b), // v_mul_f64
        0x282 => alu.float(F64, min),    // v_min_f64
        0x283 => alu.float(F64, max),    // v_max_f64
        0x284 => alu.scale(F64, I32, ldexp), // v_ldexp_f64
        0x285 => alu.int(U32, |[a, b]| a.wrapping_mul(b)), // v_mul_lo_u32
        0x286 => alu.int(U32, |[a, b]| a.wrapping_mul(b) >> 32), // v_mul_hi_u32
        0x287 => alu.int(I32, |[a, b]| (a * b) >> 32), // v_mul_hi_i32
        0x288 => alu.scale(F32, I32, ldexp), // v_ldexp_f32
        0x28b => alu.int(U32, |[a, b]| i64::from(a.count_ones()) + b), // v_bcnt_u32_b32
        0x28c => mbcnt(0),               // v_mbcnt_lo_u32_b32
        0x28d => mbcnt(32),              // v_mbcnt_hi_u32_b32
        0x28f => alu.mixed([U32, U64], U64, |[a, b]| b << (a & 63)), // v_lshlrev_b64
        0x290 => alu.mixed([U32, U64], U64, |[a, b]| (b as u64 >> (a & 63)) as i64), // v_lshrrev_b64
        0x291 => alu.mixed([U32, I64], I64, |[a, b]| b >> (a & 63)), // v_ashrrev_i64
        0x292 => alu.scale(F64, U32, |a, b| number::trig_preop(a, b as u32)), // v_trig_preop_f64
        0x293 => alu.int(U32, |[a, b]| (ones(a as u32 % 32) << (b & 31)) as i64), // v_bfm_b32
        0x296 => alu.pack(F32, |a| number::to_half_toward_zero(as_float(a)) as i64), // v_cvt_pkrtz_f16_f32
        0x297 => alu.pack(U32, |a| U16.saturate(a)), // v_cvt_pk_u16_u32
        0x298 => alu.pack(I32, |a| I16.saturate(a)), // v_cvt_pk_i16_i32
        0x29c => alu.int(I32, add),                  // v_add_i32
        0x29d => alu.int(I32, subtract),             // v_sub_i32
        0x29e => alu.int(I16, add),                  // v_add_i16
        0x29f => alu.int(I16, subtract),             // v_sub_i16
        0x2a0 => alu.pack(F16, |a| number::to_half(as_float(a)) as i64), // v_pack_b32_f16
        0x2a1 => alu.float(F32, |[a, b]| if a == 0.0 || b == 0.0 { 0.0 } else { a * b }), // v_mul_legacy_f32
        0x3a8 => alu.sum(I32, 8, i64::wrapping_mul), // v_dot4_i32_i8
        0x3a9 => alu.sum(U32, 8, i64::wrapping_mul), // v_dot4_u32_u8
        0x3aa => alu.sum(I32, 4, i64::wrapping_mul), // v_dot8_i32_i4
        0x3ab => alu.sum(U32, 4, i64::wrapping_mul), // v_dot8_u32_u4
        _ => Err(UNKNOWN_OPCODE),
    }
}

fn u24(value: i64) -> i64 {
    value & 0xff_ffff
}

fn i24(value: i64) -> i64 {
    sign_extend(value as u64, 24)
}

fn add([a, b]: [i64; 2]) -> i64 {
    a + b
}

fn subtract([a, b]: [i64; 2]) -> i64 {
    a - b
}

fn mad([a, b, c]: [i64; 3]) -> i64 {
    a * b + c
}

fn distance(a: i64, b: i64) -> i64 {
    (a - b).abs()
}

fn least<const N: usize>(values: [i64; N]) -> i64 {
    values.into_iter().fold(i64::MAX, i64::min)
}

fn greatest<const N: usize>(values: [i64; N]) -> i64 {
    values.into_iter().fold(i64::MIN, i64::max)
}

fn middle([a, b, c]: [i64; 3]) -> i64 {
    c.clamp(a.min(b), a.max(b))
}

fn permute_bytes([high, low, selectors]: [i64; 3]) -> i64 {
    let bytes = (high << 32 | low).to_le_bytes();
    let pick = |selector: u8| match usize::from(selector) {
        index @ 0..8 => bytes[index],
        index @ 8..12 => (bytes[2 * (index - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 0xff,
    };
    u32::from_le_bytes((selectors as u32).to_le_bytes().map(pick)).into()
}

fn fma([a, b, c]: [f64; 3]) -> f64 {
    a.mul_add(b, c)
}

fn min3([a, b, c]: [f64; 3]) -> f64 {
    min([min([a, b]), c])
}

fn max3([a, b, c]: [f64; 3]) -> f64 {
    max([max([a, b]), c])
}

fn rsqrt(value: f64) -> f64 {
    value.sqrt().recip()
}

fn mantissa(value: f64) -> f64 {
    frexp(value).0
}

fn sin_turns(turns: f64) -> f64 {
    (turns % 1.0 * TAU).sin()
}

fn cos_turns(turns: f64) -> f64 {
    (turns % 1.0 * TAU).cos()
}
