//! Casts of contiguous elements between dtypes.

mod float;
mod float8;
mod loops;
mod route;
mod scalar;

pub(crate) use self::route::Cast;
