//! Paddle. Its C exchange table skips the checks of its `__dlpack__`, so it is not used.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;

use super::description::{
    Framework, create_dtype_error, create_source, find_chain_obstacle, find_mutable_obstacle, has_same_elements,
    wrap_checked,
};
use crate::error::Result;
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::attach::run_if_attached;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::is_instance;
use crate::python::runtime::release::{ObjectRef, defer_call, drain_if_attached};
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::OwnerHooks;

pub(super) static SOURCE: SourceFramework = create_source(&(&Paddle as &dyn Framework));

struct Paddle;

fn get_module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: OnceCache<Py<PyModule>> = OnceCache::new();
    Ok(MODULE.get_or_try_init(|| Ok(py.import("paddle")?.unbind()))?.bind(py))
}

/// Tells Paddle's autograd of each write.
struct PaddleOwner {
    /// Shares its version counter with the argument.
    detached: Arc<ObjectRef>,
    _import: DlTensor,
}

impl OwnerHooks for PaddleOwner {
    fn before_write(&self) -> Result<()> {
        let detached = self.detached.clone();
        let increment_version = move |py: Python<'_>| {
            if let Err(error) = detached.bind(py).call_method0(intern!(py, "_bump_inplace_version")) {
                error.write_unraisable(py, Some(detached.bind(py)));
            }
        };
        if run_if_attached(&increment_version).is_none() {
            defer_call(increment_version);
        }
        Ok(())
    }

    fn has_foreign_writers(&self) -> bool {
        true
    }
}

/// A write with the GIL released must reach autograd before the call returns.
impl Drop for PaddleOwner {
    fn drop(&mut self) {
        drain_if_attached();
    }
}

impl Framework for Paddle {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "paddle", "Tensor")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let py = object.py();
        let call_predicate = |object: &Bound<'_, PyAny>, name| object.call_method0(name)?.is_truthy();
        let has_memory = || {
            PyResult::Ok(
                call_predicate(object, intern!(py, "_is_initialized"))? || object.getattr("shape")?.contains(0)?,
            )
        };
        if !call_predicate(object, intern!(py, "is_dense"))? || !has_memory()? {
            return Err(create_buffer_error(
                "expected a dense Paddle tensor with memory, found a sparse, distributed or uninitialized one",
            ));
        }
        if !object.getattr(intern!(py, "stop_gradient"))?.is_truthy()?
            && call_predicate(get_module(py)?, intern!(py, "is_grad_enabled"))?
        {
            return Err(create_buffer_error(
                "the tensor needs a gradient, and Paddle cannot follow it here; call `detach()` first, make the call \
                 under `paddle.no_grad()`, or give it a derivative with `paddle.autograd.PyLayer`",
            ));
        }
        let detached = object.call_method0(intern!(py, "detach"))?;
        let import = import_by_dlpack(&detached, LEGACY_STREAM).map_err(|error| wrap_in_buffer_error(py, error))?;
        let (layout, access) = (import.layout().clone(), import.access());
        // SAFETY: the layout and the access are those of the import, which the owner holds.
        Ok(unsafe {
            DlTensor::new(layout, access, PaddleOwner { detached: Arc::new(ObjectRef::new(detached)), _import: import })
        })
    }

    fn create_view<'py>(&self, py: Python<'py>, tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(owner) = tensor.get_owner::<PaddleOwner>().filter(|_| find_mutable_obstacle(tensor).is_none()) else {
            return Ok(None);
        };
        let create = || {
            let base = owner.detached.bind(py);
            let base_offset: usize = base.call_method0(intern!(py, "_offset"))?.extract()?;
            let offset = (tensor.data_ptr().addr() + base_offset).wrapping_sub(tensor.root_layout().data.addr());
            let view = get_module(py)?
                .call_method1(intern!(py, "as_strided"), (base, tensor.shape(), tensor.strides(), offset))?;
            view.call_method0(intern!(py, "detach"))
        };
        // Paddle has no such view of another dtype, or of some ranks, and it would not wait for a device.
        let can_view = tensor.dtype() == tensor.root_layout().dtype && !tensor.is_empty() && tensor.order().is_none();
        Ok(can_view.then(create).and_then(Result::ok).filter(|view| has_same_elements(self, view, tensor)))
    }

    fn find_obstacle(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        if !tensor.dtype().has_element() && !get_module(py)?.hasattr(tensor.dtype().to_string())? {
            return Err(create_dtype_error(tensor.dtype(), "Paddle"));
        }
        Ok(find_mutable_obstacle(tensor).or_else(|| find_chain_obstacle(tensor)))
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        wrap_checked(self, tensor, |tensor| {
            get_module(py)?.call_method1(intern!(py, "from_dlpack"), (Exporter::new(tensor, streams),))
        })
    }
}
