//! dlbridge and its peers in one extension, each used the fastest way that its own docs allow.

#[pyo3::pymodule]
mod contest {
    use std::collections::HashMap;
    use std::hint::black_box;
    use std::path::PathBuf;

    use candle_core::{Device::Cpu, Tensor};
    use dlbridge::python::{ArrayLike, Out, Output};
    use dlbridge::{DType, DlArray, DlArrayMut, DlTensor, Error, dispatch};
    use dlpark::TryFromDlpack;
    use dlpark::allocation::dynamic::Initialized;
    use dlpark::python::ImportedDlpack;
    use ndarray::{Array2, ArrayViewD, Ix2};
    use numpy::{AllowTypeChange, IntoPyArray, PyArray2, PyArrayLike2, PyReadonlyArray2, PyReadwriteArray2};
    use pyo3::prelude::*;

    fn small() -> Array2<f32> {
        Array2::from_elem(black_box((4, 4)), 1.)
    }

    #[pyfunction]
    fn negative(x: DlArray<f32, Ix2>) -> Output {
        Output::like(&x, x.mapv(|value| -value))
    }

    #[pyfunction]
    fn negative_rust_numpy<'py>(x: PyReadonlyArray2<'py, f32>) -> Bound<'py, PyArray2<f32>> {
        x.as_array().mapv(|value| -value).into_pyarray(x.py())
    }

    /// The same op for any float dtype, with an aligned result.
    #[pyfunction]
    fn negative_any(x: DlTensor) -> Result<Output, Error> {
        let y = dispatch!(x.dtype(), [f16, bf16, f32, f64], T => {
            DlTensor::from_shape_iter(x.shape(), x.as_slice::<T>()?.iter().map(|&value| -value))?
        })?;
        Ok(Output::like(&x, y))
    }

    #[pyfunction]
    fn view_like(x: ArrayLike<f32, Ix2>) {
        black_box(x.view());
    }

    #[pyfunction]
    fn view_like_rust_numpy(x: PyArrayLike2<'_, f32, AllowTypeChange>) {
        black_box(x.as_array());
    }

    #[pyfunction]
    fn zeros(py: Python<'_>, len: usize) -> PyResult<Bound<'_, PyAny>> {
        DlTensor::zeros(&[len], DType::F32)?.to_numpy(py, None)
    }

    #[pyfunction]
    fn ones(py: Python<'_>, len: usize) -> PyResult<Bound<'_, PyAny>> {
        DlTensor::from_shape_iter(&[len], std::iter::repeat_n(1f32, len))?.to_numpy(py, None)
    }

    #[pyfunction]
    fn copy_to(mut out: Out, x: DlTensor) -> Result<(), Error> {
        out.copy_from(&x)
    }

    #[pyfunction]
    fn load_into_torch(py: Python<'_>, path: PathBuf) -> PyResult<HashMap<String, Bound<'_, PyAny>>> {
        // SAFETY: nothing changes the file.
        let tensors = unsafe { dlbridge::safetensors::open(path) }?;
        tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.to_torch(py, None)?))).collect()
    }

    #[pyfunction]
    fn load_into_candle(path: PathBuf) -> Result<usize, Error> {
        // SAFETY: nothing changes the file, or uses the tensors.
        Ok(unsafe { dlbridge::candle::lend_all_or_copy(dlbridge::safetensors::open(path)?, &Cpu) }?.len())
    }

    #[pyfunction]
    fn load_by_candle(path: PathBuf) -> Result<usize, Error> {
        Ok(candle_core::safetensors::load(path, &Cpu)?.len())
    }

    #[pymodule_export]
    use dlbridge::python::Tensor as Object;

    #[pyfunction]
    fn view(x: DlArray<f32, Ix2>) {
        black_box(x.view());
    }

    #[pyfunction]
    fn view_bf16(x: DlArray<half::bf16, Ix2>) {
        black_box(x.view());
    }

    #[pyfunction]
    fn view_mut(mut x: DlArrayMut<f32, Ix2>) {
        black_box(x.view_mut());
    }

    #[pyfunction]
    fn view_rust_numpy(x: PyReadonlyArray2<'_, f32>) {
        black_box(x.as_array());
    }

    #[pyfunction]
    fn view_mut_rust_numpy(mut x: PyReadwriteArray2<'_, f32>) {
        black_box(x.as_array_mut());
    }

    #[pyfunction]
    fn view_dlpark(x: &Bound<'_, PyAny>) -> PyResult<()> {
        // SAFETY: nothing writes to the data.
        unsafe {
            match dlpark::python::from_dlpack(x.as_borrowed(), None, None)? {
                ImportedDlpack::Legacy(tensor) => {
                    _ = black_box(ArrayViewD::<f32>::try_from_dlpack(&tensor, ()).unwrap())
                }
                ImportedDlpack::Versioned(tensor) => {
                    _ = black_box(ArrayViewD::<f32>::try_from_dlpack(&tensor, ()).unwrap())
                }
            }
        }
        Ok(())
    }

    #[pyfunction]
    fn new_object() -> DlTensor {
        small().into()
    }

    #[pyfunction]
    fn new_numpy(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        DlTensor::from(small()).to_numpy(py, None)
    }

    #[pyfunction]
    fn new_torch(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        DlTensor::from(small()).to_torch(py, None)
    }

    #[pyfunction]
    fn new_rust_numpy(py: Python<'_>) -> Bound<'_, PyArray2<f32>> {
        small().into_pyarray(py)
    }

    #[pyfunction]
    fn new_dlpark() -> dlpark::versioned::Dlpack {
        // SAFETY: the descriptor is as dlpark made it.
        unsafe { Initialized::try_from(Box::new(small())).unwrap().finish() }
    }

    #[pyfunction]
    fn into_candle(x: DlTensor) -> Result<(), Error> {
        Tensor::try_from(x).map(|tensor| _ = black_box(tensor))
    }

    #[pyfunction]
    fn copy(x: DlTensor) -> Result<DlTensor, Error> {
        x.copy()
    }

    macro_rules! casts {
        ($x:ident, $to:ident: $($name:literal $type:ty),*) => {
            match $to {
                $($name => $x.cast::<$type>(),)*
                _ => panic!("no cast to {}", $to),
            }
        };
    }

    #[pyfunction]
    fn cast(x: DlTensor, to: &str) -> Result<DlTensor, Error> {
        casts!(x, to: "float32" f32, "bfloat16" half::bf16, "float16" half::f16, "int32" i32, "uint8" u8)
    }
}
