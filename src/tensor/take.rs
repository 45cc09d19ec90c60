//! Moving the buffer out of a tensor.

use std::any::Any;
use std::fmt;

use triomphe::Arc;

use super::buffer::Buffer;
use super::context::{Backing, Context};
use super::handle::DlTensor;
use super::owner::OwnerHooks;
use crate::copy;
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, Result, ZeroCopyError};
use crate::layout::Layout;

/// The error of a conversion that must not copy, with the tensor, whose elements are unchanged.
///
/// `?` turns it into an [`Error`], a `PyErr` or Candle's error.
#[derive(Debug)]
#[non_exhaustive]
pub struct NotMoved {
    /// The cause.
    pub error: Error,
    /// The tensor that was to be converted.
    pub tensor: DlTensor,
}

impl fmt::Display for NotMoved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for NotMoved {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl From<NotMoved> for Error {
    fn from(not_moved: NotMoved) -> Self {
        not_moved.error
    }
}

/// Which moves a conversion makes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MovePolicy {
    /// Every possible one, because the conversion must not copy.
    Always,
    /// Only those of at least half the buffer, so that a small part does not keep a large buffer alive.
    MostOfBuffer,
}

impl MovePolicy {
    /// Whether to move a buffer of `buffer_size` bytes for the sake of the elements of `layout`.
    #[inline]
    pub(crate) fn allows(self, layout: &Layout, buffer_size: usize) -> bool {
        self == Self::Always || layout.len() * layout.dtype.size() >= buffer_size.div_ceil(2)
    }
}

/// The elements in row-major order. Moves the buffer if it is a Rust allocation that nothing else
/// holds, that starts with them, and that they fill at least half of. Otherwise makes one copy.
impl<T: Element> TryFrom<DlTensor> for Vec<T> {
    type Error = Error;

    fn try_from(mut tensor: DlTensor) -> Result<Self> {
        tensor.take_vec(MovePolicy::MostOfBuffer).or_else(|_| tensor.to_vec())
    }
}

impl DlTensor {
    /// Moves the buffer into a `Vec`, however little of it the elements fill.
    ///
    /// # Errors
    ///
    /// [`NotMoved`], which returns the tensor, if the dtype is not that of `T` or a copy would be needed.
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1u8, 2]);
    /// let clone = dl.clone();
    /// let dl = dl.into_vec_no_copy::<u8>().unwrap_err().tensor;
    /// drop(clone);
    /// assert_eq!(dl.into_vec_no_copy::<u8>()?, [1, 2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn into_vec_no_copy<T: Element>(mut self) -> Result<Vec<T>, NotMoved> {
        self.take_vec(MovePolicy::Always).map_err(|error| NotMoved { error, tensor: self })
    }

    /// After `Ok`, the handle must only be dropped.
    fn take_vec<T: Element>(&mut self, policy: MovePolicy) -> Result<Vec<T>> {
        self.layout().check_dtype::<T>()?;
        self.layout().check_contiguous()?;
        if self.is_empty() {
            return Ok(Vec::new());
        }
        let (layout, buffer) = self.get_buffer_mut()?;
        // SAFETY: `T` is the dtype's type, and both callers drop the handle after `Ok`.
        let (mut values, ()) = unsafe { take_buffer(layout, buffer, policy, |offset| (offset == 0).then_some(())) }?;
        values.truncate(layout.len());
        Ok(values)
    }

    /// The layout and the buffer, if nothing else holds that. An owner that gives one up is replaced by it.
    #[inline]
    pub(crate) fn get_buffer_mut(&mut self) -> Result<(&Layout, &mut Buffer), ZeroCopyError> {
        let is_plain_host_memory = self.device().is(Device::CPU) && self.order().is_none();
        let (layout, backing) = self.get_backing_mut().ok_or(ZeroCopyError::SharedBuffer)?;
        if is_plain_host_memory
            && let Backing::Owner(owner) = backing
            && let Some(buffer) = owner.take_buffer()
        {
            *backing = Backing::Buffer(buffer);
        }
        match backing {
            Backing::Buffer(buffer) if is_plain_host_memory => Ok((layout, buffer)),
            _ => Err(ZeroCopyError::ForeignBuffer),
        }
    }

    /// The owner of the memory, if it is an `O` and no other handle or export has it.
    pub(crate) fn get_owner_mut<O: OwnerHooks>(&mut self) -> Option<&mut O> {
        let Backing::Owner(owner) = self.get_backing_mut()?.1 else { return None };
        (&mut **owner as &mut dyn Any).downcast_mut()
    }

    /// This handle's layout and the backing of its root, if no other handle or export has them.
    #[inline]
    fn get_backing_mut(&mut self) -> Option<(&Layout, &mut Backing)> {
        self.end_views();
        let Context { layout, backing, .. } = Arc::get_mut(&mut self.context)?;
        match backing {
            Backing::Root(root) => Some((layout, &mut Arc::get_mut(root)?.backing)),
            _ => Some((layout, backing)),
        }
    }
}

/// Moves the whole of `buffer` out, if `plan_offset` accepts the index in it of the lowest element of
/// `layout`. After an error, the buffer is unchanged.
///
/// # Safety
///
/// `layout` is valid and not empty. `T` has the size of its dtype, and is valid for any bits unless
/// that is `bool`. After `Ok`, nothing accesses the elements through the buffer's former holder.
#[inline]
pub(crate) unsafe fn take_buffer<T, P>(
    layout: &Layout,
    buffer: &mut Buffer,
    policy: MovePolicy,
    plan_offset: impl FnOnce(usize) -> Option<P>,
) -> Result<(Vec<T>, P)> {
    let byte_offset = locate_in_buffer(layout, buffer, policy)?;
    if !buffer.is_allocated_for::<T>() {
        return Err(ZeroCopyError::BufferType.into());
    }
    let plan = byte_offset.is_multiple_of(size_of::<T>()).then(|| plan_offset(byte_offset / size_of::<T>()));
    let Some(plan) = plan.flatten() else { return Err(ZeroCopyError::BufferOffset { byte_offset }.into()) };
    // SAFETY: the allocation suits `T`, and `locate_in_buffer` has checked the bytes if `T` is `bool`.
    Ok((unsafe { std::mem::replace(buffer, Buffer::EMPTY).into_vec() }, plan))
}

/// The offset of the lowest element from the start of a buffer that may move.
#[inline]
fn locate_in_buffer(layout: &Layout, buffer: &mut Buffer, policy: MovePolicy) -> Result<usize> {
    let (addresses, data_start) = (layout.address_range(), buffer.data_ptr().addr());
    if !layout.device.is(Device::CPU) || addresses.start < data_start || data_start + buffer.data_size() < addresses.end
    {
        return Err(ZeroCopyError::ForeignBuffer.into());
    }
    let byte_offset = addresses.start - buffer.start_address();
    // Padding would show in a vector taken out of the result, and only dense elements suit any amount of it.
    let allows_padding = || policy == MovePolicy::Always && addresses.len() == layout.len() * layout.dtype.size();
    if !policy.allows(layout, buffer.data_size()) || (buffer.is_padded() && !allows_padding()) {
        return Err(ZeroCopyError::BufferOffset { byte_offset }.into());
    }
    if layout.dtype == DType::BOOL {
        // Foreign code may have written any byte, and a `Vec<bool>` also owns those outside the tensor.
        // SAFETY: the buffer's data is initialized, and borrowed exclusively.
        unsafe { copy::check_bools(&Layout::from_slice(buffer.data_ptr().cast::<bool>(), buffer.data_size())) }?;
    }
    Ok(byte_offset)
}
