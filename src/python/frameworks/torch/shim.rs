//! torch's stable C interface, which it calls the shim. From 2.16 it has all that an import needs.
//!
//! Its functions take a nanosecond or two each, where a question through Python takes thirty or more.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::device::Device;
use crate::dtype::DType;
use crate::ffi::DLTensor;
use crate::python::runtime::modules::load_c_function;

/// The address of a C++ `Tensor`, which is one counted pointer to a `TensorImpl`.
type Handle = *mut c_void;
/// Writes one property of a tensor. Like the other functions, it returns 0 for success.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

pub(super) struct Shim {
    from_python: unsafe extern "C" fn(*mut PyObject, *mut Handle) -> i32,
    delete: unsafe extern "C" fn(Handle) -> i32,
    is_neg: Getter<bool>,
    is_conj: Getter<bool>,
    device_type: Getter<i32>,
    dtype: Getter<i32>,
    rank: Getter<i64>,
    shape: Getter<*mut i64>,
    strides: Getter<*mut i64>,
    data_ptr: Getter<*mut c_void>,
    storage_size: Getter<i64>,
    grad_mode: extern "C" fn() -> bool,
    cpu: i32,
    /// By torch's code for each, the dtypes that its DLPack export has named so far.
    dtypes: [OnceLock<DType>; 64],
}

/// # Safety
///
/// `handle` is live.
#[inline]
unsafe fn call_getter<T: Default>(function: Getter<T>, handle: Handle) -> Option<T> {
    let mut answer = T::default();
    // SAFETY: the handle is live, and the function only writes the answer.
    (unsafe { function(handle, &mut answer) } == 0).then_some(answer)
}

impl Shim {
    /// Fails if this torch lacks any of the functions.
    pub(super) fn load(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let py = torch.py();
        // Elsewhere, a library's handle also finds what it links to.
        let path = if cfg!(windows) {
            PyString::new(py, "torch_cpu.dll").into_any()
        } else {
            torch.getattr("_C")?.getattr("__file__")?
        };
        let library = py.import("ctypes")?.call_method1("CDLL", (path,))?;
        // SAFETY: torch's two `shim.h` declare these functions with these signatures.
        unsafe {
            Ok(Self {
                is_neg: load_c_function(&library, "torch_is_neg")?,
                is_conj: load_c_function(&library, "torch_is_conj")?,
                from_python: load_c_function(&library, "torch_tensor_from_pyobject")?,
                delete: load_c_function(&library, "aoti_torch_delete_tensor_object")?,
                device_type: load_c_function(&library, "aoti_torch_get_device_type")?,
                dtype: load_c_function(&library, "aoti_torch_get_dtype")?,
                rank: load_c_function(&library, "aoti_torch_get_dim")?,
                shape: load_c_function(&library, "aoti_torch_get_sizes")?,
                strides: load_c_function(&library, "aoti_torch_get_strides")?,
                data_ptr: load_c_function(&library, "aoti_torch_get_data_ptr")?,
                storage_size: load_c_function(&library, "aoti_torch_get_storage_size")?,
                grad_mode: load_c_function(&library, "aoti_torch_grad_mode_is_enabled")?,
                cpu: load_c_function::<extern "C" fn() -> i32>(&library, "aoti_torch_device_type_cpu")?(),
                dtypes: [const { OnceLock::new() }; 64],
            })
        }
    }

    #[inline]
    pub(super) fn is_grad_enabled(&self) -> bool {
        (self.grad_mode)()
    }

    /// Whether a tensor is negated, and whether it is conjugated.
    #[inline]
    pub(super) fn read_lazy_flags(&self, tensor: &Bound<'_, PyAny>) -> Option<[bool; 2]> {
        let mut handle = null_mut();
        // SAFETY: this thread is attached, `from_python` checks the object's type, and its handle is deleted once.
        unsafe {
            ((self.from_python)(tensor.as_ptr(), &mut handle) == 0).then_some(())?;
            let flags = call_getter(self.is_neg, handle).zip(call_getter(self.is_conj, handle));
            (self.delete)(handle);
            flags.map(Into::into)
        }
    }

    /// Records that torch's DLPack export has given the dtype of a tensor as `dtype`.
    ///
    /// # Safety
    ///
    /// `handle` is live.
    pub(super) unsafe fn store_dtype(&self, handle: Handle, dtype: DType) {
        // SAFETY: the handle is live.
        unsafe { self.find_dtype(handle) }.map(|known| known.get_or_init(|| dtype));
    }

    /// # Safety
    ///
    /// `handle` is live.
    #[inline]
    unsafe fn find_dtype(&self, handle: Handle) -> Option<&OnceLock<DType>> {
        // SAFETY: the handle is live.
        self.dtypes.get(usize::try_from(unsafe { call_getter(self.dtype, handle) }?).ok()?)
    }

    /// The header that torch's export would give, which holds until Python next runs, and the size of the
    /// storage. `None` unless the tensor is on the CPU, has a stored dtype, and is not lazily negated or conjugated.
    ///
    /// # Safety
    ///
    /// `handle` is live.
    #[inline]
    pub(super) unsafe fn read_header(&self, handle: Handle) -> Option<(DLTensor, usize)> {
        // SAFETY: the handle is live.
        unsafe {
            if call_getter(self.device_type, handle)? != self.cpu
                || call_getter(self.is_neg, handle)?
                || call_getter(self.is_conj, handle)?
            {
                return None;
            }
            let header = DLTensor {
                dtype: (*self.find_dtype(handle)?.get()?).into(),
                device: Device::CPU.into(),
                ndim: call_getter(self.rank, handle)?.try_into().ok()?,
                shape: call_getter(self.shape, handle)?,
                strides: call_getter(self.strides, handle)?,
                data: call_getter(self.data_ptr, handle)?,
                byte_offset: 0,
            };
            Some((header, call_getter(self.storage_size, handle)?.try_into().ok()?))
        }
    }
}
