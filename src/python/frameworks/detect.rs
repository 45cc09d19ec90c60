//! Choosing how to import each kind of object.

use std::sync::{Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyCapsule, PyMemoryView, PyType};

use super::description::get_framework;
use super::memory::{guard_base, import_array, import_guarded_buffer};
use super::{array_api, cupy, jax, mlx, numpy, onnxruntime, paddle, tensorflow, torch};
use crate::python::protocols::buffer::{has_buffer, import_by_buffer};
use crate::python::protocols::capsule::consume_capsule;
use crate::python::protocols::devices::LEGACY_STREAM;
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::table_import::Table;
use crate::python::runtime::attach::NO_FRAMEWORK;
use crate::tensor::device_runtime::{Cuda, DeviceRuntime};
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

static FRAMEWORKS: [&SourceFramework; 8] = [
    &numpy::SOURCE,
    &torch::SOURCE,
    &jax::SOURCE,
    &cupy::SOURCE,
    &tensorflow::SOURCE,
    &mlx::SOURCE,
    &paddle::SOURCE,
    &onnxruntime::SOURCE,
];

/// How the instances of a class are imported.
#[derive(Clone, Copy)]
enum Route {
    Framework(&'static SourceFramework),
    /// Through `__dlpack__`, with results for this framework.
    Dlpack(&'static SourceFramework),
}

/// The routes of the classes that were seen last. Finding one takes as long as an import.
static RECENT_ROUTES: Mutex<Vec<(Py<PyType>, Route)>> = Mutex::new(Vec::new());
const MAX_RECENT_ROUTES: usize = 8;

fn find_recent_route(object: &Bound<'_, PyAny>) -> Option<Route> {
    let routes = RECENT_ROUTES.lock().unwrap_or_else(PoisonError::into_inner);
    routes.iter().find(|(class, _)| class.as_ptr() == object.get_type_ptr().cast()).map(|&(_, route)| route)
}

fn store_route(object: &Bound<'_, PyAny>, route: Route) -> Route {
    let mut routes = RECENT_ROUTES.lock().unwrap_or_else(PoisonError::into_inner);
    let evicted = (routes.len() == MAX_RECENT_ROUTES).then(|| routes.remove(0));
    routes.push((object.get_type().unbind(), route));
    // Dropping a class can run Python code, so the lock is released first.
    drop((routes, evicted));
    route
}

/// Imports any object but this crate's own. Returns `None` if it offers no way to share its memory.
pub(in crate::python) fn import_object(object: &Bound<'_, PyAny>) -> PyResult<Option<DlTensor>> {
    let Some((tensor, source)) = import_with_source(object)? else { return Ok(None) };
    // A device tensor that has no stream by now is ordered on the legacy one.
    Cuda::adopt_on_legacy_stream(&tensor);
    Ok(Some(tensor.with_framework(Some(source))))
}

fn import_with_source(object: &Bound<'_, PyAny>) -> PyResult<Option<(DlTensor, &'static SourceFramework)>> {
    let py = object.py();
    let route = if let Some(route) = find_recent_route(object) {
        route
    } else if let Ok(capsule) = object.cast::<PyCapsule>() {
        let tensor = consume_capsule(capsule, guard_base(object)?.as_ref())?;
        // A capsule does not say which stream it was made for.
        #[cfg(feature = "cuda")]
        crate::cuda::parts::StreamOrder::adopt_unordered(&tensor);
        return Ok(Some((tensor, &NO_FRAMEWORK)));
    } else if object.is_exact_instance_of::<PyBytes>() || object.is_exact_instance_of::<PyByteArray>() {
        return Ok(Some((import_by_buffer(object, None)?, &NO_FRAMEWORK)));
    } else if object.is_instance_of::<PyMemoryView>() {
        return Ok(Some((import_guarded_buffer(object)?, &NO_FRAMEWORK)));
    } else if let Some(source) = FRAMEWORKS
        .into_iter()
        .find(|source| get_framework(source).is_some_and(|framework| framework.recognizes(object)))
    {
        store_route(object, Route::Framework(source))
    } else if let Some(table) = Table::find(&object.get_type())? {
        let tensor = table.import(object)?.map_or_else(|| import_by_dlpack(object, LEGACY_STREAM), Ok)?;
        return Ok(Some((tensor, array_api::find_source(object))));
    } else if object.get_type().hasattr(intern!(py, "__dlpack__"))? {
        store_route(object, Route::Dlpack(array_api::find_source(object)))
    } else if object.hasattr(intern!(py, "__dlpack__"))? {
        Route::Dlpack(array_api::find_source(object))
    } else if has_buffer(object)? {
        return Ok(Some((import_guarded_buffer(object)?, &NO_FRAMEWORK)));
    } else {
        return Ok(import_by_cuda_interface(object)?.map(|tensor| (tensor, &NO_FRAMEWORK)));
    };
    Ok(Some(match route {
        Route::Dlpack(source) => (import_by_dlpack(object, LEGACY_STREAM)?, source),
        Route::Framework(source) if std::ptr::eq(source, &numpy::SOURCE) => (import_array(object)?, source),
        Route::Framework(source) => {
            let Some(framework) = get_framework(source) else { return Ok(None) };
            (framework.import(object)?, framework.specialize(object)?.unwrap_or(source))
        }
    }))
}

fn import_by_cuda_interface(object: &Bound<'_, PyAny>) -> PyResult<Option<DlTensor>> {
    let Some(_interface) = object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))? else {
        return Ok(None);
    };
    #[cfg(feature = "cuda")]
    return crate::python::protocols::cuda_interface::import_by_cuda_interface(object, &_interface).map(Some);
    #[cfg(not(feature = "cuda"))]
    Err(crate::python::runtime::errors::create_buffer_error(
        "a CUDA array needs an extension built with dlbridge's `cuda` feature",
    ))
}
