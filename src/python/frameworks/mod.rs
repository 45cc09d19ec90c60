//! One description for each framework, and the conversions that are built on them.
//!
//! To add a framework, implement [`Framework`](description::Framework) in a new file, and list it in `detect.rs`.

mod array_api;
pub(super) mod convert;
pub(super) mod cupy;
pub(super) mod description;
pub(super) mod detect;
pub(super) mod jax;
pub(super) mod memory;
mod mlx;
pub(super) mod numpy;
mod onnxruntime;
mod paddle;
pub(super) mod streams;
pub(super) mod tensorflow;
pub(super) mod torch;
