//! Layouts to and from C's `DLTensor`.

use smallvec::SmallVec;

use super::metadata::{INLINE_DIMS, Layout};
use super::validate::check_rank;
use crate::error::{LayoutError, Result};
use crate::ffi::DLTensor;

/// The extents and then the strides that a `DLTensor` points to.
#[derive(Default)]
pub(crate) struct HeaderDims(SmallVec<[i64; INLINE_DIMS]>);

impl HeaderDims {
    /// Stores the extents and strides of `layout`, and returns a header that is valid until `self` moves.
    #[inline]
    pub(crate) fn write_header(&mut self, layout: &Layout) -> DLTensor {
        let dims = layout.shape_and_strides();
        self.0 = match dims.len() {
            count @ ..=INLINE_DIMS => SmallVec::from_buf_and_len([0; INLINE_DIMS], count),
            count => SmallVec::from_vec(vec![0; count]),
        };
        for (stored, dim) in self.0.iter_mut().zip(dims) {
            *stored = dim.cast_signed() as i64;
        }
        layout.to_header(self.0.as_mut_ptr())
    }

    /// Whether `header` and these dims are still what [`write_header`](Self::write_header) made of `layout`.
    #[inline]
    pub(crate) fn is_unchanged(&self, header: &DLTensor, layout: &Layout) -> bool {
        let mut pairs = self.0.iter().zip(layout.shape_and_strides());
        *header == layout.to_header(self.as_ptr()) && pairs.all(|(&stored, dim)| stored == dim.cast_signed() as i64)
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *const i64 {
        self.0.as_ptr()
    }
}

impl Layout {
    /// Copies a C header and validates it.
    ///
    /// # Safety
    ///
    /// `header.shape` and `header.strides` are each null or point to `header.ndim` values.
    #[inline]
    pub(crate) unsafe fn from_header(header: &DLTensor) -> Result<Self> {
        let mut layout = Self::scalar(header.data.cast(), header.dtype.into(), header.device.into());
        // SAFETY: the caller guarantees the header's pointers.
        unsafe { layout.read_header(header) }.map(|()| layout)
    }

    /// As [`from_header`](Self::from_header), in place. After an error, the layout is not valid.
    ///
    /// # Safety
    ///
    /// `header.shape` and `header.strides` are each null or point to `header.ndim` values.
    #[inline]
    pub(crate) unsafe fn read_header(&mut self, header: &DLTensor) -> Result<()> {
        let rank = check_rank(header.ndim)?;
        if rank > 0 && header.shape.is_null() {
            return Err(LayoutError::NullShape { rank }.into());
        }
        // SAFETY: `values` is never null, so it points to `rank` values, and `axis` is below `rank`.
        let read = |values: *mut i64, axis| unsafe { values.add(axis).read_unaligned() };
        if let Some(axis) = (0..rank).find(|&axis| isize::try_from(read(header.shape, axis)).is_err()) {
            return Err(LayoutError::ExtentOutOfRange { axis, extent: read(header.shape, axis) }.into());
        }
        // On a 32-bit target, a stride that does not fit becomes one that `validate` rejects.
        let read_stride = |axis| isize::try_from(read(header.strides, axis)).unwrap_or(isize::MIN);
        (self.data, self.dtype, self.device) = (header.data.cast(), header.dtype.into(), header.device.into());
        (self.byte_offset, self.padded) = (0, false);
        self.set_axes(
            rank,
            |axis| read(header.shape, axis) as usize,
            |axis| (!header.strides.is_null()).then(|| read_stride(axis)),
        );
        if header.byte_offset != 0 {
            self.add_byte_offset(header.byte_offset.into())?;
        }
        self.validate()
    }

    /// The C header, given the address of this layout's extents and then its strides.
    #[inline]
    pub(crate) fn to_header(&self, dims: *const i64) -> DLTensor {
        DLTensor {
            data: if self.is_empty() { std::ptr::null_mut() } else { self.data.cast() },
            device: self.device.into(),
            ndim: self.rank() as i32,
            dtype: self.dtype.into(),
            shape: dims.cast_mut(),
            strides: dims.cast_mut().wrapping_add(self.rank()),
            byte_offset: self.byte_offset,
        }
    }
}
