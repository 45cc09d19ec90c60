//! Calling torch without the program's modes, transforms and subclass hooks.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// Runs `work` so that no mode or transform sees its ops, such as tracing, checkpointing or `vmap`.
pub(super) fn run_without_modes<R>(torch: &Bound<'_, PyModule>, work: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
    let py = torch.py();
    run_in_scope(torch, intern!(py, "DisableTorchFunction"), || {
        run_in_scope(torch, intern!(py, "_DisableTorchDispatch"), || {
            run_in_scope(torch, intern!(py, "_DisableFuncTorch"), work)
        })
    })
}

/// Runs `work` with subclasses behaving as plain tensors, so that none can hide what it is.
pub(super) fn run_without_hooks<R>(torch: &Bound<'_, PyModule>, work: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
    run_in_scope(torch, intern!(torch.py(), "DisableTorchFunctionSubclass"), work)
}

/// Runs `work` inside the context manager `torch._C.<name>`.
fn run_in_scope<R>(
    torch: &Bound<'_, PyModule>,
    name: &Bound<'_, PyString>,
    work: impl FnOnce() -> PyResult<R>,
) -> PyResult<R> {
    let py = torch.py();
    let scope = torch.getattr(intern!(py, "_C"))?.call_method0(name)?;
    scope.call_method0(intern!(py, "__enter__"))?;
    let result = work();
    scope.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None())).and(result)
}
