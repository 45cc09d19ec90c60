//! Copies into an existing tensor with any strides.

use super::bools::check_bools;
use super::cast::Cast;
use super::contiguous::copy_to_contiguous;
use super::execute::execute_plan;
use super::plan::Plan;
use crate::error::{DTypeError, Result};
use crate::layout::Layout;

/// Writes each element of `src` to the same index of `dst`, and no byte in the gaps of `dst`. Both can
/// have any alignment.
///
/// # Safety
///
/// 1. The host can read `src` and write `dst`, and the two share no byte.
/// 2. They have the same shape and dtype, and no two indices of `dst` address the same element.
/// 3. `cast` is `None`, or [`Cast::normalize`] of that dtype.
pub(crate) unsafe fn copy_strided(src: &Layout, dst: &Layout, cast: Option<Cast>) -> Result<()> {
    debug_assert_eq!((src.shape(), src.dtype), (dst.shape(), dst.dtype));
    debug_assert!(cast.is_none_or(|cast| cast.dst_size() == 1));
    // SAFETY: the layouts are accessible and disjoint, with one shape and dtype, and the strides of `dst`
    // address each of its elements once. A cast implies `bool` elements, which need no alignment.
    unsafe {
        if src.is_empty() {
            Ok(())
        } else if src.is_packed() || dst.is_packed() {
            copy_packed(src, dst)
        } else if dst.is_contiguous() {
            copy_to_contiguous(src, dst.data, cast)
        } else {
            // A cast costs one call for each contiguous run of `dst`, so skip it if it would change nothing.
            let cast = cast.filter(|_| check_bools(src).is_err());
            execute_plan(&Plan::new(src, dst.data, Some(dst.strides()), cast.as_ref()))
        }
    }
}

