//! Checks on a layout: that it is valid, and that it suits an operation.

use super::metadata::Layout;
use crate::device::Device;
use crate::element::Element;
use crate::error::{Error, LayoutError, Result, ZeroCopyError};

/// The highest rank of a foreign tensor.
pub(crate) const MAX_RANK: usize = 64;

#[inline]
pub(crate) fn check_rank(rank: impl TryInto<i64>) -> Result<usize> {
    match rank.try_into().unwrap_or(i64::MAX) {
        rank if (0..=MAX_RANK as i64).contains(&rank) => Ok(rank as usize),
        actual => Err(LayoutError::RankOutOfRange { max: MAX_RANK, actual }.into()),
    }
}

impl Layout {
    /// Fails unless the layout is [valid](Layout).
    #[inline]
    pub(crate) fn validate(&self) -> Result<()> {
        // The usual layout is contiguous, has elements, and is far from any overflow.
        let size = self.len().checked_mul(self.dtype.size()).filter(|size| (1..=isize::MAX as usize).contains(size));
        let end = size.and_then(|size| self.data.addr().checked_add(size));
        if self.is_contiguous() && !self.data.is_null() && end.is_some() { Ok(()) } else { self.validate_fully() }
    }

    fn validate_fully(&self) -> Result<()> {
        let element_size = self.dtype.size() as isize;
        if element_size == 0 {
            return Err(LayoutError::ZeroWidth { dtype: self.dtype }.into());
        }
        let mut element_count = Some(1isize);
        for (axis, extent) in self.shape().iter().map(|extent| extent.cast_signed()).enumerate() {
            if extent < 0 {
                return Err(LayoutError::ExtentOutOfRange { axis, extent: extent as i64 }.into());
            }
            element_count = element_count.and_then(|count| count.checked_mul(extent.max(1)));
        }
        if element_count.is_none() {
            return Err(LayoutError::ElementCountOverflow { shape: self.shape().into() }.into());
        }
        if self.is_empty() {
            return Ok(());
        }
        if self.data.is_null() {
            return Err(LayoutError::NullData { shape: self.shape().into() }.into());
        }
        let add_axis = |(below, span): (isize, isize), (extent, stride): (usize, isize)| {
            let distance = stride.checked_abs()?.checked_mul(extent as isize - 1)?.checked_mul(element_size)?;
            let span = span.checked_add(distance)?;
            Some((if stride < 0 { below + distance } else { below }, span))
        };
        let Some((below, span)) = self.axes().try_fold((0, element_size), add_axis) else {
            let (shape, strides) = (self.shape().into(), self.strides().into());
            return Err(LayoutError::ByteSpanOverflow { shape, strides }.into());
        };
        let start = self.data.addr().checked_sub(below as usize).filter(|&start| start != 0);
        if start.and_then(|start| start.checked_add(span as usize)).is_none() && self.device.has_addresses() {
            return Err(LayoutError::AddressOverflow { address: self.data.addr() }.into());
        }
        Ok(())
    }

    /// Fails unless the layout is valid and stays within a buffer of `buffer_len` elements, in which
    /// the element at index zero is at `offset`.
    #[inline]
    pub(crate) fn validate_within(&self, offset: usize, buffer_len: usize) -> Result<()> {
        self.validate()?;
        let (below, above) = self.element_span();
        if self.is_empty() || (below <= offset && offset.saturating_add(above) <= buffer_len) {
            return Ok(());
        }
        Err(LayoutError::OutOfBounds { shape: self.shape().into(), strides: self.strides().into(), offset, buffer_len }
            .into())
    }

    #[inline]
    pub(crate) fn check_dtype<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE { Ok(()) } else { Err(Error::DType { expected: T::DTYPE, actual: self.dtype }) }
    }

    #[inline]
    pub(crate) fn check_aligned(&self, alignment: usize) -> Result<()> {
        let address = self.data.addr();
        if address.is_multiple_of(alignment) || self.is_empty() {
            Ok(())
        } else {
            Err(Error::Misaligned { address, alignment })
        }
    }

    #[inline]
    pub(crate) fn check_contiguous(&self) -> Result<()> {
        if self.is_contiguous() { Ok(()) } else { Err(self.not_contiguous_error()) }
    }

    #[cold]
    fn not_contiguous_error(&self) -> Error {
        ZeroCopyError::NotContiguous { shape: self.shape().into(), strides: self.strides().into() }.into()
    }

    #[inline]
    pub(crate) fn check_no_overlap(&self) -> Result<()> {
        if self.may_overlap() { Err(Error::Overlapping) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn check_on_host(&self) -> Result<()> {
        if self.device.is(Device::CPU) || self.device.is_host_accessible() {
            return Ok(());
        }
        Err(Error::Device { expected: Device::CPU, actual: self.device })
    }

    /// Checks the dtype, the device and the alignment that a view of `T` on the host needs.
    #[inline]
    pub(crate) fn check_host_view<T: Element>(&self) -> Result<()> {
        self.check_dtype::<T>()?;
        self.check_on_host()?;
        self.check_aligned(align_of::<T>())
    }
}
