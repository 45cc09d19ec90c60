//! From NumPy.

use std::sync::OnceLock;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefReference};

use super::api::{Api, C_CONTIGUOUS, OWNDATA, WARN_ON_WRITE, WRITEABLE};
use crate::device::Device;
use crate::dtype::DType;
use crate::layout::{Layout, check_rank};
use crate::python::protocols::devices::LEGACY_STREAM;
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::interface::{find_dtype, set_axes_in_bytes};
use crate::python::runtime::errors::create_buffer_error;
use crate::python::runtime::modules::is_instance;
use crate::python::runtime::release::ObjectRef;
use crate::tensor::builder::TensorBuilder;
use crate::tensor::context::Backing;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::{Access, OwnerHooks};

struct ArrayOwner {
    /// What guards the memory of the array's base.
    _guard: Option<ObjectRef>,
    weak_reference: OnceLock<ObjectRef>,
    array: ObjectRef,
}

impl OwnerHooks for ArrayOwner {
    fn has_foreign_writers(&self) -> bool {
        true
    }
}

/// The array that `tensor` was imported from.
pub(in crate::python) fn get_array<'py>(py: Python<'py>, tensor: &DlTensor) -> Option<Bound<'py, PyAny>> {
    Some(tensor.get_owner::<ArrayOwner>()?.array.bind(py).clone())
}

/// Makes NumPy refuse to resize `base`, which owns the memory of `tensor`, even with `refcheck=False`.
///
/// The weak reference would add a quarter to a small op's time, so an argument has none until a result holds it.
pub(in crate::python) fn forbid_resize(tensor: &DlTensor, base: &Bound<'_, PyAny>) -> PyResult<()> {
    if let Some(owner) =
        tensor.get_owner::<ArrayOwner>().filter(|owner| owner.weak_reference.get().is_none() && is_array(base))
    {
        let _ = owner.weak_reference.set(ObjectRef::new(PyWeakrefReference::new(base)?.into_any()));
    }
    Ok(())
}

pub(in crate::python) fn is_array(object: &Bound<'_, PyAny>) -> bool {
    Api::get_if_exact(object).is_some() || is_instance!(object, "numpy", "ndarray")
}

/// The object whose memory an array views.
pub(in crate::python) fn get_base<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let py = object.py();
    if !is_array(object) {
        // This is how `as_strided` and `sliding_window_view` hold their source.
        let class = object.get_type();
        let is_holder = class.name().ok()? == "DummyArray" && class.module().ok()?.to_cow().ok()?.starts_with("numpy.");
        return is_holder.then(|| object.getattr(intern!(py, "base")).ok())?;
    }
    let fields = Api::get(py).ok()?.get_fields(object).filter(|fields| fields.flags & OWNDATA == 0)?;
    // SAFETY: a base is null, or a reference that the array holds.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, fields.base) }
}

/// Imports an exact `ndarray`. `guard_base` is only called for one that views another object.
#[inline(always)]
pub(in crate::python) fn import_exact<'py>(
    api: &Api,
    array: &Bound<'py, PyAny>,
    guard_base: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>>,
) -> PyResult<DlTensor> {
    let guard = match api.get_fields(array).is_some_and(|fields| fields.base.is_null()) {
        true => None,
        false => guard_base(array)?,
    };
    read_array(api, array, guard, true)
}

/// Imports an `ndarray` of any class, or one of NumPy's scalars. The result holds `guard` too.
pub(in crate::python) fn import_any(object: &Bound<'_, PyAny>, guard: Option<Bound<'_, PyAny>>) -> PyResult<DlTensor> {
    let py = object.py();
    if !is_array(object) {
        // A scalar's buffer may be plain bytes, whatever its dtype.
        return read_array(Api::get(py)?, &object.call_method0(intern!(py, "__array__"))?, None, false);
    }
    if is_instance!(object, "numpy.ma", "MaskedArray")
        && py.import("numpy.ma")?.call_method1("is_masked", (object,))?.is_truthy()?
    {
        return Err(create_buffer_error("the array has masked items, and DLPack has no mask; call `filled()` first"));
    }
    let name = intern!(py, "__dlpack__");
    match Api::get(py) {
        Ok(api) if object.get_type().getattr(name)?.is(api.ndarray.getattr(py, name)?) => {
            read_array(api, object, guard, true)
        }
        _ => import_by_dlpack(object, LEGACY_STREAM),
    }
}

