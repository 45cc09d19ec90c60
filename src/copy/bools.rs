//! Validation of the bytes of a `bool` tensor.

use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::layout::Layout;

/// Returns an error if a `bool` tensor has a byte other than 0 and 1.
///
/// # Safety
///
/// The host can read the memory of `layout`.
pub(crate) unsafe fn check_bools(layout: &Layout) -> Result<()> {
    if layout.is_empty() {
        return Ok(());
    }
    // Order and repetition do not matter, so broadcast and overlapping axes reduce to their distinct bytes.
    let mut axes = SmallVec::<[(usize, usize); 4]>::new();
    for &(len, stride) in layout.sorted_axes().iter().filter(|&&(_, stride)| stride != 0) {
        match axes.last_mut() {
            Some((inner_len, inner_stride)) if stride % *inner_stride == 0 && stride / *inner_stride <= *inner_len => {
                *inner_len += (len - 1) * (stride / *inner_stride);
            }
            _ => axes.push((len, stride)),
        }
    }
    // SAFETY: from the element at the lowest address, `axes` reach exactly the bytes of the tensor.
    match unsafe { find_max_byte(layout.data.sub(layout.element_span().0), &axes) } {
        0 | 1 => Ok(()),
        byte => Err(Error::InvalidBool(byte)),
    }
}

/// # Safety
///
/// Every byte that `axes`, as lengths and strides, reach from `start` is readable.
unsafe fn find_max_byte(start: *const u8, axes: &[(usize, usize)]) -> u8 {
    // SAFETY: every index is below the length of its axis.
    unsafe {
        match *axes {
            [] => *start,
            [(len, 1)] => std::slice::from_raw_parts(start, len).iter().fold(0, |max, &byte| max.max(byte)),
            [(len, stride)] => (0..len).fold(0, |max, index| max.max(*start.add(index * stride))),
            [ref inner @ .., (len, stride)] => {
                (0..len).fold(0, |max, index| max.max(find_max_byte(start.add(index * stride), inner)))
            }
        }
    }
}
