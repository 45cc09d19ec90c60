//! An op library for NumPy, torch and JAX. This file is all the glue, and `kernels.rs` the arithmetic.
#![forbid(unsafe_code)]

mod kernels;

#[pyo3::pymodule]
mod _ops {
    use dlbridge::ndarray::{Ix1, Ix2};
    use dlbridge::python::{ArrayLike, Out, Output};
    use dlbridge::{DlTensor, Error, dispatch};
    use pyo3::prelude::*;

    use crate::kernels;

    /// Divides each row of `x` by its root mean square, and multiplies it by `weight`.
    #[pyfunction]
    #[pyo3(signature = (x, weight, eps=1e-6, *, out=None))]
    fn rms_norm(x: DlTensor, weight: DlTensor, eps: f64, out: Option<Out>) -> Result<Output, Error> {
        weight.check_shape("weight", [x.shape().last().copied()])?;
        let (x, weight) = (x.into_contiguous()?, weight.into_contiguous()?);
        let y = dispatch!(x.dtype(), [f16, bf16, f32, f64], T => {
            DlTensor::from_shape_iter(x.shape(), kernels::rms_norm::<T>(x.as_slice()?, weight.as_slice()?, eps))?
        })?;
        Ok(Output::like(&x, y).or_out(out))
    }

    /// Whether to keep each `[x1, y1, x2, y2]` box: not if a better one that is kept overlaps it by more than `iou`.
    #[pyfunction]
    #[pyo3(signature = (boxes, scores, iou, *, out=None))]
    fn nms(boxes: ArrayLike<f64, Ix2>, scores: ArrayLike<f64, Ix1>, iou: f64, out: Option<Out>) -> PyResult<Output> {
        let [count, _] = boxes.tensor().check_shape("boxes", [None, Some(4)])?;
        scores.tensor().check_shape("scores", [Some(count)])?;
        Ok(Output::like(&boxes, kernels::nms(&boxes, &scores, iou)).or_out(out))
    }

    /// What an argument with no framework, such as a list, gets back. Exporting it lets it be pickled as itself.
    #[pymodule_export]
    use dlbridge::python::Tensor;
}
