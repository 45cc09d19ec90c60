//! NumPy, with ml_dtypes for the dtypes that it lacks.

mod api;
mod description;
mod import;

pub(in crate::python) use self::api::Api;
pub(in crate::python) use self::description::{NumPy, SOURCE, get_dtype_object, try_wrap_buffer};
pub(in crate::python) use self::import::{forbid_resize, get_array, get_base, import_any, import_exact, is_array};
