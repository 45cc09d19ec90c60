//! Explicit copies between the host and a device.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};

use super::gather::copy_into;
use super::order::{StreamOrder, ViewBorrow, Visit};
use super::slice::share;
use super::stream::Stream;
use crate::error::Result;
use crate::layout::Layout;
use crate::tensor::allocate;
use crate::tensor::buffer::Buffer;
use crate::{DType, Device, DlTensor, DlView, Error};

/// A row-major tensor on `stream`'s device with the dtype and shape of `like`.
///
/// # Safety
///
/// If it succeeds, `fill` has queued on `stream` a write of as many bytes as it was told, or the
/// caller accepts any contents.
pub(crate) unsafe fn allocate_like(
    like: &Layout,
    Stream { gpu, cudarc: stream }: &Stream,
    fill: impl FnOnce(CUdeviceptr, usize) -> Result<()>,
) -> Result<DlTensor> {
    let (_current, bytes) = (gpu.bind()?, like.copy_size()?);
    // SAFETY: `fill` initialises it.
    let mut slice: CudaSlice<u8> = unsafe { stream.alloc(bytes) }.map_err(|error| match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Allocation { len: like.len(), dtype: like.dtype },
        _ => error.into(),
    })?;
    let (address, written) = slice.device_ptr_mut(stream);
    fill(address, bytes)?;
    drop(written);
    // SAFETY: the slice has the size of such a copy.
    unsafe { share(Arc::new(slice), |data, device| like.to_contiguous(data, device)) }
}

impl DlTensor {
    /// Copies the elements into a new host tensor, as [`copy`](Self::copy) does, from the host or
    /// from a CUDA device. Waits until the data is ready and has arrived.
    pub fn to_host(&self) -> Result<Self> {
        if !self.device().is(Device::CUDA) {
            return self.copy();
        }
        self.download(true)
    }

    /// Copies a CUDA tensor to the host. Only a buffer that is not padded for alignment can move into a `Vec`.
    pub(crate) fn download(&self, is_padded: bool) -> Result<Self> {
        let stream = StreamOrder::of(self)?.home()?.on_any_thread();
        stream.check_idle("be copied to the host")?;
        self.check_memory()?;
        if !self.is_contiguous() {
            return self.to_cuda(&stream.cudarc)?.download(is_padded);
        }
        let download = |to: *mut u8, bytes| {
            let _current = stream.gpu.bind()?;
            let visit = Visit::begin(self, stream.clone(), ViewBorrow::shared(self)?)?;
            // SAFETY: both sides have `bytes` bytes, and the copy is over before this returns.
            unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), self.data_ptr() as CUdeviceptr, bytes, stream.handle()) }
                .result()?;
            visit.stream.synchronize()
        };
        // SAFETY: `download` writes all the bytes.
        let host = self.run_blocking(|| unsafe {
            let allocate = if is_padded { Buffer::allocate_aligned } else { Buffer::allocate };
            allocate::allocate_with(
                allocate::create_copy_prototype(self.layout())?,
                |size, alignment| allocate(size, alignment, false),
                |to, bytes| if bytes == 0 { Ok(()) } else { download(to, bytes) },
            )
        })?;
        Ok(if self.dtype() == DType::BOOL { host.copy()? } else { host }.with_framework(self.framework))
    }

    /// Copies the elements into a new row-major tensor on `stream`'s device, using that stream.
    ///
    /// From the same device, this only queues the copy. From anywhere else, it waits for it.
    pub fn to_cuda(&self, stream: &Arc<CudaStream>) -> Result<Self> {
        let on = Stream::of(stream)?;
        if self.device() == on.gpu.device() {
            // SAFETY: the allocation is fresh, and the copy fills it.
            let copy = unsafe { allocate_like(self.layout(), &on, |to, _| copy_into(self, to, &on)) }?;
            return Ok(copy.with_framework(self.framework));
        }
        if !self.device().is_host_accessible() || !self.is_contiguous() {
            return self.to_host()?.to_cuda(stream);
        }
        on.check_idle("be copied from the host")?;
        self.check_memory()?;
        let borrow = self.borrow_shared()?;
        self.wait_for_host()?;
        // SAFETY: the layout is contiguous, and the guard keeps its host memory readable.
        let copy = self.run_blocking(|| self.lock(borrow).and_then(|_guard| unsafe { upload(self.layout(), &on) }))?;
        Ok(copy.with_framework(self.framework))
    }
}

impl DlView<'_> {
    /// Copies host memory as [`DlTensor::to_cuda`] does.
    pub(crate) fn upload(&self, stream: &Arc<CudaStream>) -> Result<DlTensor> {
        self.layout().check_on_host()?;
        if !self.layout().is_contiguous() {
            return self.copy()?.to_cuda(stream);
        }
        let stream = Stream::of(stream)?;
        stream.check_idle("be copied from the host")?;
        // SAFETY: the layout is contiguous, and the view's lifetime keeps its host memory readable.
        unsafe { upload(self.layout(), &stream) }
    }
}

/// Copies host memory to a new tensor on the device of `stream`, and waits for the copy.
///
/// # Safety
///
/// `src` is contiguous, the host may read its memory, and `stream` is not being captured.
unsafe fn upload(src: &Layout, stream: &Stream) -> Result<DlTensor> {
    // SAFETY: both sides have `size` bytes, all of which are copied before the closure returns.
    unsafe {
        allocate_like(src, stream, |dst, size| {
            if size == 0 {
                return Ok(());
            }
            sys::cuMemcpyHtoDAsync_v2(dst, src.data.cast(), size, stream.handle()).result()?;
            stream.synchronize()
        })
    }
}
