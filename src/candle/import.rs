//! To Candle's tensors: the original storage, a moved buffer, or one copy.

use candle_core::{CpuStorage, Storage, Tensor};

use super::dtype::{create_missing_dtype_error, create_tensor, create_tensor_at, for_each_dtype};
use super::export::convert_device;
use super::owner::CandleOwner;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result, ZeroCopyError};
use crate::layout::Layout;
use crate::managed::{Abi, Contents, Managed};
use crate::tensor::buffer::Buffer;
use crate::tensor::dl_view::DlView;
use crate::tensor::handle::DlTensor;
use crate::tensor::take::{MovePolicy, NotMoved, take_buffer};

/// Makes the first of these conversions that is possible:
///
/// 1. If the handle came from Candle, and no borrow without Candle's lock is live, the same storage,
///    detached from any autograd graph.
/// 2. A move of a Rust buffer that nothing else holds, that starts with the elements in row-major
///    order, and that they fill at least half of.
/// 3. One row-major copy on the same device.
///
/// # Errors
///
/// [`Error::UnsupportedDType`] or [`Error::Device`] if Candle lacks the dtype or the device, and
/// those of [`DlTensor::copy`].
impl TryFrom<DlTensor> for Tensor {
    type Error = Error;

    fn try_from(tensor: DlTensor) -> Result<Self> {
        move_or_copy(tensor, None)
    }
}

/// As for an owned handle, without the move.
impl TryFrom<&DlTensor> for Tensor {
    type Error = Error;

    fn try_from(tensor: &DlTensor) -> Result<Self> {
        match find_original(tensor, None) {
            Err(Error::NeedsCopy(_)) => copy_tensor(tensor, None),
            original => original,
        }
    }
}

/// Makes one row-major copy on the same device.
impl TryFrom<&DlView<'_>> for Tensor {
    type Error = Error;

    fn try_from(view: &DlView<'_>) -> Result<Self> {
        check_device(view.device(), None)?;
        if view.device().is_host_accessible() {
            return copy_on_host(view.layout(), || view.copy_to_buffer());
        }
        let copy_and_wait = |tensor: &DlTensor| {
            let copy = copy_tensor(tensor, None)?;
            copy.device().synchronize()?;
            Ok(copy)
        };
        // SAFETY: the closure keeps no handle, and waits for the copy that it queues.
        unsafe { view.with_temporary_handle(copy_and_wait) }
    }
}

/// Makes one row-major copy on the same device.
impl TryFrom<DlView<'_>> for Tensor {
    type Error = Error;

    fn try_from(view: DlView<'_>) -> Result<Self> {
        Self::try_from(&view)
    }
}

/// Converts as a [`DlTensor`] does if the managed tensor owns Rust memory, and otherwise makes one row-major copy.
impl<M: Abi> TryFrom<Managed<'_, M>> for Tensor {
    type Error = Error;

    fn try_from(mut managed: Managed<'_, M>) -> Result<Self> {
        managed.take_owned()?.map_or_else(|| Self::try_from(&managed), Self::try_from)
    }
}

/// Converts as a `&DlTensor` does if the managed tensor owns one, and otherwise makes one row-major copy.
impl<M: Abi> TryFrom<&Managed<'_, M>> for Tensor {
    type Error = Error;

    fn try_from(managed: &Managed<'_, M>) -> Result<Self> {
        match managed.get_contents()? {
            Contents::Tensor(tensor) => tensor.try_into(),
            Contents::View(view) => view.try_into(),
        }
    }
}

impl DlTensor {
    /// Converts as `Tensor::try_from` does, onto `device`, where the memory must be already.
    ///
    /// Candle only combines tensors of one `Device` value, so use this beside a model on CUDA.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the memory is on another device, and those of `Tensor::try_from`.
    ///
    /// # Examples
    ///
    /// ```
    /// let tensor = dlbridge::DlTensor::from(vec![1f32, 2.]).into_candle(&candle_core::Device::Cpu)?;
    /// assert_eq!(tensor.to_vec1::<f32>()?, [1., 2.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn into_candle(self, device: &candle_core::Device) -> Result<Tensor> {
        move_or_copy(self, Some(device))
    }

    /// Converts as `Tensor::try_from` does, but never copies.
    ///
    /// It also moves a buffer that the elements fill little of, or that starts before them, as those
    /// of [`copy`](Self::copy) and [`zeros`](Self::zeros) may for alignment. The result then has a start
    /// offset, as after Candle's `narrow`, which a few of Candle's ops ignore, such as `QTensor::quantize`.
    ///
    /// # Errors
    ///
    /// [`NotMoved`], which returns the tensor, if Candle lacks the dtype or a copy would be needed.
    ///
    /// # Examples
    ///
    /// ```
    /// let zeros = dlbridge::DlTensor::zeros(&[2, 3], dlbridge::DType::F32)?;
    /// assert_eq!(zeros.into_candle_no_copy()?.dims(), [2, 3]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn into_candle_no_copy(mut self) -> Result<Tensor, NotMoved> {
        move_tensor(&mut self, None, MovePolicy::Always).map_err(|error| NotMoved { error, tensor: self })
    }
}

