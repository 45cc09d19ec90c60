//! Whether this thread is attached to the interpreter, and releasing the GIL.

use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;

use super::modules::load_c_function;
use crate::deferred_drop;
use crate::tensor::framework::{self, SourceFramework};

/// How a thread can tell whether it is attached. `PyGILState_Check` is outside the limited API, and
/// always returns true once a subinterpreter has existed.
#[derive(Clone, Copy)]
enum AttachTest {
    /// From 3.12, only an attached thread has a thread state, and so its dict.
    OwnState,
    /// Before that, this function returns the state of the GIL's holder, on any thread.
    HolderState(unsafe extern "C" fn() -> *mut ffi::PyThreadState),
    /// Answering false is always safe: releases go through the queue, and copies keep the GIL.
    Unavailable,
}

static ATTACH_TEST: OnceLock<AttachTest> = OnceLock::new();

/// The source of a handle that came from Python, but from no framework that can take a result.
pub(in crate::python) static NO_FRAMEWORK: SourceFramework = SourceFramework { run_detached, description: &() };

/// Runs before each import, and before each result is returned.
#[inline]
pub(in crate::python) fn begin_call(py: Python<'_>) {
    if ATTACH_TEST.get().is_none() {
        initialize(py);
    }
    if deferred_drop::has_gil_queue_entries() {
        deferred_drop::drain_gil_queue();
    }
}

#[cold]
fn initialize(py: Python<'_>) {
    /// A thread that attaches during finalization can crash the process, so the queue's thread stops first.
    #[pyfunction]
    fn stop_releasing(py: Python<'_>) {
        py.detach(|| deferred_drop::stop_thread());
    }
    let test = if py.version_info() >= (3, 12) {
        AttachTest::OwnState
    } else {
        // It is looked up by name, because later versions, on which the same binary must load, lack it.
        // SAFETY: before 3.12, CPython exports a function of this name and signature.
        let load = |ctypes: Bound<'_, PyModule>| unsafe {
            load_c_function(&ctypes.getattr("pythonapi")?, "_PyThreadState_UncheckedGet")
        };
        py.import("ctypes").and_then(load).map_or(AttachTest::Unavailable, AttachTest::HolderState)
    };
    if ATTACH_TEST.set(test).is_ok() {
        framework::FIND_IF_ATTACHED.get_or_init(|| || is_attached().then_some(&NO_FRAMEWORK));
        let register = |atexit: Bound<'_, PyModule>| {
            atexit.call_method1("register", (wrap_pyfunction!(stop_releasing, py)?,)).map(drop)
        };
        // Registering only fails when the interpreter is already finalizing.
        if py.import("atexit").and_then(register).is_err() {
            stop_releasing(py);
        }
    }
}

#[inline]
pub(in crate::python) fn is_attached() -> bool {
    // SAFETY: while the interpreter is initialized, each test may run on any thread of the versions that it is for.
    unsafe {
        ffi::Py_IsInitialized() != 0
            && match ATTACH_TEST.get() {
                Some(AttachTest::OwnState) => !ffi::PyThreadState_GetDict().is_null(),
                Some(AttachTest::HolderState(get_holder)) => {
                    let holder = get_holder();
                    !holder.is_null() && holder == ffi::PyGILState_GetThisThreadState()
                }
                _ => false,
            }
    }
}

/// Runs `work` if this thread is attached already. It never waits for the GIL.
#[inline]
pub(in crate::python) fn run_if_attached<R>(work: impl for<'py> FnOnce(Python<'py>) -> R) -> Option<R> {
    if is_attached() { Python::try_attach(work) } else { None }
}

/// Runs `work`, detached from the interpreter if this thread is attached.
pub(in crate::python) fn run_detached(work: &mut (dyn FnMut() + Send)) {
    if run_if_attached(|py| py.detach(&mut *work)).is_none() {
        work();
    }
}
