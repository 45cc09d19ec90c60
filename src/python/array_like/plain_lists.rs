//! Nested lists of Python's own numbers, which are read in one pass.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};

use crate::element::Element;
use crate::error::{Error, Result};
use crate::layout::{MAX_RANK, PerAxis};
use crate::tensor::handle::DlTensor;

/// A tensor of `i64` or `f64` that has exactly the values of a regular nested list or tuple.
/// `None` for anything else, such as one that is ragged, is empty, or has other kinds of item.
pub(super) fn read_plain_list(list: &Bound<'_, PyAny>) -> Result<Option<DlTensor>> {
    let (mut shape, mut first) = (PerAxis::new(), list.clone());
    while is_plain_list(&first) && shape.len() < MAX_RANK {
        let (Ok(len), Ok(item)) = (first.len(), first.get_item(0)) else { return Ok(None) };
        shape.push(len);
        first = item;
    }
    match read_integer(&first).map(|_| gather_values(list, &shape, read_integer)).transpose()?.flatten() {
        None if read_float(&first).is_some() => gather_values(list, &shape, read_float),
        integers => Ok(integers),
    }
}

fn is_plain_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>()
}

fn read_integer(item: &Bound<'_, PyAny>) -> Option<i64> {
    item.cast_exact::<PyInt>().ok()?.extract().ok()
}

fn read_float(item: &Bound<'_, PyAny>) -> Option<f64> {
    let exact_integer = || read_integer(item).filter(|value| value.unsigned_abs() >> f64::MANTISSA_DIGITS == 0);
    item.cast_exact::<PyFloat>().map_or_else(|_| exact_integer().map(|value| value as f64), |item| Some(item.value()))
}

fn gather_values<T: Element>(
    list: &Bound<'_, PyAny>,
    shape: &[usize],
    read_number: impl Fn(&Bound<'_, PyAny>) -> Option<T> + Copy,
) -> Result<Option<DlTensor>> {
    // A few lists that repeat each other can stand for more numbers than any memory holds.
    let (len, mut values) = (shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent)), Vec::new());
    values.try_reserve_exact(len).map_err(|_| Error::Allocation { len, dtype: T::DTYPE })?;
    append_values(list, shape, &mut values, read_number).map(|()| DlTensor::from(values).with_shape(shape)).transpose()
}

fn append_values<T>(
    list: &Bound<'_, PyAny>,
    shape: &[usize],
    values: &mut Vec<T>,
    read_number: impl Fn(&Bound<'_, PyAny>) -> Option<T> + Copy,
) -> Option<()> {
    let (&len, inner) = shape.split_first()?;
    let append_item = |item: Bound<'_, PyAny>| match inner {
        [] => read_number(&item).map(|value| values.push(value)),
        _ => append_values(&item, inner, values, read_number),
    };
    match list.cast_exact::<PyList>() {
        Ok(list) => (list.len() == len).then(|| list.iter().try_for_each(append_item))?,
        Err(_) => {
            list.cast_exact::<PyTuple>().ok().filter(|tuple| tuple.len() == len)?.iter().try_for_each(append_item)
        }
    }
}
