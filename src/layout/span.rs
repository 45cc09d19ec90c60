//! Which bytes a valid layout covers, and how its axes nest.

use std::ops::Range;

use smallvec::SmallVec;

use super::metadata::{Layout, PerAxis};
use crate::error::{DTypeError, Error, Result};

impl Layout {
    /// The elements that the span has below index zero, and from index zero upward.
    #[inline]
    pub(crate) fn element_span(&self) -> (usize, usize) {
        if self.is_contiguous() {
            return (0, self.len());
        }
        self.axes().fold((0, 1), |(below, above), (extent, stride)| {
            let distance = stride.unsigned_abs() * (extent - 1);
            if stride < 0 { (below + distance, above) } else { (below, above + distance) }
        })
    }

    /// The bytes that `element_count` consecutive elements occupy, unless that overflows.
    #[inline]
    pub(crate) fn count_bytes(&self, element_count: usize) -> Option<usize> {
        if self.is_packed() {
            (element_count as u128 * self.dtype.element_bits() as u128).div_ceil(8).try_into().ok()
        } else {
            element_count.checked_mul(self.dtype.size())
        }
    }

    /// The bytes in a row-major copy of this tensor.
    #[inline]
    pub(crate) fn copy_size(&self) -> Result<usize> {
        if self.is_packed() && !self.is_contiguous() {
            return Err(DTypeError::Packed(self.dtype).into());
        }
        let size = self.count_bytes(self.len()).filter(|&size| size <= isize::MAX as usize);
        size.ok_or_else(|| self.allocation_error())
    }

    #[cold]
    pub(crate) fn allocation_error(&self) -> Error {
        Error::Allocation { len: self.len(), dtype: self.dtype }
    }

    /// The addresses from the lowest element to the end of the highest.
    #[inline]
    pub(crate) fn address_range(&self) -> Range<usize> {
        if self.is_contiguous() && !self.is_packed() {
            return self.data.addr()..self.data.addr().wrapping_add(self.len() * self.dtype.size());
        }
        self.strided_address_range()
    }

    fn strided_address_range(&self) -> Range<usize> {
        let (below, above) = self.element_span();
        let count_bytes = |element_count| self.count_bytes(element_count).unwrap_or(0);
        self.data.addr().wrapping_sub(count_bytes(below))..self.data.addr().wrapping_add(count_bytes(above))
    }

    /// The extent and the absolute stride of each axis longer than 1, smallest stride first.
    pub(crate) fn sorted_axes(&self) -> PerAxis<(usize, usize)> {
        let mut axes = PerAxis::<(usize, usize)>::new();
        for (extent, stride) in self.axes().filter(|&(extent, _)| extent > 1) {
            let stride = stride.unsigned_abs();
            axes.insert(axes.partition_point(|&(_, other)| other < stride), (extent, stride));
        }
        axes
    }

    /// The fewest axes that visit the same elements in the same order, with strides in bytes.
    pub(crate) fn merged_axes(&self) -> SmallVec<[(usize, isize); 8]> {
        let mut merged = SmallVec::<[(usize, isize); 8]>::new();
        for (extent, stride) in self.axes().filter(|&(extent, _)| extent != 1) {
            let stride = stride * self.dtype.size() as isize;
            match merged.last_mut() {
                Some(outer) if stride.checked_mul(extent as isize) == Some(outer.1) => {
                    *outer = (outer.0 * extent, stride);
                }
                _ => merged.push((extent, stride)),
            }
        }
        merged
    }

    /// Whether two indices may address one element, by the criterion that ndarray uses.
    #[inline]
    pub(crate) fn may_overlap(&self) -> bool {
        !self.is_contiguous() && !self.has_nested_axes()
    }

    fn has_nested_axes(&self) -> bool {
        let add_axis = |distance: usize, &(extent, stride): &(usize, usize)| {
            (stride > distance).then(|| distance + (extent - 1) * stride)
        };
        self.sorted_axes().iter().try_fold(0, add_axis).is_some()
    }

    /// Whether this is a row-major layout with its axes in any order.
    pub(crate) fn is_dense(&self) -> bool {
        self.element_span() == (0, self.len()) && !self.may_overlap()
    }

    /// Whether the data lacks the alignment that C and CUDA give its dtype.
    #[inline]
    pub(crate) fn is_misaligned(&self) -> bool {
        !self.is_empty() && self.data.addr().trailing_zeros() < self.dtype.size().trailing_zeros().min(4)
    }
}
