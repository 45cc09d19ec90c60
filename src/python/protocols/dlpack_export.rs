//! Answering a consumer's call of `__dlpack__`.

use pyo3::prelude::*;

use super::capsule::create_capsule;
use super::devices::{StreamResolver, check_stream, copy_to_host};
use crate::device::Device;
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED};
use crate::python::runtime::errors::create_buffer_error;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// The arguments of `__dlpack__`.
#[derive(Clone, Copy)]
pub(in crate::python) struct Request {
    pub(in crate::python) stream: Option<i64>,
    pub(in crate::python) max_version: Option<(u32, u32)>,
    pub(in crate::python) dl_device: Option<(i32, i32)>,
    pub(in crate::python) copy: Option<bool>,
}

impl Request {
    #[inline]
    pub(in crate::python) fn is_legacy(&self) -> bool {
        self.max_version.is_none_or(|(major, _)| major == 0)
    }
}

/// Why a consumer of the legacy ABI, such as JAX, cannot share `tensor`. Those consumers see no
/// flags, and refuse or misread strides with gaps.
pub(in crate::python) fn find_legacy_obstacle(tensor: &DlTensor) -> Option<&'static str> {
    match tensor.access() {
        Access::Shared | Access::ReadOnly if !tensor.is_empty() => {
            Some("the tensor is read-only, which the consumer cannot be told")
        }
        _ if !tensor.layout().is_dense() => Some("the consumer needs strides without gaps, repeats or reversals"),
        _ => None,
    }
}

/// Returns the capsule for a request, whose consumer cannot share `tensor` if there is an `obstacle`.
/// Also returns the host copy that the obstacle caused, if the consumer did not ask for one.
#[inline]
pub(in crate::python) fn answer_request<'py>(
    py: Python<'py>,
    tensor: DlTensor,
    request: Request,
    obstacle: Option<&str>,
    streams: StreamResolver,
) -> PyResult<(Bound<'py, PyAny>, Option<DlTensor>)> {
    let (actual, Request { stream, max_version, dl_device, copy }) = (tensor.device(), request);
    check_stream(actual, stream)?;
    if tensor.layout().padded && max_version.is_none_or(|version| version < (1, 1)) {
        return Err(create_buffer_error("padded sub-byte types need max_version=(1, 1) or later"));
    }
    // Pinned memory is host memory, so the CPU can share it, and a copy of it is on the CPU.
    let is_pinned = actual.is(Device::CUDA_HOST) || actual.is(Device::ROCM_HOST);
    let default_device = if is_pinned && copy == Some(true) { Device::CPU } else { actual };
    let expected = dl_device.map_or(default_device, |(code, id)| Device::new(code, id));
    let copied = if expected == actual || (is_pinned && expected.is(Device::CPU)) {
        // Where no copy can be made on the same device, the tensor is exported as it is.
        let can_copy = expected.is(Device::CPU) || expected.is(Device::CUDA);
        if copy == Some(true) && !can_copy {
            return Err(create_buffer_error(format!("cannot make a copy on {expected}")));
        }
        streams.copy_if_needed(py, &tensor, copy, obstacle.filter(|_| can_copy), stream)?
    } else if expected.is(Device::CPU) && copy != Some(false) {
        Some(copy_to_host(&tensor)?)
    } else {
        return Err(create_buffer_error(format!("cannot share a tensor on {actual} as one on {expected}")));
    };
    let flags = if copied.is_some() { DLPACK_FLAG_BITMASK_IS_COPIED } else { 0 };
    let implicit_copy =
        copied.as_ref().filter(|_| obstacle.is_some() && copy.is_none() && actual.is(Device::CPU)).cloned();
    let mut tensor = copied.unwrap_or(tensor);
    streams.order_export(py, &tensor, stream)?;
    if tensor.device() != expected {
        tensor = relabel_as_cpu(&tensor, expected);
    }
    let capsule = match request.is_legacy() {
        true => create_capsule::<DLManagedTensor>(py, tensor, 0),
        false => create_capsule::<DLManagedTensorVersioned>(py, tensor, flags),
    };
    Ok((capsule?, implicit_copy))
}

/// Host memory as a tensor on `cpu`. JAX numbers its CPU devices, and expects the one that it asked for.
#[cold]
fn relabel_as_cpu(tensor: &DlTensor, cpu: Device) -> DlTensor {
    let mut layout = tensor.layout().clone();
    layout.device = cpu;
    // SAFETY: these are the same elements, which every CPU id can address.
    unsafe { tensor.derive(layout, tensor.access()) }
}

/// The pair that `__dlpack_device__` returns.
impl<'py> IntoPyObject<'py> for Device {
    type Target = pyo3::types::PyTuple;
    type Output = Bound<'py, Self::Target>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        (self.code(), self.id()).into_pyobject(py)
    }
}
