//! The tensors that torch would export, but whose meaning would be lost, and the remedy for each.

use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;

use super::library::Torch;
use super::modes::run_without_hooks;
use super::shim::Shim;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::is_instance;

impl Torch {
    pub(super) fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        match self.shim {
            Some(shim) => Ok(shim.is_grad_enabled()),
            None => self.module.bind(py).call_method0(intern!(py, "is_grad_enabled"))?.is_truthy(),
        }
    }

    /// Refuses a tensor whose derivative would silently be lost.
    #[inline]
    pub(super) fn check_autograd(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        let may_record = self.shim.is_none_or(Shim::is_grad_enabled);
        if may_record && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? && self.is_grad_enabled(py)? {
            return Err(create_buffer_error(
                "the tensor requires grad, and autograd cannot follow it here; call `detach()` first, make the call \
                 under `torch.no_grad()`, or give it a derivative with `torch.autograd.Function`",
            ));
        }
        let forward_ad = self.forward_ad.bind(py);
        // Outside `dual_level`, this is -1 and no tensor has a tangent.
        let level = forward_ad.get_item(intern!(py, "_current_level"))?;
        if level.is_none_or(|level| level.extract::<isize>().ok() != Some(-1))
            && let Some(unpack) = forward_ad.get_item(intern!(py, "unpack_dual"))?
            && !unpack.call1((tensor,)).map_err(|error| wrap_in_buffer_error(py, error))?.get_item(1)?.is_none()
        {
            return Err(create_buffer_error(
                "the tensor has a forward-mode tangent, which would be dropped; call `detach()` first, or give the \
                 call a `jvp` with `torch.autograd.Function`",
            ));
        }
        Ok(())
    }

    /// Replaces the error of a failed import if the kind of tensor explains it.
    #[cold]
    pub(super) fn explain_failure(&self, tensor: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
        let py = tensor.py();
        let explanation = run_without_hooks(self.module.bind(py), || self.describe_unshareable(tensor));
        let Ok(Some(message)) = explanation else { return error };
        let explained = PyBufferError::new_err(message);
        explained.set_cause(py, Some(error));
        explained
    }

    fn describe_unshareable(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<&'static str>> {
        let get_flag = |name| tensor.getattr(name)?.is_truthy();
        let has_freed_storage =
            || PyResult::Ok(self.get_storage(tensor)?.len()? == 0 && tensor.call_method0("numel")?.is_truthy()?);
        Ok(Some(if is_instance!(tensor, "torch.distributed.tensor", "DTensor") {
            "a DTensor has no memory of its own; pass `x.to_local()` or `x.full_tensor()`"
        } else if get_flag("is_nested")? {
            "a nested tensor has no single shape; pass `x.to_padded_tensor(0)`, or each part of `x.unbind()`"
        } else if !tensor.getattr("layout")?.is(self.module.bind(tensor.py()).getattr("strided")?) {
            "a sparse or MKLDNN tensor has no strides; pass `x.to_dense()`"
        } else if get_flag("is_quantized")? {
            "a quantized tensor would lose its scale; pass `x.dequantize()`"
        } else if get_flag("is_meta")? || is_instance!(tensor, "torch._subclasses", "FakeTensor") {
            "a meta or fake tensor has no memory; register the call with `torch.library.custom_op`, and give it a fake"
        } else if has_freed_storage().unwrap_or(false) {
            "the tensor's storage has been freed, as FSDP does between uses; make the call inside \
             `FSDP.summon_full_params(model)`, or after `model.unshard()`"
        } else {
            return Ok(None);
        }))
    }
}
