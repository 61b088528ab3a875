//! Recovers what a thread has just stored. A watchpoint fires after the store, and a doorbell cannot be read.

use core::hint::black_box;

/// The longest of the stores that are understood.
pub const CODE_BYTES: usize = 9;

/// What the instruction that ends with `code` stored at `address`, if it is a 64-bit `mov` or `movnti` of a
/// register. `registers` are in the order of their numbers.
///
/// Code cannot be decoded backwards, so each length is tried, and believed only if its address is the right one.
#[inline(always)]
pub fn stored_value(code: &[u8; CODE_BYTES], registers: &[u64; 16], address: u64) -> Option<u64> {
    // Spelt out, as the kernel's verifier needs each length to be a constant.
    macro_rules! try_lengths {
        ($($length:literal)*) => {$(
            if let Some((to, value)) = decode(&code[CODE_BYTES - $length..], registers) && to == address {
                return Some(value);
            }
        )*};
    }
    try_lengths!(3 4 5 6 7 8 9);
    None
}

/// The address and the value, if `code` is exactly one store.
#[inline(always)]
fn decode(code: &[u8], registers: &[u64; 16]) -> Option<(u64, u64)> {
    let ([rex @ 0x48..=0x4f, 0x89, mode, rest @ ..]
    | [rex @ 0x48..=0x4f, 0x0f, 0xc3, mode, rest @ ..]) = code
    else {
        return None;
    };
    // The prefix holds the fourth bit of each register's number. Older verifiers must see the mask applied last.
    let register =
        |low: u8, bit: u8| registers[black_box(usize::from(low & 7 | (rex >> bit & 1) << 3)) & 15];
    let (base, displacement) = match (mode & 7, rest) {
        (4, [scaled, rest @ ..]) => {
            let has_index = scaled >> 3 & 7 != 4 || rex & 2 != 0;
            let index = if has_index {
                register(scaled >> 3, 1) << (scaled >> 6)
            } else {
                0
            };
            (register(*scaled, 0).wrapping_add(index), rest)
        }
        _ => (register(*mode, 0), rest),
    };
    let displacement = match (mode >> 6, displacement) {
        (0, []) => 0,
        (1, &[byte]) => (byte as i8).into(),
        (2, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]).into(),
        _ => return None,
    };
    Some((
        base.wrapping_add_signed(displacement),
        register(mode >> 3, 2),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Register N holds N thousand.
    fn value(instruction: &[u8], address: u64) -> Option<u64> {
        let mut code = [0x90; CODE_BYTES];
        code[CODE_BYTES - instruction.len()..].copy_from_slice(instruction);
        stored_value(
            &code,
            &core::array::from_fn(|number| 1000 * number as u64),
            address,
        )
    }

    #[test]
    fn the_usual_stores_are_understood() {
        assert_eq!(
            value(&[0x48, 0x89, 0x32], 2000),
            Some(6000),
            "mov [rdx], rsi"
        );
        assert_eq!(
            value(&[0x4d, 0x89, 0x34, 0x24], 12_000),
            Some(14_000),
            "mov [r12], r14"
        );
        assert_eq!(
            value(&[0x49, 0x89, 0x5d, 0xf8], 12_992),
            Some(3000),
            "mov [r13 - 8], rbx"
        );
        assert_eq!(
            value(&[0x4a, 0x89, 0x94, 0xcf, 0, 1, 0, 0], 79_256),
            Some(2000),
            "mov [rdi + r9 * 8 + 256], rdx"
        );
        assert_eq!(
            value(&[0x48, 0x0f, 0xc3, 0x31], 1000),
            Some(6000),
            "movnti [rcx], rsi"
        );
    }

    #[test]
    fn anything_else_is_unknown() {
        assert_eq!(value(&[0x48, 0x89, 0x32], 2008), None, "another address");
        assert_eq!(
            value(&[0x48, 0x87, 0x32], 2000),
            None,
            "xchg has replaced the register"
        );
        assert_eq!(value(&[0x48, 0x89, 0xf2], 2000), None, "mov rdx, rsi");
    }
}
