//! A tensor's metadata, and all arithmetic on its extents and strides. Nothing here accesses the elements.

mod derive;
mod header;
mod metadata;
mod span;
mod validate;

pub(crate) use self::header::HeaderDims;
pub(crate) use self::metadata::{Layout, PerAxis};
pub(crate) use self::validate::{MAX_RANK, check_rank};
