//! Copying one unit, with its width as a compile-time constant where possible.

/// Calls `$function::<WIDTH>`, where `WIDTH` is `$width` if that is listed and 0 otherwise.
macro_rules! specialize_width {
    ($width:expr, [$($listed:literal),*], $function:ident $arguments:tt) => {
        match $width {
            $($listed => $function::<$listed> $arguments,)*
            _ => $function::<0> $arguments,
        }
    };
}
pub(super) use specialize_width;

/// Copies `WIDTH` bytes, or `width` bytes if `WIDTH` is 0.
///
/// # Safety
///
/// That many bytes are readable at `src` and writable at `dst`, and the two ranges do not overlap.
// Inlined so that the moves use the caller's target features.
#[inline(always)]
pub(super) unsafe fn copy_unit<const WIDTH: usize>(src: *const u8, dst: *mut u8, width: usize) {
    /// Two overlapping moves of `$len` bytes copy any `width` from `$len` to twice that.
    macro_rules! copy_both_ends {
        ($len:literal) => {{
            dst.copy_from_nonoverlapping(src, $len);
            dst.add(width - $len).copy_from_nonoverlapping(src.add(width - $len), $len);
        }};
    }
    // SAFETY: no move is longer than the unit, and each starts at its start or ends at its end.
    unsafe {
        if const { WIDTH != 0 } {
            return dst.copy_from_nonoverlapping(src, WIDTH);
        }
        match width {
            4..8 => copy_both_ends!(4),
            8..16 => copy_both_ends!(8),
            16..=32 => copy_both_ends!(16),
            33..=64 => copy_both_ends!(32),
            65..=128 => copy_both_ends!(64),
            _ => dst.copy_from_nonoverlapping(src, width),
        }
    }
}
