//! New host tensors. Running out of memory is an error here, and not an abort.

use std::cmp::Ordering;
use std::mem::MaybeUninit;

use super::buffer::Buffer;
use super::builder::TensorBuilder;
use super::context::Backing;
use super::handle::DlTensor;
use super::owner::Access;
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{LayoutError, Result};
use crate::layout::{Layout, check_rank};

/// Up to this many bytes, clearing a block is quicker than asking the allocator for a zeroed one.
const MAX_CLEARED_SIZE: usize = 1024;

/// A valid row-major layout that has no memory yet.
#[inline(always)]
pub(crate) fn create_prototype(shape: &[usize], dtype: DType, device: Device) -> Result<TensorBuilder> {
    let mut layout = TensorBuilder::new(std::ptr::dangling_mut(), dtype, device);
    layout.set_axes(check_rank(shape.len())?, |axis| shape[axis], |_| None);
    layout.validate()?;
    Ok(layout)
}

/// The prototype of a row-major copy of `layout` on the host.
#[inline]
pub(crate) fn create_copy_prototype(layout: &Layout) -> Result<TensorBuilder> {
    layout.copy_size()?;
    let (mut prototype, shape) =
        (TensorBuilder::new(std::ptr::dangling_mut(), layout.dtype, Device::CPU), layout.shape());
    prototype.set_axes(shape.len(), |axis| shape[axis], |_| None);
    prototype.padded = layout.padded;
    Ok(prototype)
}

/// Gives a host `prototype` writable memory that is aligned to 64 bytes.
///
/// # Safety
///
/// Unless `zeroed` is true, a `fill` that succeeds has written the given number of bytes at the given address.
#[inline(always)]
pub(crate) unsafe fn allocate_like(
    prototype: TensorBuilder,
    zeroed: bool,
    fill: impl FnOnce(*mut u8, usize) -> Result<()>,
) -> Result<DlTensor> {
    // SAFETY: the buffer has `size` bytes of data, which are zeroed or which the caller's `fill` initializes.
    unsafe { allocate_with(prototype, |size, alignment| Buffer::allocate_aligned(size, alignment, zeroed), fill) }
}

/// As [`allocate_like`], in the buffer that `allocate` returns for a size and an alignment.
///
/// # Safety
///
/// The buffer's data has that size and alignment, and is initialized once `fill` succeeds.
#[inline(always)]
pub(crate) unsafe fn allocate_with(
    mut prototype: TensorBuilder,
    allocate: impl FnOnce(usize, usize) -> Option<Buffer>,
    fill: impl FnOnce(*mut u8, usize) -> Result<()>,
) -> Result<DlTensor> {
    let size = prototype.copy_size()?;
    let buffer = allocate(size, prototype.dtype.element_alignment()).ok_or_else(|| prototype.allocation_error())?;
    fill(buffer.data_ptr(), size)?;
    prototype.data = buffer.data_ptr();
    // SAFETY: the layout is row-major, and its `size` bytes are the data of the buffer, which nothing else can access.
    Ok(unsafe { prototype.finish(Access::Writable, Backing::Buffer(buffer)) })
}

impl DlTensor {
    /// Creates a host tensor whose bytes are all zero: row-major, writable, and aligned to 64 bytes.
    ///
    /// A large one requests huge pages, and occupies no memory until it is written.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if `shape` overflows, and
    /// [`Error::Allocation`](crate::Error::Allocation) if memory is exhausted.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let mut dl = DlTensor::zeros(&[2, 2], DType::F32)?;
    /// dl.as_slice_mut::<f32>()?[3] = 1.;
    /// assert_eq!(dl.to_vec::<f32>()?, [0., 0., 0., 1.]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn zeros(shape: &[usize], dtype: DType) -> Result<Self> {
        let prototype = create_prototype(shape, dtype, Device::CPU)?;
        let is_large = prototype.copy_size()? > MAX_CLEARED_SIZE;
        // SAFETY: either the allocator or the closure zeroes all `size` bytes, which are writable.
        unsafe {
            allocate_like(prototype, is_large, |data, size| {
                data.write_bytes(0, if is_large { 0 } else { size });
                Ok(())
            })
        }
    }

    /// Creates a tensor as [`zeros`](Self::zeros) does, filled in row-major order from `values`.
    ///
    /// # Errors
    ///
    /// Those of [`zeros`](Self::zeros), and [`LayoutError::TooFewValues`] or [`LayoutError::TooManyValues`].
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::DlTensor;
    /// let squares = DlTensor::from_shape_iter(&[2, 2], (0..4).map(|i: i32| i * i))?;
    /// assert_eq!(squares.view::<i32>()?[[1, 1]], 9);
    /// assert!(DlTensor::from_shape_iter(&[2, 2], 0..3).is_err());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn from_shape_iter<T: Element>(shape: &[usize], values: impl IntoIterator<Item = T>) -> Result<Self> {
        let prototype = create_prototype(shape, T::DTYPE, Device::CPU)?;
        let expected = prototype.len();
        let fill = |data: *mut u8, _| {
            // SAFETY: the memory is new, aligned, and has capacity for `expected` elements.
            let slots = unsafe { std::slice::from_raw_parts_mut(data.cast::<MaybeUninit<T>>(), expected) };
            let actual = write_values(slots, values.into_iter());
            match actual.cmp(&expected) {
                Ordering::Equal => Ok(()),
                Ordering::Less => Err(LayoutError::TooFewValues { shape: shape.into(), expected, actual }.into()),
                Ordering::Greater => Err(LayoutError::TooManyValues { shape: shape.into(), expected }.into()),
            }
        };
        // SAFETY: `fill` succeeds only once it has written every element.
        unsafe { allocate_like(prototype, false, fill) }
    }
}

/// Writes `values` to the start of `slots`, and counts them up to one more than fit.
#[inline]
fn write_values<T>(slots: &mut [MaybeUninit<T>], values: impl Iterator<Item = T>) -> usize {
    if values.size_hint() == (slots.len(), Some(slots.len())) {
        // Without a bounds check for each value, this loop vectorizes.
        return slots.iter_mut().zip(values).map(|(slot, value)| slot.write(value)).fold(0, |count, _| count + 1);
    }
    // `fold` lets nested iterators run as nested loops.
    values.take(slots.len() + 1).fold(0, |index, value| {
        if let Some(slot) = slots.get_mut(index) {
            slot.write(value);
        }
        index + 1
    })
}
