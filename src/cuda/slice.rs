//! From cudarc's slices to handles. Never copies.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::order::{Reuse, StreamOrder};
use super::stream::Stream;
use crate::error::{Result, ZeroCopyError};
use crate::layout::Layout;
use crate::managed::{Abi, Managed};
use crate::tensor::owner::OwnerHooks;
use crate::tensor::take::MovePolicy;
use crate::{Access, Device, DlTensor, Element, Error};

/// A slice of any element type.
trait Allocation: Send + Sync {
    /// Gives the memory up without freeing it, unless the slice has other holders.
    fn leak(&mut self) -> bool;
}

impl<T> Allocation for Option<Arc<CudaSlice<T>>> {
    fn leak(&mut self) -> bool {
        let alone = self.take().and_then(|slice| Arc::try_unwrap(slice).map_err(|shared| *self = Some(shared)).ok());
        alone.map(CudaSlice::leak).is_some()
    }
}

struct SliceOwner {
    start: CUdeviceptr,
    size: usize,
    slice: Box<dyn Allocation>,
}

impl OwnerHooks for SliceOwner {}

/// Gives up a cudarc allocation that nothing else holds. Returns its address, which the caller must
/// free, and the index in it of the tensor's first element. `before_take` is the last step that may fail.
///
/// # Safety
///
/// After `Ok`, the caller uses only the tensor's metadata and its order.
pub(crate) unsafe fn take_allocation(
    tensor: &mut DlTensor,
    policy: MovePolicy,
    before_take: impl FnOnce(&DlTensor) -> Result<()>,
) -> Result<(CUdeviceptr, usize)> {
    let &SliceOwner { start, size, .. } = tensor.get_owner().ok_or(ZeroCopyError::ForeignBuffer)?;
    let (byte_offset, element_size) = (tensor.data_ptr().addr() - start as usize, tensor.dtype().size());
    let is_offset_allowed =
        byte_offset == 0 || (policy == MovePolicy::Always && byte_offset.is_multiple_of(element_size));
    if !is_offset_allowed || !policy.allows(tensor.layout(), size) {
        return Err(ZeroCopyError::BufferOffset { byte_offset }.into());
    }
    tensor.get_owner_mut::<SliceOwner>().ok_or(ZeroCopyError::SharedBuffer)?;
    before_take(tensor)?;
    if !tensor.get_owner_mut::<SliceOwner>().is_some_and(|owner| owner.slice.leak()) {
        return Err(ZeroCopyError::SharedBuffer.into());
    }
    Ok((start, byte_offset / element_size))
}

/// Forgets cudarc's guard, which would record a use of the memory where there is none.
pub(crate) fn address_only((address, guard): (CUdeviceptr, SyncOnDrop<'_>)) -> CUdeviceptr {
    std::mem::forget(guard);
    address
}

/// A handle on `slice`, whose home is the slice's stream.
///
/// # Safety
///
/// What `describe` makes of the slice's address is a checked layout inside the slice.
pub(super) unsafe fn share<T: 'static>(
    mut slice: Arc<CudaSlice<T>>,
    describe: impl FnOnce(*mut u8, Device) -> Layout,
) -> Result<DlTensor> {
    let home = Stream::of(slice.stream())?;
    let (gpu, stream) = (home.gpu, &home.cudarc);
    let _current = gpu.bind()?;
    // Asking for the address makes the stream wait for any use that cudarc has seen on others.
    let (address, access) = match Arc::get_mut(&mut slice) {
        Some(slice) => (address_only(slice.device_ptr_mut(stream)), Access::Writable),
        None => (address_only(slice.device_ptr(stream)), Access::Shared),
    };
    let layout = describe(address as *mut u8, gpu.device());
    let owner = SliceOwner { start: address, size: slice.num_bytes(), slice: Box::new(Some(slice)) };
    // SAFETY: the slice keeps the memory alive, and cudarc cannot write it through an `Arc`.
    let tensor = unsafe { DlTensor::new(layout, access, owner) };
    StreamOrder::adopt(&tensor, home.clone(), Reuse::freed_on(home)?);
    Ok(tensor)
}

/// A writable tensor with one axis, which [`with_shape`](DlTensor::with_shape) and
/// [`with_strides`](DlTensor::with_strides) lay out. Never copies.
impl<T: Element> TryFrom<CudaSlice<T>> for DlTensor {
    type Error = Error;

    fn try_from(slice: CudaSlice<T>) -> Result<Self> {
        Arc::new(slice).try_into()
    }
}

/// A read-only tensor with one axis, unless this is the slice's last reference. Never copies.
impl<T: Element> TryFrom<Arc<CudaSlice<T>>> for DlTensor {
    type Error = Error;

    fn try_from(slice: Arc<CudaSlice<T>>) -> Result<Self> {
        let len = slice.len();
        // SAFETY: this is the whole slice.
        unsafe { share(slice, |data, device| Layout::contiguous(data, T::DTYPE, device, &[len])) }
    }
}

/// Converts by way of `DlTensor`, and so is ordered on the legacy default stream.
impl<T: Element, M: Abi> TryFrom<CudaSlice<T>> for Managed<'_, M> {
    type Error = Error;

    fn try_from(slice: CudaSlice<T>) -> Result<Self> {
        DlTensor::try_from(slice).map(Self::from)
    }
}

/// Converts by way of `DlTensor`, and so is ordered on the legacy default stream.
impl<T: Element, M: Abi> TryFrom<Arc<CudaSlice<T>>> for Managed<'_, M> {
    type Error = Error;

    fn try_from(slice: Arc<CudaSlice<T>>) -> Result<Self> {
        DlTensor::try_from(slice).map(Self::from)
    }
}
