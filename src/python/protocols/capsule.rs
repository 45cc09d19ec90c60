//! Managed tensors in capsules, in both ABIs.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::keeper::create_export;
use crate::device::Device;
use crate::error::Error;
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::managed::{Abi, Managed};
use crate::python::runtime::errors::create_buffer_error;
use crate::python::runtime::release::{DropAttached, preserve_exception};
use crate::tensor::device_runtime::{Cuda, DeviceRuntime};
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::OwnerHooks;

pub(in crate::python) trait CapsuleNames: Abi {
    const UNUSED: &'static CStr;
    const USED: &'static CStr;
    /// The capsule in which `np.from_dlpack` keeps its import.
    const NUMPY_BASE: &'static CStr;
}

impl CapsuleNames for DLManagedTensorVersioned {
    const UNUSED: &'static CStr = c"dltensor_versioned";
    const USED: &'static CStr = c"used_dltensor_versioned";
    const NUMPY_BASE: &'static CStr = c"numpy_dltensor_versioned";
}

impl CapsuleNames for DLManagedTensor {
    const UNUSED: &'static CStr = c"dltensor";
    const USED: &'static CStr = c"used_dltensor";
    const NUMPY_BASE: &'static CStr = c"numpy_dltensor";
}

/// The owner of a managed tensor from Python.
struct ImportOwner<M: Abi>(DropAttached<(Managed<'static, M>, Option<Py<PyAny>>)>);

impl<M: Abi> OwnerHooks for ImportOwner<M> {
    fn check_host_access(&self, device: Device) -> Result<(), Error> {
        if cfg!(feature = "cuda") || !device.is(Device::CUDA_MANAGED) {
            return Ok(());
        }
        Err(Error::FeatureDisabled { feature: "cuda", operation: "reading CUDA managed memory on the host" })
    }

    fn has_foreign_writers(&self) -> bool {
        true
    }
}

/// Imports a managed tensor whose deleter may need the interpreter, and keeps `producer` alive too.
///
/// # Safety
///
/// `raw` is null, or a managed tensor that describes its memory truthfully and that the caller gives up.
#[inline]
pub(super) unsafe fn import_raw<M: Abi>(raw: *mut M, producer: Option<&Bound<'_, PyAny>>) -> PyResult<DlTensor> {
    let create_owner =
        |managed| ImportOwner(DropAttached::new((managed, producer.map(|object| object.clone().unbind()))));
    // SAFETY: the caller gives up `raw`, and its deleter only runs while attached.
    let tensor = unsafe { Managed::from_nullable(raw) }?.into_handle(create_owner)?;
    if tensor.device().is_host_accessible() {
        Cuda::adopt_on_legacy_stream(&tensor);
    }
    Ok(tensor)
}

/// If `tensor` was imported as a managed tensor: the address of that struct, and its producer.
pub(in crate::python) fn get_import(tensor: &DlTensor) -> Option<(usize, Option<&Py<PyAny>>)> {
    fn get<M: Abi>(tensor: &DlTensor) -> Option<(usize, Option<&Py<PyAny>>)> {
        let (managed, producer) = &*tensor.get_owner::<ImportOwner<M>>()?.0;
        Some((managed.as_ptr().addr(), producer.as_ref()))
    }
    get::<DLManagedTensorVersioned>(tensor).or_else(|| get::<DLManagedTensor>(tensor))
}

/// The managed tensor that an unused capsule, or the base of an array from `np.from_dlpack`, owns.
pub(in crate::python) fn peek_export<M: CapsuleNames>(capsule: &Bound<'_, PyCapsule>) -> Option<NonNull<M>> {
    let name = [M::UNUSED, M::NUMPY_BASE].into_iter().find(|&name| capsule.is_valid_checked(Some(name)))?;
    capsule.pointer_checked(Some(name)).ok().map(NonNull::<c_void>::cast)
}

/// Takes the tensor out of a capsule, whose name gives the ABI.
pub(in crate::python) fn consume_capsule(
    capsule: &Bound<'_, PyCapsule>,
    producer: Option<&Bound<'_, PyAny>>,
) -> PyResult<DlTensor> {
    fn take_export<M: CapsuleNames>(capsule: &Bound<'_, PyCapsule>) -> Option<*mut M> {
        // Without a GIL, two threads could otherwise both find the capsule unused.
        // SAFETY: it is a live capsule, the names are static, and no call fails once the name matches.
        pyo3::sync::critical_section::with_critical_section(capsule, || unsafe {
            (ffi::PyCapsule_IsValid(capsule.as_ptr(), M::UNUSED.as_ptr()) != 0).then(|| {
                let raw = ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::UNUSED.as_ptr());
                ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr());
                raw.cast()
            })
        })
    }
    // SAFETY: a capsule of either name holds such a tensor, and renaming it transferred the ownership.
    unsafe {
        if let Some(raw) = take_export::<DLManagedTensorVersioned>(capsule) {
            return import_raw(raw, producer);
        }
        if let Some(raw) = take_export::<DLManagedTensor>(capsule) {
            return import_raw(raw, producer);
        }
    }
    if [DLManagedTensorVersioned::USED, DLManagedTensor::USED].iter().any(|&name| capsule.is_valid_checked(Some(name)))
    {
        return Err(create_buffer_error("this DLPack capsule has been used already; ask its producer for another"));
    }
    Err(PyTypeError::new_err(format!("expected a DLPack capsule, found {capsule}")))
}

/// A capsule that deletes its export, which has the extra `flags`, unless a consumer renames it first.
#[inline]
pub(in crate::python) fn create_capsule<M: CapsuleNames>(
    py: Python<'_>,
    tensor: DlTensor,
    flags: u64,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn destroy_capsule<M: CapsuleNames>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached, with the capsule below. Under its first name, that owns the export.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, M::UNUSED.as_ptr()) != 0 {
                let export = Managed::<M>::from_raw(ffi::PyCapsule_GetPointer(capsule, M::UNUSED.as_ptr()).cast());
                preserve_exception(Python::assume_attached(), || drop(export));
            }
        }
    }
    let raw = create_export::<M>(py, tensor, flags)?;
    // SAFETY: `raw` is a new export, which either the capsule or the error path deletes.
    unsafe {
        let capsule = ffi::PyCapsule_New(raw.cast(), M::UNUSED.as_ptr(), Some(destroy_capsule::<M>));
        if capsule.is_null() {
            preserve_exception(py, || drop(Managed::from_raw(raw)));
        }
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}
