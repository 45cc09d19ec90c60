//! The pairs of dtypes that have a direct loop, and the instruction sets that each is compiled for.
//!
//! `#[inline(always)]` here compiles a loop with the target features of its caller.

use half::{bf16, f16};
use num_complex::Complex;

use super::scalar::{Source, Target};
use crate::copy::simd::{run_up_to_avx2, run_up_to_avx512};
use crate::dtype::DType;
use crate::element::Element;

/// Casts `len` contiguous elements, and returns whether all of them fit.
///
/// # Safety
///
/// `src` has `len` readable source elements at any alignment. `dst` is aligned, has capacity for `len`
/// target elements, and does not overlap `src`.
pub(super) type CastLoop = unsafe fn(src: *const u8, dst: *mut u8, len: usize) -> bool;

type Complex64 = Complex<f32>;
type Complex128 = Complex<f64>;

/// The direct loop from `src` to `dst`, if there is one.
///
/// `i32`, `i64`, `u64`, `f32`, `f64` and the complex types have a loop to every other element type.
/// Narrower sources have a few common loops, including those that widen them to one of these. The source
/// of a loop that can fail needs an arm in `route::format_value`.
pub(super) fn find_direct_loop(src: DType, dst: DType) -> Option<CastLoop> {
    macro_rules! match_pairs {
        ($($function:ident: $source:ty => $($target:ty),*;)*) => {
            match (src, dst) {
                (DType::F32, DType::F16) => Some(cast_f32_to_f16),
                (DType::F16, DType::F32) => Some(cast_f16_to_f32),
                $($((<$source>::DTYPE, <$target>::DTYPE) => Some($function::<$source, $target>),)*)*
                _ => None,
            }
        };
    }
    match_pairs! {
        cast_avx512: u8 => f32;
        cast_avx512: i32 => i64, f32;
        cast_avx512: i64 => i32, f32, f64;
        cast_avx512: bf16 => f16, f32;
        cast_avx512: f32 => u8, i32, i64, bf16, f64;
        cast_avx512: f64 => i64, f32;

        cast_avx2: bool => u8, i32, i64, f32;
        cast_avx2: i8 => i32, f32;
        cast_avx2: u8 => bool, i16, u16, i32, i64, bf16, f64;
        cast_avx2: i16 => i32, f32;
        cast_avx2: u16 => u8, i32, f32;
        cast_avx2: u32 => i32, i64, f32;
        cast_avx2: bf16 => f64;
        cast_avx2: i32 => bool, i8, u8, i16, u16, u32, f16, bf16, f64;
        cast_avx2: i64 => bool, i8, u8, i16, u16, u32, u64;
        cast_avx2: f32 => bool, i8, i16, u16;
        cast_avx2: f64 => bool, u8, i32, f16, bf16;
        cast_avx2: u64 => i64;

        // Decoding with F16C would quiet a signaling NaN.
        cast_baseline: f16 => Complex64;
        cast_baseline: u32 => f64;
        cast_baseline: i32 => u64, Complex64, Complex128;
        cast_baseline: i64 => f16, bf16, Complex64, Complex128;
        cast_baseline: f32 => u32, u64, Complex64, Complex128;
        cast_baseline: f64 => i8, i16, u16, u32, u64, Complex64, Complex128;
        cast_baseline: u64 => bool, i8, u8, i16, u16, i32, u32, f16, bf16, f32, f64, Complex64, Complex128;
        cast_baseline: Complex64 => bool, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, Complex128;
        cast_baseline: Complex128 => bool, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, Complex64;
    }
}

/// A [`CastLoop`] from `S` to `T`, compiled for the caller's instruction set.
#[inline(always)]
unsafe fn cast_baseline<S: Source, T: Target>(src: *const u8, dst: *mut u8, len: usize) -> bool {
    let (mut index, mut all_fit) = (0, true);
    while index < len {
        // SAFETY: `index < len`, both buffers have `len` elements, and `dst` is aligned.
        unsafe {
            let (value, fits) = S::cast::<T>(src.cast::<S::Bits>().add(index).read_unaligned());
            dst.cast::<T>().add(index).write(value);
            all_fit &= fits;
        }
        index += 1;
    }
    all_fit
}

