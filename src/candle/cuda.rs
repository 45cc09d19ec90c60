//! The CUDA half of each Candle conversion.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use candle_core::cuda::CudaStorageSlice;
use candle_core::{CudaDevice, CudaStorage, Storage, Tensor};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::dtype::{BufferInfo, create_missing_dtype_error, create_tensor, create_tensor_at, for_each_dtype};
use super::storage_lock::StorageHandle;
use crate::cuda::parts::{
    Consumer, Current, Gpu, Reuse, Stream, StreamOrder, address_only, copy_into, take_allocation,
};
use crate::dtype::DType;
use crate::error::{DTypeError, Result};
use crate::tensor::handle::DlTensor;
use crate::tensor::take::MovePolicy;

pub(super) fn describe_buffer(storage: &CudaStorage) -> Result<BufferInfo> {
    let gpu = Gpu::of(&storage.device.cuda_stream())?;
    let _current = gpu.bind()?;
    macro_rules! describe {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match &storage.slice {
                $(CudaStorageSlice::$variant(slice) => {
                    BufferInfo { data: address_only(slice.device_ptr(slice.stream())) as *mut u8, len: slice.len(), dtype: DType::$dtype }
                })*
                _ => return Err(DTypeError::UndefinedPacking.into()),
            }
        };
    }
    Ok(for_each_dtype!(describe))
}

/// A thread with no context keeps the tensor's, as after any of Candle's own calls: cudarc needs
/// one to free the tensor that the import gives.
fn bind_for_import(tensor: &DlTensor) -> Result<Current> {
    Ok(Gpu::get(tensor.device().id())?.bind()?.or_stay())
}

/// The caller's device, or else one kept for the tensor's ordinal: two that are made separately
/// do not count as the same, and each sets up cuBLAS and cuRAND.
fn resolve_device(tensor: &DlTensor, given: Option<&candle_core::Device>) -> Result<CudaDevice> {
    static DEFAULTS: Mutex<BTreeMap<i32, CudaDevice>> = Mutex::new(BTreeMap::new());
    if let Some(device) = given {
        return Ok(device.as_cuda_device()?.clone());
    }
    let ordinal = tensor.device().id();
    let mut defaults = DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = defaults.get(&ordinal) {
        return Ok(device.clone());
    }
    Ok(defaults.entry(ordinal).or_insert(CudaDevice::new_with_stream(ordinal as usize)?).clone())
}

fn get_stream(device: &CudaDevice) -> Result<Stream> {
    Stream::of(&device.cuda_stream())
}

/// Gives a new handle its owner stream: the stream of Candle's device. The slice may have been made on
/// another, where it is also freed.
pub(super) fn adopt(tensor: &DlTensor, storage: &StorageHandle, is_writable: bool) -> Result<()> {
    let owner_stream = get_stream(storage.tensor().device().as_cuda_device()?)?;
    let _current = owner_stream.gpu.bind()?;
    // Asking for the address makes that stream wait for the work that cudarc has tracked on other streams.
    macro_rules! wait_for_tracked_work {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            if is_writable {
                match &mut *storage.write() {
                    $(Storage::Cuda(CudaStorage { slice: CudaStorageSlice::$variant(slice), .. }) => {
                        address_only(slice.device_ptr_mut(&owner_stream.cudarc));
                        Stream::of(slice.stream())?
                    })*
                    _ => return Err(DTypeError::UndefinedPacking.into()),
                }
            } else {
                match &*storage.read() {
                    $(Storage::Cuda(CudaStorage { slice: CudaStorageSlice::$variant(slice), .. }) => Stream::of(slice.stream())?,)*
                    _ => return Err(DTypeError::UndefinedPacking.into()),
                }
            }
        };
    }
    let allocation_stream = for_each_dtype!(wait_for_tracked_work);
    if allocation_stream != owner_stream {
        // `describe_buffer` has made the slice's stream wait for the tracked writes.
        owner_stream.wait_for(&allocation_stream, false)?;
    }
    StreamOrder::adopt(tensor, owner_stream, Reuse::freed_on(allocation_stream)?);
    Ok(())
}

/// Orders Candle's stream after every user of a storage that is about to return to Candle.
pub(super) fn order_return(tensor: &DlTensor, device: &candle_core::Device) -> Result<()> {
    let candle_core::Device::Cuda(device) = device else { return Ok(()) };
    let _current = bind_for_import(tensor)?;
    StreamOrder::of(tensor)?.lead_to(tensor, &get_stream(device)?, true)
}

