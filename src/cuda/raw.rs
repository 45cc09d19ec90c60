//! Stream order at the C boundary.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use super::driver::Gpu;
use super::order::{Consumer, Reuse, StreamOrder};
use super::stream::Stream;
use crate::DlTensor;
use crate::error::Result;
use crate::ffi::DLManagedTensorVersioned;
use crate::managed::{ForeignOwner, ManagedTensor};
use crate::tensor::device_runtime::{Cuda, DeviceRuntime};

impl DeviceRuntime for Cuda {
    /// Does nothing unless the memory is CUDA's.
    #[inline]
    fn adopt_on_legacy_stream(tensor: &DlTensor) {
        if !tensor.device().is(crate::Device::CPU) {
            let _ = StreamOrder::of(tensor);
        }
    }

    /// An export cannot fail. This does only where there is no such device, and so no work to wait
    /// for, or where the context or a capture is broken, which the consumer's next call will report.
    fn register_legacy_consumer(tensor: &DlTensor) {
        if tensor.device().has_cuda_streams() {
            let legacy = StreamOrder::of(tensor).and_then(StreamOrder::home).map(|home| Stream::legacy(home.gpu));
            let _ = legacy.and_then(|legacy| StreamOrder::hand_to(tensor, Consumer::Known(legacy)));
        }
    }

    fn copy_on_device(tensor: &DlTensor) -> Result<DlTensor> {
        if !tensor.device().is(crate::Device::CUDA) {
            return tensor.copy();
        }
        tensor.to_cuda(&StreamOrder::of(tensor)?.home()?.on_any_thread().cudarc)
    }
}

impl DlTensor {
    /// As [`into_raw`](Self::into_raw), for a consumer that will use the tensor on `stream`. That
    /// stream waits until the data is ready, and the memory is not reused before its work is done.
    pub fn into_raw_for(self, stream: &Arc<CudaStream>) -> Result<*mut DLManagedTensorVersioned> {
        self.export_to(Consumer::Known(Stream::of(stream)?))
    }

    /// As [`into_raw_for`](Self::into_raw_for), for a stream that may be destroyed before the
    /// deleter runs. So unless it is a default stream or the tensor's own, releasing the tensor
    /// waits for the whole device, as `cudaFree` does.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the tensor's device, or a default stream's handle.
    pub unsafe fn into_raw_on_stream(self, stream: CUstream) -> Result<*mut DLManagedTensorVersioned> {
        let gpu = StreamOrder::of(&self)?.home()?.gpu;
        // SAFETY: the stream is alive during this call, and a stranger's is not kept.
        let stranger = || Consumer::Stranger(unsafe { Stream::from_handle(gpu, stream) });
        self.export_to(Stream::known(gpu, stream).map_or_else(stranger, Consumer::Known))
    }

    fn export_to(self, consumer: Consumer) -> Result<*mut DLManagedTensorVersioned> {
        self.check_memory()?;
        StreamOrder::hand_to(&self, consumer)?;
        Ok(ManagedTensor::from_ordered(self, 0).into_raw())
    }

    /// As [`from_raw`](Self::from_raw), for a producer that works on `stream`, which becomes the
    /// tensor's [home](Self::cuda_stream).
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw), with `stream` in place of the legacy default stream. It
    /// is a default stream's handle, or a stream of the tensor's device that is not destroyed
    /// before the deleter has run, nor while a result of `cuda_stream` is in use.
    pub unsafe fn from_raw_on_stream(raw: *mut DLManagedTensorVersioned, stream: CUstream) -> Result<Self> {
        // SAFETY: `raw` is ours and truthful, and its deleter may run on any thread.
        let tensor = unsafe { ManagedTensor::from_nullable(raw) }?.into_handle(ForeignOwner)?;
        let gpu = Gpu::of_memory(tensor.device(), tensor.data_ptr().addr())?;
        // SAFETY: the stream is of the tensor's device, and outlives the tensor.
        let home = unsafe { Stream::from_handle(gpu, stream) };
        StreamOrder::adopt(&tensor, home, Reuse::AtOnce);
        Ok(tensor)
    }
}
