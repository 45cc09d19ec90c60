//! NumPy as a framework, and creating its arrays.

use std::ffi::c_int;

use pyo3::prelude::*;
use triomphe::Arc;

use super::api::{Api, WRITEABLE};
use super::import::{import_any, is_array};
use crate::error::{DTypeError, Error};
use crate::layout::Layout;
use crate::python::frameworks::description::{Framework, create_source};
use crate::python::protocols::devices::StreamResolver;
use crate::python::protocols::exporter::Exporter;
use crate::python::protocols::interface::compute_byte_strides;
use crate::python::protocols::keeper::{create_keeper, get_keeper};
use crate::python::runtime::modules::is_instance;
use crate::tensor::context::Context;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

pub(in crate::python) static SOURCE: SourceFramework = create_source(&(&NumPy as &dyn Framework));

pub(in crate::python) struct NumPy;

/// NumPy's dtype for the elements of `layout`.
#[inline(always)]
pub(in crate::python) fn get_dtype_object<'py>(py: Python<'py>, layout: &Layout) -> PyResult<Bound<'py, PyAny>> {
    if layout.is_packed() {
        return Err(Error::from(DTypeError::Packed(layout.dtype)).into());
    }
    Api::get(py)?.get_dtype_object(py, layout.dtype)
}

impl Framework for NumPy {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_array(object) || is_instance!(object, "numpy", "generic")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        import_any(object, None)
    }

    fn find_obstacle(&self, _: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        Ok(tensor.layout().check_on_host().map(|()| None)?)
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        tensor.wait_for_host()?;
        let access = tensor.access();
        let base = match get_keeper(py, &tensor) {
            // Shared data must hold a borrow while foreign code has it, which a keeper does not.
            _ if access == Access::Shared => Bound::new(py, Exporter::new(tensor.clone(), streams))?.into_any(),
            Some(keeper) => keeper,
            None => create_keeper(py, tensor.clone().into_context())?,
        };
        // SAFETY: the host can access the memory as `access` says, and each kind of base keeps it alive.
        unsafe { create_array(tensor.layout(), access == Access::Writable, base) }
    }
}

/// The usual result, a writable buffer on the CPU, as an array. Any other context is returned.
///
/// The general conversion was the largest entry in the profile of a small op.
#[inline(always)]
pub(in crate::python) fn try_wrap_buffer(
    py: Python<'_>,
    context: Arc<Context>,
) -> Result<PyResult<Bound<'_, PyAny>>, Arc<Context>> {
    let Some(layout) = context.get_buffer_layout().map(std::ptr::from_ref) else { return Err(context) };
    // SAFETY: the keeper holds the context, and so both the layout and the writable memory.
    Ok(create_keeper(py, context).and_then(|keeper| unsafe { create_array(layout, true, keeper) }))
}

/// # Safety
///
/// `layout` describes host memory that `base` keeps alive, and that may be written if `is_writable`.
/// `layout` itself is valid while `base` is alive.
#[inline(always)]
unsafe fn create_array<'py>(
    layout: *const Layout,
    is_writable: bool,
    base: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: `base` is alive until the last use of this reference.
    let (py, layout) = (base.py(), unsafe { &*layout });
    let (api, dtype) = (Api::get(py)?, get_dtype_object(py, layout)?);
    let (rank, data) = (layout.rank() as c_int, layout.typed_ptr::<u128>().cast());
    let (mut strides, byte_strides) = (std::ptr::null(), &mut None);
    if !layout.is_contiguous() {
        strides = byte_strides.insert(compute_byte_strides(layout)).as_ptr();
    }
    let (shape, flags) = (layout.shape().as_ptr().cast(), if is_writable { WRITEABLE } else { 0 });
    // SAFETY: the arguments describe the memory. The two functions take over the references to the dtype and the base.
    unsafe {
        let (class, parent) = (api.ndarray.as_ptr(), std::ptr::null_mut());
        let array = (api.new_from_descr)(class, dtype.into_ptr(), rank, shape, strides, data, flags, parent);
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if (api.set_base_object)(array.as_ptr(), base.into_ptr()) == 0 { Ok(array) } else { Err(PyErr::fetch(py)) }
    }
}
