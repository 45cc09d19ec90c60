//! Casts that fail where they would change a value, other than by rounding a float.

use num_complex::Complex;

use crate::dtype::{DType, DTypeKind};
use crate::element::Element;
use crate::error::{Error, OutOfRangeError, Result};
use crate::tensor::handle::DlTensor;

/// Values are compared in blocks of at most this many, so that widening them takes little memory.
const MAX_BLOCK_LEN: usize = 1 << 15;

pub(super) fn is_integer(dtype: DType) -> bool {
    matches!(dtype.kind(), DTypeKind::Int | DTypeKind::UInt)
}

/// A tensor with the same values that can be viewed as `T`. It is `tensor` itself if that can be.
#[inline]
pub(super) fn convert_exactly<T: Element>(tensor: DlTensor) -> Result<DlTensor> {
    let is_viewable = tensor.layout().check_host_view::<T>().is_ok();
    if is_viewable && (T::DTYPE != DType::BOOL || tensor.with_view::<T, _>(|_| ()).is_ok()) {
        return Ok(tensor);
    }
    cast_exactly(&tensor, T::DTYPE)
}

#[cold]
fn cast_exactly(tensor: &DlTensor, expected: DType) -> Result<DlTensor> {
    let actual = tensor.dtype();
    if actual == expected {
        return tensor.copy();
    }
    if actual.kind() == DTypeKind::Complex && expected.kind() != DTypeKind::Complex {
        return Err(Error::DType { expected, actual });
    }
    // A cast truncates fractions, makes any number a `bool`, and lets floats overflow.
    let result = tensor.cast_to(expected)?;
    let lost_value = match expected.kind() {
        DTypeKind::Complex => find_lost_value::<Complex<f64>>(tensor, &result, |a, b| a.is_finite() && !b.is_finite())?,
        DTypeKind::Float if !has_infinity(&result)? => None,
        DTypeKind::Float => find_lost_value::<f64>(tensor, &result, |a, b| a.is_finite() && !b.is_finite())?,
        _ if is_integer(expected) && actual.kind() != DTypeKind::Float => None,
        _ => find_lost_value::<f64>(tensor, &result, |a, b| a != b)?,
    };
    lost_value.map_or(Ok(result), |value| Err(OutOfRangeError { value, dtype: expected }.into()))
}

fn has_infinity(floats: &DlTensor) -> Result<bool> {
    crate::dispatch!(floats.dtype(), [f16, bf16, f32, f64], T => {
        floats.with_view::<T, _>(|view| view.as_slice().map(|values| values.iter().fold(false, |found, value| found | value.is_infinite())))??
    })
}

/// The first value that `is_lost` between `before` and `after`, with both widened to `W`.
fn find_lost_value<W: Element + ToString>(
    before: &DlTensor,
    after: &DlTensor,
    is_lost: impl Fn(W, W) -> bool + Copy,
) -> Result<Option<String>> {
    let Some(axis) = before.shape().iter().position(|&extent| extent > 1).filter(|_| before.len() > MAX_BLOCK_LEN)
    else {
        let (before, after) = (before.cast::<W>()?, after.cast::<W>()?);
        let mut pairs = before.as_slice::<W>()?.iter().zip(after.as_slice::<W>()?);
        return Ok(pairs.find(|&(&before, &after)| is_lost(before, after)).map(|(lost, _)| lost.to_string()));
    };
    let extent = before.shape()[axis];
    for range in [0..extent / 2, extent / 2..extent] {
        let slice = |tensor: &DlTensor| tensor.clone().slice_axis(axis, range.clone(), 1);
        if let Some(value) = find_lost_value(&slice(before)?, &slice(after)?, is_lost)? {
            return Ok(Some(value));
        }
    }
    Ok(None)
}
