//! Keeping the memory of a storage alive.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use super::allocation::AllocationRef;
use super::library::Torch;
use super::modes::run_without_modes;
use super::private_layout::{StorageSource, Words};
use crate::error::{Error, Result};
use crate::python::runtime::attach::run_if_attached;
use crate::python::runtime::modules::find_module;
use crate::python::runtime::release::ObjectRef;

pub(super) const MOVED: Error = Error::MemoryMoved { framework: "torch" };

/// What keeps a tensor's memory alive.
pub(super) enum StorageRef {
    /// The memory itself, whatever becomes of the storage.
    Allocation(AllocationRef),
    /// Only the storage, so each use checks that it still has these addresses. This is for a device's
    /// memory, for shared and mapped memory, and for memory that the storage does not own.
    Storage(Box<(ObjectRef, Range<usize>)>),
}

impl StorageRef {
    pub(super) fn new(
        torch: &Torch,
        storage: Bound<'_, PyAny>,
        addresses: Range<usize>,
        is_on_cpu: bool,
    ) -> PyResult<Self> {
        if is_on_cpu && !addresses.is_empty() {
            if let Some(allocation) = acquire_allocation(torch, &storage)? {
                // A subclass's hook, or another thread, may have moved the memory since `addresses` was read.
                let is_unchanged = torch.get_address_range(&storage)?.start == addresses.start;
                return if is_unchanged { Ok(Self::Allocation(allocation)) } else { Err(MOVED.into()) };
            }
            forbid_resize(torch, &storage)?;
        }
        Ok(Self::Storage(Box::new((ObjectRef::new(storage), addresses))))
    }

    /// Fails if the memory is gone. Only an attached thread can ask a storage.
    #[inline]
    pub(super) fn check_memory(&self) -> Result<()> {
        let Self::Storage(held) = self else { return Ok(()) };
        let (storage, expected) = &**held;
        let is_unchanged = |py: Python<'_>| {
            let actual = Torch::get(py).and_then(|torch| torch.get_address_range(storage.bind(py)));
            actual.is_ok_and(|actual| actual.start == expected.start && actual.end >= expected.end)
        };
        if !expected.is_empty() && run_if_attached(is_unchanged) == Some(false) { Err(MOVED) } else { Ok(()) }
    }
}

/// `storage` is a result of [`Torch::get_storage`] on the CPU.
fn acquire_allocation(torch: &Torch, storage: &Bound<'_, PyAny>) -> PyResult<Option<AllocationRef>> {
    static HAS_PINNED_EXAMPLE: AtomicBool = AtomicBool::new(false);
    let (py, module) = (storage.py(), torch.module.bind(storage.py()));
    let Some((layout, words)) = torch.storage_layout.as_ref().zip(Words::from_object(storage)) else { return Ok(None) };
    // SAFETY: it is an `UntypedStorage`, which keeps its `StorageImpl` live.
    let acquire = || unsafe { layout.acquire(words) };
    let allocation = acquire();
    // Pinning memory would start CUDA, so this example waits until the program has.
    if allocation.is_some() || !torch.uses_cuda(py)? || HAS_PINNED_EXAMPLE.swap(true, Relaxed) {
        return Ok(allocation);
    }
    let create_example = || {
        module
            .call_method("empty", (1,), Some(&[("pin_memory", true)].into_py_dict(py)?))?
            .call_method0("untyped_storage")
    };
    Ok(run_without_modes(module, create_example)
        .ok()
        .and_then(|example| layout.register_example(&example))
        .and_then(|_| acquire()))
}

/// Does to a storage on the CPU what `numpy()` does, which is as much as torch's public interface can.
fn forbid_resize(torch: &Torch, storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, module) = (storage.py(), torch.module.bind(storage.py()));
    // torch has imported NumPy by now, if it is installed.
    if find_module(intern!(py, "numpy")).is_none() || !storage.call_method0(intern!(py, "resizable"))?.is_truthy()? {
        return Ok(());
    }
    run_without_modes(module, || {
        let options = [("dtype", module.getattr("uint8")?)].into_py_dict(py)?;
        module
            .call_method("empty", (0,), Some(&options))?
            .call_method1("set_", (storage,))?
            .call_method0("numpy")
            .map(drop)
    })
}

/// An object that keeps the memory of a CPU tensor alive, whatever torch does to its storage.
pub(in crate::python::frameworks) fn guard_tensor<'py>(
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let torch = Torch::get(tensor.py())?;
    let Ok(storage) = torch.get_storage(tensor) else { return Ok(None) };
    acquire_allocation(torch, &storage)?.map(|allocation| create_guard(tensor.py(), allocation)).transpose()
}

/// As [`guard_tensor`], if the capsule owns one of torch's exports.
pub(in crate::python::frameworks) fn guard_export<'py>(
    capsule: &Bound<'py, PyCapsule>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = capsule.py();
    let Some(Ok(torch)) = find_module(intern!(py, "torch")).map(|_| Torch::get(py)) else { return Ok(None) };
    let storage = torch.tensor_layout.as_ref().and_then(|layout| layout.find_export_storage(capsule));
    // SAFETY: the export keeps the storage live, and no Python has run since it was read.
    let allocation =
        storage.zip(torch.storage_layout.as_ref()).and_then(|(storage, layout)| unsafe { layout.acquire(storage) });
    allocation.map(|allocation| create_guard(py, allocation)).transpose()
}

/// What backs the storage of a CPU tensor, if that is foreign memory.
pub(in crate::python::frameworks) fn find_tensor_source<'py>(tensor: &Bound<'py, PyAny>) -> Option<StorageSource<'py>> {
    let torch = Torch::get(tensor.py()).ok()?;
    let allocation = acquire_allocation(torch, &torch.get_storage(tensor).ok()?).ok()??;
    torch.storage_layout.as_ref()?.find_source(tensor.py(), &allocation)
}

fn create_guard(py: Python<'_>, allocation: AllocationRef) -> PyResult<Bound<'_, PyAny>> {
    #[pyclass(frozen, module = "dlbridge")]
    struct StorageGuard(#[allow(dead_code, reason = "it is only dropped")] AllocationRef);
    Bound::new(py, StorageGuard(allocation)).map(Bound::into_any)
}
