//! The crate's main types, and the one-step conversions between ndarray and Candle.
//!
//! It leaves out `Result`, `Error`, `Device` and `DType`, which would collide with Candle's.

#[cfg(all(feature = "ndarray", feature = "candle"))]
pub use crate::candle::arrays::{IntoArray, IntoCandle, ToArray, ToCandle};
pub use crate::element::Element;
pub use crate::managed::{LegacyManagedTensor, ManagedTensor};
#[cfg(feature = "ndarray")]
pub use crate::ndarray_adapter::{DlArray, DlArrayMut};
pub use crate::tensor::{DlTensor, DlView, DlViewMut};
