//! The part of NumPy's C API that reads an array's fields and makes an array over given memory.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dtype::DType;
use crate::python::protocols::interface::get_kind_letter;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::modules::parse_version;

// The indices of two functions in NumPy's table, from its `__multiarray_api.h`.
const PYARRAY_NEW_FROM_DESCR: usize = 94;
const PYARRAY_SET_BASE_OBJECT: usize = 282;

pub(super) const C_CONTIGUOUS: c_int = 0x1;
pub(super) const OWNDATA: c_int = 0x4;
pub(super) const WRITEABLE: c_int = 0x400;
/// Set on the results of `broadcast_arrays`, which NumPy exports as read-only.
pub(super) const WARN_ON_WRITE: c_int = c_int::MIN;

/// The start of `PyArrayObject_fields`, after the object's header.
#[repr(C)]
pub(super) struct Fields {
    pub(super) data: *mut u8,
    pub(super) nd: c_int,
    pub(super) dimensions: *const isize,
    pub(super) strides: *const isize,
    pub(super) base: *mut PyObject,
    pub(super) descr: *mut PyObject,
    pub(super) flags: c_int,
}

/// The start of `PyArray_Descr`, after the object's header.
#[repr(C)]
struct DescrFields {
    scalar_type: *mut PyObject,
    kind: u8,
    type_letter: u8,
    byte_order: u8,
}

const SWAPPED_ORDER: u8 = if cfg!(target_endian = "little") { b'>' } else { b'<' };

type NewFromDescr = unsafe extern "C" fn(
    *mut PyObject,
    *mut PyObject,
    c_int,
    *const isize,
    *const isize,
    *mut c_void,
    c_int,
    *mut PyObject,
) -> *mut PyObject;
type SetBaseObject = unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> c_int;

pub(in crate::python) struct Api {
    pub(super) ndarray: Py<PyAny>,
    pub(super) new_from_descr: NewFromDescr,
    pub(super) set_base_object: SetBaseObject,
    header_size: usize,
    /// The scalar types of the arrays that have been imported. Unlike dtype objects, they are unique.
    scalar_types: [OnceLock<(Py<PyAny>, DType)>; 48],
    dtypes: Vec<(DType, OnceCache<Py<PyAny>>)>,
}

static API: OnceCache<Api> = OnceCache::new();

impl Api {
    /// NumPy, if it is known already and `object` is exactly an `ndarray`.
    #[inline]
    pub(in crate::python) fn get_if_exact<'py>(object: &Bound<'py, PyAny>) -> Option<&'py Self> {
        API.get().filter(|api| api.ndarray.as_ptr() == object.get_type_ptr().cast())
    }

    /// The fields of `object`, if it is an `ndarray` of any class. They hold until Python code next runs.
    #[inline]
    pub(super) fn get_fields<'a>(&self, object: &'a Bound<'_, PyAny>) -> Option<&'a Fields> {
        // SAFETY: `ndarray` is a type, and ABI versions 1 and 2 lay its instances out like this.
        unsafe {
            let is_array = pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), self.ndarray.as_ptr().cast()) != 0;
            is_array.then(|| &*object.as_ptr().byte_add(self.header_size).cast::<Fields>())
        }
    }

    /// The dtype of an array, if that is in native byte order and its scalar type has been stored.
    #[inline]
    pub(super) fn find_dtype(&self, fields: &Fields) -> Option<DType> {
        // SAFETY: an array holds its descriptor, which ABI versions 1 and 2 lay out like this.
        let descr = unsafe { &*fields.descr.byte_add(self.header_size).cast::<DescrFields>() };
        let mut known = self.scalar_types.iter().map_while(OnceLock::get);
        known
            .find(|entry| entry.0.as_ptr() == descr.scalar_type)
            .filter(|_| descr.byte_order != SWAPPED_ORDER)
            .map(|entry| entry.1)
    }

    /// Does nothing once the cache is full.
    pub(super) fn store_scalar_type(&self, scalar_type: Py<PyAny>, dtype: DType) {
        let _ = self.scalar_types.iter().try_fold((scalar_type, dtype), |entry, slot| slot.set(entry).err());
    }

    #[inline]
    pub(super) fn get(py: Python<'_>) -> PyResult<&Self> {
        API.get_or_try_init(|| {
            let ndarray = py.import("numpy")?.getattr("ndarray")?.unbind();
            let header_size = py.get_type::<PyAny>().getattr("__basicsize__")?.extract()?;
            let is_1 = parse_version(&*py.import("numpy")?).is_some_and(|(major, _)| major == 1);
            let module = if is_1 { "numpy.core._multiarray_umath" } else { "numpy._core._multiarray_umath" };
            let capsule = py.import(module)?.getattr("_ARRAY_API")?;
            let table = capsule.cast::<PyCapsule>()?.pointer_checked(None)?.cast::<*const c_void>();
            // SAFETY: the table is static. Its first entry gives the ABI version, and versions 1
            // and 2 have these two functions at these indices.
            unsafe {
                if table.cast::<unsafe extern "C" fn() -> u32>().read()() >> 24 > 2 {
                    return Err(PyImportError::new_err("this NumPy has an unknown ABI; use `numpy.from_dlpack`"));
                }
                let (new_from_descr, set_base_object) =
                    (table.add(PYARRAY_NEW_FROM_DESCR).cast().read(), table.add(PYARRAY_SET_BASE_OBJECT).cast().read());
                let common = [DType::F32, DType::F64, DType::I64, DType::U8];
                let rest = DType::named().map(|(dtype, _)| dtype).filter(|dtype| !common.contains(dtype));
                let dtypes = common.into_iter().chain(rest).map(|dtype| (dtype, OnceCache::new())).collect();
                Ok(Self {
                    ndarray,
                    new_from_descr,
                    set_base_object,
                    header_size,
                    scalar_types: [const { OnceLock::new() }; 48],
                    dtypes,
                })
            }
        })
    }

    /// NumPy's dtype object, whose items have the size of one element, or one byte if that is less.
    #[inline(always)]
    pub(super) fn get_dtype_object<'py>(&self, py: Python<'py>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        let cached = self.dtypes.iter().find(|known| known.0 == dtype).and_then(|known| known.1.get());
        cached.map_or_else(|| self.create_dtype_object(py, dtype), |object| Ok(object.bind(py).clone()))
    }

    #[cold]
    fn create_dtype_object<'py>(&self, py: Python<'py>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        let create = || {
            let create_error =
                || PyTypeError::new_err(format!("NumPy and ml_dtypes cannot hold this tensor's {dtype}"));
            let (numpy, name) = (py.import("numpy")?, dtype.to_string());
            let object = match get_kind_letter(dtype) {
                Some(_) => numpy.call_method1("dtype", (name,))?,
                None => numpy
                    .call_method1("dtype", (py.import("ml_dtypes")?.getattr(name).map_err(|_| create_error())?,))?,
            };
            if object.getattr("itemsize")?.extract::<usize>()? == dtype.size() {
                Ok(object)
            } else {
                Err(create_error())
            }
        };
        match self.dtypes.iter().find(|known| known.0 == dtype) {
            Some((_, cached)) => Ok(cached.get_or_try_init(|| create().map(Bound::unbind))?.bind(py).clone()),
            None => create(),
        }
    }
}
