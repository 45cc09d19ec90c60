//! The pickled form of a result. It is stored data: every later release must open it.
//!
//! Unpickling needs a name to import. Where the extension exports its `Tensor` class, the form is
//! the call `Tensor(dtype, shape, data)`: the dtype's name, a tuple of extents, and the elements as
//! row-major, little-endian bytes, which protocol 5 can send out of band. Where it does not, the form is that of a NumPy array.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyModule, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};

use super::frameworks::memory::import_guarded_buffer;
use super::runtime::attach::begin_call;
use super::runtime::errors::create_buffer_error;
use super::runtime::modules::{find_module, get_modules};
use crate::tensor::handle::DlTensor;

pub(super) fn reduce_tensor<'py>(
    class: &Bound<'py, PyType>,
    tensor: DlTensor,
    protocol: i32,
) -> PyResult<Bound<'py, PyAny>> {
    let py = class.py();
    tensor.layout().check_on_host()?;
    // The form has no field for padding, which ml_dtypes' arrays have.
    if tensor.layout().padded || cfg!(target_endian = "big") || !make_importable(class)? {
        return tensor.to_numpy(py, None)?.call_method1(intern!(py, "__reduce_ex__"), (protocol,));
    }
    let (dtype, shape) = (tensor.dtype().to_string(), PyTuple::new(py, tensor.shape())?);
    // The class has no buffer of its own, so NumPy's stands in.
    let data = if protocol >= 5 && find_module(intern!(py, "numpy")).is_some() {
        let array = tensor.into_contiguous()?.into_bytes()?.to_numpy(py, None)?;
        py.import("pickle")?.call_method1("PickleBuffer", (array,))?
    } else {
        copy_to_bytes(py, tensor)?.into_any()
    };
    (class, (dtype, shape, data)).into_bound_py_any(py)
}

/// The elements in row-major order.
pub(super) fn copy_to_bytes(py: Python<'_>, tensor: DlTensor) -> PyResult<Bound<'_, PyBytes>> {
    let tensor = tensor.into_contiguous()?.into_bytes()?;
    let bytes = tensor.as_slice::<u8>()?;
    // SAFETY: the function copies the slice, and returns a new `bytes`. Unlike `PyBytes::new`, it can report `MemoryError`.
    unsafe {
        let object = pyo3::ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize);
        Ok(Bound::from_owned_ptr_or_err(py, object)?.cast_into_unchecked())
    }
}

/// Names the extension module that exports `class` as its `__module__`, and returns whether there is one.
fn make_importable(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let (py, name) = (class.py(), intern!(class.py(), "Tensor"));
    let Some(modules) = get_modules(py) else { return Ok(false) };
    let exports_class = |module: &Bound<'_, PyAny>| {
        module.cast::<PyModule>().is_ok_and(|module| {
            // SAFETY: it is a module. Only one that is written in C or Rust has a definition.
            let is_native = !unsafe { pyo3::ffi::PyModule_GetDef(module.as_ptr()) }.is_null();
            is_native && module.dict().get_item(name).ok().flatten().is_some_and(|found| found.is(class))
        })
    };
    if modules.get_item(class.module()?)?.is_some_and(|module| exports_class(&module)) {
        return Ok(true);
    }
    let exporter = modules.copy()?.into_iter().find(|(_, module)| exports_class(module));
    exporter.map_or(Ok(false), |(exporter, _)| class.setattr(intern!(py, "__module__"), exporter).map(|()| true))
}

pub(super) fn restore_tensor(dtype: &str, shape: &[usize], data: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
    if cfg!(target_endian = "big") {
        return Err(create_buffer_error("the data is little-endian, and this machine is not"));
    }
    begin_call(data.py());
    let tensor = import_guarded_buffer(data)?.into_bytes()?.bytes_as(dtype.parse()?, shape)?;
    Ok(if tensor.is_writable() && !tensor.layout().is_misaligned() { tensor } else { tensor.copy()? })
}
