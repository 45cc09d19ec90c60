//! Asking torch about a tensor quickly, and without releasing the GIL.

use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyString, PyType};
use pyo3::{ffi, intern};

use super::shim::Shim;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};

/// A method that takes no arguments. Every import calls some, so a C function is called directly.
pub(super) enum Method {
    /// The function, and the class whose instances it takes.
    C(ffi::PyCFunction, Py<PyType>),
    Named(Py<PyString>),
}

impl Method {
    pub(super) fn find(example: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let bound = example.getattr(name)?;
        // SAFETY: the last two calls are only made on a built-in function.
        let function = unsafe {
            let plain =
                bound.is_instance_of::<PyCFunction>() && ffi::PyCFunction_GetFlags(bound.as_ptr()) == ffi::METH_NOARGS;
            plain.then(|| ffi::PyCFunction_GetFunction(bound.as_ptr())).flatten()
        };
        Ok(function.map_or_else(
            || Self::Named(PyString::intern(example.py(), name).unbind()),
            |function| Self::C(function, example.get_type().unbind()),
        ))
    }

    #[inline]
    pub(super) fn call<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        match self {
            Self::C(_, class) if !object.get_type().is_subclass(class.bind(py))? => {
                Err(pyo3::exceptions::PyTypeError::new_err(format!("expected an instance of {class}")))
            }
            // SAFETY: the object has the method's class, and this is how Python calls such a function.
            Self::C(function, _) => unsafe {
                Bound::from_owned_ptr_or_err(py, function(object.as_ptr(), std::ptr::null_mut()))
            },
            Self::Named(name) => object.call_method0(name),
        }
        .map_err(|error| wrap_in_buffer_error(py, error))
    }
}

/// A way to read the two flags by which a tensor's values differ from its memory.
pub(super) enum LazyFlags {
    Shim(&'static Shim),
    /// The private `_dispatch_keys`, and the bit of each flag in its result.
    Keys {
        get_keys: Py<PyAny>,
        bits: [u64; 2],
    },
    /// The public methods, which release the GIL.
    Methods,
}

impl LazyFlags {
    /// The quickest way that gives the right answer for a tensor of each kind.
    pub(super) fn probe(torch: &Bound<'_, PyModule>, shim: Option<&'static Shim>) -> Self {
        let is_correct = |flags: &Self| {
            let plain = torch.call_method1("zeros", (1,))?.call_method1("to", (torch.getattr("complex64")?,))?;
            let conjugated = plain.call_method0("conj")?;
            let negated = conjugated.getattr("imag")?;
            let answers = [flags.read(&plain)?, flags.read(&negated)?, flags.read(&conjugated)?];
            PyResult::Ok(answers == [[false, false], [true, false], [false, true]])
        };
        let mut readers = shim.map(Self::Shim).into_iter().chain(Self::from_keys(torch).ok());
        readers.find(|reader| is_correct(reader).unwrap_or(false)).unwrap_or(Self::Methods)
    }

    fn from_keys(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let core = torch.getattr("_C")?;
        let bit = |name| {
            let key = core.getattr("DispatchKey")?.getattr(name)?;
            core.call_method1("DispatchKeySet", (key,))?.call_method0("raw_repr")?.extract()
        };
        Ok(Self::Keys {
            get_keys: core.getattr("_dispatch_keys")?.unbind(),
            bits: [bit("Negative")?, bit("Conjugate")?],
        })
    }

    /// Whether a torch tensor is negated, and whether it is conjugated.
    #[inline]
    fn read(&self, tensor: &Bound<'_, PyAny>) -> PyResult<[bool; 2]> {
        let py = tensor.py();
        match self {
            Self::Shim(shim) => shim.read_lazy_flags(tensor).map_or_else(|| Self::Methods.read(tensor), Ok),
            Self::Keys { get_keys, bits } => {
                let keys: u64 = get_keys.bind(py).call1((tensor,))?.call_method0(intern!(py, "raw_repr"))?.extract()?;
                Ok(bits.map(|bit| keys & bit != 0))
            }
            Self::Methods => {
                let ask = |name| tensor.call_method0(name)?.is_truthy();
                Ok([ask(intern!(py, "is_neg"))?, ask(intern!(py, "is_conj"))?])
            }
        }
    }

    #[inline]
    pub(super) fn check(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        match self.read(tensor)? {
            [_, true] => Err(create_buffer_error("the tensor is lazily conjugated; call `resolve_conj()` first")),
            [true, _] => Err(create_buffer_error("the tensor is lazily negated; call `resolve_neg()` first")),
            _ => Ok(()),
        }
    }
}
