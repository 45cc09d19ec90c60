//! Shares tensors between ndarray, Candle, cudarc, Python frameworks and C, through DLPack.
//!
//! | Type | Is |
//! |---|---|
//! | [`ManagedTensor`] | an owned DLPack struct, for C and other DLPack libraries |
//! | [`DlTensor`] | a validated, reference-counted handle on a tensor of any dtype and device |
//! | `DlArray`, `DlArrayMut` | guards on a handle, which are used as ndarray arrays |
//! | [`DlView`], [`DlViewMut`] | a borrowed tensor, as a plain `DLTensor` |
//!
#![cfg_attr(all(feature = "ndarray", feature = "candle"), doc = include_str!("../docs/conversions.md"))]
// Some of the core serves only certain adapters. The build with all of them checks for dead code.
#![cfg_attr(
    not(all(feature = "ndarray", feature = "python", feature = "candle-cuda")),
    allow(dead_code, unused_imports)
)]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

// Each group imports only from itself and from those above it. `tests/structure.rs` checks that.
mod device;
mod dtype;
mod element;
pub mod error;
pub mod ffi;
mod layout;

mod borrow;
mod copy;
mod deferred_drop;
#[cfg(unix)]
mod fork;

mod managed;
mod tensor;

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "image")]
mod image;
#[cfg(feature = "ndarray")]
#[path = "ndarray/mod.rs"]
mod ndarray_adapter;
#[cfg(feature = "safetensors")]
pub mod safetensors;

#[cfg(feature = "candle")]
pub mod candle;
pub mod prelude;

#[cfg(feature = "python")]
pub mod python;

pub use copy::set_copy_threads;
pub use device::{Device, MemoryKind};
pub use dtype::{DType, DTypeKind};
pub use element::Element;
pub use error::{Error, Result};
pub use half;
pub use managed::{Abi, LegacyManagedTensor, Managed, ManagedTensor};
#[cfg(feature = "ndarray")]
pub use ndarray;
#[cfg(feature = "ndarray")]
pub use ndarray_adapter::{DlArray, DlArrayMut};
pub use tensor::{
    Access, Buffer, DlHeader, DlTensor, DlView, DlViewMut, NotMoved, Owner, Parts, StridedView, StridedViewMut,
};

/// Compiles the manual's Rust examples.
#[cfg(all(doctest, feature = "ndarray", feature = "candle", feature = "python", feature = "cuda"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/safety.md")]
    struct Safety;
    #[doc = include_str!("../docs/python.md")]
    struct Python;
    #[doc = include_str!("../docs/cuda.md")]
    struct Cuda;
    #[doc = include_str!("../docs/migrating.md")]
    struct Migrating;
}
