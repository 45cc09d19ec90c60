//! The layout type, its constructors and its getters.

use std::fmt;

use smallvec::SmallVec;

use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;

/// One value per axis.
pub(crate) type PerAxis<T> = SmallVec<[T; 4]>;

/// The extents and strides that are stored inline, which covers ranks up to 5.
pub(super) const INLINE_DIMS: usize = 10;

/// The address of each element.
///
/// A layout is *valid* once [`validate`](Self::validate) has passed, or if it describes a Rust slice or
/// array. No count, span or address that is computed from a valid layout overflows.
#[derive(Clone)]
pub(crate) struct Layout {
    /// The element at index zero, or the device's opaque handle.
    pub(crate) data: *mut u8,
    /// Zero, unless `data` is an opaque handle.
    pub(crate) byte_offset: u64,
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    /// Whether each element of a sub-byte type occupies a whole byte.
    pub(crate) padded: bool,
    is_contiguous: bool,
    /// The element count, saturated.
    len: usize,
    /// The extents, then the strides in elements. An axis of extent 1 has its row-major stride.
    shape_and_strides: SmallVec<[usize; INLINE_DIMS]>,
}

// SAFETY: a layout never dereferences `data`. Code that does must establish its own access.
unsafe impl Send for Layout {}
// SAFETY: a layout never dereferences `data`, and has no interior mutability.
unsafe impl Sync for Layout {}

impl Layout {
    /// A layout of rank 0.
    #[inline]
    pub(crate) fn scalar(data: *mut u8, dtype: DType, device: Device) -> Self {
        let shape_and_strides = SmallVec::new();
        Self { data, byte_offset: 0, device, dtype, padded: false, is_contiguous: true, len: 1, shape_and_strides }
    }

    /// A row-major layout.
    #[inline]
    pub(crate) fn contiguous(data: *mut u8, dtype: DType, device: Device, shape: &[usize]) -> Self {
        let mut layout = Self::scalar(data, dtype, device);
        layout.set_axes(shape.len(), |axis| shape[axis], |_| None);
        layout
    }

    /// The layout of a Rust slice.
    #[inline]
    pub(crate) fn from_slice<T: Element>(data: *const T, len: usize) -> Self {
        Self::contiguous(data.cast_mut().cast(), T::DTYPE, Device::CPU, &[len])
    }

    /// The layout of a row-major copy of this tensor at `data`.
    #[inline]
    pub(crate) fn to_contiguous(&self, data: *mut u8, device: Device) -> Self {
        let mut layout = Self::contiguous(data, self.dtype, device, self.shape());
        layout.padded = self.padded;
        layout
    }

    /// Gives each axis its extent, and its stride or else the row-major stride.
    #[inline(always)]
    pub(crate) fn set_axes(
        &mut self,
        rank: usize,
        get_extent: impl Fn(usize) -> usize,
        get_stride: impl Fn(usize) -> Option<isize>,
    ) {
        self.shape_and_strides = match 2 * rank {
            count @ ..=INLINE_DIMS => SmallVec::from_buf_and_len([0; INLINE_DIMS], count),
            count => SmallVec::from_vec(vec![0; count]),
        };
        let (shape, strides) = self.shape_and_strides.split_at_mut(rank);
        let (mut len, mut is_contiguous) = (1usize, true);
        for axis in (0..rank).rev() {
            let extent = get_extent(axis);
            let stride = get_stride(axis).filter(|_| extent != 1).map_or(len, isize::cast_unsigned);
            (shape[axis], strides[axis]) = (extent, stride);
            is_contiguous &= stride == len;
            len = len.saturating_mul(extent);
        }
        (self.len, self.is_contiguous) = (len, is_contiguous || len == 0);
        if len == 0 {
            // An empty tensor has row-major strides, as if its empty axes had one element.
            let mut row_major = 1usize;
            for (&extent, stride) in shape.iter().zip(strides).rev() {
                (*stride, row_major) = (row_major, row_major.wrapping_mul(extent.max(1)));
            }
        }
    }

    /// The extents, then the strides.
    #[inline]
    pub(crate) fn shape_and_strides(&self) -> &[usize] {
        &self.shape_and_strides
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.shape_and_strides.len() / 2
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape_and_strides[..self.rank()]
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[isize] {
        let strides = &self.shape_and_strides[self.rank()..][..self.rank()];
        // SAFETY: `isize` has the size and alignment of `usize`, and every bit pattern is valid for it.
        unsafe { std::slice::from_raw_parts(strides.as_ptr().cast(), strides.len()) }
    }

    /// The extent and the stride of each axis.
    #[inline]
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the elements are in row-major order without gaps.
    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.is_contiguous
    }

    #[inline]
    pub(crate) fn has_negative_stride(&self) -> bool {
        !self.is_contiguous && self.strides().iter().any(|&stride| stride < 0)
    }

    /// Whether elements share bytes, as 4- and 6-bit ones do.
    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        !self.dtype.element_bits().is_multiple_of(8) && !self.padded
    }

    /// The element at index zero, or an aligned dangling pointer if there is none.
    #[inline]
    pub(crate) fn typed_ptr<T>(&self) -> *mut T {
        if self.is_empty() { std::ptr::dangling_mut() } else { self.data.cast() }
    }

    /// Whether the two layouts address the same elements in the same order.
    pub(crate) fn has_same_elements(&self, other: &Self) -> bool {
        (self.data, self.dtype, self.device, self.shape_and_strides())
            == (other.data, other.dtype, other.device, other.shape_and_strides())
    }

    /// Implements `Debug` for the type called `type_name`.
    pub(crate) fn fmt_debug(&self, type_name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(type_name)
            .field("dtype", &self.dtype)
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .field("device", &self.device)
            .finish()
    }
}
