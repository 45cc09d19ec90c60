//! Importing through the buffer protocol.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use super::format::{self, FormatError};
use super::interface::set_axes_in_bytes;
use crate::device::Device;
use crate::layout::{Layout, check_rank};
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::modules::load_c_function;
use crate::python::runtime::release::{DropAttached, ObjectRef};
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// `Py_buffer`, which has had this layout since Python 3.3.
#[repr(C)]
struct View {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

/// `PyBUF_RECORDS_RO`: any strides, with the format, writable or not.
const RECORDS_RO: c_int = 0x1c;

/// Python 3.10 has these functions, but its stable ABI does not. Finding them by name lets an
/// `abi3-py310` extension take buffers as any other does.
struct Api {
    check: unsafe extern "C" fn(*mut PyObject) -> c_int,
    get: unsafe extern "C" fn(*mut PyObject, *mut View, c_int) -> c_int,
    release: unsafe extern "C" fn(*mut View),
}

impl Api {
    #[inline]
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static API: OnceCache<Api> = OnceCache::new();
        API.get_or_try_init(|| {
            let python = py.import("ctypes")?.getattr("pythonapi")?;
            // SAFETY: CPython declares the functions with the signatures of the fields.
            unsafe {
                Ok(Self {
                    check: load_c_function(&python, "PyObject_CheckBuffer")?,
                    get: load_c_function(&python, "PyObject_GetBuffer")?,
                    release: load_c_function(&python, "PyBuffer_Release")?,
                })
            }
        })
    }
}

/// A filled view may point into itself, and its release reads those pointers, so it must not move.
struct Buffer {
    view: Box<View>,
    api: &'static Api,
    _guard: Option<ObjectRef>,
}

// SAFETY: it is only released, and `DropAttached` does that attached.
unsafe impl Send for Buffer {}
// SAFETY: a filled view does not change.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread is attached. A view that was never filled has no object, and is left alone.
        unsafe { (self.api.release)(&mut *self.view) };
    }
}

pub(in crate::python) fn has_buffer(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    // SAFETY: the object is live.
    Ok(unsafe { (Api::get(object.py())?.check)(object.as_ptr()) } != 0)
}

/// The object that `tensor` was imported from, if that was through its buffer.
pub(in crate::python) fn get_buffer_object<'py>(py: Python<'py>, tensor: &DlTensor) -> Option<Bound<'py, PyAny>> {
    // SAFETY: a filled view holds a reference to its object, or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, tensor.get_owner::<DropAttached<Buffer>>()?.view.obj) }
}

/// The result holds `guard` too.
#[inline]
pub(in crate::python) fn import_by_buffer(object: &Bound<'_, PyAny>, guard: Option<ObjectRef>) -> PyResult<DlTensor> {
    let (py, api) = (object.py(), Api::get(object.py())?);
    // SAFETY: zeros are a view that was never filled.
    let mut owner = DropAttached::new(Buffer { view: Box::new(unsafe { std::mem::zeroed() }), api, _guard: guard });
    let view = &mut *owner.view;
    // SAFETY: this thread is attached, and `view` has the layout of a `Py_buffer`.
    if unsafe { (api.get)(object.as_ptr(), view, RECORDS_RO) } != 0 {
        view.obj = std::ptr::null_mut();
        return Err(PyErr::fetch(py));
    }
    let access = if view.readonly == 0 { Access::Writable } else { Access::ReadOnly };
    // SAFETY: the exporter has filled the view. The layout is the buffer's, and holding the buffer keeps its memory in place.
    unsafe { Ok(DlTensor::new(read_layout(view)?, access, owner)) }
}

/// # Safety
///
/// `view` is as an exporter filled it.
#[inline]
unsafe fn read_layout(view: &View) -> PyResult<Layout> {
    let (rank, size) = (check_rank(view.ndim)?, view.itemsize as usize);
    // SAFETY: a format is null, which means bytes, or a C string.
    let text = if view.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(view.format) } };
    let dtype = format::parse_format(text.to_bytes(), size).map_err(|error| create_format_error(error, text))?;
    let mut layout = Layout::scalar(view.buf.cast(), dtype, Device::CPU);
    if !view.suboffsets.is_null() || (view.shape.is_null() && rank != 0) {
        return Err(PyBufferError::new_err("the buffer has no shape, or is indirect; copy it first"));
    }
    let per_axis = |values: *const isize| {
        // SAFETY: the exporter's shape and strides are each null or have `ndim` values.
        (!values.is_null()).then(|| unsafe { std::slice::from_raw_parts(values, rank) })
    };
    set_axes_in_bytes(&mut layout, per_axis(view.shape).unwrap_or_default(), per_axis(view.strides))?;
    Ok(layout)
}

#[cold]
fn create_format_error(error: FormatError, format: &CStr) -> PyErr {
    match error {
        FormatError::ByteOrder => {
            PyBufferError::new_err(format!("the data ({format:?}) is not in native byte order; swap it first"))
        }
        FormatError::Kind => {
            PyTypeError::new_err(format!("expected a tensor of numbers, found a buffer of format {format:?}"))
        }
    }
}
