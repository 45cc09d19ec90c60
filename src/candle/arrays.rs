//! One-step conversions between ndarray and Candle, which the prelude exports.

use candle_core::{Device, Tensor};
use ndarray::{Array, ArrayBase, ArrayRef, Data, Dimension};

use crate::element::Element;
use crate::error::Result;
use crate::tensor::dl_view::DlView;
use crate::tensor::handle::DlTensor;

/// Copies any ndarray array or view into a Candle tensor.
pub trait ToCandle {
    /// Copies the elements into a row-major tensor on `device`.
    ///
    /// # Errors
    ///
    /// [`Error::UnsupportedDType`](crate::Error::UnsupportedDType) if Candle lacks the dtype, and
    /// [`Error::Backend`](crate::Error::Backend) if the transfer fails.
    ///
    /// # Examples
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let tensor = ndarray::array![[1f32, 2.], [3., 4.]].t().to_candle(&candle_core::Device::Cpu)?;
    /// assert_eq!(tensor.to_vec2::<f32>()?, [[1., 3.], [2., 4.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn to_candle(&self, device: &Device) -> Result<Tensor>;
}

/// Converts any ndarray array or view into a Candle tensor, and moves its buffer where it can.
pub trait IntoCandle {
    /// On the CPU, moves a buffer as `Tensor::try_from` does for a [`DlTensor`]. Otherwise copies as
    /// [`to_candle`](ToCandle::to_candle) does.
    ///
    /// # Errors
    ///
    /// Those of [`to_candle`](ToCandle::to_candle).
    ///
    /// # Examples
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let array = ndarray::array![1f32, 2.];
    /// let address = array.as_ptr();
    /// let tensor = array.into_candle(&candle_core::Device::Cpu)?;
    /// assert_eq!(DlArray::<f32>::try_from(&tensor)?.as_ptr(), address);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn into_candle(self, device: &Device) -> Result<Tensor>;
}

/// Copies a Candle tensor on any device into an ndarray array.
pub trait ToArray {
    /// Copies the elements into a row-major array.
    ///
    /// # Errors
    ///
    /// [`Error::DType`](crate::Error::DType) or [`Error::Rank`](crate::Error::Rank) unless the tensor
    /// holds `T` at rank `D`, and [`Error::Backend`](crate::Error::Backend) if the transfer fails.
    ///
    /// # Examples
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let tensor = candle_core::Tensor::new(&[[1f32, 2.]], &candle_core::Device::Cpu)?;
    /// let array: ndarray::Array2<f32> = tensor.to_array()?;
    /// assert_eq!(array[[0, 1]], 2.);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn to_array<T: Element, D: Dimension>(&self) -> Result<Array<T, D>>;
}

/// Converts a Candle tensor on any device into an ndarray array, and moves its buffer where it can.
pub trait IntoArray {
    /// On the CPU, moves a buffer as `Array::try_from` does for a [`DlTensor`]. Otherwise copies as
    /// [`to_array`](ToArray::to_array) does.
    ///
    /// # Errors
    ///
    /// Those of [`to_array`](ToArray::to_array).
    ///
    /// # Examples
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let tensor = candle_core::Tensor::new(&[1f32, 2.], &candle_core::Device::Cpu)?;
    /// assert_eq!(tensor.sqr()?.into_array::<f32, ndarray::Ix1>()?, ndarray::array![1., 4.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn into_array<T: Element, D: Dimension>(self) -> Result<Array<T, D>>;
}

impl<T: Element, D: Dimension> ToCandle for ArrayRef<T, D> {
    fn to_candle(&self, device: &Device) -> Result<Tensor> {
        copy_to_device(&self.into(), device)
    }
}

impl<S: Data<Elem: Element>, D: Dimension> ToCandle for ArrayBase<S, D> {
    fn to_candle(&self, device: &Device) -> Result<Tensor> {
        copy_to_device(&self.into(), device)
    }
}

impl<S: Data<Elem: Element>, D: Dimension> IntoCandle for ArrayBase<S, D> {
    fn into_candle(self, device: &Device) -> Result<Tensor> {
        match if device.is_cpu() { self.try_into_owned_nocopy() } else { Err(self) } {
            Ok(array) => DlTensor::from(array).into_candle(device),
            Err(array) => array.to_candle(device),
        }
    }
}

fn copy_to_device(view: &DlView<'_>, device: &Device) -> Result<Tensor> {
    #[cfg(feature = "candle-cuda")]
    if let Device::Cuda(cuda_device) = device {
        candle_core::DType::try_from(view.dtype())?;
        return view.upload(&cuda_device.cuda_stream())?.into_candle(device);
    }
    let tensor = Tensor::try_from(view)?;
    Ok(if device.is_cpu() { tensor } else { tensor.to_device(device)? })
}

impl ToArray for Tensor {
    fn to_array<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        self.clone().into_array()
    }
}

impl IntoArray for Tensor {
    fn into_array<T: Element, D: Dimension>(self) -> Result<Array<T, D>> {
        transfer_to_host(self)?.try_into()
    }
}

fn transfer_to_host(tensor: Tensor) -> Result<DlTensor> {
    match tensor.device() {
        Device::Cpu => tensor.try_into(),
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(_) => DlTensor::try_from(tensor)?.download(false),
        _ => tensor.detach().contiguous()?.to_device(&Device::Cpu)?.try_into(),
    }
}
