//! New handles on a tensor's memory, with another shape, part, dtype or access. Nothing here copies.

use std::ops::{Bound, RangeBounds};

use super::context::Backing;
use super::handle::DlTensor;
use super::owner::Access;
use crate::dtype::DType;
use crate::error::{LayoutError, Result};
use crate::layout::Layout;

impl DlTensor {
    /// Creates a handle with its own context on this tensor's memory.
    ///
    /// # Safety
    ///
    /// `layout` is valid and stays within the root's address range, and the memory allows `access`.
    pub(crate) unsafe fn derive(&self, layout: Layout, access: Access) -> Self {
        self.end_mutable_view();
        let root = if let Backing::Root(root) = &self.context.backing { root } else { &self.context };
        // SAFETY: the root keeps the memory alive, and its owner is the one that is checked and locked.
        unsafe { Self::from_backing(layout, access, Backing::Root(root.clone())) }.with_framework(self.framework)
    }

    /// Creates a handle with the same elements and another `access`.
    ///
    /// # Safety
    ///
    /// If `access` is `Writable`, the memory may be written.
    pub(crate) unsafe fn derive_with_access(&self, access: Access) -> Self {
        // SAFETY: the layout is unchanged, and any memory may be read.
        unsafe { self.derive(self.layout().clone(), access) }
    }

    /// Creates a handle with a layout that one of the methods in `layout/derive.rs` made from this one's.
    fn derive_part(&self, layout: Layout) -> Self {
        // The owner of `bool`s may rely on every byte being 0 or 1.
        let is_bool_reinterpreted = self.dtype() == DType::BOOL && layout.dtype != DType::BOOL;
        let access = if is_bool_reinterpreted { Access::Shared } else { self.context.access };
        // SAFETY: those methods return valid layouts within this tensor's bytes, and the access is no wider.
        unsafe { self.derive(layout, access) }
    }

