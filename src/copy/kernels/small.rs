//! Element-by-element copies, for tensors so small that planning would take longer.

use super::unit::{copy_unit, specialize_width};
use crate::layout::Layout;

/// Copies the elements of `src` to `dst` in row-major order.
///
/// # Safety
///
/// `src` is readable and not empty, and `dst` has capacity for its elements and does not overlap it.
pub(in crate::copy) unsafe fn copy_small(src: &Layout, dst: *mut u8) {
    let size = src.dtype.size();
    // SAFETY: the shape and strides are those of the readable `src`, and `WIDTH` is 0 or `size`.
    unsafe { specialize_width!(size, [1, 2, 4, 8], copy_axes(src.shape(), src.strides(), src.data, dst, size)) };
}

/// Returns the end of the copied elements in the destination.
///
/// # Safety
///
/// `shape` and `strides` describe readable elements of `width` bytes at `src`, `dst` has capacity for
/// them, and `WIDTH` is 0 or `width`.
unsafe fn copy_axes<const WIDTH: usize>(
    shape: &[usize],
    strides: &[isize],
    src: *const u8,
    mut dst: *mut u8,
    width: usize,
) -> *mut u8 {
    let width = if WIDTH == 0 { width } else { WIDTH };
    let (row_count, row_stride, len, stride) = match (shape, strides) {
        (&[row_count, len], &[row_stride, stride]) => (row_count, row_stride, len, stride),
        (&[len], &[stride]) => (1, 0, len, stride),
        (&[len, ref shape @ ..], &[stride, ref strides @ ..]) => {
            for index in 0..len as isize {
                // SAFETY: `index < len` selects a sub-tensor, and `dst` is the end of the previous one.
                dst = unsafe {
                    copy_axes::<WIDTH>(shape, strides, src.offset(index * stride * width as isize), dst, width)
                };
            }
            return dst;
        }
        _ => (1, 0, 1, 0),
    };
    for row in 0..row_count as isize {
        for column in 0..len as isize {
            // SAFETY: `row` and `column` are in bounds, and `dst` advances once for each element.
            unsafe {
                copy_unit::<WIDTH>(src.offset((row * row_stride + column * stride) * width as isize), dst, width);
                dst = dst.add(width);
            }
        }
    }
    dst
}
