//! Results as the caller's own kind of array.

use std::ops::{Deref, DerefMut};

use pyo3::prelude::*;
use triomphe::Arc;

use super::frameworks::convert::convert_tensor;
use super::frameworks::description::get_framework;
use super::frameworks::{numpy, torch};
use super::runtime::attach::{NO_FRAMEWORK, begin_call};
use super::runtime::hints::hint;
use crate::dtype::DType;
use crate::error::Error;
use crate::tensor::context::Context;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

/// A return type: a tensor that becomes the same kind of array as an argument was.
///
/// It also works inside tuples, `Vec`s and maps.
///
/// ```
/// use dlbridge::{DlTensor, Error, python::Output};
///
/// #[pyo3::pyfunction]
/// fn to_half(x: DlTensor) -> Result<Output, Error> {
///     Ok(Output::like(&x, x.cast::<half::f16>()?))
/// }
/// ```
pub struct Output {
    result: Arc<Context>,
    framework: Option<&'static SourceFramework>,
    out: Option<Box<Out>>,
}

impl Output {
    /// `result`, as an array of the framework that `argument` came from: NumPy, torch, JAX, CuPy,
    /// TensorFlow, MLX, Paddle, ONNX Runtime, or any other with the array API's `from_dlpack`.
    /// Otherwise it is a [`Tensor`](crate::python::Tensor).
    ///
    /// It shares the memory unless the framework cannot, as [`DlTensor::to_torch`] does.
    #[inline(always)]
    pub fn like(argument: &impl AsRef<DlTensor>, result: impl Into<DlTensor>) -> Self {
        Self { result: result.into().into_context(), framework: argument.as_ref().framework, out: None }
    }

    /// If the caller passed `out`, the result is copied into that and it is returned instead.
    ///
    /// The copy is made after the function has returned, so `out` may be one of its inputs.
    ///
    /// ```
    /// use dlbridge::{DlArray, python::{Out, Output}};
    ///
    /// #[pyo3::pyfunction]
    /// #[pyo3(signature = (x, *, out=None))]
    /// fn square(x: DlArray<f32>, out: Option<Out>) -> Output {
    ///     Output::like(&x, x.pow2()).or_out(out)
    /// }
    /// ```
    #[inline]
    pub fn or_out(self, out: Option<Out>) -> Self {
        Self { out: out.map(Box::new), ..self }
    }
}

impl<'py> IntoPyObject<'py> for Output {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;
    hint!(result "typing" "Any");

    #[inline]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        convert_result(py, self.result, self.framework, self.out)
    }
}

/// NumPy and torch skip the virtual calls.
fn convert_result<'py>(
    py: Python<'py>,
    result: Arc<Context>,
    source: Option<&'static SourceFramework>,
    out: Option<Box<Out>>,
) -> PyResult<Bound<'py, PyAny>> {
    begin_call(py);
    match (source, out) {
        (Some(numpy), None) if std::ptr::eq(numpy, &numpy::SOURCE) => {
            numpy::try_wrap_buffer(py, result).unwrap_or_else(|result| convert_any_result(py, result, source, None))
        }
        (Some(torch), None) if std::ptr::eq(torch, &torch::SOURCE) => {
            DlTensor::from_context(result).with_framework(source).to_torch(py, None)
        }
        (_, out) => convert_any_result(py, result, source, out),
    }
}

#[inline(never)]
fn convert_any_result<'py>(
    py: Python<'py>,
    result: Arc<Context>,
    source: Option<&'static SourceFramework>,
    out: Option<Box<Out>>,
) -> PyResult<Bound<'py, PyAny>> {
    let result = DlTensor::from_context(result).with_framework(Some(&NO_FRAMEWORK));
    match (out, source.and_then(get_framework)) {
        (Some(out), _) => out.fill(py, result),
        (None, Some(framework)) => convert_tensor(py, framework, framework.adapt_result(py, result)?, None),
        (None, None) => result.into_pyobject(py).map(Bound::into_any),
    }
}

impl std::fmt::Debug for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Output").field(&DlTensor::from_context(self.result.clone())).finish()
    }
}

/// An `out` argument: a [`DlTensor`] to write to, which is returned as the caller's own object.
///
/// Nothing is borrowed until it is viewed, so the caller may pass one of the inputs. Write to it
/// directly and return it, or let [`Output::or_out`] fill it.
#[derive(Debug)]
pub struct Out {
    tensor: DlTensor,
    object: Py<PyAny>,
}

impl Out {
    fn fill<'py>(mut self, py: Python<'py>, result: DlTensor) -> PyResult<Bound<'py, PyAny>> {
        match self.tensor.copy_from(&result) {
            // The result is another view of the memory that it is to be written to.
            Err(Error::Borrowed) => self.tensor.copy_from(&result.copy()?),
            copied => copied,
        }?;
        Ok(self.object.into_bound(py))
    }
}

impl FromPyObject<'_, '_> for Out {
    type Error = PyErr;
    hint!(argument "TensorLike");

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self { tensor: DlTensor::extract(object)?, object: object.to_owned().unbind() })
    }
}

impl<'py> IntoPyObject<'py> for Out {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = std::convert::Infallible;
    hint!(result "typing" "Any");

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Self::Error> {
        Ok(self.object.into_bound(py))
    }
}

impl Deref for Out {
    type Target = DlTensor;

    fn deref(&self) -> &DlTensor {
        &self.tensor
    }
}

impl DerefMut for Out {
    fn deref_mut(&mut self) -> &mut DlTensor {
        &mut self.tensor
    }
}

impl AsRef<DlTensor> for Out {
    fn as_ref(&self) -> &DlTensor {
        self
    }
}

impl DlTensor {
    /// A new row-major tensor on this argument's device, for a kernel to fill.
    ///
    /// On CUDA its contents are arbitrary, its owner stream is this tensor's stream, and it comes from the
    /// caller's own allocator if that is torch's or CuPy's. So it lives in their pools, and in their
    /// graphs. On the host it is [`zeros`](Self::zeros).
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new_empty(&self, py: Python<'_>, shape: &[usize], dtype: DType) -> PyResult<Self> {
        #[cfg(feature = "cuda")]
        if self.device().has_cuda_streams() {
            use super::frameworks::cupy;
            use crate::cuda::parts::{StreamOrder, allocate_like};

            let stream = StreamOrder::of(self)?.home()?;
            let like = crate::tensor::allocate::create_prototype(shape, dtype, stream.gpu.device())?;
            let pooled = match self.framework {
                Some(source) if std::ptr::eq(source, &torch::SOURCE) => torch::allocate_like(py, &like)?,
                Some(source) if std::ptr::eq(source, &cupy::SOURCE) => {
                    Some(cupy::allocate_bytes(py, stream.gpu, like.copy_size()?)?.bytes_as(dtype, shape)?)
                }
                _ => None,
            };
            // SAFETY: the contents are said to be arbitrary.
            let allocate = || unsafe { allocate_like(&like, &stream.on_any_thread(), |_, _| Ok(())) };
            return Ok(pooled.map_or_else(allocate, Ok)?.with_framework(self.framework));
        }
        self.layout().check_on_host()?;
        Ok(Self::zeros(shape, dtype)?.with_framework(self.framework))
    }
}
