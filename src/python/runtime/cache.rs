//! Values that are looked up in Python once.

use std::sync::OnceLock;

use pyo3::prelude::*;

/// Unlike PyO3's `PyOnceLock`, this holds no lock while Python runs, because the child of a `fork`
/// would block on one that another thread held. Two threads may both compute the value instead.
pub(in crate::python) struct OnceCache<T>(OnceLock<T>);

impl<T> OnceCache<T> {
    pub(in crate::python) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub(in crate::python) fn get(&self) -> Option<&T> {
        self.0.get()
    }

    #[inline]
    pub(in crate::python) fn get_or_try_init(&self, compute: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
        self.0.get().map_or_else(|| self.initialize(compute), Ok)
    }

    #[cold]
    #[inline(never)]
    fn initialize(&self, compute: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
        let value = compute()?;
        Ok(self.0.get_or_init(|| value))
    }
}
