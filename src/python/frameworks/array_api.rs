//! Any framework that follows the array API, and has no description of its own.

use std::sync::{Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::description::{Framework, find_same_argument, leak_source, wrap_checked};
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_export::find_legacy_obstacle;
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::attach::NO_FRAMEWORK;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

struct ArrayApi {
    class: Py<PyType>,
    from_dlpack: Py<PyAny>,
}

/// The framework of an array, if its namespace has `from_dlpack`.
pub(super) fn find_source(array: &Bound<'_, PyAny>) -> &'static SourceFramework {
    static SOURCES: Mutex<Vec<(usize, &'static SourceFramework)>> = Mutex::new(Vec::new());
    let py = array.py();
    let Ok(Some(method)) = array.getattr_opt(intern!(py, "__array_namespace__")) else { return &NO_FRAMEWORK };
    let Ok(from_dlpack) = method.call0().and_then(|namespace| namespace.getattr(intern!(py, "from_dlpack"))) else {
        return &NO_FRAMEWORK;
    };
    // A namespace may be a new object each time, so the key is the class, which its description keeps alive.
    let (class, key) = (array.get_type(), array.get_type_ptr().addr());
    let mut sources = SOURCES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, source)) = sources.iter().find(|entry| entry.0 == key) {
        return source;
    }
    let source = leak_source(ArrayApi { class: class.unbind(), from_dlpack: from_dlpack.unbind() });
    sources.push((key, source));
    source
}

impl Framework for ArrayApi {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        object.get_type().is(&self.class)
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        import_by_dlpack(object, LEGACY_STREAM)
    }

    fn create_view<'py>(&self, py: Python<'py>, tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(find_same_argument(self, py, tensor))
    }

    /// Nothing is known of the framework, so it only gets what the oldest consumers can take.
    fn find_obstacle(&self, _: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        Ok(find_legacy_obstacle(tensor))
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        wrap_checked(self, tensor, |tensor| self.from_dlpack.bind(py).call1((Exporter::new(tensor, streams),)))
    }
}
