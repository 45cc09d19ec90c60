//! Copies and casts into a row-major buffer.

use std::mem::MaybeUninit;

use super::cast::Cast;
use super::execute::execute_plan;
use super::kernels::copy_small;
use super::plan::{LARGE_COPY_BYTES, Plan};
use crate::error::Result;
use crate::layout::Layout;

/// Copies of up to this many elements skip planning.
const MAX_SMALL_LEN: usize = 400;
/// The size of the widest element that has a cast.
const MAX_CAST_ELEMENT_BYTES: usize = 16;

/// Writes the elements of `src` to `dst` in row-major order.
///
/// # Safety
///
/// 1. The host can read `src`, which is not packed.
/// 2. `dst` has capacity for the result and does not overlap `src`.
/// 3. If there is a `cast`, its source dtype is that of `src`, and `dst` is aligned for its result.
#[inline]
pub(crate) unsafe fn copy_to_contiguous(src: &Layout, dst: *mut u8, cast: Option<Cast>) -> Result<()> {
    let len = src.len();
    // SAFETY: each branch reads the `len` elements of `src` and writes `len` results. A contiguous layout is
    // one contiguous run.
    unsafe {
        match &cast {
            _ if len == 0 => {}
            None if src.is_contiguous() && len * src.dtype.size() < LARGE_COPY_BYTES => {
                dst.copy_from_nonoverlapping(src.data, len * src.dtype.size());
            }
            None if len <= MAX_SMALL_LEN => copy_small(src, dst),
            Some(cast) if src.is_contiguous() && len < LARGE_COPY_BYTES / MAX_CAST_ELEMENT_BYTES => {
                cast.run(src.data, dst, len)?;
            }
            cast => copy_general(src, dst, cast.as_ref())?,
        }
    }
    Ok(())
}

/// The cases that are too large to inline.
///
/// # Safety
///
/// The contract of [`copy_to_contiguous`] holds, and `src` is not empty.
unsafe fn copy_general(src: &Layout, dst: *mut u8, cast: Option<&Cast>) -> Result<()> {
    let mut buffer = MaybeUninit::<[[u8; MAX_CAST_ELEMENT_BYTES]; MAX_SMALL_LEN]>::uninit();
    // SAFETY: `src` is readable and `dst` has capacity for the result. `buffer` holds `MAX_SMALL_LEN`
    // elements of any dtype that has a cast, and `copy_small` initializes those that the cast reads.
    unsafe {
        match cast {
            Some(cast) if src.len() <= MAX_SMALL_LEN => {
                copy_small(src, buffer.as_mut_ptr().cast());
                cast.run(buffer.as_ptr().cast(), dst, src.len())
            }
            _ => execute_plan(&Plan::new(src, dst, None, cast)),
        }
    }
}
