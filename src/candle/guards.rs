//! Guards on Candle's tensors.

use candle_core::{Tensor, Var};
use ndarray::Dimension;

use crate::element::Element;
use crate::error::{Error, Result};
use crate::ndarray_adapter::{DlArray, DlArrayMut};
use crate::tensor::handle::DlTensor;

macro_rules! impl_guard_conversions {
    ($($(#[$doc:meta])* $source:ty => $guard:ident;)*) => {$(
        $(#[$doc])*
        impl<T: Element, D: Dimension> TryFrom<$source> for $guard<T, D> {
            type Error = Error;

            fn try_from(source: $source) -> Result<Self> {
                DlTensor::try_from(source)?.try_into()
            }
        }
    )*};
}

impl_guard_conversions! {
    /// Shares the storage, and blocks in-place writes to it until dropped. A `Var` is copied instead.
    &Tensor => DlArray;
    /// As for a `&Tensor`, with no lock if nothing else holds the storage.
    Tensor => DlArray;
    /// Takes a snapshot.
    &Var => DlArray;
    /// Shares the storage, which nothing else may hold.
    Tensor => DlArrayMut;
}