/// Makes the owner stream of a loan's source wait for what Candle has queued on the loan.
pub(super) fn join_owner_stream(source: &DlTensor, device: &candle_core::Device) {
    if let candle_core::Device::Cuda(device) = device
        && let (Ok(order), Ok(stream)) = (StreamOrder::of(source), get_stream(device))
    {
        order.lead_home(&stream);
    }
}

/// While Candle's stream is being captured, giving up a slice would add cudarc's own waits to the graph.
pub(super) fn is_capturing(device: &candle_core::Device) -> bool {
    matches!(device, candle_core::Device::Cuda(device) if get_stream(device).is_ok_and(|stream| !stream.is_idle()))
}

/// # Safety
///
/// `address` has `len` aligned elements of `dtype` on `device`, and the result may free them.
unsafe fn create_storage(address: CUdeviceptr, len: usize, dtype: DType, device: CudaDevice) -> Result<Storage> {
    let stream = device.cuda_stream();
    macro_rules! wrap {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match dtype {
                // SAFETY: the address has `len` aligned elements, which the slice may free.
                $(DType::$dtype => CudaStorageSlice::$variant(unsafe { stream.upgrade_device_ptr(address, len) }),)*
                other => return Err(create_missing_dtype_error(other)),
            }
        };
    }
    Ok(Storage::Cuda(CudaStorage { slice: for_each_dtype!(wrap), device }))
}

/// Moves the buffer of a contiguous tensor, if it is a cudarc allocation that nothing else holds.
pub(super) fn move_tensor(
    tensor: &mut DlTensor,
    device: Option<&candle_core::Device>,
    policy: MovePolicy,
) -> Result<Tensor> {
    let _current = bind_for_import(tensor)?;
    let device = resolve_device(tensor, device)?;
    let stream = get_stream(&device)?;
    let wait_for_users = |tensor: &DlTensor| StreamOrder::of(tensor)?.lead_to(tensor, &stream, true);
    // SAFETY: after `Ok`, only the metadata and the order are used. The caller has checked the dtype,
    // and `wait_for_users` has created the order, so no later step fails and returns the handle.
    let (address, offset) = unsafe { take_allocation(tensor, policy, wait_for_users) }?;
    // SAFETY: the allocation is now owned here, and the tensor lies inside it at a whole number of elements.
    let storage = unsafe { create_storage(address, offset + tensor.len(), tensor.dtype(), device) }?;
    StreamOrder::of(tensor)?.forget_users();
    create_tensor_at(storage, offset, tensor.shape())
}

pub(super) fn copy_tensor(tensor: &DlTensor, device: Option<&candle_core::Device>) -> Result<Tensor> {
    let _current = bind_for_import(tensor)?;
    let device = resolve_device(tensor, device)?;
    let stream = device.cuda_stream();
    tensor.layout().copy_size()?;
    macro_rules! copy {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match tensor.dtype() {
                // SAFETY: the allocation is fresh, has the size of the copy, and is filled by it.
                $(DType::$dtype => unsafe {
                    let mut slice = stream.alloc::<$type>(tensor.len())?;
                    let (address, written) = slice.device_ptr_mut(&stream);
                    copy_into(tensor, address, &get_stream(&device)?)?;
                    drop(written);
                    CudaStorageSlice::$variant(slice)
                })*
                other => return Err(create_missing_dtype_error(other)),
            }
        };
    }
    Ok(create_tensor(Storage::Cuda(CudaStorage { slice: for_each_dtype!(copy), device }), tensor.shape()))
}

/// # Safety
///
/// `source` has `len` aligned elements from its first, and the storage goes to [`forget_storage`] before
/// the source is released.
pub(super) unsafe fn create_borrowed_storage(
    source: &DlTensor,
    len: usize,
    device: Option<&candle_core::Device>,
) -> Result<Storage> {
    let _current = bind_for_import(source)?;
    let device = resolve_device(source, device)?;
    StreamOrder::hand_to(source, Consumer::Known(get_stream(&device)?))?;
    // SAFETY: the elements are there, and the storage is forgotten before it can free them.
    unsafe { create_storage(source.data_ptr() as CUdeviceptr, len, source.dtype(), device) }
}

/// Drops borrowed storage without freeing its memory.
pub(super) fn forget_storage(storage: CudaStorage, source: &DlTensor) {
    join_owner_stream(source, &candle_core::Device::Cuda(storage.device.clone()));
    // cudarc would leave this device current.
    let _current = Gpu::of(&storage.device.cuda_stream()).and_then(Gpu::bind);
    macro_rules! leak {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match storage.slice {
                $(CudaStorageSlice::$variant(slice) => drop(slice.leak()),)*
                other => std::mem::forget(other),
            }
        };
    }
    for_each_dtype!(leak);
}
