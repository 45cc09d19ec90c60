//! MLX.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use super::description::{Framework, create_dtype_error, create_source, wrap_checked};
use crate::dtype::{DType, DTypeKind};
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::is_instance;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(super) static SOURCE: SourceFramework = create_source(&(&Mlx as &dyn Framework));

struct Mlx;

fn get_module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: OnceCache<Py<PyModule>> = OnceCache::new();
    Ok(MODULE.get_or_try_init(|| Ok(py.import("mlx.core")?.unbind()))?.bind(py))
}

fn get_dtype_object(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let name = if dtype == DType::BOOL { "bool_".into() } else { dtype.to_string() };
    get_module(py)?.getattr_opt(name)?.ok_or_else(|| create_dtype_error(dtype, "MLX"))
}

/// Whether `array` depends on an input of `mx.grad` or its like. MLX has no such query, but it
/// refuses to evaluate an op on that array asynchronously.
fn is_traced(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, mlx) = (array.py(), get_module(array.py())?);
    match mlx.call_method1(intern!(py, "async_eval"), (mlx.call_method1(intern!(py, "stop_gradient"), (array,))?,)) {
        Err(error) if error.is_instance_of::<PyValueError>(py) => Ok(true),
        result => result.map(|_| false),
    }
}

impl Framework for Mlx {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "mlx.core", "array")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let tensor =
            import_by_dlpack(object, LEGACY_STREAM).map_err(|error| wrap_in_buffer_error(object.py(), error))?;
        if matches!(tensor.dtype().kind(), DTypeKind::Float | DTypeKind::Complex) && is_traced(object)? {
            return Err(create_buffer_error(
                "MLX is differentiating through the array, and cannot follow it here; pass `mx.array(np.array(x))`, \
                 and give the call a derivative with `mx.custom_function` if it needs one",
            ));
        }
        // Other arrays, and ops that are not evaluated yet, may share the buffer.
        Ok(tensor.into_read_only())
    }

    fn find_obstacle(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        get_dtype_object(py, tensor.dtype())?;
        let layout = tensor.layout();
        Ok((layout.has_negative_stride() || layout.is_misaligned()).then_some("MLX needs aligned, positive strides"))
    }

    /// MLX copies. Unlike its `from_dlpack`, `array` with a dtype does not narrow 64-bit floats.
    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        let dtype = get_dtype_object(py, tensor.dtype())?;
        wrap_checked(self, tensor, |tensor| {
            get_module(py)?.call_method1(intern!(py, "array"), (Exporter::new(tensor, streams), dtype))
        })
    }
}
