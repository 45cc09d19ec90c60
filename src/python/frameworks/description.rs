//! What this crate needs to know about a framework.

use std::any::Any;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::dtype::DType;
use crate::error::{DTypeError, Error};
use crate::python::protocols::capsule::get_import;
use crate::python::protocols::devices::StreamResolver;
use crate::python::runtime::attach::run_detached;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(in crate::python) trait Framework: Send + Sync {
    /// Whether `object` is of one of the framework's tensor classes. It imports no module.
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool;

    /// Imports an object that the framework recognizes, or refuses one whose meaning would be lost.
    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor>;

    /// A description that also says where the results for the argument `object` belong.
    fn specialize(&self, _object: &Bound<'_, PyAny>) -> PyResult<Option<&'static SourceFramework>> {
        Ok(None)
    }

    /// Converts an op's result to the dtype that the framework's own ops would return.
    fn adapt_result(&self, _py: Python<'_>, result: DlTensor) -> PyResult<DlTensor> {
        Ok(result)
    }

    /// The framework's own view of the argument that `tensor` views, if it can make one.
    fn create_view<'py>(&self, _py: Python<'py>, _tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(None)
    }

    /// Why the framework needs a copy of `tensor`. Fails if it lacks the dtype.
    fn find_obstacle(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>>;

    /// Whether the framework relies on the elements of its tensors never changing.
    fn is_immutable(&self) -> bool {
        false
    }

    /// The framework's tensor over a handle that has no obstacle.
    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>>;
}

/// What a handle stores to name its framework.
pub(super) const fn create_source(framework: &'static &'static dyn Framework) -> SourceFramework {
    SourceFramework { run_detached, description: framework }
}

/// As [`create_source`], for a description that is made at run time and lasts as long as the process.
pub(super) fn leak_source(framework: impl Framework + 'static) -> &'static SourceFramework {
    let framework: &'static dyn Framework = Box::leak(Box::new(framework));
    Box::leak(Box::new(create_source(Box::leak(Box::new(framework)))))
}

#[inline]
pub(in crate::python) fn get_framework(source: &'static SourceFramework) -> Option<&'static dyn Framework> {
    (source.description as &dyn Any).downcast_ref().copied()
}

/// The argument that `tensor` was imported from, if it is the framework's and has the same elements.
pub(super) fn find_same_argument<'py>(
    framework: &dyn Framework,
    py: Python<'py>,
    tensor: &DlTensor,
) -> Option<Bound<'py, PyAny>> {
    let argument = get_import(tensor)?.1?.bind(py);
    (framework.recognizes(argument) && has_same_elements(framework, argument, tensor)).then(|| argument.clone())
}

pub(super) fn has_same_elements(framework: &dyn Framework, object: &Bound<'_, PyAny>, tensor: &DlTensor) -> bool {
    framework.import(object).is_ok_and(|imported| imported.layout().has_same_elements(tensor.layout()))
}

/// Calls `wrap`, and fails if the framework has changed the dtype or the shape.
pub(super) fn wrap_checked<'py>(
    framework: &dyn Framework,
    tensor: DlTensor,
    wrap: impl FnOnce(DlTensor) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let expected = tensor.layout().clone();
    let result = wrap(tensor)?;
    // A framework may be unable to export its own result, as old NumPy is if that is read-only.
    let Ok(actual) = framework.import(&result) else { return Ok(result) };
    if (actual.dtype(), actual.shape()) == (expected.dtype, expected.shape()) {
        return Ok(result);
    }
    Err(PyTypeError::new_err(format!(
        "expected a result of {} and shape {:?}, but `{}` changed it to {} and shape {:?}",
        expected.dtype,
        expected.shape(),
        result.get_type().fully_qualified_name()?,
        actual.dtype(),
        actual.shape()
    )))
}

pub(super) fn create_dtype_error(dtype: DType, library: &'static str) -> PyErr {
    Error::from(DTypeError::MissingInLibrary { dtype, library }).into()
}

/// The obstacles for a framework that would write to read-only memory, and reads whole aligned elements forwards.
#[inline]
pub(super) fn find_mutable_obstacle(tensor: &DlTensor) -> Option<&'static str> {
    match tensor.layout() {
        _ if !tensor.is_writable() => Some("the tensor is read-only, which the framework would ignore"),
        layout if layout.has_negative_stride() => Some("the framework has no negative strides"),
        layout if layout.is_misaligned() => Some("the framework needs aligned data"),
        _ => None,
    }
}

/// For a framework whose tensors do not show what backs them, so that sharing imported memory would
/// build a chain in a loop that passes each result back in.
pub(super) fn find_chain_obstacle(tensor: &DlTensor) -> Option<&'static str> {
    (tensor.has_foreign_writers() && tensor.device().is_host_accessible()).then_some("the memory is another tensor's")
}
