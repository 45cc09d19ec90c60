//! The Python object that a returned tensor becomes.

use std::sync::{Mutex, MutexGuard, PoisonError};

use num_complex::Complex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::{PyBytes, PyComplex, PyDict, PyFloat, PyInt, PyIterator, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use super::frameworks::convert::{is_only_access, prepare_for};
use super::frameworks::description::Framework;
use super::frameworks::memory::{prepare_export, prepare_stored};
use super::frameworks::streams::STREAMS;
use super::frameworks::{jax, numpy, tensorflow, torch};
use super::pickle;
use super::protocols::devices::{StreamResolver, copy_to_host};
use super::protocols::dlpack_export::{Request, answer_request, find_legacy_obstacle};
use super::protocols::interface::{compute_byte_strides, create_interface};
use super::protocols::keeper::{Registration, get_keeper};
use super::protocols::table_export::{TableClass, create_table_capsule};
use super::runtime::attach::{NO_FRAMEWORK, begin_call};
use super::runtime::hints::hint;
use super::runtime::modules::find_module;
use crate::borrow::SharedBorrow;
use crate::device::Device;
use crate::dtype::DTypeKind;
use crate::element::Element;
use crate::tensor::handle::DlTensor;

/// A tensor from Rust. Any framework's `from_dlpack` takes it, any number of times.
#[pyclass(frozen, weakref, module = "dlbridge")]
pub struct Tensor {
    /// Declared first, because a borrow must end before its memory does.
    _borrow: Option<SharedBorrow>,
    /// Never viewed itself, so it holds no borrow.
    tensor: DlTensor,
    consumers: Mutex<Consumers>,
}

/// What consumers have of an object.
#[derive(Default)]
struct Consumers {
    /// The read-only handle that JAX shares. Every consumer gets it while JAX has it, so that the values stay.
    jax_handle: Option<DlTensor>,
    /// Whether nothing else could write to the memory when JAX got it.
    is_jax_exclusive: bool,
    /// Whether an array interface has given out the address as writable. Nothing says when that ends.
    is_exposed: bool,
    /// The copies that petsc4py may have: it calls the deleter at once, and goes on using the memory.
    petsc_copies: Vec<DlTensor>,
    /// Leads from an array whose base is this object to the keeper of its memory.
    registration: Option<Registration>,
}

impl Tensor {
    #[inline]
    fn lock_consumers(&self) -> MutexGuard<'_, Consumers> {
        self.consumers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The handle that JAX shares, for as long as it does.
    #[inline]
    fn get_jax_handle(&self) -> Option<DlTensor> {
        let mut consumers = self.lock_consumers();
        let (_released, shared) =
            (consumers.jax_handle.take_if(|shared| shared.is_unique()), consumers.jax_handle.clone());
        drop(consumers);
        shared
    }

    #[inline]
    pub(super) fn get_handle(&self) -> DlTensor {
        self.get_jax_handle().unwrap_or_else(|| self.tensor.clone())
    }

    #[inline]
    fn create_export(&self, py: Python<'_>) -> PyResult<DlTensor> {
        let mut tensor = self.get_handle();
        prepare_export(py, &mut tensor).map(|()| tensor)
    }

    /// Records that an array interface has described `tensor`, which is this object's.
    fn record_exposure(&self, tensor: &DlTensor) {
        self.lock_consumers().is_exposed |= tensor.is_writable();
    }

    /// The only element, as a Python number.
    fn get_item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.tensor.len() != 1 {
            return Err(PyTypeError::new_err(format!("a tensor of shape {} is not one number", self.shape(py)?)));
        }
        fn read_element<T: Element>(tensor: &DlTensor) -> PyResult<T> {
            Ok(copy_to_host(tensor)?.cast::<T>()?.to_vec()?[0])
        }
        match self.tensor.dtype().kind() {
            DTypeKind::Int => read_element::<i64>(&self.tensor)?.into_bound_py_any(py),
            DTypeKind::UInt | DTypeKind::Bool => read_element::<u64>(&self.tensor)?.into_bound_py_any(py),
            DTypeKind::Complex => {
                read_element(&self.tensor).map(|z: Complex<f64>| PyComplex::from_doubles(py, z.re, z.im).into_any())
            }
            _ => read_element::<f64>(&self.tensor)?.into_bound_py_any(py),
        }
    }
}

impl<'py> IntoPyObject<'py> for DlTensor {
    type Target = Tensor;
    type Output = Bound<'py, Tensor>;
    type Error = PyErr;
    hint!(result "._dlbridge" "Tensor");

