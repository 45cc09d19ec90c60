//! The two vector operations that the transposition and the shuffle need, for each architecture.
//!
//! The methods are `#[inline(always)]` because an intrinsic is inlined only into a function that has
//! its target feature.

pub(super) use self::arch::*;

/// A vector register. It has no padding, and every bit pattern is valid.
pub(super) trait Vector: Copy {
    /// Alternates the `WIDTH`-byte lanes of `a` and `b`, and returns the two halves of the result.
    ///
    /// # Safety
    ///
    /// The processor supports the instruction set in the type's documentation.
    unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self);
}

/// A vector with a byte shuffle. Every bit pattern is a valid value.
pub(super) trait ByteShuffle: Copy {
    /// Copies bytes of `window` into `self`, whose affected bytes are zero. For vectors of `N` bytes,
    /// byte `i` is kept if `indices[i] == i`, and becomes `window[j]` if `indices[i] == N + j`.
    ///
    /// # Safety
    ///
    /// The processor supports `Standard` if `N` is 16, and `Avx512` if `N` is 64.
    unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self;
}

/// Whether [`Vector128`] has a shuffle instruction when `Standard` is supported.
pub(super) const HAS_BYTE_SHUFFLE: bool = cfg!(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_feature = "neon"),
    target_feature = "simd128"
));

/// The indices, as little-endian lanes of `width` bytes, that select one `half` of the interleaving
/// from the concatenation of two `BYTES`-byte vectors.
#[cfg(any(target_arch = "x86_64", test))]
const fn compute_interleave_indices<const BYTES: usize>(width: usize, half: usize) -> [u8; BYTES] {
    let (mut indices, lane_count, mut lane) = ([0; BYTES], BYTES / width, 0);
    while lane < lane_count {
        indices[lane * width] = (half * lane_count / 2 + lane / 2 + lane % 2 * lane_count) as u8;
        lane += 1;
    }
    indices
}

/// Applies to `$operands` the function for lanes of `$width` bytes, from those for 1, 2, 4 and 8.
macro_rules! call_for_width {
    ($width:ident, [$one:expr, $two:expr, $four:expr, $eight:expr $(,)?], $operands:tt) => {
        if const { $width == 1 } {
            $one $operands
        } else if const { $width == 2 } {
            $two $operands
        } else if const { $width == 4 } {
            $four $operands
        } else {
            $eight $operands
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{ByteShuffle, Vector, compute_interleave_indices};

    /// A baseline vector.
    pub(in crate::copy) type Vector128 = __m128i;
    /// An AVX2 vector.
    pub(in crate::copy) type Vector256 = __m256i;
    /// An AVX-512 vector.
    pub(in crate::copy) type Vector512 = __m512i;
    /// A 32-byte AVX-512 vector, which needs half as many shuffles as [`Vector256`].
    pub(in crate::copy) type Vector256Vl = __m256;

    impl Vector for Vector128 {
        #[inline(always)]
        unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
            // SAFETY: every x86-64 processor supports SSE2.
            unsafe {
                let low = call_for_width!(
                    WIDTH,
                    [_mm_unpacklo_epi8, _mm_unpacklo_epi16, _mm_unpacklo_epi32, _mm_unpacklo_epi64],
                    (a, b)
                );
                let high = call_for_width!(
                    WIDTH,
                    [_mm_unpackhi_epi8, _mm_unpackhi_epi16, _mm_unpackhi_epi32, _mm_unpackhi_epi64],
                    (a, b)
                );
                (low, high)
            }
        }
    }

    impl Vector for Vector256 {
        #[inline(always)]
        unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
            // SAFETY: the caller guarantees AVX2.
            unsafe {
                let low = call_for_width!(
                    WIDTH,
                    [_mm256_unpacklo_epi8, _mm256_unpacklo_epi16, _mm256_unpacklo_epi32, _mm256_unpacklo_epi64],
                    (a, b)
                );
                let high = call_for_width!(
                    WIDTH,
                    [_mm256_unpackhi_epi8, _mm256_unpackhi_epi16, _mm256_unpackhi_epi32, _mm256_unpackhi_epi64],
                    (a, b)
                );
                (_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high))
            }
        }
    }

    macro_rules! impl_vector_by_permutation {
        ($vector:ty, $integer:ty, $bytes:literal, $permutations:tt) => {
            impl Vector for $vector {
                #[inline(always)]
                #[allow(clippy::useless_transmute)]
                unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
                    // SAFETY: the caller guarantees AVX-512, and every transmuted type is `$bytes` plain bytes.
                    unsafe {
                        let (a, b) = (transmute::<Self, $integer>(a), transmute::<Self, $integer>(b));
                        let low = const { transmute::<[u8; $bytes], $integer>(compute_interleave_indices(WIDTH, 0)) };
                        let high = const { transmute::<[u8; $bytes], $integer>(compute_interleave_indices(WIDTH, 1)) };
                        (
                            transmute::<$integer, Self>(call_for_width!(WIDTH, $permutations, (a, low, b))),
                            transmute::<$integer, Self>(call_for_width!(WIDTH, $permutations, (a, high, b))),
                        )
                    }
                }
            }
        };
    }
    impl_vector_by_permutation!(
        Vector256Vl,
        __m256i,
        32,
        [_mm256_permutex2var_epi8, _mm256_permutex2var_epi16, _mm256_permutex2var_epi32, _mm256_permutex2var_epi64]
    );
    impl_vector_by_permutation!(
        Vector512,
        __m512i,
        64,
        [_mm512_permutex2var_epi8, _mm512_permutex2var_epi16, _mm512_permutex2var_epi32, _mm512_permutex2var_epi64]
    );

    impl ByteShuffle for Vector128 {
        #[inline(always)]
        unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self {
            // The index of a kept byte becomes negative, which selects zero.
            // SAFETY: the caller guarantees AVX2, which includes SSSE3.
            unsafe { _mm_or_si128(self, _mm_shuffle_epi8(window, _mm_sub_epi8(indices, _mm_set1_epi8(16)))) }
        }
    }

    impl ByteShuffle for Vector512 {
        #[inline(always)]
        unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self {
            // SAFETY: the caller guarantees AVX-512 with VBMI.
            unsafe { _mm512_permutex2var_epi8(self, indices, window) }
        }
    }
}

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod arch {
    use std::arch::aarch64::*;

    use super::{ByteShuffle, Vector};

    /// A baseline vector.
    pub(in crate::copy) type Vector128 = uint8x16_t;

    macro_rules! zip_lanes {
        ($to_lanes:expr, $zip_low:ident, $zip_high:ident, $to_bytes:expr) => {
            |a, b| ($to_bytes($zip_low($to_lanes(a), $to_lanes(b))), $to_bytes($zip_high($to_lanes(a), $to_lanes(b))))
        };
    }

    impl Vector for Vector128 {
        #[inline(always)]
        unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
            // SAFETY: the compilation target has NEON.
            unsafe {
                call_for_width!(
                    WIDTH,
                    [
                        |a, b| (vzip1q_u8(a, b), vzip2q_u8(a, b)),
                        zip_lanes!(vreinterpretq_u16_u8, vzip1q_u16, vzip2q_u16, vreinterpretq_u8_u16),
                        zip_lanes!(vreinterpretq_u32_u8, vzip1q_u32, vzip2q_u32, vreinterpretq_u8_u32),
                        zip_lanes!(vreinterpretq_u64_u8, vzip1q_u64, vzip2q_u64, vreinterpretq_u8_u64),
                    ],
                    (a, b)
                )
            }
        }
    }

    impl ByteShuffle for Vector128 {
        #[inline(always)]
        unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self {
            // The index of a kept byte wraps out of range, which leaves the byte unchanged.
            // SAFETY: the compilation target has NEON.
            unsafe { vqtbx1q_u8(self, window, vsubq_u8(indices, vdupq_n_u8(16))) }
        }
    }
}

