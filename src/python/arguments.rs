//! Tensors as PyO3 arguments.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use triomphe::Arc;

use super::class::Tensor;
use super::frameworks::detect::import_object;
use super::frameworks::memory::guard_base;
use super::frameworks::{numpy, torch};
use super::runtime::attach::{NO_FRAMEWORK, begin_call};
use super::runtime::hints::hint;
use crate::tensor::context::Context;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

/// Shares any object that has `__dlpack__`, a C exchange table, a CUDA array interface or a
/// buffer, and a bare capsule.
impl FromPyObject<'_, '_> for DlTensor {
    type Error = PyErr;
    hint!(argument "TensorLike");

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let mut source = &NO_FRAMEWORK;
        Ok(Self::from_context(import_context(&object, &mut source)?).with_framework(Some(source)))
    }
}

/// The result is one word, because moving more through a `Result` takes a fifth as long as the import.
fn import_context(object: &Bound<'_, PyAny>, source: &mut &'static SourceFramework) -> PyResult<Arc<Context>> {
    begin_call(object.py());
    if let Some(api) = numpy::Api::get_if_exact(object) {
        *source = &numpy::SOURCE;
        return numpy::import_exact(api, object, guard_base).map(DlTensor::into_context);
    }
    if let Some(context) = torch::Torch::import_natively(object) {
        *source = &torch::SOURCE;
        return Ok(context);
    }
    let tensor = try_import(object)?.ok_or_else(|| create_type_error(object))?;
    *source = tensor.framework.unwrap_or(&NO_FRAMEWORK);
    Ok(tensor.into_context())
}

/// `None` if the object offers no way to share its memory.
#[inline(never)]
pub(super) fn try_import(object: &Bound<'_, PyAny>) -> PyResult<Option<DlTensor>> {
    match object.cast_exact::<Tensor>() {
        Ok(own) => Ok(Some(own.get().get_handle())),
        Err(_) => import_object(object),
    }
}

#[cold]
fn create_type_error(object: &Bound<'_, PyAny>) -> PyErr {
    let actual = object.get_type().fully_qualified_name().map_or_else(|_| "?".into(), |name| name.to_string());
    let converts =
        ["__array__", "__array_interface__", "__float__"].iter().any(|name| object.hasattr(*name).unwrap_or(false))
            || object.is_instance_of::<pyo3::types::PyList>()
            || object.is_instance_of::<pyo3::types::PyTuple>();
    let remedy = if converts { "; convert it first, with `np.asarray(x)`" } else { "" };
    PyTypeError::new_err(format!(
        "expected a tensor (an object with `__dlpack__` or a buffer), found `{actual}`{remedy}"
    ))
}

/// An argument that the function writes to through a slice or a device view.
///
/// It behaves as a plain [`DlTensor`] argument, and tells the reader of a signature that it is written.
#[derive(Debug)]
pub struct InPlace(pub DlTensor);

impl FromPyObject<'_, '_> for InPlace {
    type Error = PyErr;
    hint!(argument "TensorLike");

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        DlTensor::extract(object).map(Self)
    }
}

#[cfg(feature = "ndarray")]
mod arrays {
    use ndarray::Dimension;
    use pyo3::prelude::*;

    use super::{Tensor, hint};
    use crate::element::Element;
    use crate::ndarray_adapter::{DlArray, DlArrayMut};
    use crate::tensor::handle::DlTensor;

    impl<T: Element, D: Dimension> FromPyObject<'_, '_> for DlArray<T, D> {
        type Error = PyErr;
        hint!(argument "TensorLike");

        #[inline(always)]
        fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
            Ok(Self::try_from(DlTensor::extract(object)?)?)
        }
    }

    impl<T: Element, D: Dimension> FromPyObject<'_, '_> for DlArrayMut<T, D> {
        type Error = PyErr;
        hint!(argument "TensorLike");

        #[inline(always)]
        fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
            Ok(Self::try_from(DlTensor::extract(object)?)?)
        }
    }

    macro_rules! impl_into_object {
        ($($array:ident),*) => {$(
            impl<'py, T, D> IntoPyObject<'py> for $array<T, D> {
                type Target = Tensor;
                type Output = Bound<'py, Tensor>;
                type Error = PyErr;
                hint!(result "._dlbridge" "Tensor");

                fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
                    DlTensor::from(self).into_pyobject(py)
                }
            }
        )*};
    }
    impl_into_object!(DlArray, DlArrayMut);
}

/// A mapping of names to tensors, such as a torch `state_dict()`, as a PyO3 argument.
///
/// If some entries cannot be shared, the error names each of them.
#[derive(Debug)]
pub struct NamedTensors(Vec<(String, DlTensor)>);

impl FromPyObject<'_, '_> for NamedTensors {
    type Error = PyErr;
    hint!(argument "NamedTensors");

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let (mut tensors, mut refused, mut first) = (Vec::new(), String::new(), None);
        for item in object.cast::<PyMapping>()?.items()? {
            let (name, value): (String, Bound<'_, PyAny>) = item.extract()?;
            match value.extract::<DlTensor>() {
                Ok(tensor) => tensors.push((name, tensor)),
                Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                    refused += &format!("\n`{name}`: {}", error.value(py));
                    first.get_or_insert(error);
                }
                Err(interrupt) => return Err(interrupt),
            }
        }
        let message = format!("cannot share these entries:{refused}");
        match first {
            None => Ok(Self(tensors)),
            Some(error) if error.is_instance_of::<PyTypeError>(py) => Err(PyTypeError::new_err(message)),
            Some(_) => Err(pyo3::exceptions::PyBufferError::new_err(message)),
        }
    }
}

impl IntoIterator for NamedTensors {
    type Item = (String, DlTensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
