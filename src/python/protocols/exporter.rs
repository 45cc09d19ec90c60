//! The private object that a framework's `from_dlpack` is given.

use pyo3::prelude::*;

use super::capsule::create_capsule;
use super::devices::{NO_STREAM, StreamResolver};
use super::dlpack_export::{Request, answer_request};
use crate::borrow::SharedBorrow;
use crate::device::Device;
use crate::ffi::DLManagedTensor;
use crate::tensor::handle::DlTensor;

/// A producer of one tensor, which its consumer can take as it is.
#[pyclass(frozen, module = "dlbridge")]
pub(in crate::python) struct Exporter {
    /// Declared first, because a borrow must end before its memory does.
    _borrow: Option<SharedBorrow>,
    tensor: DlTensor,
    streams: StreamResolver,
}

impl Exporter {
    pub(in crate::python) fn new(tensor: DlTensor, streams: StreamResolver) -> Self {
        Self { _borrow: tensor.access().borrow_for_export(tensor.layout()), tensor, streams }
    }
}

#[pymethods]
impl Exporter {
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let request = Request { stream, max_version, dl_device, copy };
        Ok(answer_request(py, self.tensor.clone(), request, None, self.streams)?.0)
    }

    fn __dlpack_device__(&self) -> Device {
        self.tensor.device()
    }
}

/// A legacy capsule for a consumer that names no stream, so any pending device work is waited for.
pub(in crate::python) fn create_ready_capsule(
    py: Python<'_>,
    tensor: DlTensor,
    streams: StreamResolver,
) -> PyResult<Bound<'_, PyAny>> {
    if let Some(order) = tensor.order() {
        tensor.run_blocking(|| order.wait_for_host())?;
    }
    streams.order_export(py, &tensor, Some(NO_STREAM))?;
    create_capsule::<DLManagedTensor>(py, tensor, 0)
}
