//! Finding modules, classes and C functions without importing a framework.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyType};

/// `sys.modules`.
#[inline]
pub(in crate::python) fn get_modules(py: Python<'_>) -> Option<Borrowed<'_, '_, PyDict>> {
    // SAFETY: this thread is attached, and the interpreter keeps this borrowed reference alive.
    unsafe { Borrowed::from_ptr_or_opt(py, pyo3::ffi::PyImport_GetModuleDict()) }?.cast().ok()
}

/// A module, if the program has imported it.
pub(in crate::python) fn find_module<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    get_modules(name.py())?.get_item(name).ok()?.filter(|module| !module.is_none())
}

/// The class `name` of a module that the program has imported.
pub(in crate::python) fn find_class<'py>(
    module: &Bound<'py, PyString>,
    name: &Bound<'py, PyString>,
) -> Option<Bound<'py, PyType>> {
    find_module(module)?.getattr(name).ok()?.cast_into().ok()
}

/// Whether an object's class derives from `$module.$class`. It ignores a `__class__` attribute, which could lie.
macro_rules! is_instance {
    ($object:expr, $module:literal, $class:literal) => {{
        let py = $object.py();
        $crate::python::runtime::modules::find_class(pyo3::intern!(py, $module), pyo3::intern!(py, $class))
            .is_some_and(|class| $object.get_type().is_subclass(&class).unwrap_or(false))
    }};
}
pub(in crate::python) use is_instance;

/// The bases of `class` in method resolution order, or none if its extension never readied it.
pub(in crate::python) fn list_bases<'py>(class: &Bound<'py, PyType>) -> Vec<Bound<'py, PyAny>> {
    class.getattr(pyo3::intern!(class.py(), "__mro__")).and_then(|bases| bases.extract()).unwrap_or_default()
}

/// The value that all extensions built on this crate share under `name`. The first to ask supplies it.
pub(in crate::python) fn share_between_extensions<'py>(
    name: &str,
    value: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    value.py().import("sys")?.dict().call_method1("setdefault", (name, value))
}

/// A function of a ctypes library, which finds it in the same way on every platform and never unloads it.
///
/// # Safety
///
/// `F` is the function's pointer type.
pub(in crate::python) unsafe fn load_c_function<F: Copy>(library: &Bound<'_, PyAny>, name: &str) -> PyResult<F> {
    const { assert!(size_of::<F>() == size_of::<*const ()>()) };
    let ctypes = library.py().import("ctypes")?;
    let pointer = ctypes.call_method1("cast", (library.get_item(name)?, ctypes.getattr("c_void_p")?))?;
    let address = std::ptr::with_exposed_provenance::<()>(pointer.getattr("value")?.extract()?);
    // SAFETY: this is the function's address, and `F` is its type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// The first two numbers of a module's `__version__`.
pub(in crate::python) fn parse_version(module: &Bound<'_, PyAny>) -> Option<(u32, u32)> {
    let version = module.getattr("__version__").ok()?.str().ok()?.to_string();
    let mut numbers = version.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
