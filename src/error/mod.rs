//! The crate's [`Error`], and the causes that its variants hold.

mod causes;
mod layout;
mod root;

pub use self::causes::{
    BackendError, CheckpointError, CudaError, DTypeError, ImageError, OutOfRangeError, ZeroCopyError,
};
pub use self::layout::LayoutError;
pub use self::root::{Error, Result};
pub use crate::dtype::ParseDTypeError;
