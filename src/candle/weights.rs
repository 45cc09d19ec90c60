//! A whole model's tensors, lent in one call.

use std::collections::HashMap;

use candle_core::{Device, Tensor};

use super::loan::{Loan, sweep};
use crate::error::{Error, Result};
use crate::tensor::handle::DlTensor;

/// Lends named tensors to Candle, as the map that `VarBuilder::from_tensors` takes. Never copies.
///
/// Tied weights stay one piece of memory. Each source is released after the last tensor that uses
/// it, as for a [`Loan`].
///
/// With the `python` feature, a `state_dict()` extracts as `python::NamedTensors`, which fits here.
///
/// # Errors
///
/// [`Error::Named`], with the error of [`Loan::new_on`] for every entry that fails.
///
/// # Examples
///
/// ```
/// use dlbridge::{DlTensor, candle};
///
/// let embedding = DlTensor::from(vec![0f32; 8]);
/// let named = [("embed.weight", embedding.clone()), ("head.weight", embedding)];
/// // SAFETY: nothing writes to the weights.
/// let weights = unsafe { candle::lend_all(named, &candle_core::Device::Cpu) }?;
/// assert_eq!(weights["head.weight"].dims(), [8]);
/// # Ok::<(), dlbridge::Error>(())
/// ```
///
/// # Safety
///
/// The three conditions of [`Loan::new`] hold for each tensor.
pub unsafe fn lend_all<K: Into<String>>(
    tensors: impl IntoIterator<Item = (K, DlTensor)>,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    // SAFETY: the caller guarantees the conditions of `Loan::new` for each tensor.
    convert_all(tensors, |tensor| unsafe { Loan::new_on(tensor, device) }.map(|loan| loan.clone()))
}

/// As [`lend_all`], but a tensor that Candle can only take by a copy is copied: one that is
/// misaligned, as many in real checkpoint files are, or that has a negative stride.
///
/// # Errors
///
/// [`Error::Named`], with the error of every entry that can be neither lent nor copied.
///
/// # Safety
///
/// The three conditions of [`Loan::new`] hold for each tensor.
pub unsafe fn lend_all_or_copy<K: Into<String>>(
    tensors: impl IntoIterator<Item = (K, DlTensor)>,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    // SAFETY: the caller guarantees the conditions of `Loan::new` for each tensor.
    convert_all(tensors, |tensor| match unsafe { Loan::new_on(tensor.clone(), device) } {
        Err(Error::NeedsCopy(_)) => tensor.into_candle(device),
        loan => loan.map(|loan| loan.clone()),
    })
}

fn convert_all<K: Into<String>>(
    tensors: impl IntoIterator<Item = (K, DlTensor)>,
    convert: impl Fn(DlTensor) -> Result<Tensor>,
) -> Result<HashMap<String, Tensor>> {
    let (mut converted, mut errors) = (HashMap::new(), Vec::new());
    for (name, tensor) in tensors {
        match convert(tensor) {
            Ok(tensor) => drop(converted.insert(name.into(), tensor)),
            Err(error) => errors.push((name.into(), error)),
        }
    }
    if errors.is_empty() {
        return Ok(converted);
    }
    // This releases the sources of the other tensors now, and not in the background.
    drop(converted);
    sweep();
    errors.sort_by(|a, b| a.0.cmp(&b.0));
    Err(Error::Named(errors.into()))
}
