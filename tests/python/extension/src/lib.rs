//! The extension that the Python tests drive: thin calls into dlbridge, and nothing else.
#![cfg(feature = "candle")]

#[cfg(feature = "cuda")]
mod gpu;
mod ops;
mod programs;

use std::sync::atomic::{AtomicIsize, Ordering};

use candle_core::Device::Cpu;
use dlbridge::{DlArray, DlArrayMut, DlTensor, Error};
use ndarray::{Array1, Ix2};
use pyo3::prelude::*;

static LIVE: AtomicIsize = AtomicIsize::new(0);

/// Rust data that counts itself in `LIVE`.
struct Counted(Array1<f32>);

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Ordering::SeqCst);
    }
}

#[pymodule]
mod probe {
    use super::*;
    #[cfg(feature = "cuda")]
    #[pymodule_export]
    use crate::gpu::cuda;
    #[pymodule_export]
    use crate::{ops::ops, programs::programs};
    #[pymodule_export]
    use dlbridge::python::Tensor;

    /// What a handle says of itself.
    #[pyclass(get_all, frozen)]
    struct Facts {
        address: usize,
        shape: Vec<usize>,
        strides: Vec<isize>,
        dtype: String,
        device: String,
        writable: bool,
    }

    #[pyfunction]
    fn facts(x: DlTensor) -> Facts {
        let (address, shape, strides) = (x.data_ptr().addr(), x.shape().into(), x.strides().into());
        Facts {
            address,
            shape,
            strides,
            dtype: x.dtype().to_string(),
            device: x.device().to_string(),
            writable: x.is_writable(),
        }
    }

    #[pyfunction]
    fn identity(x: DlTensor) -> DlTensor {
        x
    }

    #[pyfunction]
    fn copy(x: DlTensor) -> Result<DlTensor, Error> {
        x.copy()
    }

    /// The real elements of any dtype, in row-major order.
    #[pyfunction]
    fn values(x: DlTensor) -> Result<Vec<f64>, Error> {
        x.cast::<f64>()?.to_vec()
    }

    #[pyfunction]
    fn to_u8(x: DlTensor) -> Result<DlTensor, Error> {
        x.cast::<u8>()
    }

    #[pyfunction]
    fn view(x: DlArray<f32>) -> Vec<f32> {
        x.iter().copied().collect()
    }

    #[pyfunction]
    fn view_bool(x: DlArray<bool>) -> Vec<bool> {
        x.iter().copied().collect()
    }

    #[pyfunction]
    fn matrix(x: DlArray<half::bf16, Ix2>) -> DlArray<half::bf16, Ix2> {
        x
    }

    /// Writes 0, 1, 2... by index.
    #[pyfunction]
    fn number(mut x: DlArrayMut<f32>) {
        x.iter_mut().zip(0u16..).for_each(|(element, index)| *element = index.into());
    }

    #[pyfunction]
    fn assign(mut out: DlArrayMut<f32>, x: DlArray<f32>) {
        out.assign(&x);
    }

    /// 0, 1, 2... in Rust's memory.
    #[pyfunction]
    #[pyo3(signature = (len, writable=true))]
    fn arange(len: usize, writable: bool) -> DlTensor {
        LIVE.fetch_add(1, Ordering::SeqCst);
        let owner = Counted((0..len).map(|index| index as f32).collect());
        if writable {
            DlTensor::from_owner_mut(owner, |owner| owner.0.view_mut().into())
        } else {
            DlTensor::from_owner(owner, |owner| owner.0.view().into())
        }
    }

    #[pyfunction]
    fn live() -> isize {
        LIVE.load(Ordering::SeqCst)
    }

    #[pyfunction]
    fn to_framework<'py>(py: Python<'py>, x: DlTensor, name: &str) -> PyResult<Bound<'py, PyAny>> {
        match name {
            "numpy" => x.to_numpy(py, None),
            "torch" => x.to_torch(py, None),
            _ => x.to_jax(py, None),
        }
    }

    #[pyfunction]
    fn through_candle(x: DlTensor) -> Result<DlTensor, Error> {
        candle_core::Tensor::try_from(x)?.try_into()
    }

    #[pyfunction]
    fn candle_f8(value: f32) -> Result<DlTensor, Error> {
        candle_core::Tensor::new(&[value], &Cpu)?.to_dtype(candle_core::DType::F8E4M3)?.try_into()
    }

    /// Lends a mapping to Candle, and returns each tensor from there.
    #[pyfunction]
    fn lend_all(tensors: dlbridge::python::NamedTensors) -> Result<std::collections::HashMap<String, DlTensor>, Error> {
        // SAFETY: the tests write to none of them.
        let lent = unsafe { dlbridge::candle::lend_all(tensors, &Cpu) }?;
        lent.into_iter().map(|(name, tensor)| Ok((name, tensor.try_into()?))).collect()
    }

    /// Drops the import on another thread, which this one joins without letting go of the GIL.
    #[pyfunction]
    fn drop_on_thread(x: DlTensor) {
        std::thread::spawn(move || drop(x)).join().unwrap();
    }

    /// Drops the import on another thread, after a delay.
    #[pyfunction]
    fn drop_later(x: DlTensor, microseconds: u64) {
        std::thread::spawn(move || (std::thread::sleep(std::time::Duration::from_micros(microseconds)), drop(x)));
    }

    /// A view that Rust keeps.
    #[pyclass(frozen)]
    struct Held(DlArray<f32>);

    #[pymethods]
    impl Held {
        #[new]
        fn new(x: DlArray<f32>) -> Self {
            Self(x)
        }

        fn read(&self) -> (Vec<usize>, Vec<f32>) {
            (self.0.shape().into(), self.0.iter().copied().collect())
        }
    }
}