    #[inline]
    fn into_pyobject(mut self, py: Python<'py>) -> PyResult<Self::Output> {
        begin_call(py);
        torch::register_collate(py, || py.get_type::<Tensor>());
        self.end_views();
        if self.has_foreign_writers() {
            prepare_stored(py, &mut self)?;
        }
        let _borrow = self.access().borrow_for_export(self.layout());
        Bound::new(
            py,
            Tensor { _borrow, tensor: self.with_framework(Some(&NO_FRAMEWORK)), consumers: Mutex::default() },
        )
    }
}

impl TableClass for Tensor {
    const STREAMS: StreamResolver = STREAMS;

    fn get_export(object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        object.cast::<Self>()?.get().create_export(object.py())
    }

    fn create_instance(py: Python<'_>, tensor: DlTensor) -> PyResult<Bound<'_, PyAny>> {
        tensor.into_pyobject(py).map(Bound::into_any)
    }
}

#[pymethods]
impl Tensor {
    /// A new host tensor of the named dtype, with the row-major, little-endian `data`. It shares a
    /// writable, aligned buffer, and copies any other.
    #[new]
    #[pyo3(signature = (dtype, shape, data, /))]
    fn new<'py>(py: Python<'py>, dtype: &str, shape: Vec<usize>, data: &Bound<'py, PyAny>) -> PyResult<Py<Self>> {
        Ok(pickle::restore_tensor(dtype, &shape, data)?.into_pyobject(py)?.unbind())
    }

