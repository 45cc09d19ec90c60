//! Calling a producer's `__dlpack__`.

use pyo3::exceptions::{PyException, PyNotImplementedError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::capsule::consume_capsule;
use super::devices::LEGACY_STREAM;
use crate::device::Device;
use crate::ffi::{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
use crate::tensor::handle::DlTensor;

/// Imports through the object's `__dlpack__`. A producer on CUDA is told to order its work on `stream`.
pub(in crate::python) fn import_by_dlpack(object: &Bound<'_, PyAny>, stream: i64) -> PyResult<DlTensor> {
    let device = query_device(object)?;
    let mut tensor = call_dlpack(object, device, stream)?;
    // A producer that did not say it is on a GPU was given no stream.
    if takes_stream(tensor.device()) && !takes_stream(device) {
        tensor = call_dlpack(object, tensor.device(), stream)?;
    }
    #[cfg(feature = "cuda")]
    if device.is(Device::CUDA_HOST) && tensor.device().is(Device::CPU) {
        crate::cuda::parts::StreamOrder::adopt_pinned(&tensor);
    }
    Ok(tensor)
}

/// The result of `__dlpack_device__`, or the CPU if the object has no such method.
pub(in crate::python) fn query_device(object: &Bound<'_, PyAny>) -> PyResult<Device> {
    let py = object.py();
    let Some(method) = object.getattr_opt(intern!(py, "__dlpack_device__"))? else { return Ok(Device::CPU) };
    // The array API allows any `Enum` member as the code, and Paddle gives `None` for the CPU's id.
    let (code, id): (Bound<'_, PyAny>, Option<i32>) = method.call0()?.extract()?;
    let code = code.extract().or_else(|_| code.getattr(intern!(py, "value"))?.extract())?;
    Ok(Device::new(code, id.unwrap_or(0)))
}

fn takes_stream(device: Device) -> bool {
    device.has_cuda_streams() || device.is(Device::ROCM)
}

pub(in crate::python) fn call_dlpack(object: &Bound<'_, PyAny>, device: Device, stream: i64) -> PyResult<DlTensor> {
    let py = object.py();
    let (method, arguments) = (object.getattr(intern!(py, "__dlpack__"))?, PyDict::new(py));
    let (max_version, stream_name) = (intern!(py, "max_version"), intern!(py, "stream"));
    // Without a stream, torch would order nothing.
    if takes_stream(device) {
        arguments.set_item(stream_name, device.has_cuda_streams().then_some(stream))?;
    }
    arguments.set_item(max_version, (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    // CuPy orders the stream of whichever device is current, and torch refuses any other device.
    #[cfg(feature = "cuda")]
    let _current =
        device.is(Device::CUDA).then(|| crate::cuda::parts::Gpu::get(device.id()).and_then(|gpu| gpu.bind()));
    let result = loop {
        let error = match method.call((), Some(&arguments)) {
            Ok(result) => break result,
            Err(error) => error,
        };
        let has_stream = arguments.get_item(stream_name)?.is_some_and(|stream| !stream.is_none());
        let is_unknown = error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyNotImplementedError>(py);
        if is_unknown && arguments.contains(max_version)? {
            // A producer from before DLPack 1.0.
            arguments.del_item(max_version)?;
        } else if has_stream && stream == LEGACY_STREAM && is_stream_error(py, &error) {
            // `None` means the same stream, and is all that TensorFlow accepts.
            arguments.set_item(stream_name, py.None())?;
        } else {
            return Err(error);
        }
    };
    let capsule = result.cast::<PyCapsule>().map_err(|_| {
        PyTypeError::new_err(format!("expected a capsule from `__dlpack__`, found {}", result.get_type()))
    })?;
    // Some producers, such as ONNX Runtime, export memory that only the object itself keeps alive.
    consume_capsule(capsule, Some(object))
}

fn is_stream_error(py: Python<'_>, error: &PyErr) -> bool {
    let message = error.value(py).to_string().to_lowercase();
    error.is_instance_of::<PyException>(py) && message.contains("stream") && message.contains("none")
}
