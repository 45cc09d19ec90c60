//! What is looked up in torch once.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use super::methods::{LazyFlags, Method};
use super::modes::run_without_modes;
use super::private_layout::{StorageLayout, TensorLayout};
use super::shim::Shim;
use crate::python::protocols::table_import::Table;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::create_buffer_error;

pub(in crate::python) struct Torch {
    pub(super) module: Py<PyModule>,
    pub(super) class: Py<PyType>,
    pub(super) parameter_class: Py<PyAny>,
    storage_class: Py<PyType>,
    pub(super) table: Option<Table>,
    pub(super) shim: Option<&'static Shim>,
    pub(super) storage_layout: Option<StorageLayout>,
    pub(super) tensor_layout: Option<TensorLayout>,
    pub(super) lazy_flags: LazyFlags,
    untyped_storage: Method,
    data_ptr: Method,
    /// The globals of `torch.autograd.forward_ad`, and of `torch.cuda`.
    pub(super) forward_ad: Py<PyDict>,
    cuda: Py<PyDict>,
    /// Takes a tuple of tensors.
    pub(super) increment_version: Py<PyAny>,
}

static TORCH: OnceCache<Torch> = OnceCache::new();

impl Torch {
    #[inline]
    pub(super) fn get(py: Python<'_>) -> PyResult<&Self> {
        TORCH.get_or_try_init(|| py.import("torch").and_then(|torch| run_without_modes(&torch, || Self::load(&torch))))
    }

    fn load(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let py = torch.py();
        let class = torch.getattr("Tensor")?.cast_into::<PyType>()?;
        let (example, storage) = (class.call0()?, torch.call_method0("UntypedStorage")?);
        let get_globals = |name: &str| PyResult::Ok(py.import(name)?.dict().unbind());
        // The public function only adds a type test, in Python.
        let public = py.import("torch.autograd.graph")?.getattr("increment_version")?;
        let private = torch.getattr("_C")?.getattr("_increment_version");
        let private = private.ok().filter(|function| function.call1(((&example,),)).is_ok());
        let shim = Shim::load(torch).ok().map(|shim| &*Box::leak(Box::new(shim)));
        let table = Table::find(&class)?;
        Ok(Self {
            parameter_class: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
            table,
            shim,
            storage_layout: StorageLayout::probe(torch, table),
            tensor_layout: TensorLayout::probe(torch),
            lazy_flags: LazyFlags::probe(torch, shim),
            untyped_storage: Method::find(&example, "untyped_storage")?,
            data_ptr: Method::find(&storage, "data_ptr")?,
            forward_ad: get_globals("torch.autograd.forward_ad")?,
            cuda: get_globals("torch.cuda")?,
            increment_version: private.unwrap_or(public).unbind(),
            storage_class: storage.get_type().unbind(),
            class: class.unbind(),
            module: torch.clone().unbind(),
        })
    }

    /// torch, if it is loaded already and `object` is a tensor with no behaviour of its own.
    #[inline]
    pub(in crate::python) fn get_if_plain<'py>(object: &Bound<'py, PyAny>) -> Option<&'py Self> {
        let class = object.get_type_ptr().cast();
        TORCH.get().filter(|torch| class == torch.class.as_ptr() || class == torch.parameter_class.as_ptr())
    }

    /// Until torch has started CUDA, it has no streams and has pinned no memory.
    #[inline]
    pub(super) fn uses_cuda(&self, py: Python<'_>) -> PyResult<bool> {
        self.cuda.bind(py).get_item(pyo3::intern!(py, "_initialized"))?.map_or(Ok(true), |flag| flag.is_truthy())
    }

    /// The storage of `tensor`, which is exactly an `UntypedStorage`.
    #[inline]
    pub(super) fn get_storage<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let storage = self.untyped_storage.call(tensor)?;
        // A subclass can make the method return anything.
        match storage.get_type_ptr().cast() == self.storage_class.as_ptr() {
            true => Ok(storage),
            false => Err(create_buffer_error("the tensor has no ordinary storage")),
        }
    }

    /// The addresses of a storage. This gives one that is copied on write its own memory.
    #[inline]
    pub(super) fn get_address_range(&self, storage: &Bound<'_, PyAny>) -> PyResult<Range<usize>> {
        let start = self.data_ptr.call(storage)?.extract::<isize>()? as usize;
        Ok(start..start.saturating_add(storage.len()?))
    }
}