/// Copies sub-byte elements, which is possible only as one contiguous run of bits.
///
/// # Safety
///
/// The host can read `src` and write `dst`, which share no byte and have the same shape and dtype.
unsafe fn copy_packed(src: &Layout, dst: &Layout) -> Result<()> {
    if src.is_packed() != dst.is_packed() {
        return Err(DTypeError::Packed(dst.dtype).into());
    }
    let byte_count = src.copy_size().and(dst.copy_size())?;
    // The first element is in the lowest bits, so the high bits of a partial last byte are outside the tensor.
    let trailing_bits = dst.len() % 8 * (dst.dtype.element_bits() % 8) % 8;
    let full_bytes = byte_count - usize::from(trailing_bits != 0);
    // SAFETY: `copy_size` checked that both layouts are row-major, so each is one run of `byte_count` bytes.
    unsafe {
        copy_to_contiguous(&Layout::from_slice(src.data, full_bytes), dst.data, None)?;
        if trailing_bits != 0 {
            let (last_byte, keep_mask) = (dst.data.add(full_bytes), u8::MAX << trailing_bits);
            *last_byte = (*last_byte & keep_mask) | (*src.data.add(full_bytes) & !keep_mask);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::device::Device;
    use crate::dtype::DType;

    fn create_layout(data: *mut u8, dtype: DType, shape: &[usize], strides: &[isize]) -> Layout {
        let mut layout = Layout::scalar(data, dtype, Device::CPU);
        layout.set_axes(shape.len(), |axis| shape[axis], |axis| Some(strides[axis]));
        layout
    }

    /// A tensor inside a larger buffer of random bytes.
    struct Fixture {
        buffer: Vec<u8>,
        start: usize,
        layout: Layout,
    }

    impl Fixture {
        /// The axes are permuted, and some are reversed or have gaps. Those of a source can overlap.
        fn random(rng: &mut Rng, shape: &[usize], dtype: DType, is_src: bool) -> Self {
            let mut order = Vec::from_iter((0..shape.len()).rev());
            if rng.u8(..4) != 0 {
                rng.shuffle(&mut order);
            }
            let (mut strides, mut span, mut first_index) = (vec![0; shape.len()], 1, 0);
            let (has_gaps, has_reversals) = (rng.bool(), rng.bool());
            for axis in order {
                let stride = match rng.u8(..10) {
                    0 if has_gaps => 2 * span,
                    1 | 2 if has_gaps => span + rng.usize(1..4),
                    3 if has_gaps && is_src => rng.usize(..=span),
                    _ => span,
                };
                let (axis_span, is_reversed) =
                    (stride * shape[axis].saturating_sub(1), has_reversals && rng.u8(..3) == 0);
                strides[axis] = if is_reversed { -(stride as isize) } else { stride as isize };
                (span, first_index) = (span + axis_span, first_index + if is_reversed { axis_span } else { 0 });
            }
            let mut buffer = vec![0; span * dtype.size() + 128];
            rng.fill(&mut buffer);
            let start = 64 + first_index * dtype.size() + usize::from(rng.u8(..4) == 0);
            let layout = create_layout(buffer.as_mut_ptr().wrapping_add(start), dtype, shape, &strides);
            Self { buffer, start, layout }
        }

        /// The offset of each element in the buffer, in row-major order.
        fn list_offsets(&self) -> Vec<usize> {
            let axes = self.layout.shape().iter().zip(self.layout.strides());
            axes.fold(vec![self.start], |offsets, (&len, &stride)| {
                let stride = stride * self.layout.dtype.size() as isize;
                let expand = |offset: usize| (0..len as isize).map(move |i| offset.wrapping_add_signed(i * stride));
                offsets.into_iter().flat_map(expand).collect()
            })
        }
    }

    fn generate_shape(rng: &mut Rng, mut max_len: usize) -> Vec<usize> {
        let rank = [0, 1, 2, 2, 3, 3, 4, 5, 6, 7][rng.usize(..10)];
        let generate_extent = |_| {
            let max_extent = [4, 4, 9, 70, 600, 5000][rng.usize(..6)];
            let extent = if rng.u8(..) == 0 { 0 } else { rng.usize(1..=max_len.min(max_extent)) };
            max_len /= extent.max(1);
            extent
        };
        (0..rank).map(generate_extent).collect()
    }

    /// Compares the whole destination buffer, so that a write to a gap also fails.
    fn check_random_copy(rng: &mut Rng, dtype: DType) {
        let max_len = if rng.u8(..6) == 0 { 1_500_000 / dtype.size() } else { 3000 };
        let shape = generate_shape(rng, max_len);
        let (src, dst) = (Fixture::random(rng, &shape, dtype, true), Fixture::random(rng, &shape, dtype, false));
        let mut expected = dst.buffer.clone();
        for (src_offset, dst_offset) in src.list_offsets().into_iter().zip(dst.list_offsets()) {
            expected[dst_offset..][..dtype.size()].copy_from_slice(&src.buffer[src_offset..][..dtype.size()]);
            if dtype == DType::BOOL {
                expected[dst_offset] = u8::from(expected[dst_offset] != 0);
            }
        }
        // SAFETY: each layout is inside its own buffer, and the axes of `dst` do not overlap.
        unsafe { copy_strided(&src.layout, &dst.layout, Cast::normalize(dtype)) }.unwrap();
        assert!(dst.buffer == expected, "{dtype} {shape:?} {:?} to {:?}", src.layout.strides(), dst.layout.strides());
    }

    /// Copies three 4-bit elements over `0xff` bytes, and returns those bytes.
    fn copy_nibbles(src_stride: isize, dst_stride: isize) -> Result<[u8; 3]> {
        let (mut src_bytes, mut dst_bytes, dtype) = ([0x21u8, 0x43, 0x65], [0xffu8; 3], DType::new(1, 4, 1));
        let src = create_layout(src_bytes.as_mut_ptr(), dtype, &[3], &[src_stride]);
        let dst = create_layout(dst_bytes.as_mut_ptr(), dtype, &[3], &[dst_stride]);
        // SAFETY: three nibbles with a stride of at most 2 are inside three bytes.
        unsafe { copy_strided(&src, &dst, None) }.map(|()| dst_bytes)
    }

    #[test]
    fn random_layouts_match_reference() {
        let mut rng = Rng::with_seed(1);
        let uncommon = [DType::COMPLEX128, DType::new(1, 8, 3), DType::new(2, 16, 5), DType::new(2, 64, 9)];
        for round in 0..2400 {
            let dtypes = if round % 3 == 0 { uncommon } else { [DType::U8, DType::F16, DType::F32, DType::I64] };
            check_random_copy(&mut rng, dtypes[round % 4]);
        }
    }

    #[test]
    fn bools_are_normalized() {
        let mut rng = Rng::with_seed(2);
        (0..400).for_each(|_| check_random_copy(&mut rng, DType::BOOL));
    }

    #[test]
    fn packed_copy_preserves_trailing_bits() {
        assert_eq!(copy_nibbles(1, 1).unwrap(), [0x21, 0xf3, 0xff]);
    }

    #[test]
    fn strided_packed_copy_returns_error() {
        assert!(copy_nibbles(2, 1).is_err() && copy_nibbles(1, 2).is_err());
    }
}
