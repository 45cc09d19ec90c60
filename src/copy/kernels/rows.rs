//! The kernels that copy a block one destination row at a time.
//!
//! `#[inline(always)]` here compiles a loop with the target features of its caller.

use super::unit::{copy_unit, specialize_width};
use crate::copy::block::Block;
use crate::copy::simd::{InstructionSet, Standard, run_up_to_avx2};

/// The size of one vector move. A wider one would cross a cache line unless the row were aligned.
const MOVE_BYTES: usize = 32;
/// From this row size, `memcpy` is faster than an inline loop.
const MEMCPY_MIN_BYTES: usize = 2048;

/// # Safety
///
/// `block` is valid, and each row is contiguous in the source.
pub(super) unsafe fn copy_contiguous_rows(block: &Block<'_>) {
    let row_bytes = block.column_count * block.width;
    #[cfg(target_arch = "x86_64")]
    if block.reuse == crate::copy::block::Reuse::Never
        && row_bytes <= 8 * MEMCPY_MIN_BYTES
        && row_bytes.is_multiple_of(MOVE_BYTES)
        && block.has_aligned_rows(MOVE_BYTES)
        && Standard::is_supported()
    {
        // SAFETY: `Standard` is AVX2, and the conditions above establish the size and alignment of the rows.
        return unsafe { stream_rows(block, row_bytes) };
    }
    run_up_to_avx2(
        #[inline(always)]
        move || {
            let (row_bytes, mut prefetcher) = (row_bytes, block.create_prefetcher(block.rows.len()));
            if row_bytes <= 2 * MOVE_BYTES || row_bytes >= MEMCPY_MIN_BYTES {
                return block.for_each_row(
                    #[inline(always)]
                    |src, dst| {
                        prefetcher.advance();
                        // SAFETY: the row is `row_bytes` contiguous bytes in the source and the destination.
                        unsafe { copy_unit::<0>(src, dst, row_bytes) };
                    },
                );
            }
            block.for_each_row(
                #[inline(always)]
                |src, dst| {
                    prefetcher.advance();
                    let (mut offset, last_offset) = (0, row_bytes - MOVE_BYTES);
                    // SAFETY: no offset exceeds `last_offset`, so every move is inside the contiguous row.
                    unsafe {
                        while offset < last_offset {
                            copy_unit::<MOVE_BYTES>(src.add(offset), dst.add(offset), MOVE_BYTES);
                            offset += MOVE_BYTES;
                            // Prevents the compiler from replacing the loop with `memcpy`.
                            std::hint::black_box(());
                        }
                        copy_unit::<MOVE_BYTES>(src.add(last_offset), dst.add(last_offset), MOVE_BYTES);
                    }
                },
            );
        },
    );
}

/// Copies contiguous rows with non-temporal stores.
///
/// # Safety
///
/// The processor supports AVX2, and `block` is valid. Each row is `row_bytes` contiguous bytes, and
/// `row_bytes` and each row's destination address are multiples of [`MOVE_BYTES`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_rows(block: &Block<'_>, row_bytes: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    let mut prefetcher = block.create_prefetcher(block.rows.len());
    // SAFETY: each move is inside its row and has an aligned destination. Each byte is written once, and
    // the fence precedes any other access.
    unsafe {
        block.for_each_row(|src, dst| {
            prefetcher.advance();
            for offset in (0..row_bytes).step_by(MOVE_BYTES) {
                _mm256_stream_si256(dst.add(offset).cast(), _mm256_loadu_si256(src.add(offset).cast()));
            }
        });
        _mm_sfence();
    }
}

/// # Safety
///
/// `block` is valid, and its columns are `stride` bytes apart in the source.
pub(super) unsafe fn copy_strided_rows(block: &Block<'_>, stride: isize) {
    // SAFETY: `WIDTH` is 0 or `block.width`, and `stride` is passed unchanged.
    unsafe { specialize_width!(block.width, [1, 2, 3, 4, 6, 8, 12, 16], specialize_stride(block, stride)) }
}

