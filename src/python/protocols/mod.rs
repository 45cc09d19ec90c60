//! The protocols by which tensors enter and leave Python. Nothing here knows a framework.

pub(super) mod buffer;
pub(super) mod capsule;
#[cfg(feature = "cuda")]
pub(super) mod cuda_interface;
pub(super) mod devices;
pub(super) mod dlpack_export;
pub(super) mod dlpack_import;
pub(super) mod exporter;
mod format;
pub(super) mod interface;
pub(super) mod keeper;
pub(super) mod table_export;
pub(super) mod table_import;
