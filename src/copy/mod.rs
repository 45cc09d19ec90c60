//! Strided copies and casts on the host.
//!
//! `plan` divides a copy into blocks and selects a kernel. `execute` runs that kernel on each block,
//! and casts the block while it is still in the cache.

mod axes;
mod block;
mod bools;
mod cast;
mod contiguous;
mod execute;
mod kernels;
mod plan;
mod prefetch;
mod simd;
mod strided;
mod thread_pool;
mod threads;

pub(crate) use self::bools::check_bools;
pub(crate) use self::cast::Cast;
pub(crate) use self::contiguous::copy_to_contiguous;
pub(crate) use self::plan::LARGE_COPY_BYTES;
pub(crate) use self::strided::copy_strided;
pub use self::threads::set_copy_threads;
