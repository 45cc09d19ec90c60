//! The one strided copy on a device.

use cudarc::driver::result;
use cudarc::driver::sys::CUdeviceptr;

use super::order::{ViewBorrow, Visit};
use super::stream::Stream;
use crate::error::Result;
use crate::{DlTensor, Error};

/// Queues a row-major copy of `tensor` on `stream`, in order with the tensor's other users.
///
/// # Safety
///
/// `to` is a fresh allocation on `stream` with room for the copy, and that stream's device is current.
pub(crate) unsafe fn copy_into(tensor: &DlTensor, to: CUdeviceptr, stream: &Stream) -> Result<()> {
    let (gpu, layout) = (stream.gpu, tensor.layout());
    if tensor.device() != gpu.device() {
        return Err(Error::Device { actual: tensor.device(), expected: gpu.device() });
    }
    let bytes = layout.copy_size()?;
    if bytes == 0 {
        return Ok(());
    }
    let _visit = Visit::begin(tensor, stream.clone(), ViewBorrow::shared(tensor)?)?;
    // SAFETY: `to` has room for the copy, and the visit keeps the source from being reused before it has run.
    unsafe {
        if layout.is_contiguous() {
            Ok(result::memcpy_dtod_async(to, layout.data as CUdeviceptr, bytes, stream.handle())?)
        } else {
            gpu.kernels.gather(layout, to, bytes, stream.handle())
        }
    }
}
