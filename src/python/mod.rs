//! PyO3: any framework's tensor as an argument, and results as any framework's tensors.
//!
//! [`DlTensor`](crate::DlTensor), `DlArray` and `DlArrayMut` are argument and return types. A
//! returned one becomes a [`Tensor`]. Return an [`Output`] to give the caller its own kind of array.

// Each group imports only from itself and from those above it. `tests/structure.rs` checks that.
mod runtime;

mod protocols;

mod frameworks;

mod arguments;
#[cfg(feature = "ndarray")]
mod array_like;
mod class;
mod output;
mod pickle;

pub use self::arguments::{InPlace, NamedTensors};
#[cfg(feature = "ndarray")]
pub use self::array_like::ArrayLike;
pub use self::class::Tensor;
pub use self::output::{Out, Output};
