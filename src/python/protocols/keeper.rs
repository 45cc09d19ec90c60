//! Keepers: Python objects whose only job is to keep imported memory alive.
//!
//! If each export held its argument, a loop that passes each result back in would keep all of them.
//! So an export of imported memory holds a keeper instead, and is recorded in a registry under the
//! address of its own struct or object. A later import that turns out to be backed by that export finds
//! the keeper there, and its own exports hold the same one:
//!
//! ```text
//!  result 1 ──> export ──┐
//!  result 2 ──> export ──┼──> keeper ──> the first argument
//!  result 3 ──> export ──┘
//! ```
//!
//! All extensions built on this crate share the registry. It never goes by the address of the
//! elements, which can be freed and reused under an alias.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use triomphe::Arc;

use crate::managed::{Abi, Managed};
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::modules::share_between_extensions;
use crate::python::runtime::release::{DropAttached, ObjectRef, preserve_exception};
use crate::tensor::context::Context;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::OwnerHooks;

/// Other extensions, and other releases, rely on these two names. A keeper's contents are private.
const KEEPER_NAME: &CStr = c"dlbridge_keeper";
const REGISTRY_NAME: &str = "_dlbridge_keepers_v1";

/// The owner of a handle whose memory a keeper holds.
struct KeeperOwner(ObjectRef);

impl OwnerHooks for KeeperOwner {
    fn has_foreign_writers(&self) -> bool {
        true
    }
}

/// A handle on the elements of `tensor` that holds only `keeper`.
///
/// # Safety
///
/// `keeper` keeps the memory of `tensor` in place, which is imported and has no device order.
pub(in crate::python) unsafe fn rebind_to_keeper(tensor: &DlTensor, keeper: Bound<'_, PyAny>) -> DlTensor {
    // SAFETY: the layout is valid, and the keeper holds its memory. Rust accesses foreign memory only under a borrow.
    unsafe { DlTensor::new(tensor.layout().clone(), tensor.access(), KeeperOwner(ObjectRef::new(keeper))) }
        .with_framework(tensor.framework)
}

/// The keeper that `tensor` was bound to by [`rebind_to_keeper`].
#[inline]
pub(in crate::python) fn get_keeper<'py>(py: Python<'py>, tensor: &DlTensor) -> Option<Bound<'py, PyAny>> {
    tensor.get_owner::<KeeperOwner>().map(|owner| owner.0.bind(py).clone())
}

pub(in crate::python) fn is_keeper(capsule: &Bound<'_, PyCapsule>) -> bool {
    capsule.is_valid_checked(Some(KEEPER_NAME))
}

/// A new keeper, which holds a reference to `context`.
#[inline]
pub(in crate::python) fn create_keeper(py: Python<'_>, context: Arc<Context>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn destroy_keeper(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached, once, with a capsule that holds a reference as its context.
        let (py, context) =
            unsafe { (Python::assume_attached(), Arc::from_raw(ffi::PyCapsule_GetContext(capsule).cast::<Context>())) };
        if !context.has_owner() {
            return;
        }
        // A panic in an owner's destructor has been reported by now, and must not unwind into C.
        preserve_exception(py, || drop(catch_unwind(AssertUnwindSafe(|| drop(context)))));
    }
    // SAFETY: the name is static, and the pointer is never read. Setting the context of a new capsule
    // cannot fail, so its destructor always finds the reference.
    unsafe {
        let capsule = ffi::PyCapsule_New(std::ptr::dangling_mut(), KEEPER_NAME.as_ptr(), Some(destroy_keeper));
        let capsule = Bound::from_owned_ptr_or_err(py, capsule)?;
        ffi::PyCapsule_SetContext(capsule.as_ptr(), Arc::into_raw(context).cast_mut().cast());
        Ok(capsule)
    }
}

fn get_registry(py: Python<'_>) -> PyResult<&Bound<'_, PyDict>> {
    static REGISTRY: OnceCache<Py<PyDict>> = OnceCache::new();
    let create = || Ok(share_between_extensions(REGISTRY_NAME, PyDict::new(py).into_any())?.cast_into()?.unbind());
    Ok(REGISTRY.get_or_try_init(create)?.bind(py))
}

/// The keeper of the live export whose struct or object is at `address`.
pub(in crate::python) fn find_keeper(py: Python<'_>, address: usize) -> Option<Bound<'_, PyAny>> {
    get_registry(py).ok()?.get_item(address).ok()?
}

/// One entry of the registry. It must be dropped while attached, and before its address is freed.
pub(in crate::python) struct Registration(usize);

impl Registration {
    pub(in crate::python) fn new(address: usize, keeper: &Bound<'_, PyAny>) -> PyResult<Self> {
        get_registry(keeper.py())?.set_item(address, keeper).map(|()| Self(address))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|py| preserve_exception(py, || drop(get_registry(py).and_then(|map| map.del_item(self.0)))));
    }
}

/// A managed tensor that is in the registry. Its header is a copy of that of `inner`.
#[repr(C)]
struct RegisteredExport<M: Abi> {
    header: M,
    registration: Option<Registration>,
    inner: Managed<'static, M>,
}

// SAFETY: the header only points into `inner`, which is `Send`.
unsafe impl<M: Abi> Send for RegisteredExport<M> {}
// SAFETY: nothing accesses the fields through a shared reference.
unsafe impl<M: Abi> Sync for RegisteredExport<M> {}

/// Exports a tensor that is ready for its consumer, with the extra `flags`. The caller owns the result.
#[inline]
pub(in crate::python) fn create_export<M: Abi>(py: Python<'_>, tensor: DlTensor, flags: u64) -> PyResult<*mut M> {
    match get_keeper(py, &tensor) {
        None => Ok(Managed::from_ordered(tensor, flags).into_raw()),
        Some(keeper) => register_export(Managed::from_ordered(tensor, flags), &keeper),
    }
}

fn register_export<M: Abi>(inner: Managed<'static, M>, keeper: &Bound<'_, PyAny>) -> PyResult<*mut M> {
    unsafe extern "C" fn delete_export<M: Abi>(header: *mut M) {
        // SAFETY: the consumer passes, once, the header at the start of the box from `register_export`.
        drop(DropAttached::new(unsafe { Box::from_raw(header.cast::<RegisteredExport<M>>()) }));
    }
    // SAFETY: `inner` owns a live struct.
    let header = unsafe { inner.as_ptr().read() }.with_deleter(delete_export);
    let mut export = Box::new(RegisteredExport { header, registration: None, inner });
    export.registration = Some(Registration::new((&raw const *export).addr(), keeper)?);
    Ok(Box::into_raw(export).cast())
}
