//! What one object of an array-like argument is. Only the kinds that are listed here are accepted.

use num_complex::Complex;
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat, PyInt, PyList, PyMemoryView, PyString, PyTuple};

use super::values::is_integer;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, OutOfRangeError};
use crate::python::arguments::try_import;
use crate::python::frameworks::numpy;
use crate::python::protocols::buffer::has_buffer;
use crate::python::runtime::errors::create_buffer_error;
use crate::python::runtime::modules::is_instance;
use crate::tensor::handle::DlTensor;

/// An object can stand for another, as an object array does for its item, but not endlessly.
const MAX_INDIRECTIONS: usize = 8;

pub(super) enum Node<'py> {
    Integer(i64),
    Float(f64),
    Tensor(DlTensor),
    Sequence(Bound<'py, PyAny>),
    /// A list of columns, and their length.
    Table(Bound<'py, PyAny>, usize),
}

enum Step<'py> {
    Done(Node<'py>),
    /// Another object that has exactly the same values.
    Replace(Bound<'py, PyAny>),
}

/// Classifies `object`, whose values are to become `dtype`.
pub(super) fn classify_object<'py>(object: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Node<'py>> {
    let mut object = object.clone();
    for _ in 0..MAX_INDIRECTIONS {
        match classify_once(&object, dtype)? {
            Step::Done(node) => return Ok(node),
            Step::Replace(next) => object = next,
        }
    }
    Err(PyValueError::new_err("the objects are nested too deeply to be an array"))
}

fn classify_once<'py>(object: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Step<'py>> {
    let py = object.py();
    let has_member = |name| object.get_type().hasattr(name);
    Ok(Step::Done(if let Ok(float) = object.cast::<PyFloat>() {
        Node::Float(float.value())
    } else if object.is_instance_of::<PyInt>() {
        classify_integer(object, dtype)?
    } else if let Ok(complex) = object.cast::<PyComplex>() {
        create_scalar(Complex::new(complex.real(), complex.imag()))?
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return classify_list(object);
    } else if numpy::is_array(object) {
        return classify_array(object);
    } else if is_instance!(object, "pyarrow", "Array") || is_instance!(object, "pyarrow", "ChunkedArray") {
        return classify_arrow_column(object);
    } else if let Some(result) = try_import(object).transpose() {
        // NumPy reads a buffer in any byte order. Any other producer's refusal stands.
        if result.is_err()
            && !has_member("__dlpack__")?
            && !is_instance!(object, "numpy", "generic")
            && has_buffer(object)?
        {
            return py.import("numpy")?.call_method1("asarray", (PyMemoryView::from(object)?,)).map(Step::Replace);
        }
        Node::Tensor(result?)
    } else if let Some(step) = classify_table_or_column(object)? {
        return Ok(step);
    } else if has_member("columns")? {
        // Converting a whole table to one dtype can round its integers and hide its nulls.
        return Err(create_type_error(object, "; convert it to pandas, polars, Arrow or NumPy first"));
    } else if object.hasattr("__array__")?
        || object.hasattr("__array_interface__")?
        || object.hasattr("__array_struct__")?
    {
        return py.import("numpy")?.call_method1("asanyarray", (object,)).map(Step::Replace);
    } else if !object.is_instance_of::<PyString>()
        && object.is_instance(&py.import("collections.abc")?.getattr("Sequence")?)?
    {
        Node::Sequence(object.clone())
    } else if object.is_instance(&py.import("numbers")?.getattr("Real")?)? {
        return match py.get_type::<PyInt>().call1((object,)) {
            Ok(integer) if integer.eq(object)? => Ok(Step::Replace(integer)),
            _ if is_integer(dtype) || dtype == DType::BOOL => Err(create_range_error(object, dtype)),
            _ => Ok(Step::Done(Node::Float(object.extract()?))),
        };
    } else {
        return Err(create_type_error(object, ""));
    }))
}

fn create_scalar<'py, T: Element>(value: T) -> PyResult<Node<'py>> {
    Ok(Node::Tensor(DlTensor::from(vec![value]).with_shape(&[])?))
}

fn classify_integer<'py>(integer: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Node<'py>> {
    if let Ok(value) = integer.extract() {
        Ok(Node::Integer(value))
    } else if let Ok(value) = integer.extract::<u64>() {
        create_scalar(value)
    } else if is_integer(dtype) {
        Err(create_range_error(integer, dtype))
    } else {
        integer.extract().map(Node::Float)
    }
}

/// NumPy converts a list of its scalars exactly if they all have one type, and much more quickly.
fn classify_list<'py>(list: &Bound<'py, PyAny>) -> PyResult<Step<'py>> {
    if let Ok(first) = list.get_item(0)
        && is_instance!(first, "numpy", "generic")
        && list.try_iter()?.all(|item| item.is_ok_and(|item| item.get_type().is(first.get_type())))
    {
        return list.py().import("numpy")?.call_method1("array", (list,)).map(Step::Replace);
    }
    Ok(Step::Done(Node::Sequence(list.clone())))
}

