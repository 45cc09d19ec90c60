//! PyTorch.

mod allocation;
mod checks;
mod collate;
#[cfg(feature = "cuda")]
mod cuda;
mod description;
mod import;
mod library;
mod methods;
mod modes;
mod owner;
mod private_layout;
mod shim;
mod storage;

pub(in crate::python) use self::collate::register_collate;
#[cfg(feature = "cuda")]
pub(in crate::python) use self::cuda::{allocate_like, find_current_stream};
pub(in crate::python) use self::description::{SOURCE, TorchFramework};
pub(in crate::python) use self::library::Torch;
pub(super) use self::owner::{detach_argument, find_storage_source};
pub(super) use self::private_layout::StorageSource;
pub(super) use self::storage::{find_tensor_source, guard_export, guard_tensor};