/// Makes a small `stride` a compile-time constant, so that the loop compiles to shuffles. Other strides
/// use the baseline, because AVX2 gathers are slower than scalar loads.
///
/// # Safety
///
/// The contract of [`copy_strided_rows`] holds, and `WIDTH` is 0 or `block.width`.
#[expect(clippy::neg_multiply, reason = "-1 is one of several macro arguments")]
unsafe fn specialize_stride<const WIDTH: usize>(block: &Block<'_>, stride: isize) {
    macro_rules! return_if_stride_is {
        ($($units:literal),*) => {$(
            if stride == $units * WIDTH as isize {
                return Standard::run(
                    #[inline(always)]
                    || copy_with_stride::<WIDTH>(block, $units * WIDTH as isize),
                );
            }
        )*};
    }
    // SAFETY: every call passes a value equal to `stride`, and `Standard` runs only if it is supported.
    unsafe {
        if const { matches!(WIDTH, 1 | 2 | 4 | 8) } && Standard::is_supported() {
            return_if_stride_is!(0, -1, 2, 3, 4);
        }
        copy_with_stride::<WIDTH>(block, stride);
    }
}

/// # Safety
///
/// The contract of [`copy_strided_rows`] holds, and `WIDTH` is 0 or `block.width`.
#[inline(always)]
unsafe fn copy_with_stride<const WIDTH: usize>(block: &Block<'_>, stride: isize) {
    let (column_count, width) = (block.column_count, if WIDTH == 0 { block.width } else { WIDTH });
    block.for_each_row(
        #[inline(always)]
        |src, dst| {
            for column in 0..column_count {
                // SAFETY: source columns are `stride` bytes apart, so these are the addresses of a unit.
                unsafe { copy_unit::<WIDTH>(src.offset(column as isize * stride), dst.add(column * width), width) };
            }
        },
    );
}

/// # Safety
///
/// `block` is valid.
pub(super) unsafe fn gather_rows(block: &Block<'_>) {
    // SAFETY: `WIDTH` is 0 or `block.width`.
    unsafe { specialize_width!(block.width, [1, 2, 3, 4, 6, 8, 12, 16, 32], specialize_columns(block)) }
}

/// Passes one column offset, or up to four for the common widths, as an array that stays in registers.
///
/// # Safety
///
/// `block` is valid, and `WIDTH` is 0 or `block.width`.
unsafe fn specialize_columns<const WIDTH: usize>(block: &Block<'_>) {
    // SAFETY: every arm passes the values of `block.columns`.
    unsafe {
        match *block.columns {
            [a] => gather_columns::<WIDTH>(block, [a]),
            [a, b] if const { matches!(WIDTH, 1..=4 | 8) } => gather_columns::<WIDTH>(block, [a, b]),
            [a, b, c] if const { matches!(WIDTH, 1..=4 | 8) } => gather_columns::<WIDTH>(block, [a, b, c]),
            [a, b, c, d] if const { matches!(WIDTH, 1..=4 | 8) } => gather_columns::<WIDTH>(block, [a, b, c, d]),
            _ => gather_columns::<WIDTH>(block, block.columns),
        }
    }
}

/// # Safety
///
/// `block` is valid, `WIDTH` is 0 or `block.width`, and `columns` equals `block.columns`.
unsafe fn gather_columns<const WIDTH: usize>(block: &Block<'_>, columns: impl AsRef<[isize]>) {
    let width = if WIDTH == 0 { block.width } else { WIDTH };
    let mut prefetcher = block.create_prefetcher(block.rows.len());
    block.for_each_row(|src, dst| {
        prefetcher.advance_cold();
        for (column, &offset) in columns.as_ref().iter().enumerate() {
            // SAFETY: these are the addresses that `Block` defines for the unit in this row and column.
            unsafe { copy_unit::<WIDTH>(src.wrapping_offset(offset), dst.add(column * width), width) };
        }
    });
}
