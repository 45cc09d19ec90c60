//! A handle as a framework's own tensor.

use pyo3::prelude::*;

use super::description::Framework;
use super::jax;
use super::memory::prepare_export;
use super::numpy::{NumPy, try_wrap_buffer};
use super::streams::STREAMS;
use super::torch::TorchFramework;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// Shares or copies as `copy` says, which has the meaning that it has in `from_dlpack`.
#[inline]
pub(in crate::python) fn convert_tensor<'py, F: Framework + ?Sized>(
    py: Python<'py>,
    framework: &F,
    tensor: DlTensor,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    // The usual result is a new buffer, which needs none of the other steps.
    let is_plain = !tensor.has_owner() && copy.is_none() && !framework.is_immutable();
    if is_plain && framework.find_obstacle(py, &tensor)?.is_none() {
        return framework.wrap(py, tensor, STREAMS);
    }
    convert_any_tensor(py, framework, tensor, copy)
}

#[inline(never)]
fn convert_any_tensor<'py, F: Framework + ?Sized>(
    py: Python<'py>,
    framework: &F,
    mut tensor: DlTensor,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    if tensor.has_foreign_writers()
        && copy != Some(true)
        && let Some(view) = framework.create_view(py, &tensor)?
    {
        return Ok(view);
    }
    let has_other_writers = framework.is_immutable() && !is_only_access(&tensor);
    prepare_for(py, framework, &mut tensor, copy, has_other_writers)?;
    framework.wrap(py, tensor, STREAMS)
}

/// Whether nothing but this handle can reach the memory.
pub(in crate::python) fn is_only_access(tensor: &DlTensor) -> bool {
    tensor.is_sole_holder() && !tensor.has_foreign_writers()
}

/// Makes `tensor` one that `framework` can wrap, and returns whether it is now a copy.
pub(in crate::python) fn prepare_for<F: Framework + ?Sized>(
    py: Python<'_>,
    framework: &F,
    tensor: &mut DlTensor,
    copy: Option<bool>,
    has_other_writers: bool,
) -> PyResult<bool> {
    let may_change = (has_other_writers && copy.is_none()).then_some("something else could write to the memory");
    let obstacle = framework.find_obstacle(py, tensor)?.or(may_change);
    if let Some(copied) = STREAMS.copy_if_needed(py, tensor, copy, obstacle, None)? {
        *tensor = copied;
        return Ok(true);
    }
    prepare_export(py, tensor)?;
    if framework.is_immutable() {
        // SAFETY: the access is not `Writable`. Its export then blocks mutable views.
        *tensor = unsafe { tensor.derive_with_access(Access::Shared) };
    }
    Ok(false)
}

impl DlTensor {
    /// This tensor as a `numpy.ndarray`, read-only unless the tensor is writable.
    ///
    /// It shares unless `copy` is `Some(true)`.
    ///
    /// # Errors
    ///
    /// `BufferError` if the memory is not on the host, and `TypeError` if NumPy lacks the dtype.
    /// bfloat16 and the 8-bit floats need the ml_dtypes package.
    #[inline]
    pub fn to_numpy(self, py: Python<'_>, copy: Option<bool>) -> PyResult<Bound<'_, PyAny>> {
        if copy == Some(true) {
            return convert_tensor(py, &NumPy, self, copy);
        }
        let source = self.framework;
        try_wrap_buffer(py, self.into_context()).unwrap_or_else(|context| {
            convert_any_tensor(py, &NumPy, Self::from_context(context).with_framework(source), copy)
        })
    }

    /// This tensor as a `torch.Tensor`, ordered on torch's current stream.
    ///
    /// With `copy` as `None`, it shares unless torch cannot: read-only data, since torch ignores that
    /// flag, negative strides, and misaligned data. A view of a torch argument is torch's own view of
    /// it, detached, so autograd notices a write to either.
    ///
    /// # Errors
    ///
    /// `BufferError` if `copy` is `Some(false)` and a copy is needed, and `TypeError` if torch lacks the dtype.
    #[inline]
    pub fn to_torch(self, py: Python<'_>, copy: Option<bool>) -> PyResult<Bound<'_, PyAny>> {
        convert_tensor(py, &TorchFramework, self, copy)
    }

    /// This tensor as a `jax.Array`.
    ///
    /// With `copy` as `None`, it shares if nothing else could write to the memory, since JAX relies on
    /// its arrays never changing, and if JAX can: the data must be writable and dense, and on the host
    /// at a 64-byte boundary. `Some(false)` shares whatever JAX can.
    ///
    /// # Errors
    ///
    /// `BufferError` if `copy` is `Some(false)` and a copy is needed, and `TypeError` for a 64-bit
    /// dtype unless JAX has those enabled.
    pub fn to_jax(self, py: Python<'_>, copy: Option<bool>) -> PyResult<Bound<'_, PyAny>> {
        convert_tensor(py, &jax::DEFAULT, self, copy)
    }
}
