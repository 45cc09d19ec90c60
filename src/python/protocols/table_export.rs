//! The C exchange table, `__dlpack_c_exchange_api__`, of this crate's own Python class.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::capsule::import_raw;
use super::devices::{LEGACY_STREAM, StreamResolver};
use super::keeper::create_export;
use super::table_import::CAPSULE_NAME;
#[cfg(feature = "cuda")]
use crate::cuda::parts::{Gpu, Reuse, StreamOrder};
use crate::device::Device;
use crate::error::Error;
use crate::ffi::{DLManagedTensorVersioned, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLPackVersion, DLTensor};
use crate::layout::Layout;
use crate::managed::ManagedTensor;
use crate::tensor::handle::DlTensor;

/// A class that has a table.
pub(in crate::python) trait TableClass {
    const STREAMS: StreamResolver;

    /// The tensor of an instance, as foreign code should get it.
    fn get_export(object: &Bound<'_, PyAny>) -> PyResult<DlTensor>;

    fn create_instance(py: Python<'_>, tensor: DlTensor) -> PyResult<Bound<'_, PyAny>>;
}

/// The capsule for the class attribute.
pub(in crate::python) fn create_table_capsule<C: TableClass>(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    let table: &'static DLPackExchangeAPI = &const {
        DLPackExchangeAPI {
            header: DLPackExchangeAPIHeader { version: DLPackVersion::CURRENT, prev_api: null_mut() },
            managed_tensor_allocator: Some(allocate_tensor),
            managed_tensor_from_py_object_no_sync: Some(export_object::<C>),
            managed_tensor_to_py_object_no_sync: Some(create_object::<C>),
            // It has no flags, so it could not say that a tensor is read-only.
            dltensor_from_py_object_no_sync: None,
            current_work_stream: Some(get_work_stream::<C>),
        }
    };
    // SAFETY: the table is static, and consumers only read it.
    unsafe { PyCapsule::new_with_pointer(py, NonNull::from(table).cast(), CAPSULE_NAME) }
}

/// Writes the result of `work` to `out`, or sets its exception.
///
/// # Safety
///
/// `out` is writable.
unsafe fn write_result<T>(out: *mut T, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> c_int {
    // SAFETY: `out` is writable.
    let attempt = |py: Python<'_>| work(py).map(|value| unsafe { out.write(value) }).map_err(|error| error.restore(py));
    if Python::try_attach(attempt) == Some(Ok(())) { 0 } else { -1 }
}

unsafe extern "C" fn export_object<C: TableClass>(
    object: *mut c_void,
    out: *mut *mut DLManagedTensorVersioned,
) -> c_int {
    let export = |py: Python<'_>| {
        // SAFETY: the consumer passes a live object.
        let tensor = C::get_export(&*unsafe { Borrowed::from_ptr_or_err(py, object.cast()) }?)?;
        C::STREAMS.order_export(py, &tensor, Some(get_stream_address::<C>(py, tensor.device())? as i64))?;
        create_export(py, tensor, 0)
    };
    // SAFETY: the consumer passes a writable `out`.
    unsafe { write_result(out, export) }
}

unsafe extern "C" fn create_object<C: TableClass>(raw: *mut DLManagedTensorVersioned, out: *mut *mut c_void) -> c_int {
    let import = |py: Python<'_>| {
        // SAFETY: the consumer gives up the tensor.
        let tensor = unsafe { import_raw(raw, None) }?;
        #[cfg(feature = "cuda")]
        if tensor.device().is(Device::CUDA) {
            StreamOrder::adopt(&tensor, (C::STREAMS.get_current)(py, Gpu::get(tensor.device().id())?)?, Reuse::AtOnce);
        }
        Ok(C::create_instance(py, tensor)?.into_ptr().cast())
    };
    // SAFETY: the consumer passes a writable `out`.
    unsafe { write_result(out, import) }
}

unsafe extern "C" fn get_work_stream<C: TableClass>(code: i32, id: i32, out: *mut *mut c_void) -> c_int {
    let get_handle = |py: Python<'_>| {
        let stream = get_stream_address::<C>(py, Device::new(code, id))?;
        Ok(if stream == LEGACY_STREAM as usize { null_mut() } else { std::ptr::with_exposed_provenance_mut(stream) })
    };
    // SAFETY: the consumer passes a writable `out`.
    unsafe { write_result(out, get_handle) }
}

/// A kernel may take its stream from any one of its arguments, so this is the current framework's.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn get_stream_address<C: TableClass>(py: Python<'_>, device: Device) -> PyResult<usize> {
    #[cfg(feature = "cuda")]
    if device.is(Device::CUDA) {
        return Ok((C::STREAMS.get_current)(py, Gpu::get(device.id())?)?.handle().expose_provenance());
    }
    Ok(LEGACY_STREAM as usize)
}

unsafe extern "C" fn allocate_tensor(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>,
) -> c_int {
    // SAFETY: the consumer passes a prototype with a dtype, a shape and a device, a writable `out`,
    // and its own callback. The prototype's other fields are not read.
    unsafe {
        let (device, ndim, dtype, shape) =
            ((*prototype).device, (*prototype).ndim, (*prototype).dtype, (*prototype).shape);
        let data = std::ptr::dangling_mut();
        let header = DLTensor { data, device, ndim, dtype, shape, strides: null_mut(), byte_offset: 0 };
        let result = Layout::from_header(&header).and_then(|layout| match layout.device {
            Device::CPU => DlTensor::zeros(layout.shape(), layout.dtype),
            actual => Err(Error::Device { expected: Device::CPU, actual }),
        });
        match result {
            Ok(tensor) => out.write(ManagedTensor::from_ordered(tensor, 0).into_raw()),
            Err(error) => {
                let kind = if matches!(error, Error::Allocation { .. }) { c"MemoryError" } else { c"BufferError" };
                let message = CString::new(error.to_string()).unwrap_or_default();
                set_error.inspect(|set_error| set_error(context, kind.as_ptr(), message.as_ptr()));
                return -1;
            }
        }
    }
    0
}
