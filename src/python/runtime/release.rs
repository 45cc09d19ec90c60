//! Releasing Python objects from any thread.
//!
//! A thread that is not attached must not wait for the GIL to drop a handle, since the GIL's holder
//! may be waiting for that thread. It leaves the object in the deferred-drop queue, which the next
//! call drains, or else the queue's own thread.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use pyo3::ffi;
use pyo3::prelude::*;

use super::attach::{is_attached, run_if_attached};
use crate::deferred_drop;
use crate::tensor::owner::OwnerHooks;

/// Releases that nest deeper than this go through the queue, so that a long chain of tensors, each
/// of which holds the previous one, cannot overflow the stack.
const MAX_RELEASE_DEPTH: usize = 16;

thread_local!(static RELEASE_DEPTH: Cell<usize> = const { Cell::new(0) });

/// Drops `value` on the next thread that attaches for this crate.
#[cold]
fn defer_drop(value: Box<dyn Send>) {
    deferred_drop::defer_until_gil(|| _ = Python::try_attach(|_| deferred_drop::drain_gil_queue()), value);
}

/// Runs `work` on the next thread that attaches for this crate.
#[cold]
pub(in crate::python) fn defer_call(work: impl Fn(Python<'_>) + Send + 'static) {
    struct CallOnDrop<F: Fn(Python<'_>)>(F);
    impl<F: Fn(Python<'_>)> Drop for CallOnDrop<F> {
        fn drop(&mut self) {
            Python::try_attach(&self.0);
        }
    }
    defer_drop(Box::new(CallOnDrop(work)));
}

/// Runs the deferred calls and drops, if this thread is attached.
#[inline]
pub(in crate::python) fn drain_if_attached() {
    if deferred_drop::has_gil_queue_entries() {
        run_if_attached(|py| preserve_exception(py, deferred_drop::drain_gil_queue));
    }
}

/// Runs a destructor, which may call Python, with any pending exception set aside.
#[inline]
pub(in crate::python) fn preserve_exception(_: Python<'_>, destructor: impl FnOnce()) {
    let [mut kind, mut value, mut traceback] = [std::ptr::null_mut(); 3];
    // SAFETY: this thread is attached, and what is fetched is restored. `PyErr::take` would resume a panic.
    #[allow(deprecated)]
    unsafe {
        if ffi::PyErr_Occurred().is_null() {
            return destructor();
        }
        ffi::PyErr_Fetch(&mut kind, &mut value, &mut traceback);
        destructor();
        ffi::PyErr_Restore(kind, value, traceback);
    }
}

/// A value that is only ever dropped while attached to the interpreter.
pub(in crate::python) struct DropAttached<T: Send + Sync + 'static>(ManuallyDrop<T>);

impl<T: Send + Sync> DropAttached<T> {
    #[inline]
    pub(in crate::python) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send + Sync> Deref for DropAttached<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send + Sync> DerefMut for DropAttached<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Send + Sync> OwnerHooks for DropAttached<T> {
    fn has_foreign_writers(&self) -> bool {
        true
    }
}

impl<T: Send + Sync> Drop for DropAttached<T> {
    fn drop(&mut self) {
        struct RestoreDepth(usize);
        impl Drop for RestoreDepth {
            fn drop(&mut self) {
                RELEASE_DEPTH.set(self.0);
            }
        }
        // SAFETY: only one of the two calls below runs, and the field is not used again.
        let mut take_value = || unsafe { ManuallyDrop::take(&mut self.0) };
        let depth = RestoreDepth(RELEASE_DEPTH.replace(RELEASE_DEPTH.get() + 1));
        if depth.0 >= MAX_RELEASE_DEPTH || run_if_attached(|py| preserve_exception(py, || drop(take_value()))).is_none()
        {
            defer_drop(Box::new(take_value()));
        } else if depth.0 == 0 {
            drain_if_attached();
        }
    }
}

/// As a [`DropAttached`] of one object, but quicker to drop while Python still refers to the object.
pub(in crate::python) struct ObjectRef(ManuallyDrop<Py<PyAny>>);

impl ObjectRef {
    #[inline]
    pub(in crate::python) fn new(object: Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.unbind()))
    }

    #[inline]
    pub(in crate::python) fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.bind(py)
    }
}

impl Drop for ObjectRef {
    #[inline]
    fn drop(&mut self) {
        let object = self.0.as_ptr();
        // SAFETY: the count is only accessed while attached. Either branch gives up the reference, which is not used again.
        unsafe {
            if is_attached() && ffi::Py_REFCNT(object) > 1 {
                ffi::Py_DECREF(object);
            } else {
                drop(DropAttached::new(ManuallyDrop::take(&mut self.0)));
            }
        }
    }
}
