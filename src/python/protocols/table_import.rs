//! The C exchange table, `__dlpack_c_exchange_api__`, of another library's class.

use std::ffi::{CStr, c_int};
use std::ptr::{NonNull, null_mut};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::capsule::import_raw;
use super::devices::can_use_table;
use super::keeper::create_export;
#[cfg(feature = "cuda")]
use crate::cuda::parts::{Gpu, Reuse, Stream, StreamOrder};
use crate::ffi::{DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLTensor};
use crate::layout::Layout;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::list_bases;
use crate::tensor::handle::DlTensor;

pub(super) const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";

/// A type's table, which lasts as long as the process.
#[derive(Clone, Copy)]
pub(in crate::python) struct Table(&'static DLPackExchangeAPI);

// SAFETY: a table never changes.
unsafe impl Send for Table {}
// SAFETY: a table never changes.
unsafe impl Sync for Table {}

impl Table {
    /// The table of `class`, unless a subclass has since overridden `__dlpack__`, which it would bypass.
    pub(in crate::python) fn find(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        let py = class.py();
        let attribute = intern!(py, "__dlpack_c_exchange_api__");
        for base in list_bases(class) {
            let members = base.getattr(intern!(py, "__dict__"))?;
            if members.contains(attribute)? {
                return Ok(Self::from_capsule(&class.getattr(attribute)?));
            }
            if members.contains(intern!(py, "__dlpack__"))? {
                break;
            }
        }
        Ok(None)
    }

    fn from_capsule(capsule: &Bound<'_, PyAny>) -> Option<Self> {
        let mut header = capsule
            .cast::<PyCapsule>()
            .ok()?
            .pointer_checked(Some(CAPSULE_NAME))
            .ok()?
            .cast::<DLPackExchangeAPIHeader>();
        // SAFETY: a capsule of this name holds a chain of static tables, each starting with a header.
        unsafe {
            while header.as_ref().version.major > DLPACK_MAJOR_VERSION {
                let newer = header.as_ref();
                header =
                    NonNull::new(newer.prev_api).filter(|older| older.as_ref().version.major < newer.version.major)?;
            }
            (header.as_ref().version.major == DLPACK_MAJOR_VERSION).then(|| Self(header.cast().as_ref()))
        }
    }

    /// Calls one of the table's functions, which returns 0 or else sets an exception.
    #[inline]
    fn call<F>(py: Python<'_>, function: Option<F>, call: impl FnOnce(F) -> c_int) -> PyResult<()> {
        match function.map(call) {
            Some(0) => Ok(()),
            Some(_) => Err(wrap_in_buffer_error(py, PyErr::fetch(py))),
            None => Err(create_buffer_error("the type's DLPack exchange table lacks a function that it must have")),
        }
    }

    /// Imports an instance of the table's type, or gives `None` if only `__dlpack__` can order it.
    pub(in crate::python) fn import(self, object: &Bound<'_, PyAny>) -> PyResult<Option<DlTensor>> {
        let (py, mut raw) = (object.py(), null_mut());
        // SAFETY: the object has the table's type, and on success the tensor is ours.
        let tensor = unsafe {
            Self::call(py, self.0.managed_tensor_from_py_object_no_sync, |f| f(object.as_ptr().cast(), &mut raw))?;
            import_raw(raw, Some(object))?
        };
        #[cfg(feature = "cuda")]
        if tensor.device().is(crate::device::Device::CUDA) {
            let gpu = Gpu::get(tensor.device().id())?;
            // SAFETY: a framework's work stream is of that device, and outlives the tensors that it works on.
            let stream = unsafe { Stream::from_handle(gpu, self.get_work_stream(py, gpu)?) };
            StreamOrder::adopt(&tensor, stream, Reuse::AtOnce);
        }
        Ok(can_use_table(tensor.device()).then_some(tensor))
    }

    pub(in crate::python) fn can_describe(self) -> bool {
        self.0.dltensor_from_py_object_no_sync.is_some()
    }

    /// The layout of an instance of the table's type, without keeping it alive.
    #[inline]
    pub(in crate::python) fn describe(self, object: &Bound<'_, PyAny>) -> PyResult<Layout> {
        let mut header = std::mem::MaybeUninit::<DLTensor>::zeroed();
        // SAFETY: the object has the table's type, and the header is read before Python runs again.
        unsafe {
            Self::call(object.py(), self.0.dltensor_from_py_object_no_sync, |f| {
                f(object.as_ptr().cast(), header.as_mut_ptr())
            })?;
            Ok(Layout::from_header(header.assume_init_ref())?)
        }
    }

    #[cfg(feature = "cuda")]
    #[inline]
    pub(in crate::python) fn get_work_stream(
        self,
        py: Python<'_>,
        gpu: &Gpu,
    ) -> PyResult<cudarc::driver::sys::CUstream> {
        let (mut stream, device) = (null_mut(), gpu.device());
        // SAFETY: the function only writes the stream.
        Self::call(py, self.0.current_work_stream, |f| unsafe { f(device.code(), device.id(), &mut stream) })?;
        Ok(stream.cast())
    }

    /// An uninitialized tensor like `prototype`, from the framework's own allocator.
    #[cfg(feature = "cuda")]
    pub(in crate::python) fn allocate(self, prototype: &Layout) -> PyResult<DlTensor> {
        use std::ffi::{c_char, c_void};

        use pyo3::exceptions::{PyMemoryError, PyRuntimeError};

        unsafe extern "C" fn record_error(context: *mut c_void, _kind: *const c_char, message: *const c_char) {
            // SAFETY: the context is the string below, and the message is a C string.
            unsafe { *context.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into() };
        }
        let (mut dims, mut raw) = (crate::layout::HeaderDims::default(), null_mut());
        let mut reason = String::from("the framework's exchange table has no allocator");
        let mut header = DLTensor { data: null_mut(), ..dims.write_header(prototype) };
        // SAFETY: the header is valid during the call. On success we own the tensor, whose deleter
        // needs no interpreter, since the allocator itself has none.
        unsafe {
            match self
                .0
                .managed_tensor_allocator
                .map(|f| f(&mut header, &mut raw, (&raw mut reason).cast(), Some(record_error)))
            {
                Some(0) => Ok(crate::managed::Managed::from_nullable(raw)?.into_handle(crate::managed::ForeignOwner)?),
                _ if reason.contains("out of memory") => Err(PyMemoryError::new_err(reason)),
                _ => Err(PyRuntimeError::new_err(reason)),
            }
        }
    }

    /// Makes an instance of the table's type from a tensor that is ready on its work stream.
    #[inline]
    pub(in crate::python) fn export<'py>(self, py: Python<'py>, tensor: DlTensor) -> PyResult<Bound<'py, PyAny>> {
        let mut object = null_mut();
        let export =
            self.0.managed_tensor_to_py_object_no_sync.map(|f| PyResult::Ok((f, create_export(py, tensor, 0)?)));
        // SAFETY: the function takes the export over, and on success gives a new reference.
        unsafe {
            Self::call(py, export.transpose()?, |(f, raw)| f(raw, &mut object))?;
            Bound::from_owned_ptr_or_err(py, object.cast())
        }
    }
}
