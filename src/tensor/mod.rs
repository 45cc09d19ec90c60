//! [`DlTensor`], and everything that it can do without knowing where its memory came from.
//!
//! ```text
//!  DlTensor ──┐      Arc<Context>
//!  DlTensor ──┼───>  ┌──────────────────────────────┐
//!  an export ─┘      │ layout: dtype, shape, data ──┼───> the elements
//!                    │ access                       │          ^
//!                    │ owner ───────────────────────┼── keeps them alive
//!                    └──────────────────────────────┘
//! ```
//!
//! Every access to the elements starts in `guard.rs`.

pub(crate) mod allocate;
pub(crate) mod buffer;
pub(crate) mod builder;
mod construct;
pub(crate) mod context;
mod copies;
mod derive;
pub(crate) mod device_runtime;
pub(crate) mod dl_view;
pub(crate) mod framework;
pub(crate) mod guard;
pub(crate) mod handle;
pub(crate) mod owner;
mod raw;
pub(crate) mod strided_view;
pub(crate) mod take;
mod views;

pub use self::buffer::Buffer;
pub use self::construct::Parts;
pub use self::dl_view::{DlHeader, DlView, DlViewMut};
pub use self::handle::DlTensor;
pub use self::owner::{Access, Owner};
pub use self::strided_view::{StridedView, StridedViewMut};
pub use self::take::NotMoved;