    /// Returns the same contiguous elements with another shape.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`](crate::Error::NeedsCopy) if the tensor is not contiguous, and
    /// [`LayoutError::ElementCount`] if `shape` has another number of elements.
    ///
    /// # Examples
    ///
    /// ```
    /// let matrix = dlbridge::DlTensor::from(vec![0u8; 6]).with_shape(&[2, 3])?;
    /// assert_eq!(matrix.strides(), [3, 1]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn with_shape(self, shape: &[usize]) -> Result<Self> {
        Ok(self.derive_part(self.layout().reshape(shape)?))
    }

    /// Returns any layout inside a contiguous tensor, whose first element is this tensor's element
    /// number `offset`. `strides` are in elements, and may be zero or negative.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`](crate::Error::NeedsCopy) if the tensor is not contiguous, and
    /// [`LayoutError::OutOfBounds`] if the layout does not fit in it.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::DlTensor;
    /// let reversed = DlTensor::from(vec![1u8, 2, 3]).with_strides(&[3], &[-1], 2)?;
    /// assert_eq!(reversed.to_vec::<u8>()?, [3, 2, 1]);
    /// assert!(DlTensor::from(vec![1u8, 2, 3]).with_strides(&[3], &[2], 0).is_err());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn with_strides(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        Ok(self.derive_part(self.layout().restride(shape, strides, offset)?))
    }

    /// Returns the tensor whose axis `i` is this one's axis `order[i]`.
    ///
    /// # Errors
    ///
    /// [`LayoutError::Permutation`] unless `order` lists each axis once.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let planes = DlTensor::zeros(&[480, 640, 3], DType::U8)?.permute(&[2, 0, 1])?;
    /// assert_eq!((planes.shape(), planes.strides()), (&[3, 480, 640][..], &[1, 1920, 3][..]));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        Ok(self.derive_part(self.layout().permute(order)?))
    }

    /// Returns every `step`th index of `range` along `axis`. As in ndarray, a negative step starts
    /// from the end of the range.
    ///
    /// # Errors
    ///
    /// [`LayoutError::AxisOutOfRange`], or [`LayoutError::Slice`] if `range` is out of bounds or `step` is zero.
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![0u8, 1, 2, 3, 4, 5]).slice_axis(0, 1.., -2)?;
    /// assert_eq!(dl.to_vec::<u8>()?, [5, 3, 1]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn slice_axis(self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        Ok(self.derive_part(self.layout().slice_axis(axis, bounds, step)?))
    }

    /// Splits `axis` into consecutive parts of the given `lengths`. Each part is as writable as this
    /// tensor, and can be written while the others are.
    ///
    /// # Errors
    ///
    /// [`LayoutError::AxisOutOfRange`], or [`LayoutError::SplitLengths`] unless `lengths` sums to the extent.
    ///
    /// # Examples
    ///
    /// ```
    /// let mut parts = dlbridge::DlTensor::from(vec![0u8; 5]).split(0, &[2, 3])?;
    /// let [head, tail] = &mut parts[..] else { unreachable!() };
    /// let (head, tail) = (head.as_slice_mut::<u8>()?, tail.as_slice_mut::<u8>()?);
    /// std::mem::swap(&mut head[0], &mut tail[2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn split(self, axis: usize, lengths: &[usize]) -> Result<Vec<Self>> {
        let (expected, actual) = (self.layout().get_extent(axis)?, lengths.iter().map(|&length| length as u128).sum());
        if actual != expected as u128 {
            return Err(LayoutError::SplitLengths { expected, actual }.into());
        }
        let mut end = 0;
        let create_part = |length: &usize| {
            end += length;
            let bounds = (Bound::Included(end - length), Bound::Excluded(end));
            Ok(self.derive_part(self.layout().slice_axis(axis, bounds, 1)?))
        };
        lengths.iter().map(create_part).collect()
    }

    /// Returns the same bits as another dtype of the same width.
    ///
    /// A `bool` tensor becomes read-only, since its owner may rely on every byte being 0 or 1.
    ///
    /// # Errors
    ///
    /// [`DTypeError::Width`](crate::error::DTypeError::Width) if the widths differ.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let one = DlTensor::from(vec![0x3f80u16]).reinterpret(DType::BF16)?;
    /// assert_eq!(one.as_slice::<half::bf16>()?, [half::bf16::ONE]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        Ok(self.derive_part(self.layout().reinterpret(dtype)?))
    }

    /// Returns the bytes of a contiguous tensor, as one axis of `uint8`.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`](crate::Error::NeedsCopy) if the tensor is not contiguous.
    ///
    /// # Examples
    ///
    /// ```
    /// let bytes = dlbridge::DlTensor::from(vec![1.5f32]).into_bytes()?;
    /// assert_eq!(bytes.as_slice::<u8>()?, 1.5f32.to_ne_bytes());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn into_bytes(self) -> Result<Self> {
        Ok(self.derive_part(self.layout().to_bytes()?))
    }

    /// Returns contiguous `uint8` bytes as a row-major tensor of `dtype` and `shape`.
    ///
    /// The bytes need not be aligned. If they are not, a view is an error and a copy is correct.
    ///
    /// # Errors
    ///
    /// [`Error::DType`](crate::Error::DType) or [`Error::NeedsCopy`](crate::Error::NeedsCopy) unless
    /// this is contiguous `uint8`, and [`LayoutError::ByteCount`] unless the sizes are equal.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let file: Vec<u8> = [&b"abc"[..], &1.5f32.to_ne_bytes()].concat();
    /// let number = DlTensor::from(file).slice_axis(0, 3..7, 1)?.bytes_as(DType::F32, &[1, 1])?;
    /// assert_eq!(number.to_vec::<f32>()?, [1.5]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn bytes_as(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(self.derive_part(self.layout().bytes_as(dtype, shape)?))
    }

    /// Returns the same tensor, through which neither Rust nor a consumer may write.
    ///
    /// # Examples
    ///
    /// ```
    /// assert!(!dlbridge::DlTensor::from(vec![1u8]).into_read_only().is_writable());
    /// ```
    pub fn into_read_only(self) -> Self {
        let access = match self.access() {
            Access::ReadOnly => return self,
            Access::Shared => Access::Shared,
            _ => Access::ReadOnly,
        };
        // SAFETY: the access is not `Writable`.
        unsafe { self.derive_with_access(access) }
    }

    /// Treats a legacy import, which has no read-only flag, as writable. Any other tensor is returned unchanged.
    ///
    /// # Safety
    ///
    /// The producer allows writes to this memory. JAX, for one, does not.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DlTensor, ffi::DLManagedTensor};
    /// /// # Safety
    /// ///
    /// /// `raw` is an owned, writable tensor.
    /// unsafe fn import_writable(raw: *mut DLManagedTensor) -> dlbridge::Result<DlTensor> {
    ///     unsafe { Ok(DlTensor::from_raw_legacy(raw)?.assume_writable()) }
    /// }
    /// ```
    pub unsafe fn assume_writable(self) -> Self {
        if self.access() != Access::Unknown {
            return self;
        }
        // SAFETY: the caller guarantees that the producer allows writes.
        unsafe { self.derive_with_access(Access::Writable) }
    }
}
