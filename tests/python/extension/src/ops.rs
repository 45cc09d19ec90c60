//! Functions as an op library would write them.

#[pyo3::pymodule]
pub mod ops {
    use std::collections::HashMap;

    use dlbridge::python::{ArrayLike, Out, Output};
    use dlbridge::{Device, DlArray, DlArrayMut, DlTensor, Error, dispatch};
    use pyo3::prelude::*;
    use pyo3::types::PyDict;

    #[pyfunction]
    #[pyo3(signature = (x, *, out=None))]
    fn negative(x: DlArray<f32>, out: Option<Out>) -> Output {
        Output::like(&x, x.mapv(|value| -value)).or_out(out)
    }

    /// Shares `y`, as the kind of array that `x` is.
    #[pyfunction]
    #[pyo3(signature = (x, y, *, out=None))]
    fn like(x: DlTensor, y: DlTensor, out: Option<Out>) -> Output {
        Output::like(&x, y).or_out(out)
    }

    #[pyfunction]
    fn same(x: DlTensor) -> Output {
        Output::like(&x, x.clone())
    }

    #[pyfunction]
    fn copied(x: DlTensor) -> Result<Output, Error> {
        Ok(Output::like(&x, x.copy()?))
    }

    #[pyfunction]
    fn transposed(x: DlTensor) -> Result<Output, Error> {
        Ok(Output::like(&x, x.clone().permute(&Vec::from_iter((0..x.ndim()).rev()))?))
    }

    /// A slice of the first axis, as another dtype of the same size.
    #[pyfunction]
    fn sliced(x: DlTensor, start: usize, step: isize, dtype: &str) -> Result<Output, Error> {
        Ok(Output::like(&x, x.clone().slice_axis(0, start.., step)?.reinterpret(dtype.parse()?)?))
    }

    #[pyfunction]
    fn doubled(x: ArrayLike<f64>) -> Output {
        Output::like(&x, x.mapv(|value| 2. * value))
    }

    #[pyfunction]
    fn nested(x: DlTensor) -> (Output, Vec<Output>, HashMap<&'static str, Output>) {
        let one = || Output::like(&x, vec![1f32]);
        (one(), vec![one()], [("one", one())].into())
    }

    #[pyfunction]
    fn fill(mut out: Out, value: f32) -> Result<Out, Error> {
        out.view_mut()?.iter_mut().for_each(|element| *element = value);
        Ok(out)
    }

    #[pyfunction]
    fn bump(mut x: DlArrayMut<f32>) -> DlArrayMut<f32> {
        x.mapv_inplace(|value| value + 1.);
        x
    }

    /// Writes with the GIL released, through a view that it takes there.
    #[pyfunction]
    fn zero_detached(py: Python<'_>, mut x: DlTensor) -> Result<(), Error> {
        py.detach(|| x.as_slice_mut::<f32>().map(|values| values.fill(0.)))
    }

    #[pyfunction]
    fn sum_after(x: DlArray<f32>, callback: &Bound<'_, PyAny>) -> PyResult<f32> {
        callback.call0().map(|_| x.sum())
    }

    #[pyfunction]
    fn converted(x: &Bound<'_, PyAny>, dtype: &str) -> PyResult<DlTensor> {
        Ok(
            dispatch!(dtype.parse()?, [bool, u8, i32, i64, u64, f16, f32, f64], T => x.extract::<ArrayLike<T>>()?.into())?,
        )
    }

    #[pyfunction]
    fn first_row(x: DlTensor, width: usize) -> Result<DlTensor, Error> {
        x.check_shape("x", [None, Some(width)])?;
        x.slice_axis(0, ..1, 1)
    }

    #[pyfunction]
    fn with_shape(x: DlTensor, shape: Vec<usize>) -> Result<DlTensor, Error> {
        x.with_shape(&shape)
    }

    #[pyfunction]
    fn reinterpret(x: DlTensor, dtype: &str) -> Result<DlTensor, Error> {
        x.reinterpret(dtype.parse()?)
    }

    #[pyfunction]
    fn load(path: std::path::PathBuf) -> Result<std::collections::BTreeMap<String, DlTensor>, Error> {
        // SAFETY: no test changes a file that it has loaded.
        unsafe { dlbridge::safetensors::open(path) }
    }

    /// A class of a user's own.
    #[pyclass(frozen)]
    struct Image(DlTensor);

    #[pymethods]
    impl Image {
        #[new]
        fn new(x: DlTensor) -> Self {
            Self(x)
        }

        #[pyo3(signature = (**options))]
        fn __dlpack__(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
            self.0.to_dlpack(py, options)
        }

        fn __dlpack_device__(&self) -> Device {
            self.0.device()
        }

        fn buffer(&self) -> DlTensor {
            self.0.clone()
        }

        /// Writes through a guard, and returns that.
        fn fill(&self, value: f32) -> Result<DlArrayMut<f32>, Error> {
            DlArrayMut::try_from(self.0.clone()).map(|mut guard| (guard.fill(value), guard).1)
        }

        fn values(&self) -> Result<Vec<f32>, Error> {
            self.0.to_vec()
        }
    }
}
