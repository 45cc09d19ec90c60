//! `__array_interface__`, and the dtype letters and strides in bytes that it shares with other protocols.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::dtype::{DType, DTypeKind};
use crate::layout::{Layout, PerAxis};
use crate::python::runtime::errors::create_buffer_error;
use crate::tensor::handle::DlTensor;

pub(super) const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// NumPy's letter for the kind of a dtype that it has itself.
pub(in crate::python) fn get_kind_letter(dtype: DType) -> Option<char> {
    match dtype.kind() {
        _ if !dtype.has_element() || dtype == DType::BF16 => None,
        DTypeKind::Int => Some('i'),
        DTypeKind::UInt => Some('u'),
        DTypeKind::Float => Some('f'),
        DTypeKind::Complex => Some('c'),
        _ => Some('b'),
    }
}

/// The dtype that NumPy calls by this letter and size.
pub(in crate::python) fn find_dtype(kind: char, size: usize) -> Option<DType> {
    DType::named().map(|(dtype, _)| dtype).find(|&dtype| dtype.size() == size && get_kind_letter(dtype) == Some(kind))
}

pub(in crate::python) fn compute_byte_strides(layout: &Layout) -> PerAxis<isize> {
    // The stride of an empty tensor can overflow, and does not matter.
    layout.strides().iter().map(|stride| stride.checked_mul(layout.dtype.size() as isize).unwrap_or(0)).collect()
}

/// Completes and checks a layout whose dtype has a power of two for its size.
#[inline(always)]
pub(in crate::python) fn set_axes_in_bytes(
    layout: &mut Layout,
    shape: &[isize],
    bytes: Option<&[isize]>,
) -> PyResult<()> {
    let shift = layout.dtype.size().trailing_zeros();
    let bytes = bytes.map(|bytes| &bytes[..shape.len()]);
    layout.set_axes(shape.len(), |axis| shape[axis] as usize, |axis| bytes.map(|bytes| bytes[axis] >> shift));
    let is_ragged = |(&extent, step): (&isize, &isize)| extent != 1 && step.trailing_zeros() < shift;
    if !layout.is_empty() && bytes.is_some_and(|bytes| shape.iter().zip(bytes).any(is_ragged)) {
        return Err(create_buffer_error(
            "the strides are not whole elements, as in a field of a packed record; copy the array first",
        ));
    }
    Ok(layout.validate()?)
}

/// What the two interfaces have in common. The attribute called `name` is absent unless the tensor
/// `is_reachable` that way, and NumPy has its dtype.
pub(in crate::python) fn create_interface<'py>(
    py: Python<'py>,
    tensor: &DlTensor,
    name: &str,
    is_reachable: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let (layout, dtype) = (tensor.layout(), tensor.dtype());
    let Some(letter) = get_kind_letter(dtype).filter(|_| is_reachable) else {
        return Err(PyAttributeError::new_err(format!("{dtype} on {} has no `{name}`", layout.device)));
    };
    tensor.check_memory()?;
    let address = if layout.device.is_host_accessible() {
        layout.typed_ptr::<u128>().cast()
    } else {
        layout.to_header(std::ptr::null()).data
    };
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, layout.shape())?)?;
    interface.set_item(
        "typestr",
        format!("{}{letter}{}", if dtype.size() == 1 { '|' } else { NATIVE_ORDER }, dtype.size()),
    )?;
    // Without strides, Pillow would look for a buffer.
    interface.set_item("strides", PyTuple::new(py, compute_byte_strides(layout))?)?;
    interface.set_item("data", (address.expose_provenance(), !tensor.is_writable()))?;
    Ok(interface)
}
