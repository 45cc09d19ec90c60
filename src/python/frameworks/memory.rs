//! Following an argument to the object that owns its memory, across frameworks.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyMemoryView};

use super::description::Framework;
use super::{numpy, torch};
use crate::device::Device;
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::python::protocols::buffer::{get_buffer_object, has_buffer, import_by_buffer};
use crate::python::protocols::capsule::{get_import, peek_export};
use crate::python::protocols::keeper::{create_keeper, find_keeper, get_keeper, is_keeper, rebind_to_keeper};
use crate::python::runtime::errors::wrap_in_buffer_error;
use crate::python::runtime::modules::is_instance;
use crate::python::runtime::release::ObjectRef;
use crate::tensor::handle::DlTensor;

/// A chain of bases is short. Only a link that Python code has made could close a cycle.
const MAX_BASE_COUNT: usize = 64;

/// The object at the end of a chain of arrays and memoryviews, each of which views the next.
fn find_base<'py>(object: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
    let get_base = |object: &Bound<'py, PyAny>| match object.is_instance_of::<PyMemoryView>() {
        true => object.getattr(intern!(object.py(), "obj")).ok().filter(|base| !base.is_none()),
        false => numpy::get_base(object),
    };
    std::iter::successors(Some(object.clone()), get_base).take(MAX_BASE_COUNT).last().unwrap_or_else(|| object.clone())
}

/// An object that stops the owner of `object`'s memory from freeing it, where a reference alone would not.
pub(in crate::python) fn guard_base<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let base = find_base(object);
    if numpy::is_array(&base) {
        Ok(None)
    } else if let Ok(capsule) = base.cast::<PyCapsule>() {
        if is_keeper(capsule) { Ok(None) } else { torch::guard_export(capsule) }
    } else if torch::TorchFramework.recognizes(&base) {
        torch::guard_tensor(&base)
    } else if !base.is_instance_of::<PyBytes>() && has_buffer(&base)? {
        // NumPy holds no view of an `mmap` or a `bytearray`, which could otherwise be closed or resized.
        Ok(Some(PyMemoryView::from(&base).map_err(|error| wrap_in_buffer_error(base.py(), error))?.into_any()))
    } else {
        Ok(None)
    }
}

/// Imports a NumPy array of any class, or a scalar, and guards its base.
pub(in crate::python) fn import_array(object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
    numpy::import_any(object, if numpy::is_array(object) { guard_base(object)? } else { None })
}

/// Imports through the buffer protocol, and guards the base of an object that only views memory.
pub(in crate::python) fn import_guarded_buffer(object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
    let guard = if is_instance!(object, "pickle", "PickleBuffer") {
        guard_base(&*PyMemoryView::from(object)?)?
    } else if object.is_instance_of::<PyMemoryView>() || numpy::is_array(object) {
        guard_base(object)?
    } else {
        None
    };
    import_by_buffer(object, guard.map(ObjectRef::new))
}

/// The keeper of the export that backs `object`.
fn find_object_keeper<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let mut base = find_base(object);
    // An array from `numpy()` has a tensor as its base, whose storage may in turn be an array's.
    for _ in 0..MAX_BASE_COUNT {
        match torch::TorchFramework.recognizes(&base).then(|| torch::find_tensor_source(&base)).flatten() {
            Some(torch::StorageSource::Array(array)) => base = find_base(&array),
            Some(torch::StorageSource::Export(address)) => return find_keeper(base.py(), address),
            None => break,
        }
    }
    let address = match base.cast::<PyCapsule>() {
        Ok(capsule) if is_keeper(capsule) => return Some(base),
        Ok(capsule) => peek_export::<DLManagedTensorVersioned>(capsule)
            .map(|export| export.addr())
            .or_else(|| Some(peek_export::<DLManagedTensor>(capsule)?.addr()))?
            .get(),
        Err(_) => base.as_ptr().addr(),
    };
    find_keeper(base.py(), address)
}

/// The keeper of the export that backs an imported tensor.
fn find_tensor_keeper<'py>(py: Python<'py>, tensor: &DlTensor) -> Option<Bound<'py, PyAny>> {
    if tensor.is_empty() {
        // There is no memory to keep.
        return Some(py.None().into_bound(py));
    }
    if let Some(object) = numpy::get_array(py, tensor).or_else(|| get_buffer_object(py, tensor)) {
        return find_object_keeper(&object);
    }
    match torch::find_storage_source(py, tensor) {
        Some(torch::StorageSource::Array(array)) => find_object_keeper(&array),
        Some(torch::StorageSource::Export(address)) => find_keeper(py, address),
        None => find_keeper(py, get_import(tensor)?.0),
    }
}

/// Device work is ordered through the handle's own context, so such a handle cannot be replaced.
fn can_rebind(py: Python<'_>, tensor: &DlTensor) -> bool {
    tensor.device().is(Device::CPU) && tensor.order().is_none() && get_keeper(py, tensor).is_none()
}

/// Makes the owner of an argument fit to outlive the call. Returns whether autograd must hear of writes through it.
fn prepare_owner(py: Python<'_>, tensor: &DlTensor) -> PyResult<bool> {
    match numpy::get_array(py, tensor) {
        Some(array) => numpy::forbid_resize(tensor, &find_base(&array)).map(|()| false),
        None => torch::detach_argument(py, tensor),
    }
}

/// Checks `tensor`, and makes it hold nothing but its memory, as foreign code should get it.
#[inline]
pub(in crate::python) fn prepare_export(py: Python<'_>, tensor: &mut DlTensor) -> PyResult<()> {
    if tensor.has_owner() { prepare_owned_export(py, tensor) } else { Ok(()) }
}

fn prepare_owned_export(py: Python<'_>, tensor: &mut DlTensor) -> PyResult<()> {
    tensor.check_memory()?;
    if !tensor.has_foreign_writers() {
        return Ok(());
    }
    let existing_keeper = can_rebind(py, tensor).then(|| find_tensor_keeper(py, tensor));
    if !matches!(existing_keeper, Some(Some(_))) {
        prepare_owner(py, tensor)?;
    }
    if let Some(keeper) = existing_keeper {
        let keeper = keeper.map_or_else(|| create_keeper(py, tensor.clone().into_context()), Ok)?;
        // SAFETY: the keeper holds either the handle itself, or the memory of the export that backs it.
        *tensor = unsafe { rebind_to_keeper(tensor, keeper) };
    }
    Ok(())
}

/// As [`prepare_export`], for a handle that a Python object stores, which still checks and reports each use.
pub(in crate::python) fn prepare_stored(py: Python<'_>, tensor: &mut DlTensor) -> PyResult<()> {
    tensor.check_memory()?;
    if !prepare_owner(py, tensor)?
        && can_rebind(py, tensor)
        && let Some(keeper) = find_tensor_keeper(py, tensor)
    {
        // SAFETY: the keeper holds the memory of the export that backs the handle.
        *tensor = unsafe { rebind_to_keeper(tensor, keeper) };
    }
    Ok(())
}
