//! A CUDA kernel for torch and CuPy, and Candle on their memory.

#[pyo3::pymodule]
mod dlbridge_cuda {
    use std::sync::{Arc, OnceLock};

    use candle_core::{D, Tensor};
    use dlbridge::candle::Loan;
    use dlbridge::cuda::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
    use dlbridge::cuda::cudarc::nvrtc::compile_ptx;
    use dlbridge::python::Output;
    use dlbridge::{DlTensor, Error};
    use pyo3::prelude::*;

    const SOURCE: &str = r#"
        extern "C" __global__ void scale(const float *x, float *y, float factor, size_t len) {
            size_t step = (size_t)gridDim.x * blockDim.x;
            for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += step) y[i] = x[i] * factor;
        }
    "#;

    /// The kernel on the stream's device, compiled on first use.
    fn kernel(stream: &Arc<CudaStream>) -> Result<&'static CudaFunction, Error> {
        static KERNELS: [OnceLock<Result<CudaFunction, Error>>; 64] = [const { OnceLock::new() }; 64];
        let load = || {
            let ptx = compile_ptx(SOURCE).map_err(|why| Error::Backend(why.into()))?;
            Ok(stream.context().load_module(ptx)?.load_function("scale")?)
        };
        KERNELS[stream.context().ordinal()].get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// `x * factor`, on the caller's stream and in the caller's memory pool, so that a CUDA graph can capture it.
    #[pyfunction]
    fn scale(py: Python<'_>, x: DlTensor, factor: f32) -> PyResult<Output> {
        let (stream, mut y) = (x.cuda_stream()?, x.new_empty(py, x.shape(), x.dtype())?);
        let (x, len) = (x.into_contiguous()?, y.len());
        let config = LaunchConfig::for_num_elems(len.clamp(1, 1 << 30) as u32);
        let (source, mut result) = (x.cuda_view::<f32>(&stream)?, y.cuda_view_mut::<f32>(&stream)?);
        let mut launch = stream.launch_builder(kernel(&stream)?);
        // SAFETY: these are the kernel's parameters, and both tensors have `len` floats.
        unsafe { launch.arg(&source).arg(&mut result).arg(&factor).arg(&len).launch(config) }.map_err(Error::from)?;
        drop((source, result));
        Ok(Output::like(&x, y))
    }

    /// Candle's op, reading the caller's memory where it is.
    #[pyfunction]
    fn log_sum_exp(x: DlTensor) -> Result<Output, Error> {
        // SAFETY: Candle only reads the loan, and the caller's later work waits until it has.
        let result: Tensor = unsafe { Loan::new(x.clone()) }?.log_sum_exp(D::Minus1)?;
        Ok(Output::like(&x, DlTensor::try_from(result)?))
    }
}
