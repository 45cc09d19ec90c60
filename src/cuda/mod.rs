//! CUDA: cudarc's slices in and out, device views, transfers, and the stream order behind them.
//!
//! Each tensor has a *home*: the stream on which its memory's owner works and frees. Work on home,
//! which [`DlTensor::cuda_stream`](crate::DlTensor::cuda_stream) gives, needs no ordering at all.
//! Work on any other stream waits for home first, and home waits for it afterwards:
//!
//! ```text
//!  home   ── owner's work ──┬───────────────┬── owner's work, or the free ──>
//!                           │ record, wait  ^ record, wait
//!  other  ──────────────────┴── our work ───┴────────────────────────────────>
//! ```
//!
//! Neither step blocks the host or holds up a third stream, and both are legal in a graph capture.

mod driver;
mod gather;
mod kernels;
mod order;
mod raw;
mod retire;
mod slice;
mod stream;
mod transfer;
mod view;

pub use cudarc;
pub use retire::flush;
pub use view::{DlCudaView, DlCudaViewMut};

/// What the adapters for Candle and Python build on.
#[allow(unused_imports, reason = "each of the two needs a part")]
pub(crate) mod parts {
    pub(crate) use super::driver::{Current, Gpu};
    pub(crate) use super::gather::copy_into;
    pub(crate) use super::order::{Consumer, Reuse, StreamOrder};
    pub(crate) use super::slice::{address_only, take_allocation};
    pub(crate) use super::stream::Stream;
    pub(crate) use super::transfer::allocate_like;
}
