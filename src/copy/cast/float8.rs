//! Lookup tables that decode 8-bit floats.

use crate::dtype::DType;

/// Which bit patterns of an 8-bit float are not finite.
#[derive(Clone, Copy)]
enum NonFinite {
    /// The maximum exponent, as in IEEE 754.
    Ieee,
    /// NaN is all ones.
    AllOnes,
    /// NaN has the encoding of negative zero.
    NegativeZero,
}

const fn compute_power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((1023 + exponent) as u64) << 52) as f32
}

const fn build_table(mantissa_bits: u32, bias: i32, non_finite: NonFinite) -> [f32; 256] {
    let mut table = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        let (exponent, mantissa) = ((byte & 0x7f) >> mantissa_bits, byte & ((1 << mantissa_bits) - 1));
        let is_max_exponent = exponent == 0x7f >> mantissa_bits;
        let magnitude = match non_finite {
            NonFinite::Ieee if is_max_exponent && mantissa == 0 => f32::INFINITY,
            NonFinite::Ieee if is_max_exponent => f32::NAN,
            NonFinite::AllOnes if byte & 0x7f == 0x7f => f32::NAN,
            NonFinite::NegativeZero if byte == 0x80 => f32::NAN,
            _ if exponent == 0 => mantissa as f32 * compute_power_of_two(1 - bias - mantissa_bits as i32),
            _ => {
                (mantissa + (1 << mantissa_bits)) as f32
                    * compute_power_of_two(exponent as i32 - bias - mantissa_bits as i32)
            }
        };
        table[byte] = if byte < 0x80 { magnitude } else { -magnitude };
        byte += 1;
    }
    table
}

/// e8m0 has only an exponent, with no sign and no zero.
const fn build_e8m0_table() -> [f32; 256] {
    let mut table = [f32::NAN; 256];
    let mut byte = 0;
    while byte < 255 {
        table[byte] = compute_power_of_two(byte as i32 - 127);
        byte += 1;
    }
    table
}

/// The value of each byte, if `dtype` is an 8-bit float.
pub(super) fn get_float8_table(dtype: DType) -> Option<&'static [f32; 256]> {
    Some(match dtype {
        DType::F8_E3M4 => &const { build_table(4, 3, NonFinite::Ieee) },
        DType::F8_E4M3 => &const { build_table(3, 7, NonFinite::Ieee) },
        DType::F8_E4M3B11FNUZ => &const { build_table(3, 11, NonFinite::NegativeZero) },
        DType::F8_E4M3FN => &const { build_table(3, 7, NonFinite::AllOnes) },
        DType::F8_E4M3FNUZ => &const { build_table(3, 8, NonFinite::NegativeZero) },
        DType::F8_E5M2 => &const { build_table(2, 15, NonFinite::Ieee) },
        DType::F8_E5M2FNUZ => &const { build_table(2, 16, NonFinite::NegativeZero) },
        DType::F8_E8M0FNU => &const { build_e8m0_table() },
        _ => return None,
    })
}
