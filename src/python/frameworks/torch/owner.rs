//! The owner of an imported torch tensor: it keeps the memory, and tells autograd of writes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;

use super::library::Torch;
use super::modes::run_without_modes;
use super::private_layout::StorageSource;
use super::storage::{MOVED, StorageRef};
use crate::error::Result;
use crate::python::runtime::attach::run_if_attached;
use crate::python::runtime::release::{ObjectRef, defer_call, drain_if_attached};
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::OwnerHooks;

pub(super) struct TorchOwner {
    /// Never locked while Python runs.
    source: Mutex<Source>,
    storage: StorageRef,
    /// The export that the tensor came through, if it came through one.
    _export: Option<Box<DlTensor>>,
}

/// A tensor that has the argument's version counter. At most one of the first two fields is `Some`.
struct Source {
    /// The argument, until another thread or an export needs it. This saves an allocation in each call.
    inline: Option<ObjectRef>,
    shared: Option<Arc<ObjectRef>>,
    is_detached: bool,
}

impl TorchOwner {
    #[inline]
    pub(super) fn new(tensor: &Bound<'_, PyAny>, storage: StorageRef, export: Option<DlTensor>) -> Self {
        let source = Source { inline: Some(ObjectRef::new(tensor.clone())), shared: None, is_detached: false };
        Self { source: Mutex::new(source), storage, _export: export.map(Box::new) }
    }

    fn lock_source(&self) -> MutexGuard<'_, Source> {
        self.source.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_tensor<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        let source = self.lock_source();
        source
            .inline
            .as_ref()
            .or(source.shared.as_deref())
            .map_or_else(|| py.None().into_bound(py), |tensor| tensor.bind(py).clone())
    }

    /// A new plain tensor with the argument's storage and version counter. It must be called without modes.
    pub(super) fn detach<'py>(&self, torch: &Torch, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        torch.class.bind(py).call_method1(intern!(py, "detach"), (self.get_tensor(py),))
    }

    pub(super) fn is_abandoned(&self) -> bool {
        matches!(&self.storage, StorageRef::Allocation(allocation) if allocation.is_abandoned())
    }
}

fn increment_version(tensor: &Bound<'_, PyAny>) {
    let py = tensor.py();
    if let Err(error) = Torch::get(py).and_then(|torch| torch.increment_version.bind(py).call1(((tensor,),))) {
        error.write_unraisable(py, Some(tensor));
    }
}

impl OwnerHooks for TorchOwner {
    fn needs_checks(&self) -> bool {
        matches!(self.storage, StorageRef::Storage(_))
    }

    fn check_memory(&self) -> Result<()> {
        self.storage.check_memory()
    }

    fn before_write(&self) -> Result<()> {
        if self.is_abandoned() {
            return Err(MOVED);
        }
        if run_if_attached(|py| increment_version(&self.get_tensor(py))).is_none() {
            let mut source = self.lock_source();
            source.shared = source.inline.take().map(Arc::new).or(source.shared.take());
            let tensor = source.shared.clone();
            drop(source);
            defer_call(move |py| tensor.iter().for_each(|tensor| increment_version(tensor.bind(py))));
        }
        Ok(())
    }

    fn has_foreign_writers(&self) -> bool {
        true
    }
}

/// A write with the GIL released must reach autograd before the call returns.
impl Drop for TorchOwner {
    #[inline]
    fn drop(&mut self) {
        drain_if_attached();
    }
}

/// Makes a handle that came from torch hold a detached tensor instead of the argument, whose autograd
/// graph and attributes it would keep alive. Returns whether it came from torch.
pub(in crate::python::frameworks) fn detach_argument(py: Python<'_>, tensor: &DlTensor) -> PyResult<bool> {
    let Some(owner) = tensor.get_owner::<TorchOwner>() else { return Ok(false) };
    if !owner.lock_source().is_detached {
        let torch = Torch::get(py)?;
        let detached = ObjectRef::new(run_without_modes(torch.module.bind(py), || owner.detach(torch, py))?);
        let argument = std::mem::replace(
            &mut *owner.lock_source(),
            Source { inline: Some(detached), shared: None, is_detached: true },
        );
        drop(argument);
    }
    Ok(true)
}

/// What backs a handle that came from torch, if that is foreign memory.
pub(in crate::python::frameworks) fn find_storage_source<'py>(
    py: Python<'py>,
    tensor: &DlTensor,
) -> Option<StorageSource<'py>> {
    let StorageRef::Allocation(allocation) = &tensor.get_owner::<TorchOwner>()?.storage else { return None };
    Torch::get(py).ok()?.storage_layout.as_ref()?.find_source(py, allocation)
}
