//! TensorFlow.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::description::{Framework, create_dtype_error, create_source, find_same_argument, wrap_checked};
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_export::find_legacy_obstacle;
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::create_ready_capsule;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::create_buffer_error;
use crate::python::runtime::modules::{find_module, is_instance};
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(super) static SOURCE: SourceFramework = create_source(&(&TensorFlow as &dyn Framework));

struct TensorFlow;

struct Functions {
    from_dlpack: Py<PyAny>,
    /// Returns zero unless a tape or a forward accumulator watches one of its tensors. It is private.
    find_gradient_types: Py<PyAny>,
}

fn get_functions(py: Python<'_>) -> PyResult<&Functions> {
    static FUNCTIONS: OnceCache<Functions> = OnceCache::new();
    FUNCTIONS.get_or_try_init(|| {
        let dlpack = py.import("tensorflow")?.getattr("experimental")?.getattr("dlpack")?;
        let tapes = py.import("tensorflow.python.pywrap_tfe")?;
        Ok(Functions {
            from_dlpack: dlpack.getattr("from_dlpack")?.unbind(),
            find_gradient_types: tapes.getattr("TFE_Py_TapeSetPossibleGradientTypes")?.unbind(),
        })
    })
}

/// TensorFlow calls `__dlpack__` as any legacy consumer does, and aborts the process on misaligned data.
pub(in crate::python) fn find_alignment_obstacle(py: Python<'_>, tensor: &DlTensor) -> Option<&'static str> {
    (tensor.layout().check_aligned(64).is_err() && find_module(intern!(py, "tensorflow")).is_some())
        .then_some("TensorFlow needs the data at a 64-byte boundary")
}

impl Framework for TensorFlow {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "tensorflow", "Tensor")
            || is_instance!(object, "tensorflow", "Variable")
            || is_instance!(object, "tensorflow", "SparseTensor")
            || is_instance!(object, "tensorflow", "RaggedTensor")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let py = object.py();
        if !object.get_type().hasattr(intern!(py, "__dlpack__"))? {
            return Err(PyTypeError::new_err(if is_instance!(object, "tensorflow", "Variable") {
                return self.import(&py.import("tensorflow")?.call_method1("convert_to_tensor", (object,))?);
            } else if is_instance!(object, "tensorflow", "Tensor") {
                "a tensor inside `tf.function` has no memory; make the call through `tf.numpy_function`"
            } else if is_instance!(object, "tensorflow", "SparseTensor") {
                "expected a dense tensor, found a sparse one; convert it with `tf.sparse.to_dense(x)`"
            } else {
                "expected a dense tensor, found a ragged one; convert it with `x.to_tensor()`"
            }));
        }
        // `__dlpack__` aborts the process on the other dtypes, such as string, resource and variant.
        let dtype = object.getattr(intern!(py, "dtype"))?.getattr(intern!(py, "name"))?.str()?;
        if !dtype.to_cow()?.parse().is_ok_and(crate::dtype::DType::has_element) {
            return Err(PyTypeError::new_err(format!("expected a tensor of a dtype that DLPack has, found {dtype}")));
        }
        if get_functions(py)?.find_gradient_types.bind(py).call1(([object],))?.is_truthy()? {
            return Err(create_buffer_error(
                "a gradient tape watches the tensor, and cannot follow it here; pass `tf.stop_gradient(x)`, and give \
                 the call a derivative with `tf.custom_gradient` if it needs one",
            ));
        }
        Ok(import_by_dlpack(object, LEGACY_STREAM)?.into_read_only())
    }

    fn create_view<'py>(&self, py: Python<'py>, tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(find_same_argument(self, py, tensor))
    }

    fn find_obstacle(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        if !tensor.dtype().has_element() {
            return Err(create_dtype_error(tensor.dtype(), "TensorFlow"));
        }
        let layout_obstacle = (!tensor.is_contiguous()).then_some("TensorFlow needs row-major data");
        Ok(layout_obstacle.or_else(|| find_legacy_obstacle(tensor)).or_else(|| find_alignment_obstacle(py, tensor)))
    }

    fn is_immutable(&self) -> bool {
        true
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        let from_dlpack = get_functions(py)?.from_dlpack.bind(py);
        wrap_checked(self, tensor, |tensor| from_dlpack.call1((create_ready_capsule(py, tensor, streams)?,)))
    }
}
