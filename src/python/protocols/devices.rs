//! What device memory needs at the Python boundary: ordering on a consumer's stream, and copies.
//!
//! Without the `cuda` feature, device data is always ordered on the legacy default stream, and is
//! only given to a consumer whose stream follows that one.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[cfg(feature = "cuda")]
use crate::cuda::parts::{Consumer, Gpu, Stream, StreamOrder};
use crate::device::Device;
use crate::python::runtime::errors::create_buffer_error;
use crate::tensor::handle::DlTensor;

// The values of `__dlpack__`'s `stream`. The first two are also CUDA's own handles.
pub(in crate::python) const LEGACY_STREAM: i64 = 1;
const PER_THREAD_STREAM: i64 = 2;
pub(in crate::python) const NO_STREAM: i64 = -1;

/// What only the frameworks know about CUDA streams. The layers above pass it down.
#[derive(Clone, Copy)]
pub(in crate::python) struct StreamResolver {
    /// The stream on which the program's framework is working.
    #[cfg(feature = "cuda")]
    pub(in crate::python) get_current: fn(Python<'_>, &'static Gpu) -> PyResult<Stream>,
    /// Tells whose stream this is, and so how long it lives.
    #[cfg(feature = "cuda")]
    pub(in crate::python) identify_consumer: fn(Python<'_>, Stream) -> PyResult<Consumer>,
}

/// Refuses a `stream` argument that has no meaning on `device`.
#[inline]
pub(super) fn check_stream(device: Device, stream: Option<i64>) -> PyResult<()> {
    match stream {
        None | Some(NO_STREAM) => Ok(()),
        Some(LEGACY_STREAM | PER_THREAD_STREAM..) if device.has_cuda_streams() => Ok(()),
        Some(0) if device.is(Device::ROCM) => Ok(()),
        Some(stream) if device.has_cuda_streams() => {
            Err(PyValueError::new_err(format!("stream must be None, -1, 1, 2 or a handle on CUDA, not {stream}")))
        }
        Some(stream) if device.is_host_accessible() => {
            Err(PyValueError::new_err(format!("stream must be None on {device}, not {stream}")))
        }
        Some(_) => Err(create_buffer_error(format!("data on {device} can only go to its default stream"))),
    }
}

/// Whether tensors on `device` can be ordered against the stream that a C exchange table names.
#[inline]
pub(in crate::python) fn can_use_table(device: Device) -> bool {
    device.is(Device::CPU) || (cfg!(feature = "cuda") && device.is(Device::CUDA))
}

pub(in crate::python) fn copy_to_host(tensor: &DlTensor) -> PyResult<DlTensor> {
    match tensor.device().is(Device::CUDA) {
        #[cfg(feature = "cuda")]
        true => Ok(tensor.to_host()?),
        #[cfg(not(feature = "cuda"))]
        true => Err(create_feature_error("copying a CUDA tensor")),
        false => Ok(tensor.copy()?),
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl StreamResolver {
    /// Makes the tensor ready for a consumer that passed a checked `stream` to `__dlpack__`.
    #[inline]
    pub(in crate::python) fn order_export(
        self,
        py: Python<'_>,
        tensor: &DlTensor,
        stream: Option<i64>,
    ) -> PyResult<()> {
        if tensor.device().has_cuda_streams() {
            let stream = stream.unwrap_or(LEGACY_STREAM);
            #[cfg(feature = "cuda")]
            return Ok(StreamOrder::hand_to(tensor, self.resolve_consumer(py, tensor, stream)?)?);
            #[cfg(not(feature = "cuda"))]
            return match stream {
                ..=PER_THREAD_STREAM => Ok(()),
                _ => Err(create_feature_error("ordering a CUDA tensor on a side stream")),
            };
        }
        // The consumer of pinned memory reads it from the host.
        if tensor.order().is_some() { Ok(tensor.wait_for_host()?) } else { Ok(()) }
    }

    /// A row-major copy, made on the consumer's `stream` if that is known to stay alive.
    pub(in crate::python) fn copy_on_same_device(
        self,
        py: Python<'_>,
        tensor: &DlTensor,
        stream: Option<i64>,
    ) -> PyResult<DlTensor> {
        match tensor.device().with_id(0) {
            Device::CUDA_MANAGED => {
                Err(create_buffer_error("cannot make a copy in managed memory; transfer the tensor first"))
            }
            #[cfg(feature = "cuda")]
            Device::CUDA => {
                let stream = match stream.map(|stream| self.resolve_consumer(py, tensor, stream)).transpose()? {
                    Some(Consumer::Known(consumer_stream)) => consumer_stream,
                    _ => StreamOrder::of(tensor)?.home()?.clone(),
                };
                Ok(tensor.to_cuda(&stream.on_any_thread().cudarc)?)
            }
            _ => copy_to_host(tensor),
        }
    }

    /// Applies a `copy` argument, as in `from_dlpack`, for a consumer that cannot share `tensor` if
    /// there is an `obstacle`. Returns the copy, if one is made.
    #[inline]
    pub(in crate::python) fn copy_if_needed(
        self,
        py: Python<'_>,
        tensor: &DlTensor,
        copy: Option<bool>,
        obstacle: Option<&str>,
        stream: Option<i64>,
    ) -> PyResult<Option<DlTensor>> {
        match (copy, obstacle) {
            (None | Some(false), None) => Ok(None),
            (Some(false), Some(reason)) => Err(create_buffer_error(format!("copy=False, but {reason}"))),
            _ => self.copy_on_same_device(py, tensor, stream).map(Some),
        }
    }

    #[cfg(feature = "cuda")]
    fn resolve_consumer(self, py: Python<'_>, tensor: &DlTensor, stream: i64) -> PyResult<Consumer> {
        if stream == NO_STREAM {
            return Ok(Consumer::Unnamed);
        }
        let (gpu, handle) = (StreamOrder::of(tensor)?.home()?.gpu, convert_to_handle(stream as usize));
        match Stream::known(gpu, handle) {
            Some(known) => Ok(Consumer::Known(known)),
            // SAFETY: a consumer is trusted to name a live stream, and the wrapper of an unknown one is not kept.
            None => (self.identify_consumer)(py, unsafe { Stream::from_handle(gpu, handle) }),
        }
    }
}

#[cfg(feature = "cuda")]
pub(in crate::python) fn convert_to_handle(address: usize) -> cudarc::driver::sys::CUstream {
    std::ptr::with_exposed_provenance_mut(address)
}

/// A consumer on a framework's current stream, which the framework itself may only have borrowed.
#[cfg(feature = "cuda")]
pub(in crate::python) fn create_consumer(stream: Stream) -> Consumer {
    Stream::known(stream.gpu, stream.handle()).map_or(Consumer::Stranger(stream), Consumer::Known)
}

#[cfg(not(feature = "cuda"))]
fn create_feature_error(operation: &str) -> PyErr {
    create_buffer_error(format!("{operation} needs an extension built with dlbridge's `cuda` feature"))
}