/// A [`CastLoop`] from `S` to `T`, compiled for the baseline and AVX2.
pub(super) unsafe fn cast_avx2<S: Source, T: Target>(src: *const u8, dst: *mut u8, len: usize) -> bool {
    run_up_to_avx2(
        #[inline(always)]
        // SAFETY: the buffers meet the contract of `CastLoop` for `S` and `T`.
        move || unsafe { cast_baseline::<S, T>(src, dst, len) },
    )
}

/// A [`CastLoop`] from `S` to `T`, compiled for the baseline, AVX2 and AVX-512.
unsafe fn cast_avx512<S: Source, T: Target>(src: *const u8, dst: *mut u8, len: usize) -> bool {
    run_up_to_avx512(
        #[inline(always)]
        // SAFETY: the buffers meet the contract of `CastLoop` for `S` and `T`.
        move || unsafe { cast_baseline::<S, T>(src, dst, len) },
    )
}

/// A [`CastLoop`] that uses the processor's conversion instruction for whole groups of 16 elements.
unsafe fn cast_f32_to_f16(src: *const u8, dst: *mut u8, len: usize) -> bool {
    // SAFETY: both buffers have `len` elements, and `done <= len`. Each feature is detected before its use.
    unsafe {
        #[cfg(not(target_arch = "x86_64"))]
        let done = 0;
        #[cfg(target_arch = "x86_64")]
        let done = if is_x86_feature_detected!("avx512f") {
            x86::encode_f16_avx512(src.cast(), dst.cast(), len)
        } else if x86::has_f16c() {
            x86::encode_f16(src.cast(), dst.cast(), len)
        } else {
            0
        };
        done == len || cast_avx2::<f32, f16>(src.add(4 * done), dst.add(2 * done), len - done)
    }
}

/// A [`CastLoop`] that uses the processor's conversion instruction for whole groups of 16 elements.
unsafe fn cast_f16_to_f32(src: *const u8, dst: *mut u8, len: usize) -> bool {
    // SAFETY: both buffers have `len` elements, and `done <= len`. F16C is detected before its use.
    unsafe {
        #[cfg(not(target_arch = "x86_64"))]
        let done = 0;
        #[cfg(target_arch = "x86_64")]
        let done = if x86::has_f16c() { x86::decode_f16(src.cast(), dst.cast(), len) } else { 0 };
        done == len || cast_avx2::<f16, f32>(src.add(2 * done), dst.add(4 * done), len - done)
    }
}

/// Each function converts `len` elements rounded down to a multiple of 16, and returns that count. It
/// requires its target feature and `len` elements in each buffer, at any alignment.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// F16C's instructions need AVX, which a kernel or hypervisor can disable by itself.
    pub(super) fn has_f16c() -> bool {
        is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "f16c")]
    pub(super) unsafe fn decode_f16(src: *const u16, dst: *mut f32, len: usize) -> usize {
        for group in 0..len / 16 {
            for index in [16 * group, 16 * group + 8] {
                // SAFETY: `index + 8 <= len`, and the load and the store are unaligned.
                unsafe { _mm256_storeu_ps(dst.add(index), _mm256_cvtph_ps(_mm_loadu_si128(src.add(index).cast()))) };
            }
        }
        len / 16 * 16
    }

    #[target_feature(enable = "f16c")]
    pub(super) unsafe fn encode_f16(src: *const f32, dst: *mut u16, len: usize) -> usize {
        for group in 0..len / 16 {
            // SAFETY: `16 * group + 16 <= len`, and the loads and the store are unaligned.
            unsafe {
                let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(src.add(16 * group)));
                let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(src.add(16 * group + 8)));
                _mm256_storeu_si256(dst.add(16 * group).cast(), _mm256_set_m128i(high, low));
            }
        }
        len / 16 * 16
    }

    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn encode_f16_avx512(src: *const f32, dst: *mut u16, len: usize) -> usize {
        for group in 0..len / 16 {
            // SAFETY: `16 * group + 16 <= len`, and the load and the store are unaligned.
            unsafe {
                let encoded = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_loadu_ps(src.add(16 * group)));
                _mm256_storeu_si256(dst.add(16 * group).cast(), encoded);
            }
        }
        len / 16 * 16
    }
}