/// Fails unless memory on `actual` can become a tensor on `device`, or on any of Candle's if that is `None`.
fn check_device(actual: Device, device: Option<&candle_core::Device>) -> Result<()> {
    let expected = match device {
        Some(device) => convert_device(device)?,
        None if actual.is(Device::CUDA) && cfg!(feature = "candle-cuda") => actual,
        None => Device::CPU,
    };
    if actual == expected || (expected == Device::CPU && actual.is_host_accessible()) {
        return Ok(());
    }
    Err(Error::Device { expected, actual })
}

/// The storage that `tensor` came from, if that is on `device`. Fails with `NeedsCopy` if only another conversion is possible.
pub(super) fn find_original(tensor: &DlTensor, device: Option<&candle_core::Device>) -> Result<Tensor> {
    check_device(tensor.device(), device)?;
    let is_on_device = |owner: &&CandleOwner| device.is_none_or(|d| d.same_device(owner.storage.tensor().device()));
    let Some(owner) = CandleOwner::find(tensor).filter(is_on_device) else {
        return Err(ZeroCopyError::ForeignBuffer.into());
    };
    #[cfg(feature = "candle-cuda")]
    super::cuda::order_return(tensor, owner.storage.tensor().device())?;
    owner.get_original(tensor)
}

fn move_or_copy(mut tensor: DlTensor, device: Option<&candle_core::Device>) -> Result<Tensor> {
    match move_tensor(&mut tensor, device, MovePolicy::MostOfBuffer) {
        Err(Error::NeedsCopy(_)) => copy_tensor(&tensor, device),
        moved => moved,
    }
}

/// The conversions that do not copy. After `Ok`, the handle must only be dropped.
fn move_tensor(tensor: &mut DlTensor, device: Option<&candle_core::Device>, policy: MovePolicy) -> Result<Tensor> {
    tensor.end_views();
    // With no other handle or export, nothing can borrow the storage, now or later.
    if tensor.is_unique()
        && tensor.device().is(Device::CPU)
        && device.is_none_or(candle_core::Device::is_cpu)
        && let Some(owner) = CandleOwner::find(tensor)
    {
        return Ok(owner.storage.tensor().clone());
    }
    match find_original(tensor, device) {
        Err(Error::NeedsCopy(ZeroCopyError::ForeignBuffer)) => {}
        original => return original,
    }
    candle_core::DType::try_from(tensor.dtype())?;
    tensor.layout().check_contiguous()?;
    if tensor.is_empty() {
        return copy_tensor(tensor, device);
    }
    #[cfg(feature = "candle-cuda")]
    if tensor.device().is(Device::CUDA) {
        return super::cuda::move_tensor(tensor, device, policy);
    }
    // Some of Candle's ops ignore a start offset, so a tensor gets one only where a copy is not allowed.
    let accept_offset = |offset| (offset == 0 || policy == MovePolicy::Always).then_some(offset);
    let (layout, buffer) = tensor.get_buffer_mut()?;
    macro_rules! take {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match layout.dtype {
                $(DType::$dtype => {
                    // SAFETY: the tensor has elements, the type has the dtype's size and is valid for
                    // any bits, and after `Ok` only the metadata is used.
                    let (mut values, offset) = unsafe { take_buffer::<$type, _>(layout, buffer, policy, accept_offset) }?;
                    values.truncate(offset + layout.len());
                    (CpuStorage::$variant(values), offset)
                })*
                other => return Err(create_missing_dtype_error(other)),
            }
        };
    }
    let (storage, offset) = for_each_dtype!(take);
    create_tensor_at(Storage::Cpu(storage), offset, tensor.shape())
}

#[cfg_attr(not(feature = "candle-cuda"), expect(unused_variables))]
pub(super) fn copy_tensor(tensor: &DlTensor, device: Option<&candle_core::Device>) -> Result<Tensor> {
    #[cfg(feature = "candle-cuda")]
    if tensor.device().is(Device::CUDA) {
        return super::cuda::copy_tensor(tensor, device);
    }
    copy_on_host(tensor.layout(), || tensor.copy_to_buffer())
}

/// `copy` is the `copy_to_buffer` of the tensor or view whose layout is `layout`.
fn copy_on_host(layout: &Layout, copy: impl FnOnce() -> Result<Buffer>) -> Result<Tensor> {
    candle_core::DType::try_from(layout.dtype)?;
    let buffer = copy()?;
    macro_rules! wrap {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match layout.dtype {
                // SAFETY: the buffer was allocated with this type's size and alignment, and any bits are valid for it.
                $(DType::$dtype => CpuStorage::$variant(unsafe { buffer.into_vec::<$type>() }),)*
                other => return Err(create_missing_dtype_error(other)),
            }
        };
    }
    Ok(create_tensor(Storage::Cpu(for_each_dtype!(wrap)), layout.shape()))
}