/// Reads the array's own fields, in half the time that its buffer takes.
#[inline(always)]
fn read_array(
    api: &Api,
    array: &Bound<'_, PyAny>,
    guard: Option<Bound<'_, PyAny>>,
    may_write: bool,
) -> PyResult<DlTensor> {
    let get_fields = || api.get_fields(array).ok_or_else(|| PyTypeError::new_err("expected an ndarray"));
    let dtype = api.find_dtype(get_fields()?).map_or_else(|| look_up_dtype(api, array), Ok)?;
    let fields = get_fields()?;
    let mut builder = TensorBuilder::new(fields.data, dtype, Device::CPU);
    // ml_dtypes gives each element of a sub-byte type a byte of its own.
    builder.padded = dtype.bits() < 8;
    let rank = check_rank(fields.nd)?;
    // SAFETY: an array has `nd` extents and strides, whose pointers are only null if that is zero.
    let per_axis = |values| if rank == 0 { &[] } else { unsafe { std::slice::from_raw_parts(values, rank) } };
    if fields.flags & C_CONTIGUOUS != 0 {
        set_axes_in_bytes(&mut builder, per_axis(fields.dimensions), None)?;
    } else {
        set_strided_axes(&mut builder, per_axis(fields.dimensions), per_axis(fields.strides))?;
    }
    let is_writable = may_write && fields.flags & (WRITEABLE | WARN_ON_WRITE) == WRITEABLE;
    let owner = ArrayOwner {
        _guard: guard.map(ObjectRef::new),
        weak_reference: OnceLock::new(),
        array: ObjectRef::new(array.clone()),
    };
    // SAFETY: the layout is the array's, which keeps its memory while the owner holds it and its guard.
    Ok(unsafe {
        builder.finish(if is_writable { Access::Writable } else { Access::ReadOnly }, Backing::from_owner(owner))
    })
}

#[inline(never)]
fn set_strided_axes(layout: &mut Layout, shape: &[isize], strides: &[isize]) -> PyResult<()> {
    set_axes_in_bytes(layout, shape, Some(strides))
}

#[cold]
fn look_up_dtype(api: &Api, array: &Bound<'_, PyAny>) -> PyResult<DType> {
    let py = array.py();
    // A subclass could give anything for the attribute.
    let object = api.ndarray.bind(py).getattr(intern!(py, "dtype"))?.call_method1(intern!(py, "__get__"), (array,))?;
    let size = object.getattr(intern!(py, "itemsize"))?.extract()?;
    let scalar_type = object.getattr(intern!(py, "type"))?.cast_into::<PyType>()?;
    let dtype = if scalar_type.module()? == "ml_dtypes" {
        scalar_type.name()?.to_cow()?.parse().ok().filter(|dtype: &DType| dtype.size() == size)
    } else {
        find_dtype(object.getattr(intern!(py, "kind"))?.extract()?, size)
    };
    let Some(dtype) = dtype else {
        return Err(PyTypeError::new_err(format!("expected an array of a dtype that DLPack has, found {object}")));
    };
    if !object.getattr(intern!(py, "isnative"))?.is_truthy()? {
        return Err(create_buffer_error(
            "the array is not in native byte order; convert it with `x.astype(x.dtype.newbyteorder(\"=\"))`",
        ));
    }
    api.store_scalar_type(scalar_type.into_any().unbind(), dtype);
    // The calls above may have let another thread run.
    match api.get_fields(array).is_some_and(|fields| fields.descr == object.as_ptr()) {
        true => Ok(dtype),
        false => Err(create_buffer_error("the array's dtype changed while it was being read")),
    }
}
