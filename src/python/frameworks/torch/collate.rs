//! Letting a `DataLoader` batch this crate's own objects.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::python::runtime::modules::{find_module, get_modules};

/// Has the instances of a class batched as the results of their `to_torch`. This is called for each
/// new instance, since torch may be imported at any time.
#[inline]
pub(in crate::python) fn register_collate<'py>(py: Python<'py>, get_class: impl FnOnce() -> Bound<'py, PyType>) {
    const REGISTERED: usize = usize::MAX;
    static LAST_MODULE_COUNT: AtomicUsize = AtomicUsize::new(0);
    let last_count = LAST_MODULE_COUNT.load(Relaxed);
    if last_count != REGISTERED
        && let Some(count) = get_modules(py).map(|modules| modules.len()).filter(|&count| count != last_count)
    {
        LAST_MODULE_COUNT.store(try_register(get_class()).map_or(count, |()| REGISTERED), Relaxed);
    }
}

#[cold]
fn try_register(class: Bound<'_, PyType>) -> Option<()> {
    let py = class.py();
    let functions = find_module(intern!(py, "torch.utils.data._utils.collate"))?.getattr("default_collate_fn_map");
    functions.ok()?.set_item(class, wrap_pyfunction!(collate_batch, py).ok()?).ok()
}

#[pyfunction]
#[pyo3(signature = (batch, *, collate_fn_map=None))]
fn collate_batch<'py>(
    batch: Bound<'py, PyAny>,
    collate_fn_map: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, _) = (batch.py(), collate_fn_map);
    let convert = |item: Bound<'py, PyAny>| match item.getattr_opt(intern!(py, "to_torch"))? {
        Some(to_torch) => to_torch.call0(),
        None => py.import("torch")?.call_method1("as_tensor", (item,)),
    };
    let tensors = batch.try_iter()?.map(|item| convert(item?)).collect::<PyResult<Vec<_>>>()?;
    py.import("torch.utils.data")?.call_method1("default_collate", (tensors,))
}
