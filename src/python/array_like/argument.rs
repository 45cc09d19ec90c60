//! A read-only argument that converts whatever cannot be shared.

use std::ops::Deref;

use ndarray::{ArrayRef, Dimension, IxDyn};
use pyo3::prelude::*;

use super::nested::read_object;
use super::values::convert_exactly;
use crate::element::Element;
use crate::ndarray_adapter::DlArray;
use crate::python::frameworks::{numpy, torch};
use crate::python::runtime::hints::hint;
use crate::tensor::handle::DlTensor;

/// A read-only argument that is used like a [`DlArray`], and shares when one would.
///
/// Otherwise it converts: other dtypes, misaligned or byte-swapped data, sequences, scalars, the columns
/// and frames of pandas, polars and Arrow, and objects that only have `__array__` or `__array_interface__`.
/// Each leaf and each column is converted by itself. It refuses whatever would lose its meaning: text,
/// dates, ragged lists, masked or null items, complex numbers as reals, fractions as integers, and values that do not fit. Floats are
/// rounded to the nearest.
///
/// ```
/// use dlbridge::python::ArrayLike;
///
/// #[pyo3::pyfunction]
/// fn mean(x: ArrayLike<f64>) -> Option<f64> {
///     x.mean()
/// }
/// ```
#[derive(Clone)]
pub struct ArrayLike<T: 'static, D = IxDyn>(DlArray<T, D>);

impl<T: Element, D: Dimension> FromPyObject<'_, '_> for ArrayLike<T, D> {
    type Error = PyErr;
    hint!(argument "ArrayLike");

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let is_common = numpy::Api::get_if_exact(&object).is_some() || torch::Torch::get_if_plain(&object).is_some();
        let tensor =
            is_common.then(|| object.extract().ok()).flatten().map_or_else(|| read_object::<T>(&object), Ok)?;
        Ok(Self(convert_exactly::<T>(tensor)?.try_into()?))
    }
}

impl<T, D> ArrayLike<T, D> {
    /// The tensor that was shared or converted.
    #[inline]
    pub fn tensor(&self) -> &DlTensor {
        self.0.tensor()
    }

    /// Copies the elements into an `Array`, as for any ndarray type.
    pub fn to_owned(&self) -> ndarray::Array<T, D>
    where
        T: Clone,
        D: Dimension,
    {
        self.0.to_owned()
    }
}

impl<T, D> Deref for ArrayLike<T, D> {
    type Target = ArrayRef<T, D>;

    #[inline]
    fn deref(&self) -> &ArrayRef<T, D> {
        &self.0
    }
}

impl<T, D> AsRef<DlTensor> for ArrayLike<T, D> {
    #[inline]
    fn as_ref(&self) -> &DlTensor {
        self.0.tensor()
    }
}

impl<T, D> From<ArrayLike<T, D>> for DlTensor {
    fn from(array: ArrayLike<T, D>) -> Self {
        array.0.into()
    }
}

impl<T: std::fmt::Debug, D: Dimension> std::fmt::Debug for ArrayLike<T, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
