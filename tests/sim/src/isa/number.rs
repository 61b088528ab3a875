//! Operand types, and the arithmetic that the standard library lacks.

use half::f16;

/// How an instruction reads or writes a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    F32,
    F64,
    /// One bit for each lane, in a pair of scalar registers.
    Mask,
}

impl Type {
    pub fn bits(self) -> u32 {
        match self {
            Self::U16 | Self::I16 | Self::F16 => 16,
            Self::U32 | Self::I32 | Self::F32 => 32,
            Self::U64 | Self::I64 | Self::F64 | Self::Mask => 64,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::I16 | Self::I32 | Self::I64)
    }

    /// The nearest value that an integer type of up to 32 bits can hold.
    pub fn saturate(self, value: i64) -> i64 {
        let max = ones(self.bits() - u32::from(self.is_signed())) as i64;
        value.min(max).max(if self.is_signed() { !max } else { 0 })
    }

    /// The bits of a float type's mantissa, without the implied one.
    pub fn mantissa_bits(self) -> u32 {
        match self {
            Self::F16 => 10,
            Self::F32 => 23,
            _ => 52,
        }
    }
}

/// A mask of the lowest `count` bits.
pub fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

/// The lowest `count` bits of `value`, as a signed number.
pub fn sign_extend(value: u64, count: u32) -> i64 {
    let spare = 64 - count.min(64);
    (value.unbounded_shl(spare) as i64).unbounded_shr(spare)
}

/// A count of zeros as the find-first-bit instructions give it: -1 if the search found nothing.
pub fn found_bit(zeros: u32, width: u32) -> i64 {
    if zeros < width { zeros.into() } else { -1 }
}

pub fn from_half(bits: u64) -> f64 {
    f16::from_bits(bits as u16).to_f64()
}

pub fn to_half(value: f64) -> u64 {
    // Going by way of f32 would round twice, so that step rounds to odd instead.
    let lost = ones(52 - 23);
    let sticky = if value.to_bits() & lost == 0 {
        0
    } else {
        lost + 1
    };
    f16::from_f32(f64::from_bits(value.to_bits() & !lost | sticky) as f32)
        .to_bits()
        .into()
}

pub fn to_half_toward_zero(value: f64) -> u64 {
    let nearest = to_half(value);
    nearest - u64::from(from_half(nearest).abs() > value.abs())
}

pub fn flush_f32_denormal(value: f64) -> f64 {
    if (value as f32).is_subnormal() {
        0f64.copysign(value)
    } else {
        value
    }
}

pub fn fma_f32([a, b, c]: [f64; 3]) -> f64 {
    (a as f32).mul_add(b as f32, c as f32).into()
}

/// Rounds the product too, and has no denormals.
pub fn mad_f32(operands: [f64; 3]) -> f64 {
    let [a, b, c] = operands.map(flush_f32_denormal);
    flush_f32_denormal(flush_f32_denormal(f64::from((a * b) as f32)) + c)
}

pub fn mad_f16([a, b, c]: [f64; 3]) -> f64 {
    from_half(to_half(a * b)) + c
}

/// Unlike `f64::min`, this puts -0 below +0.
pub fn min([a, b]: [f64; 2]) -> f64 {
    if a == b && a.is_sign_negative() || a < b || b.is_nan() {
        a
    } else {
        b
    }
}

pub fn max([a, b]: [f64; 2]) -> f64 {
    -min([-a, -b])
}

pub fn median([a, b, c]: [f64; 3]) -> f64 {
    if a.is_nan() || b.is_nan() || c.is_nan() {
        min([min([a, b]), c])
    } else {
        max([min([a, b]), min([max([a, b]), c])])
    }
}

/// The part above the floor, which stays below 1 when it is rounded to `ty`.
pub fn fract(value: f64, ty: Type) -> f64 {
    (value - value.floor()).clamp(0.0, 1.0 - libm::ldexp(0.5, -(ty.mantissa_bits() as i32)))
}

/// The bit that `v_cmp_class` tests for a float with these bits.
pub fn class(bits: u64, ty: Type) -> u32 {
    let mantissa = bits & ones(ty.mantissa_bits());
    let top_exponent = ones(ty.bits() - 1 - ty.mantissa_bits());
    let rank = match (bits >> ty.mantissa_bits() & top_exponent, mantissa) {
        (0, 0) => 0,
        (0, _) => 1,
        (exponent, _) if exponent < top_exponent => 2,
        (_, 0) => 3,
        _ => return (mantissa >> (ty.mantissa_bits() - 1)) as u32, // a signalling or a quiet NaN
    };
    if bits >> (ty.bits() - 1) & 1 == 1 {
        5 - rank
    } else {
        6 + rank
    }
}

/// The binary fraction of 2/π.
#[rustfmt::skip]
const TWO_OVER_PI: [u64; 19] = [
    0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561, 0xb7246e3a424dd2e0,
    0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4,
    0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
];

/// One 53-bit segment of 2/π, skipping the bits that cannot matter when reducing `angle`.
pub fn trig_preop(angle: f64, segment: u32) -> f64 {
    let exponent = (angle.to_bits() >> 52 & 0x7ff) as u32;
    let skipped = segment % 32 * 53 + exponent.saturating_sub(1077);
    let word = |index| u128::from(*TWO_OVER_PI.get(skipped as usize / 64 + index).unwrap_or(&0));
    let digits = (word(0) << 64 | word(1)) << (skipped % 64) >> (128 - 53);
    libm::ldexp(
        digits as f64,
        if exponent >= 1968 { 128 } else { 0 } - 53 - skipped as i32,
    )
}
