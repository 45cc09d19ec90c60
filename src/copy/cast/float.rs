//! Conversions of 16-bit floats, in branch-free arithmetic that the compiler can vectorize.

/// Rounds to `f32` toward the neighbour with an odd last bit. Rounding the result to any format
/// at least two bits narrower equals rounding `x` directly.
#[inline]
pub(super) fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    let widened = f64::from(nearest);
    let toward_zero = nearest.to_bits() - u32::from(widened.abs() > x.abs());
    f32::from_bits(toward_zero | u32::from(widened != x))
}

/// Converts `x` to `f64`, and folds the bits that do not fit into one sticky bit.
#[inline]
pub(super) fn convert_with_sticky_bit(x: u64) -> f64 {
    (if x >> 53 == 0 { x } else { (x | ((x & 0x7ff) + 0x7ff)) & !0x7ff }) as f64
}

/// Shifts `x` right by `bits`, rounding to nearest with ties to even.
#[inline]
fn shift_and_round(x: u32, bits: u32) -> u32 {
    x.wrapping_add((1 << (bits - 1)) - 1 + ((x >> bits) & 1)) >> bits
}

#[inline]
pub(super) fn encode_bf16(x: f32) -> u16 {
    (if x.is_nan() { (x.to_bits() >> 16) | 0x40 } else { shift_and_round(x.to_bits(), 16) }) as u16
}

#[inline]
pub(super) fn decode_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The difference between the exponent biases of `f32` and `f16`, in `f32`'s exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / (1 << 14) as f32;

#[inline]
pub(super) fn encode_f16(x: f32) -> u16 {
    let magnitude = x.abs();
    let bits = if magnitude < F16_MIN_NORMAL {
        // At 0.5, one `f32` ULP equals the smallest subnormal `f16`, so the addition does the rounding.
        (magnitude + 0.5).to_bits() - 0.5f32.to_bits()
    } else if magnitude.is_nan() {
        // The same payload as the processor's instruction keeps.
        0x7e00 | ((magnitude.to_bits() >> 13) & 0x3ff)
    } else {
        shift_and_round(magnitude.to_bits() - F16_REBIAS, 13).min(0x7c00)
    };
    (bits | ((x.to_bits() >> 16) & 0x8000)) as u16
}

#[inline]
pub(super) fn decode_f16(bits: u16) -> f32 {
    let (sign, magnitude_bits) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let magnitude = if magnitude_bits < 0x400 {
        (magnitude_bits as i32 as f32 * (F16_MIN_NORMAL / 1024.0)).to_bits()
    } else {
        (magnitude_bits << 13) + if magnitude_bits < 0x7c00 { F16_REBIAS } else { 2 * F16_REBIAS }
    };
    f32::from_bits(sign | magnitude)
}