    /// The extent of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The step along each axis, in bytes as in NumPy.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, compute_byte_strides(self.tensor.layout()))
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.ndim()
    }

    /// NumPy's dtype, or its name where NumPy is missing or has none. Either equals a name such as "bfloat16".
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        let name = |_| PyString::new(py, &self.tensor.dtype().to_string()).into_any();
        numpy::get_dtype_object(py, self.tensor.layout()).unwrap_or_else(name)
    }

    /// Where the memory is, such as "cpu" or "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let access = if self.get_handle().is_writable() { "" } else { ", read-only" };
        Ok(format!(
            "Tensor(shape={}, dtype={}, device={}{access})",
            self.shape(py)?,
            self.tensor.dtype(),
            self.device()
        ))
    }

    fn __len__(&self) -> PyResult<usize> {
        self.tensor.shape().first().copied().ok_or_else(|| PyTypeError::new_err("a tensor with no axes has no length"))
    }

    /// Iterates over the first axis, as NumPy does.
    // pandas takes an object without this for a scalar.
    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.to_numpy(py, None)?.try_iter()
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        if self.tensor.len() != 1 {
            return Err(PyValueError::new_err(format!(
                "a tensor of shape {} is neither true nor false",
                self.shape(py)?
            )));
        }
        self.get_item(py)?.is_truthy()
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyInt>().call1((self.get_item(py)?,))
    }

    fn __float__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyFloat>().call1((self.get_item(py)?,))
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyComplex>().call1((self.get_item(py)?,))
    }

    /// Compares element by element, as NumPy does.
    fn __richcmp__<'py>(&self, other: Bound<'py, PyAny>, op: CompareOp) -> PyResult<Bound<'py, PyAny>> {
        let py = other.py();
        if other.is_none() || other.is_instance_of::<PyString>() {
            return Ok(py.NotImplemented().into_bound(py));
        }
        self.to_numpy(py, None)?.rich_compare(other, op)
    }

    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr() / align_of::<u128>()
    }

    fn __reduce_ex__<'py>(this: &Bound<'py, Self>, protocol: i32) -> PyResult<Bound<'py, PyAny>> {
        pickle::reduce_tensor(&this.get_type(), this.get().get_handle(), protocol)
    }

    fn __copy__(&self, py: Python<'_>) -> PyResult<DlTensor> {
        STREAMS.copy_on_same_device(py, &self.tensor, None)
    }

    fn __deepcopy__(&self, memo: Bound<'_, PyAny>) -> PyResult<DlTensor> {
        self.__copy__(memo.py())
    }

    /// This tensor as a NumPy array. Shares unless `copy` is true.
    #[pyo3(signature = (*, copy=None))]
    fn to_numpy<'py>(&self, py: Python<'py>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        self.get_handle().to_numpy(py, copy)
    }

    /// This tensor as a torch tensor. Copies only if torch cannot share it, or as `copy` says.
    #[pyo3(signature = (*, copy=None))]
    fn to_torch<'py>(&self, py: Python<'py>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        self.get_handle().to_torch(py, copy)
    }

    /// This tensor as a JAX array. Copies if JAX cannot share it, if something else could write to
    /// it, or as `copy` says. While JAX shares it, this object is read-only.
    #[pyo3(signature = (*, copy=None))]
    fn to_jax<'py>(&self, py: Python<'py>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        let can_share_again = |_: &_| copy.map_or_else(|| self.lock_consumers().is_jax_exclusive, |copy| !copy);
        if let Some(shared) = self.get_jax_handle().filter(can_share_again) {
            return jax::DEFAULT.wrap(py, shared, STREAMS);
        }
        let is_exclusive = is_only_access(&self.tensor) && !self.lock_consumers().is_exposed;
        let mut tensor = self.tensor.clone();
        if !prepare_for(py, &jax::DEFAULT, &mut tensor, copy, !is_exclusive)? {
            let mut consumers = self.lock_consumers();
            consumers.is_jax_exclusive = is_exclusive;
            let previous = consumers.jax_handle.replace(tensor.clone());
            drop((consumers, previous));
        }
        jax::DEFAULT.wrap(py, tensor, STREAMS)
    }

    /// A copy of the elements in row-major order.
    // Pillow calls this.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        pickle::copy_to_bytes(py, self.tensor.clone())
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (request, tensor) = (Request { stream, max_version, dl_device, copy }, self.create_export(py)?);
        let find_obstacle =
            || find_legacy_obstacle(&tensor).or_else(|| tensorflow::find_alignment_obstacle(py, &tensor));
        let obstacle = request.is_legacy().then(find_obstacle).flatten();
        let (capsule, implicit_copy) = answer_request(py, tensor, request, obstacle, STREAMS)?;
        if let Some(copy) = implicit_copy.filter(|_| find_module(intern!(py, "petsc4py")).is_some()) {
            self.lock_consumers().petsc_copies.push(copy);
        }
        Ok(capsule)
    }

    fn __dlpack_device__(&self) -> Device {
        self.tensor.device()
    }

    #[classattr]
    fn __dlpack_c_exchange_api__(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        create_table_capsule::<Self>(py).map(Bound::into_any)
    }

    /// Absent where NumPy has no name for the dtype or cannot reach the memory.
    #[getter]
    fn __array_interface__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
        let (py, object) = (this.py(), this.get());
        let tensor = object.create_export(py)?;
        let interface = create_interface(py, &tensor, "__array_interface__", tensor.device().is_host_accessible())?;
        tensor.wait_for_host()?;
        object.record_exposure(&tensor);
        let is_registered = object.lock_consumers().registration.is_some();
        if let Some(keeper) = get_keeper(py, &tensor).filter(|_| !is_registered) {
            // If two threads race, dropping the second registration only removes a shortcut.
            let registration = Registration::new(this.as_ptr().addr(), &keeper)?;
            let previous = object.lock_consumers().registration.replace(registration);
            drop(previous);
        }
        Ok(interface)
    }

    /// Absent where NumPy has no name for the dtype, or the memory is not on CUDA.
    #[cfg(feature = "cuda")]
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let tensor = self.get_handle();
        super::protocols::cuda_interface::create_cuda_interface(py, &tensor, STREAMS)
            .inspect(|_| self.record_exposure(&tensor))
    }

    // NumPy's last resort, which makes `asarray` work for bfloat16 and fail for device memory.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = self.to_numpy(py, copy)?;
        match dtype {
            Some(dtype) if array.getattr(intern!(py, "dtype"))?.ne(&dtype)? => match copy {
                Some(false) => Err(PyValueError::new_err("copy=False, but another dtype needs a copy")),
                _ => array.call_method1(intern!(py, "astype"), (dtype,)),
            },
            _ => Ok(array),
        }
    }
}

impl DlTensor {
    /// Answers `__dlpack__` for a class of your own, given that call's keyword arguments.
    ///
    /// ```
    /// use dlbridge::{Device, DlTensor};
    /// use pyo3::{prelude::*, types::PyDict};
    ///
    /// #[pyclass]
    /// struct Image(DlTensor);
    ///
    /// #[pymethods]
    /// impl Image {
    ///     #[pyo3(signature = (**options))]
    ///     fn __dlpack__(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
    ///         self.0.to_dlpack(py, options)
    ///     }
    ///
    ///     fn __dlpack_device__(&self) -> Device {
    ///         self.0.device()
    ///     }
    /// }
    /// ```
    pub fn to_dlpack(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        Ok(self.clone().into_pyobject(py)?.call_method(intern!(py, "__dlpack__"), (), options)?.unbind())
    }
}
