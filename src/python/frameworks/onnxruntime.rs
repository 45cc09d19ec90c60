//! ONNX Runtime's `OrtValue`.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::description::{
    Framework, create_dtype_error, create_source, find_chain_obstacle, find_mutable_obstacle, find_same_argument,
    wrap_checked,
};
use crate::dtype::DTypeKind;
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::create_ready_capsule;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::wrap_in_buffer_error;
use crate::python::runtime::modules::is_instance;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(super) static SOURCE: SourceFramework = create_source(&(&OnnxRuntime as &dyn Framework));

struct OnnxRuntime;

impl Framework for OnnxRuntime {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "onnxruntime", "OrtValue")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let py = object.py();
        if !object.call_method0(intern!(py, "is_tensor"))?.is_truthy()? {
            return Err(PyTypeError::new_err("expected an `OrtValue` that holds a dense tensor"));
        }
        import_by_dlpack(object, LEGACY_STREAM).map_err(|error| wrap_in_buffer_error(py, error))
    }

    fn create_view<'py>(&self, py: Python<'py>, tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(find_same_argument(self, py, tensor))
    }

    fn find_obstacle(&self, _: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        if tensor.dtype().kind() == DTypeKind::Complex {
            return Err(create_dtype_error(tensor.dtype(), "ONNX Runtime"));
        }
        let layout_obstacle = (!tensor.is_contiguous()).then_some("ONNX Runtime needs row-major data");
        Ok(layout_obstacle.or_else(|| find_mutable_obstacle(tensor)).or_else(|| find_chain_obstacle(tensor)))
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        static FROM_DLPACK: OnceCache<Py<PyAny>> = OnceCache::new();
        let look_up = || Ok(py.import("onnxruntime")?.getattr("OrtValue")?.getattr("from_dlpack")?.unbind());
        let from_dlpack = FROM_DLPACK.get_or_try_init(look_up)?.bind(py);
        wrap_checked(self, tensor, |tensor| from_dlpack.call1((create_ready_capsule(py, tensor, streams)?,)))
    }
}