#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod arch {
    use std::arch::wasm32::*;

    use super::{ByteShuffle, Vector};

    /// A baseline vector.
    pub(in crate::copy) type Vector128 = v128;

    impl Vector for Vector128 {
        #[inline(always)]
        unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
            let low = call_for_width!(
                WIDTH,
                [
                    u8x16_shuffle::<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>,
                    u16x8_shuffle::<0, 8, 1, 9, 2, 10, 3, 11>,
                    u32x4_shuffle::<0, 4, 1, 5>,
                    u64x2_shuffle::<0, 2>,
                ],
                (a, b)
            );
            let high = call_for_width!(
                WIDTH,
                [
                    u8x16_shuffle::<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>,
                    u16x8_shuffle::<4, 12, 5, 13, 6, 14, 7, 15>,
                    u32x4_shuffle::<2, 6, 3, 7>,
                    u64x2_shuffle::<1, 3>,
                ],
                (a, b)
            );
            (low, high)
        }
    }

    impl ByteShuffle for Vector128 {
        #[inline(always)]
        unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self {
            // The index of a kept byte wraps out of range, which selects zero.
            v128_or(self, u8x16_swizzle(window, u8x16_sub(indices, u8x16_splat(16))))
        }
    }
}

#[cfg(not(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_feature = "neon"),
    all(target_arch = "wasm32", target_feature = "simd128")
)))]
mod arch {
    use super::{ByteShuffle, Vector};

    /// A portable substitute for a baseline vector.
    pub(in crate::copy) type Vector128 = [u8; 16];

    fn interleave_arrays<const WIDTH: usize>(a: Vector128, b: Vector128) -> (Vector128, Vector128) {
        let mut result = [[0; 16]; 2];
        for (lane, dst) in result.as_flattened_mut().chunks_exact_mut(WIDTH).enumerate() {
            dst.copy_from_slice(&[a, b][lane % 2][lane / 2 * WIDTH..][..WIDTH]);
        }
        (result[0], result[1])
    }

    impl Vector for Vector128 {
        #[inline(always)]
        unsafe fn interleave<const WIDTH: usize>(a: Self, b: Self) -> (Self, Self) {
            call_for_width!(
                WIDTH,
                [interleave_arrays::<1>, interleave_arrays::<2>, interleave_arrays::<4>, interleave_arrays::<8>],
                (a, b)
            )
        }
    }

    impl ByteShuffle for Vector128 {
        unsafe fn insert_bytes(self, window: Self, indices: Self) -> Self {
            indices.map(|index| [self, window].as_flattened()[usize::from(index)])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::compute_interleave_indices;

    #[test]
    fn interleave_indices_alternate_operands() {
        assert_eq!(compute_interleave_indices::<8>(1, 0), [0, 8, 1, 9, 2, 10, 3, 11]);
        assert_eq!(compute_interleave_indices::<8>(2, 1), [2, 0, 6, 0, 3, 0, 7, 0]);
    }
}
