//! `__cuda_array_interface__`, in both directions.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::devices::{StreamResolver, convert_to_handle, create_consumer};
use super::interface::{NATIVE_ORDER, create_interface, find_dtype, set_axes_in_bytes};
use crate::cuda::parts::{Consumer, Gpu, Reuse, Stream, StreamOrder};
use crate::device::Device;
use crate::layout::{Layout, check_rank};
use crate::python::runtime::errors::create_buffer_error;
use crate::python::runtime::release::DropAttached;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// The data is ordered on the current stream of the program's framework, which the interface names,
/// since some consumers ignore the name. The consumer may go on to use any other.
pub(in crate::python) fn create_cuda_interface<'py>(
    py: Python<'py>,
    tensor: &DlTensor,
    streams: StreamResolver,
) -> PyResult<Bound<'py, PyDict>> {
    let interface = create_interface(py, tensor, "__cuda_array_interface__", tensor.device().has_cuda_streams())?;
    let stream = (streams.get_current)(py, StreamOrder::of(tensor)?.home()?.gpu)?.on_any_thread();
    interface.set_item("stream", stream.handle().expose_provenance())?;
    StreamOrder::hand_to(tensor, create_consumer(stream))?;
    StreamOrder::hand_to(tensor, Consumer::Unnamed)?;
    Ok(interface)
}

pub(in crate::python) fn import_by_cuda_interface(
    object: &Bound<'_, PyAny>,
    interface: &Bound<'_, PyAny>,
) -> PyResult<DlTensor> {
    let get_optional = |key| interface.call_method1("get", (key,));
    if !get_optional("mask")?.is_none() {
        return Err(create_buffer_error(
            "the array has a mask, which DLPack cannot carry; fill the masked items first",
        ));
    }
    let typestr: String = interface.get_item("typestr")?.extract()?;
    let mut letters = typestr.chars();
    let (order, kind) = (letters.next(), letters.next().unwrap_or_default());
    let dtype = letters.as_str().parse().ok().and_then(|size| find_dtype(kind, size));
    let dtype =
        dtype.filter(|dtype| dtype.size() == 1 || matches!(order, Some(NATIVE_ORDER | '='))).ok_or_else(|| {
            PyTypeError::new_err(format!("expected an array of a native dtype that DLPack has, found {typestr:?}"))
        })?;
    let (address, read_only): (usize, Bound<'_, PyAny>) = interface.get_item("data")?.extract()?;
    let shape: Vec<isize> = interface.get_item("shape")?.extract()?;
    let strides: Option<Vec<isize>> = get_optional("strides")?.extract()?;
    if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
        return Err(create_buffer_error("the interface's shape and strides differ in length"));
    }
    check_rank(shape.len())?;
    let mut layout = Layout::scalar(std::ptr::with_exposed_provenance_mut(address), dtype, Device::CUDA);
    set_axes_in_bytes(&mut layout, &shape, strides.as_deref())?;

    let gpu = match Gpu::owning(address)? {
        Some(gpu) => gpu,
        None if layout.is_empty() => Gpu::get(0)?,
        None => return Err(create_buffer_error(format!("the CUDA driver does not know the address {address:#x}"))),
    };
    layout.device = gpu.device();
    let stream = match get_optional("stream")?.extract::<Option<usize>>()? {
        None => Stream::legacy(gpu),
        Some(0) => {
            return Err(PyValueError::new_err("the interface's stream must be None, 1, 2 or a handle, not 0"));
        }
        // SAFETY: the interface has its producer keep the stream alive for as long as the array, which we hold.
        Some(stream) => unsafe { Stream::from_handle(gpu, convert_to_handle(stream)) },
    };
    let access = if read_only.is_truthy()? { Access::ReadOnly } else { Access::Writable };
    // SAFETY: the layout is checked, and the producer's object keeps its memory alive.
    let tensor = unsafe { DlTensor::new(layout, access, DropAttached::new(object.clone().unbind())) };
    StreamOrder::adopt(&tensor, stream, Reuse::AtOnce);
    Ok(tensor)
}
