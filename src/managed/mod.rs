//! Owned DLPack managed tensors, in both ABIs.

mod abi;
mod export;
mod from_sources;
mod into_targets;
mod pointer;

pub use self::abi::Abi;
pub(crate) use self::export::{LockedSource, Source};
pub(crate) use self::from_sources::impl_from_via;
pub(crate) use self::into_targets::{Contents, ContentsMut, ForeignOwner};
pub use self::pointer::{LegacyManagedTensor, Managed, ManagedTensor};
