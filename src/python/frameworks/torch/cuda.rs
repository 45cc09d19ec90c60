//! torch's streams, and its pool of device memory.

use pyo3::intern;
use pyo3::prelude::*;

use super::library::Torch;
use crate::cuda::parts::{Gpu, Reuse, Stream, StreamOrder};
use crate::device::Device;
use crate::layout::Layout;
use crate::python::protocols::devices::convert_to_handle;
use crate::python::runtime::modules::find_class;
use crate::tensor::handle::DlTensor;

impl Torch {
    /// Gives an import on CUDA, or in pinned memory, torch's current stream as its owner stream.
    #[inline]
    pub(super) fn adopt_on_current_stream(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<()> {
        if tensor.device().is(Device::CUDA) {
            StreamOrder::adopt(tensor, self.get_stream(py, Gpu::get(tensor.device().id())?)?, Reuse::Pooled);
        } else if tensor.device().is_host_accessible() && self.uses_cuda(py)? {
            // The driver fails in a forked worker, where no work can be pending either.
            if let Ok(Some(_)) = Gpu::owning(tensor.data_ptr().addr()) {
                let device = py.import(intern!(py, "torch.cuda"))?.call_method0(intern!(py, "current_device"))?;
                StreamOrder::adopt(tensor, self.get_stream(py, Gpu::get(device.extract()?)?)?, Reuse::Pooled);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn get_stream(&self, py: Python<'_>, gpu: &'static Gpu) -> PyResult<Stream> {
        if let Some(table) = self.table
            && let Some(known) = Stream::known(gpu, table.get_work_stream(py, gpu)?)
        {
            return Ok(known);
        }
        let stream = py.import("torch.cuda")?.call_method1("current_stream", (gpu.device().id(),))?;
        let address: usize = stream.getattr("cuda_stream")?.extract()?;
        let handle = convert_to_handle(address);
        // The id of an `ExternalStream` is its handle.
        let is_external = stream.getattr("stream_id")?.eq(address)?;
        // SAFETY: torch never destroys the streams of its pool. Whoever makes an `ExternalStream`
        // must keep it alive for as long as the tensors that are used on it.
        Ok(Stream::known(gpu, handle).unwrap_or_else(|| unsafe {
            if is_external { Stream::from_handle(gpu, handle) } else { Stream::remember(gpu, handle, None) }
        }))
    }
}

/// torch's current stream on `gpu`, if the program uses torch on CUDA.
pub(in crate::python) fn find_current_stream(py: Python<'_>, gpu: &'static Gpu) -> PyResult<Option<Stream>> {
    if find_class(intern!(py, "torch"), intern!(py, "Tensor")).is_none() || !Torch::get(py)?.uses_cuda(py)? {
        return Ok(None);
    }
    Torch::get(py)?.get_stream(py, gpu).map(Some)
}

/// An uninitialized tensor from torch's pool, or `None` if this torch has no exchange table.
pub(in crate::python) fn allocate_like(py: Python<'_>, prototype: &Layout) -> PyResult<Option<DlTensor>> {
    let torch = Torch::get(py)?;
    let tensor = torch.table.map(|table| table.allocate(prototype)).transpose()?;
    tensor.map(|tensor| torch.adopt_on_current_stream(py, &tensor).map(|()| tensor)).transpose()
}
