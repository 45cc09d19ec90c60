//! What the core needs from a device's runtime, which an adapter provides.

use super::handle::DlTensor;
use crate::error::Result;

/// The defaults are those of a build without the `cuda` feature, where no work is ordered.
pub(crate) trait DeviceRuntime {
    /// Starts to track an import whose producer works on the legacy default stream.
    fn adopt_on_legacy_stream(_tensor: &DlTensor) {}

    /// Makes the tensor ready for a consumer that works on the legacy default stream.
    fn register_legacy_consumer(_tensor: &DlTensor) {}

    /// A row-major copy on the tensor's own device, which the host cannot access.
    fn copy_on_device(tensor: &DlTensor) -> Result<DlTensor> {
        tensor.copy()
    }
}

/// With the `cuda` feature, `cuda/` implements [`DeviceRuntime`] for this.
pub(crate) struct Cuda;

#[cfg(not(feature = "cuda"))]
impl DeviceRuntime for Cuda {}