fn classify_array<'py>(array: &Bound<'py, PyAny>) -> PyResult<Step<'py>> {
    let py = array.py();
    let error = match array.extract() {
        Ok(tensor) => return Ok(Step::Done(Node::Tensor(tensor))),
        Err(error) => error,
    };
    let dtype = array.getattr(intern!(py, "dtype"))?;
    if dtype.getattr(intern!(py, "kind"))?.eq("O")? {
        // A masked item becomes `None`, which is refused. An empty list would lose the later axes.
        let is_empty = !array.getattr(intern!(py, "size"))?.is_truthy()?;
        return if is_empty { array.call_method1("astype", ("f8",)) } else { array.call_method0("tolist") }
            .map(Step::Replace);
    }
    let (size, strides): (isize, Vec<isize>) =
        (dtype.getattr("itemsize")?.extract()?, array.getattr("strides")?.extract()?);
    let is_addressable =
        dtype.getattr("isnative")?.is_truthy()? && strides.iter().all(|stride| stride % size.max(1) == 0);
    if is_addressable || !error.is_instance_of::<PyBufferError>(py) {
        return Err(error);
    }
    // This copy keeps the class, and so any mask.
    array.call_method1("astype", (dtype.call_method1("newbyteorder", ("=",))?, "C")).map(Step::Replace)
}

fn classify_arrow_column<'py>(column: &Bound<'py, PyAny>) -> PyResult<Step<'py>> {
    check_no_nulls(column.getattr("null_count")?.is_truthy()?)?;
    let (types, column_type) = (column.py().import("pyarrow.types")?, column.getattr("type")?);
    let is_type = |name| types.call_method1(name, (&column_type,))?.is_truthy();
    match is_type("is_integer")? || is_type("is_floating")? || is_type("is_boolean")? {
        true => column.call_method1("to_numpy", (false,)),
        false => column.call_method0("to_pylist"),
    }
    .map(Step::Replace)
}

/// The tables of pandas, polars and Arrow, and the columns of the first two.
fn classify_table_or_column<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Step<'py>>> {
    let py = object.py();
    let create_table = |columns| Ok(Some(Step::Done(Node::Table(columns, object.len()?))));
    let replacement = if is_instance!(object, "pandas", "DataFrame") {
        let columns = object.call_method0("items")?.try_iter()?.map(|item| item?.get_item(1));
        return create_table(PyList::new(py, columns.collect::<PyResult<Vec<_>>>()?)?.into_any());
    } else if is_instance!(object, "polars", "DataFrame") {
        return create_table(object.call_method0("get_columns")?);
    } else if is_instance!(object, "pyarrow", "Table") || is_instance!(object, "pyarrow", "RecordBatch") {
        return create_table(object.getattr("columns")?);
    } else if is_instance!(object, "pandas", "Series")
        || is_instance!(object, "pandas", "Index")
        || is_instance!(object, "pandas.api.extensions", "ExtensionArray")
    {
        let dtype = object.getattr("dtype")?;
        if is_instance!(dtype, "pandas", "ArrowDtype") {
            return Ok(Some(Step::Replace(py.import("pyarrow")?.call_method1("array", (object,))?)));
        }
        // In NumPy's own dtypes, NaN is a value.
        if !is_instance!(dtype, "numpy", "dtype") && !is_instance!(object, "pandas.arrays", "NumpyExtensionArray") {
            check_no_nulls(py.import("numpy")?.call_method1("any", (object.call_method0("isna")?,))?.is_truthy()?)?;
        }
        object.call_method0("to_numpy")?
    } else if is_instance!(object, "polars", "Series") {
        check_no_nulls(object.call_method0("null_count")?.is_truthy()?)?;
        // The other dtypes include nested ones, whose inner nulls NumPy would get as NaN.
        let name = object.getattr("dtype")?.str()?.to_cow()?.to_lowercase();
        let is_numpy_dtype = name == "boolean" || name.parse().is_ok_and(DType::has_element);
        object.call_method0(if is_numpy_dtype { "to_numpy" } else { "to_list" })?
    } else {
        return Ok(None);
    };
    Ok(Some(Step::Replace(replacement)))
}

fn check_no_nulls(has_nulls: bool) -> PyResult<()> {
    if has_nulls { Err(create_buffer_error("the column has nulls; fill or drop them first")) } else { Ok(()) }
}

fn create_range_error(value: &Bound<'_, PyAny>, dtype: DType) -> PyErr {
    Error::from(OutOfRangeError {
        value: value.str().map_or_else(|_| "a number".into(), |text| text.to_string()),
        dtype,
    })
    .into()
}

fn create_type_error(object: &Bound<'_, PyAny>, remedy: &str) -> PyErr {
    let actual = object.get_type().fully_qualified_name().map_or_else(|_| "?".into(), |name| name.to_string());
    PyTypeError::new_err(format!("expected a number, an array or a sequence of them, found `{actual}`{remedy}"))
}
