//! The CUDA half of the test extension.

use std::sync::{Arc, LazyLock};

use dlbridge::cuda::cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use dlbridge::python::Output;
use dlbridge::{DlTensor, Error};
use pyo3::prelude::*;

struct Side {
    stream: Arc<CudaStream>,
    spin: CudaFunction,
    increment: CudaFunction,
}

/// A non-blocking stream of the extension's own.
static SIDE: LazyLock<Side> = LazyLock::new(|| {
    let context = CudaContext::new(0).unwrap();
    let module = context.load_module(include_str!("../../../cuda/kernels.ptx").into()).unwrap();
    let [spin, increment] = ["spin", "increment"].map(|name| module.load_function(name).unwrap());
    Side { stream: context.new_stream().unwrap(), spin, increment }
});

fn threads(count: usize) -> LaunchConfig {
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (count as u32, 1, 1), shared_mem_bytes: 0 }
}

#[pymodule]
pub mod cuda {
    use super::*;

    /// A fresh slice that holds `values` plus one, once a slow kernel is done.
    #[pyfunction]
    fn pending(values: Vec<f32>) -> Result<DlTensor, Error> {
        let mut slice = SIDE.stream.clone_htod(&values)?;
        SIDE.stream.synchronize()?;
        // SAFETY: the kernels take nothing, and one float for each thread.
        unsafe {
            SIDE.stream.launch_builder(&SIDE.spin).launch(threads(1))?;
            SIDE.stream.launch_builder(&SIDE.increment).arg(&mut slice).launch(threads(values.len()))?;
        }
        slice.try_into()
    }

    /// Adds one in place, behind a slow kernel.
    #[pyfunction]
    fn increment_slowly(mut x: dlbridge::python::InPlace) -> Result<(), Error> {
        let mut view = x.0.cuda_view_mut::<f32>(&SIDE.stream)?;
        let config = threads(view.len());
        // SAFETY: the kernels take nothing, and one float for each thread.
        unsafe {
            SIDE.stream.launch_builder(&SIDE.spin).launch(threads(1))?;
            SIDE.stream.launch_builder(&SIDE.increment).arg(&mut view).launch(config)?;
        }
        Ok(())
    }

    /// A new tensor of the caller's kind, holding `x` plus one, made on the caller's stream.
    #[pyfunction]
    fn plus_one(py: Python<'_>, x: DlTensor) -> PyResult<Output> {
        let (stream, mut y) = (x.cuda_stream()?, x.new_empty(py, x.shape(), x.dtype())?);
        let (source, mut result) = (x.cuda_view::<f32>(&stream)?, y.cuda_view_mut::<f32>(&stream)?);
        stream.memcpy_dtod(&source, &mut result).map_err(Error::from)?;
        // SAFETY: the kernel takes one float for each thread.
        unsafe { stream.launch_builder(&SIDE.increment).arg(&mut result).launch(threads(x.len())) }
            .map_err(Error::from)?;
        drop(result);
        Ok(Output::like(&x, y))
    }

    /// Takes a view for work on the tensor's own stream, and queues none.
    #[pyfunction]
    fn view_at_home(x: DlTensor) -> Result<(), Error> {
        x.cuda_view::<f32>(&x.cuda_stream()?).map(drop)
    }

    /// The elements, read on the extension's stream.
    #[pyfunction]
    fn read(x: DlTensor) -> Result<Vec<f32>, Error> {
        Ok(SIDE.stream.clone_dtoh(&x.cuda_view::<f32>(&SIDE.stream)?)?)
    }

    /// Takes a view for work on the extension's stream, and queues none.
    #[pyfunction]
    fn view(x: DlTensor) -> Result<(), Error> {
        x.cuda_view::<f32>(&SIDE.stream).map(drop)
    }

    /// Twice `x`, by one of Candle's kernels on a loan.
    #[pyfunction]
    fn double_lent(x: DlTensor) -> Result<DlTensor, Error> {
        // SAFETY: nothing writes to the tensor meanwhile.
        unsafe { dlbridge::candle::Loan::new(x) }?.affine(2., 0.)?.try_into()
    }

    /// A Candle tensor, exported afresh by each call.
    #[pyclass(frozen)]
    struct InCandle(candle_core::Tensor);

    #[pymethods]
    impl InCandle {
        #[new]
        fn new(x: DlTensor) -> Result<Self, Error> {
            x.try_into().map(Self)
        }

        fn export(&self) -> Result<DlTensor, Error> {
            (&self.0).try_into()
        }
    }

    #[pyfunction]
    fn to_host(x: DlTensor) -> Result<DlTensor, Error> {
        x.to_host()
    }

    #[pyfunction]
    fn to_cuda(x: DlTensor) -> Result<DlTensor, Error> {
        x.to_cuda(&SIDE.stream)
    }

    #[pyfunction]
    fn flush() -> Result<(), Error> {
        dlbridge::cuda::flush()
    }
}
