//! From Candle's tensors to handles, managed tensors and views. Nothing here copies.

use candle_core::{CpuStorage, DeviceLocation, Tensor, Var};

use super::dtype::BufferInfo;
use super::owner::{CandleOwner, describe_buffer};
use super::storage_lock::{StorageGuard, StorageHandle};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::managed::{Abi, LockedSource, Managed, Source};
use crate::tensor::builder::TensorBuilder;
use crate::tensor::context::Backing;
use crate::tensor::dl_view::DlView;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// The DLPack device of one of Candle's, if this build supports it.
#[inline]
pub(super) fn convert_device(device: &candle_core::Device) -> Result<Device> {
    if device.is_cpu() {
        return Ok(Device::CPU);
    }
    match device.location() {
        DeviceLocation::Cpu => Ok(Device::CPU),
        DeviceLocation::Cuda { gpu_id } if cfg!(feature = "candle-cuda") => Ok(Device::CUDA.with_id(gpu_id as i32)),
        DeviceLocation::Cuda { .. } => {
            Err(Error::FeatureDisabled { feature: "candle-cuda", operation: "sharing a Candle CUDA tensor" })
        }
        DeviceLocation::Metal { .. } => Err(Error::Device { expected: Device::CPU, actual: Device::METAL }),
    }
}

/// Shares the storage, for any layout, and keeps no autograd graph alive. The handle is writable if
/// nothing else holds the storage.
///
/// # Errors
///
/// [`Error::UnsupportedDType`] for the 4- and 6-bit floats, [`Error::Device`] on Metal, and
/// [`Error::FeatureDisabled`] on CUDA without the `candle-cuda` feature.
impl TryFrom<Tensor> for DlTensor {
    type Error = Error;

    #[inline]
    fn try_from(tensor: Tensor) -> Result<Self> {
        let device = convert_device(tensor.device())?;
        let mut storage = StorageHandle::new(tensor);
        let mut is_variable = false;
        if storage.tensor().track_op() {
            is_variable = storage.tensor().is_variable() || storage.has_other_tensors();
            storage.detach();
        }
        // Uniqueness is tested first, since a buffer that is then described can no longer be replaced.
        let access = if storage.is_unique() { Access::Writable } else { Access::Shared };
        let buffer = describe_buffer(&storage.read())?;
        let mut builder = TensorBuilder::new(buffer.data, buffer.dtype, device);
        buffer.write_layout(storage.tensor().layout(), &mut builder)?;
        // SAFETY: the layout is within the buffer, which the owner keeps and checks. Candle writes only
        // under its lock, and accesses a writable buffer only after `get_original` has made it shared.
        let handle =
            unsafe { builder.finish(access, Backing::from_owner(CandleOwner::new(storage, buffer, is_variable))) };
        #[cfg(feature = "candle-cuda")]
        if let Some(owner) = CandleOwner::find(&handle).filter(|_| device.is(Device::CUDA)) {
            super::cuda::adopt(&handle, &owner.storage, access == Access::Writable)?;
        }
        Ok(handle)
    }
}

/// Shares the storage. The handle is read-only, and sees Candle's in-place writes.
impl TryFrom<&Tensor> for DlTensor {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &Tensor) -> Result<Self> {
        tensor.clone().try_into()
    }
}

/// Shares the storage. The handle is read-only, and sees each `set`.
impl TryFrom<&Var> for DlTensor {
    type Error = Error;

    fn try_from(var: &Var) -> Result<Self> {
        var.as_tensor().try_into()
    }
}

/// Converts by way of [`DlTensor`], so the result owns the tensor and holds no lock.
impl<M: Abi> TryFrom<Tensor> for Managed<'_, M> {
    type Error = Error;

    #[inline]
    fn try_from(tensor: Tensor) -> Result<Self> {
        let handle = DlTensor::try_from(tensor)?;
        // The buffer has just been checked, and the CPU has no work to order.
        Ok(if handle.device().is(Device::CPU) { Managed::from_new_handle(handle) } else { handle.into() })
    }
}

/// Borrows the tensor, read-only. On the CPU the result holds Candle's read lock, so in-place ops
/// wait until it is dropped. On CUDA no lock could hold back queued work, so it takes none.
///
/// ```compile_fail,E0597
/// let tensor = candle_core::Tensor::new(1f32, &candle_core::Device::Cpu).unwrap();
/// let raw = dlbridge::ManagedTensor::try_from(&tensor).unwrap().into_raw();
/// ```
impl<'a, M: Abi> TryFrom<&'a Tensor> for Managed<'a, M> {
    type Error = Error;

    fn try_from(tensor: &'a Tensor) -> Result<Self> {
        if !tensor.device().is_cpu() {
            return tensor.clone().try_into();
        }
        let guard = Box::new(StorageGuard::new(StorageHandle::new(tensor.clone())));
        let layout = describe_buffer(guard.storage())?.create_layout(tensor.layout())?;
        // SAFETY: the layout is within the buffer. The guard blocks Candle's writes, and its tensor
        // keeps the storage shared, so no handle on it is writable.
        Ok(unsafe { Self::new(&layout, Access::Shared, 0, Source::Locked(guard)) })
    }
}

/// As for a `&Tensor`: `set` waits until the result is dropped.
impl<'a, M: Abi> TryFrom<&'a Var> for Managed<'a, M> {
    type Error = Error;

    fn try_from(var: &'a Var) -> Result<Self> {
        var.as_tensor().try_into()
    }
}

impl LockedSource for StorageGuard {
    fn to_handle(&self) -> Result<DlTensor> {
        self.tensor().try_into()
    }
}

/// Views the arguments that Candle passes to a custom op.
///
/// # Examples
///
/// ```
/// use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, Shape, Tensor};
/// use dlbridge::{DlView, ndarray::ArrayView2};
///
/// struct Trace;
///
/// impl CustomOp1 for Trace {
///     fn name(&self) -> &'static str {
///         "trace"
///     }
///
///     fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
///         let matrix = ArrayView2::<f32>::try_from(DlView::try_from((storage, layout))?)?;
///         Ok((CpuStorage::F32(vec![matrix.diag().sum()]), Shape::from(())))
///     }
/// }
///
/// let trace = Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?.apply_op1(Trace)?;
/// assert_eq!(trace.to_scalar::<f32>()?, 5.);
/// # Ok::<(), candle_core::Error>(())
/// ```
impl<'a> TryFrom<(&'a CpuStorage, &candle_core::Layout)> for DlView<'a> {
    type Error = Error;

    fn try_from((storage, layout): (&'a CpuStorage, &candle_core::Layout)) -> Result<Self> {
        let layout = BufferInfo::from_cpu(storage)?.create_layout(layout)?;
        // SAFETY: the layout is within the buffer, which is borrowed for `'a`.
        Ok(unsafe { Self::new(layout) })
    }
}
