//! Layouts that address all or some of the bytes of another. Each result is valid if its source is.

use std::ops::Bound;

use super::metadata::{Layout, PerAxis};
use super::validate::check_rank;
use crate::dtype::DType;
use crate::error::{DTypeError, LayoutError, Result};

impl Layout {
    /// Moves the element at index zero by `byte_offset`.
    pub(crate) fn add_byte_offset(&mut self, byte_offset: i128) -> Result<()> {
        let overflow = |_| LayoutError::ByteOffsetOverflow { byte_offset };
        if !self.device.has_addresses() {
            self.byte_offset = (i128::from(self.byte_offset) + byte_offset).try_into().map_err(overflow)?;
        } else if !self.is_empty() && !self.data.is_null() {
            self.data = self.data.with_addr((self.data.addr() as i128 + byte_offset).try_into().map_err(overflow)?);
        }
        Ok(())
    }

    /// Replaces the axes, with `None` for row-major strides. The result is not validated.
    pub(crate) fn with_axes(&self, shape: &[usize], strides: Option<&[isize]>) -> Result<Self> {
        if let Some(strides) = strides.filter(|strides| strides.len() != shape.len()) {
            return Err(LayoutError::StrideCount { expected: shape.len(), actual: strides.len() }.into());
        }
        let mut layout = Self::scalar(self.data, self.dtype, self.device);
        layout.set_axes(check_rank(shape.len())?, |axis| shape[axis], |axis| strides.map(|strides| strides[axis]));
        (layout.padded, layout.byte_offset) = (self.padded, self.byte_offset);
        Ok(layout)
    }

    fn with_element_offset(mut self, offset: isize) -> Result<Self> {
        if offset != 0 && !self.is_empty() {
            if self.is_packed() {
                return Err(DTypeError::Packed(self.dtype).into());
            }
            self.add_byte_offset(offset as i128 * self.dtype.size() as i128)?;
        }
        Ok(self)
    }

    /// The same contiguous elements under another shape.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.check_contiguous()?;
        let layout = self.with_axes(shape, None)?;
        if layout.len() != self.len() {
            let (expected, actual) = (self.len(), layout.len());
            return Err(LayoutError::ElementCount { shape: shape.into(), expected, actual }.into());
        }
        layout.validate()?;
        Ok(layout)
    }

    /// Any layout inside this contiguous one, with its element at index zero at `offset`.
    pub(crate) fn restride(&self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        self.check_contiguous()?;
        let layout = self.with_axes(shape, Some(strides))?.with_element_offset(offset.min(self.len()) as isize)?;
        layout.validate_within(offset, self.len())?;
        Ok(layout)
    }

    /// The layout whose axis `i` is this one's axis `order[i]`.
    pub(crate) fn permute(&self, order: &[usize]) -> Result<Self> {
        let rank = self.rank();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            return Err(LayoutError::Permutation { order: order.into(), rank }.into());
        }
        let mut layout = self.clone();
        layout.set_axes(rank, |axis| self.shape()[order[axis]], |axis| Some(self.strides()[order[axis]]));
        Ok(layout)
    }

    pub(crate) fn get_extent(&self, axis: usize) -> Result<usize> {
        self.shape().get(axis).copied().ok_or_else(|| LayoutError::AxisOutOfRange { axis, rank: self.rank() }.into())
    }

    /// Every `step`th index of `range` along `axis`. A negative step starts from the end of the range.
    pub(crate) fn slice_axis(&self, axis: usize, range: (Bound<usize>, Bound<usize>), step: isize) -> Result<Self> {
        let extent = self.get_extent(axis)?;
        let start = match range.0 {
            Bound::Included(start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.1 {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => end,
            Bound::Unbounded => extent,
        };
        if start > end || end > extent || step == 0 {
            return Err(LayoutError::Slice { start, end, step, extent }.into());
        }
        let (mut shape, mut strides) = (PerAxis::from_slice(self.shape()), PerAxis::from_slice(self.strides()));
        let first = if step < 0 { end.saturating_sub(1) } else { start };
        // The products wrap only if the result is empty or has extent 1 on this axis, and are then unused.
        let offset = (first as isize).wrapping_mul(strides[axis]);
        (shape[axis], strides[axis]) = ((end - start).div_ceil(step.unsigned_abs()), strides[axis].wrapping_mul(step));
        self.with_axes(&shape, Some(&strides))?.with_element_offset(offset)
    }

    /// The same bits as another dtype of the same width.
    pub(crate) fn reinterpret(&self, dtype: DType) -> Result<Self> {
        if dtype.element_bits() != self.dtype.element_bits() {
            return Err(DTypeError::Width { expected: dtype, actual: self.dtype }.into());
        }
        let mut layout = self.clone();
        layout.dtype = dtype;
        Ok(layout)
    }

    /// The bytes of this contiguous layout, as one axis of `uint8`.
    pub(crate) fn to_bytes(&self) -> Result<Self> {
        self.check_contiguous()?;
        let mut layout = Self::contiguous(self.data, DType::U8, self.device, &[self.copy_size()?]);
        layout.byte_offset = self.byte_offset;
        Ok(layout)
    }

    /// This contiguous layout of `uint8` as a row-major one that occupies exactly the same bytes.
    pub(crate) fn bytes_as(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        self.check_dtype::<u8>()?;
        self.check_contiguous()?;
        let mut layout = self.with_axes(shape, None)?;
        layout.dtype = dtype;
        layout.validate()?;
        let (expected, actual) = (layout.copy_size()?, self.len());
        if expected != actual {
            return Err(LayoutError::ByteCount { dtype, shape: shape.into(), expected, actual }.into());
        }
        Ok(layout)
    }
}
