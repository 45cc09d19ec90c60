//! Errors as Python's exceptions, with remedies that a Python caller can apply.

use std::borrow::Cow;

use pyo3::exceptions::{
    PyBufferError, PyException, PyMemoryError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::{DTypeError, Error, ParseDTypeError, ZeroCopyError};
use crate::tensor::take::NotMoved;

impl From<Error> for PyErr {
    #[cold]
    fn from(error: Error) -> Self {
        let message = error.format_message(get_python_remedy);
        match error {
            Error::DType { .. } | Error::UnsupportedDType(_) | Error::Rank { .. } => PyTypeError::new_err(message),
            Error::Shape { .. } => PyValueError::new_err(message),
            Error::Allocation { .. } => PyMemoryError::new_err(message),
            Error::OutOfRange(_) => PyOverflowError::new_err(message),
            Error::BufferReplaced
            | Error::MemoryMoved { .. }
            | Error::FeatureDisabled { .. }
            | Error::Cuda(_)
            | Error::Image(_)
            | Error::Checkpoint(_)
            | Error::File { .. }
            | Error::Backend(_) => PyRuntimeError::new_err(message),
            _ => PyBufferError::new_err(message),
        }
    }
}

impl From<NotMoved> for PyErr {
    fn from(not_moved: NotMoved) -> Self {
        not_moved.error.into()
    }
}

impl From<ParseDTypeError> for PyErr {
    fn from(error: ParseDTypeError) -> Self {
        Error::from(error).into()
    }
}

fn get_python_remedy(error: &Error) -> Option<Cow<'static, str>> {
    let remedy = match error {
        Error::DType { .. }
        | Error::UnsupportedDType(DTypeError::NotAmong { .. } | DTypeError::MissingInLibrary { .. }) => {
            "convert it first, with `x.astype(dtype)` or `x.to(dtype)`"
        }
        Error::UnsupportedDType(DTypeError::Width { .. }) => "`x.view(dtype)` regroups the bits",
        Error::UnsupportedDType(DTypeError::Packed(_) | DTypeError::Cast(_) | DTypeError::DeviceBool) => {
            "`x.view(uint8)` gives its bits"
        }
        Error::Device { expected, .. } if expected.is(Device::CPU) => {
            "move it to the host first, with `x.cpu()` or `np.from_dlpack(x, device=\"cpu\")`"
        }
        Error::Device { .. } => "move it to that device first, in its own framework",
        Error::InvalidBool(_) => "`x.view(uint8) != 0` gives true bools",
        Error::ReadOnly | Error::MaybeReadOnly | Error::Overlapping => {
            "pass a writable copy, such as `np.array(x)` or `x.clone()`"
        }
        Error::Borrowed => "pass arrays that do not overlap, and delete any object that still uses this one",
        Error::NeedsCopy(ZeroCopyError::NotContiguous { .. }) => "pass `np.ascontiguousarray(x)` or `x.contiguous()`",
        Error::Misaligned { .. }
        | Error::NeedsCopy(ZeroCopyError::Misaligned | ZeroCopyError::NegativeStride | ZeroCopyError::StrideOverflow) => {
            "pass a copy, such as `np.array(x)` or `x.clone()`"
        }
        Error::OutOfRange(_) => "clip the values first",
        _ => return None,
    };
    Some(remedy.into())
}

/// A producer's refusal as a `BufferError`, whatever it raised.
#[cold]
pub(in crate::python) fn wrap_in_buffer_error(py: Python<'_>, cause: PyErr) -> PyErr {
    if cause.is_instance_of::<PyBufferError>(py) || !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    let reason = cause.value(py).to_string();
    let error = PyBufferError::new_err(format!("cannot share this tensor: {}", reason.lines().next().unwrap_or("")));
    error.set_cause(py, Some(cause));
    error
}

#[cold]
pub(in crate::python) fn create_buffer_error(message: impl Into<String>) -> PyErr {
    PyBufferError::new_err(message.into())
}
