//! Reading nested sequences and tables, one leaf at a time.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::leaves::{Node, classify_object};
use super::plain_lists::read_plain_list;
use super::values::convert_exactly;
use crate::element::Element;
use crate::error::Error;
use crate::layout::MAX_RANK;
use crate::python::frameworks::numpy;
use crate::python::runtime::attach::{NO_FRAMEWORK, begin_call};
use crate::python::runtime::cache::OnceCache;
use crate::tensor::handle::DlTensor;

/// Numbers are converted in batches of at most this many.
const MAX_BATCH_LEN: usize = 4096;

/// A tensor with exactly the values of `object`, or with those that converting each leaf to `T` gives.
pub(super) fn read_object<T: Element>(object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
    static HAS_NUMPY: OnceCache<bool> = OnceCache::new();
    let py = object.py();
    begin_call(py);
    let tensor = match read_plain_list(object)? {
        Some(tensor) => tensor,
        None => read_node::<T>(classify_object(object, T::DTYPE)?, 0)?,
    };
    if tensor.framework.is_some() {
        return Ok(tensor);
    }
    // The results for lists and numbers are NumPy arrays. Finding the module does not import it.
    let find_numpy =
        || Ok(py.import("importlib.util")?.call_method1("find_spec", ("numpy",)).is_ok_and(|spec| !spec.is_none()));
    Ok(tensor.with_framework(Some(if *HAS_NUMPY.get_or_try_init(find_numpy)? {
        &numpy::SOURCE
    } else {
        &NO_FRAMEWORK
    })))
}

/// `depth` counts the sequences and tables that contain `node`.
fn read_node<T: Element>(node: Node<'_>, depth: usize) -> PyResult<DlTensor> {
    match node {
        Node::Integer(value) => Ok(DlTensor::from(vec![value]).with_shape(&[])?),
        Node::Float(value) => Ok(DlTensor::from(vec![value]).with_shape(&[])?),
        Node::Tensor(tensor) => Ok(tensor),
        Node::Table(columns, row_count) if columns.len()? == 0 => Ok(DlTensor::zeros(&[row_count, 0], T::DTYPE)?),
        Node::Table(columns, _) => {
            let transposed = read_node::<T>(Node::Sequence(columns), depth + 1)?;
            Ok(transposed.clone().permute(&Vec::from_iter([1, 0].into_iter().chain(2..transposed.ndim())))?)
        }
        Node::Sequence(sequence) => {
            let shape = find_shape::<T>(&sequence, depth)?;
            // A few lists that repeat each other can stand for more items than any memory holds, even empty ones.
            let len = shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent.max(1)));
            let mut reader = Reader::<T> { values: Vec::new(), integers: Vec::new(), floats: Vec::new(), depth };
            reader.values.try_reserve_exact(len).map_err(|_| Error::Allocation { len, dtype: T::DTYPE })?;
            reader.append_node(Node::Sequence(sequence), &shape)?;
            reader.flush_numbers()?;
            Ok(DlTensor::from(reader.values).with_shape(&shape)?)
        }
    }
}

/// The shape that the first item at each level implies.
fn find_shape<T: Element>(sequence: &Bound<'_, PyAny>, depth: usize) -> PyResult<Vec<usize>> {
    let (mut shape, mut node) = (Vec::new(), Node::Sequence(sequence.clone()));
    while let Node::Sequence(sequence) = node {
        if depth + shape.len() >= MAX_RANK {
            return Err(PyValueError::new_err("the lists are nested too deeply to be an array"));
        }
        shape.push(sequence.len()?);
        let Some(first) = sequence.try_iter()?.next() else { return Ok(shape) };
        node = classify_object(&first?, T::DTYPE)?;
    }
    shape.extend(read_node::<T>(node, depth + shape.len())?.shape());
    Ok(shape)
}

struct Reader<T> {
    values: Vec<T>,
    /// The numbers that are not converted yet. At most one of the two has any.
    integers: Vec<i64>,
    floats: Vec<f64>,
    depth: usize,
}

impl<T: Element> Reader<T> {
    fn append_node(&mut self, node: Node<'_>, shape: &[usize]) -> PyResult<()> {
        let create_error =
            || PyValueError::new_err(format!("the sequence is ragged: expected an item of shape {shape:?}"));
        let needs_flush = match node {
            Node::Integer(_) => !self.floats.is_empty() || self.integers.len() == MAX_BATCH_LEN,
            Node::Float(_) => !self.integers.is_empty() || self.floats.len() == MAX_BATCH_LEN,
            Node::Sequence(_) => false,
            _ => true,
        };
        if needs_flush {
            self.flush_numbers()?;
        }
        match (node, shape) {
            (Node::Integer(value), []) => self.integers.push(value),
            (Node::Float(value), []) => self.floats.push(value),
            (Node::Sequence(sequence), [len, item_shape @ ..]) if sequence.len()? == *len => {
                self.depth += 1;
                let mut items = sequence.try_iter()?;
                for _ in 0..*len {
                    self.append_node(classify_object(&items.next().ok_or_else(create_error)??, T::DTYPE)?, item_shape)?;
                }
                self.depth -= 1;
            }
            (Node::Sequence(_), _) => return Err(create_error()),
            (node, _) => {
                let tensor = Some(read_node::<T>(node, self.depth)?).filter(|tensor| tensor.shape() == shape);
                self.append_tensor(tensor.ok_or_else(create_error)?)?;
            }
        }
        Ok(())
    }

    fn flush_numbers(&mut self) -> PyResult<()> {
        let (integers, floats) = (std::mem::take(&mut self.integers), std::mem::take(&mut self.floats));
        match (integers.is_empty(), floats.is_empty()) {
            (false, _) => self.append_tensor(integers.into()),
            (_, false) => self.append_tensor(floats.into()),
            _ => Ok(()),
        }
    }

    fn append_tensor(&mut self, tensor: DlTensor) -> PyResult<()> {
        Ok(convert_exactly::<T>(tensor)?.with_view::<T, _>(|view| match view.as_slice() {
            Ok(values) => self.values.extend_from_slice(values),
            Err(_) => self.values.extend(view.iter().copied()),
        })?)
    }
}
