//! Pieces of training loops and data loaders.

#[pyo3::pymodule]
pub mod programs {
    use candle_core::{CpuStorage, Device::Cpu, InplaceOp1, Tensor, Var};
    use dlbridge::{DlArray, DlTensor, Error};
    use pyo3::prelude::*;

    /// A Candle `Var`, or a plain tensor that is written in place, as a key-value cache is.
    #[pyclass(frozen)]
    struct Weights(Tensor);

    #[pymethods]
    impl Weights {
        #[new]
        fn new(len: usize, is_variable: bool) -> Result<Self, Error> {
            let zeros = Tensor::zeros(len, candle_core::DType::F32, &Cpu)?;
            Ok(Self(if is_variable { Var::from_tensor(&zeros)?.into_inner() } else { zeros }))
        }

        fn export(&self) -> Result<DlTensor, Error> {
            (&self.0).try_into()
        }

        /// Sets the weights to `x` plus one, while `x` is still viewed.
        fn step(&self, x: DlArray<f32>) -> Result<(), Error> {
            let next = Tensor::from_iter(x.iter().map(|value| value + 1.), &Cpu)?;
            if self.0.is_variable() {
                Var::from_tensor(&self.0)?.set(&next)?
            } else {
                self.0.slice_set(&next, 0, 0)?
            }
            Ok(())
        }

        fn swap_buffer(&self) -> Result<(), Error> {
            struct Swap(usize);
            impl InplaceOp1 for Swap {
                fn name(&self) -> &'static str {
                    "swap"
                }

                fn cpu_fwd(&self, storage: &mut CpuStorage, _: &candle_core::Layout) -> candle_core::Result<()> {
                    *storage = CpuStorage::F32(vec![0.; self.0]);
                    Ok(())
                }
            }
            Ok(self.0.inplace_op1(&Swap(self.0.elem_count()))?)
        }
    }

    /// Runs Python code, which may let go of the GIL, while `x` is viewed.
    #[pyfunction]
    fn while_viewing(py: Python<'_>, x: DlArray<f32>, call: Bound<'_, PyAny>) -> PyResult<f32> {
        call.call0()?;
        Ok(py.detach(|| x.sum()))
    }

    /// As `while_viewing`, for a slice, which has no guard.
    #[pyfunction]
    fn while_slicing(x: DlTensor, call: Bound<'_, PyAny>) -> PyResult<f32> {
        let values = x.as_slice::<f32>()?;
        call.call0()?;
        Ok(values.iter().sum())
    }

    /// Pulls batches without letting go of the GIL, and drops each on a worker. Calls `measure` after each.
    #[pyfunction]
    fn drain(batches: Bound<'_, PyAny>, measure: Bound<'_, PyAny>) -> PyResult<()> {
        for batch in batches.try_iter()? {
            let batch: DlTensor = batch?.extract()?;
            std::thread::spawn(move || drop(batch)).join().unwrap();
            measure.call0()?;
        }
        Ok(())
    }

    /// Candle's tensors over a mapping's memory.
    #[pyclass(frozen)]
    struct Model(std::collections::HashMap<String, Tensor>);

    #[pymethods]
    impl Model {
        #[new]
        fn new(weights: dlbridge::python::NamedTensors) -> Result<Self, Error> {
            // SAFETY: the tests write to none of them.
            unsafe { dlbridge::candle::lend_all_or_copy(weights, &Cpu) }.map(Self)
        }

        fn sum(&self, name: &str) -> Result<f32, Error> {
            Ok(self.0[name].to_dtype(candle_core::DType::F32)?.sum_all()?.to_scalar()?)
        }
    }
}
