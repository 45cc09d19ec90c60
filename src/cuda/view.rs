//! Typed views of device memory, for kernel launches.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::order::{ViewBorrow, Visit};
use super::stream::Stream;
use crate::error::{DTypeError, Result};
use crate::{DType, Device, DlTensor, Element, Error};

/// A tensor's device memory as `T`, ready for work on one stream.
///
/// As an argument of cudarc's `launch_builder` on that stream, it is a pointer to the first
/// element. Keep it until that work is queued: dropping it is what makes the memory's other users
/// wait. A contiguous view also serves wherever cudarc takes a `DevicePtr`.
///
/// On the tensor's own stream, it makes no event and no wait. See [`DlTensor::cuda_stream`].
pub struct DlCudaView<'a, T, const CONTIGUOUS: bool = true> {
    address: CUdeviceptr,
    tensor: &'a DlTensor,
    visit: Visit<'a>,
    /// For each use as a `DevicePtr` on another stream: that stream, and an event that ends the use.
    detours: Mutex<Vec<(Arc<CudaStream>, Arc<CudaEvent>)>>,
    element: PhantomData<&'a [T]>,
}

/// As [`DlCudaView`], for work that writes.
#[derive(Debug)]
pub struct DlCudaViewMut<'a, T, const CONTIGUOUS: bool = true>(DlCudaView<'a, T, CONTIGUOUS>);

impl DlTensor {
    /// Views a contiguous tensor for work on `stream`, which waits until the data is ready. Never
    /// copies, and does not block the host.
    pub fn cuda_view<T: Element>(&self, stream: &Arc<CudaStream>) -> Result<DlCudaView<'_, T>> {
        DlCudaView::new(ViewBorrow::shared(self)?, self, stream)
    }

    /// As [`cuda_view`](Self::cuda_view), under the rules for any mutable view.
    pub fn cuda_view_mut<T: Element>(&mut self, stream: &Arc<CudaStream>) -> Result<DlCudaViewMut<'_, T>> {
        DlCudaView::new(ViewBorrow::exclusive(self)?, self, stream).map(DlCudaViewMut)
    }

    /// As [`cuda_view`](Self::cuda_view) for any layout, so the kernel must follow the strides.
    pub fn cuda_view_strided<T: Element>(&self, stream: &Arc<CudaStream>) -> Result<DlCudaView<'_, T, false>> {
        DlCudaView::new(ViewBorrow::shared(self)?, self, stream)
    }

    /// As [`cuda_view_mut`](Self::cuda_view_mut) for any layout, so the kernel must follow the strides.
    pub fn cuda_view_strided_mut<T: Element>(
        &mut self,
        stream: &Arc<CudaStream>,
    ) -> Result<DlCudaViewMut<'_, T, false>> {
        DlCudaView::new(ViewBorrow::exclusive(self)?, self, stream).map(DlCudaViewMut)
    }
}

impl<'a, T: Element, const CONTIGUOUS: bool> DlCudaView<'a, T, CONTIGUOUS> {
    fn new(borrow: ViewBorrow, tensor: &'a DlTensor, stream: &Arc<CudaStream>) -> Result<Self> {
        let stream = Stream::of(stream)?;
        let (layout, actual, expected) = (tensor.layout(), tensor.device(), stream.gpu.device());
        layout.check_dtype::<T>()?;
        if actual != expected && !actual.is(Device::CUDA_MANAGED) {
            return Err(Error::Device { expected, actual });
        }
        if T::DTYPE == DType::BOOL {
            return Err(DTypeError::DeviceBool.into());
        }
        layout.check_aligned(size_of::<T>())?;
        if CONTIGUOUS {
            layout.check_contiguous()?;
        }
        let visit = Visit::begin(tensor, stream, borrow)?;
        Ok(Self { address: layout.data as CUdeviceptr, tensor, visit, detours: Mutex::default(), element: PhantomData })
    }
}

impl<T, const CONTIGUOUS: bool> DlCudaView<'_, T, CONTIGUOUS> {
    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.tensor.strides()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.tensor.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn address_on<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        if *stream == *self.visit.stream.cudarc {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // cudarc's signature has no room for an error, so the order is then kept by waiting.
        let wait = |_| {
            stream.context().record_err(self.visit.stream.cudarc.synchronize());
            SyncOnDrop::sync_stream(stream)
        };
        (self.address, self.detour(stream).unwrap_or_else(wait))
    }

    /// Makes `stream` follow the view's own, which in turn follows the guard's event once the view ends.
    fn detour<'s>(&'s self, stream: &'s CudaStream) -> Result<SyncOnDrop<'s>> {
        let gpu = super::driver::Gpu::of(stream)?;
        let (_current, context) = (gpu.bind()?, gpu.recording_context()?);
        // SAFETY: the wrapper is only used here and by the guard, and neither outlives `stream`.
        let other = Stream { gpu, cudarc: unsafe { context.wrap_borrowed_stream(stream.cu_stream()) } };
        other.wait_for(&self.visit.stream, true)?;
        let event = Arc::new(context.new_event(None)?);
        // SAFETY: the list keeps both values, where they are, until the view is dropped.
        let guard = unsafe { SyncOnDrop::Record(Some((&*Arc::as_ptr(&event), &*Arc::as_ptr(&other.cudarc)))) };
        self.detours.lock().unwrap_or_else(PoisonError::into_inner).push((other.cudarc, event));
        Ok(guard)
    }
}

impl<T, const CONTIGUOUS: bool> Drop for DlCudaView<'_, T, CONTIGUOUS> {
    fn drop(&mut self) {
        for (_, event) in self.detours.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // If the driver fails, the context or a capture is broken, and its next call says so.
            let _ = self.visit.stream.gpu.bind().map(|_current| (self.visit.stream.cudarc.wait(&event), drop(event)));
        }
    }
}

impl<'a, T, const CONTIGUOUS: bool> Deref for DlCudaViewMut<'a, T, CONTIGUOUS> {
    type Target = DlCudaView<'a, T, CONTIGUOUS>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

// SAFETY: the argument is the view's address, which lives as long as the view is borrowed.
unsafe impl<'a, 'b: 'a, T, const CONTIGUOUS: bool> PushKernelArg<&'b DlCudaView<'_, T, CONTIGUOUS>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b DlCudaView<'_, T, CONTIGUOUS>) -> &mut Self {
        self.arg(&view.address)
    }
}

// SAFETY: the argument is the view's address, which lives as long as the view is borrowed.
unsafe impl<'a, 'b: 'a, T, const CONTIGUOUS: bool> PushKernelArg<&'b mut DlCudaViewMut<'_, T, CONTIGUOUS>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, view: &'b mut DlCudaViewMut<'_, T, CONTIGUOUS>) -> &mut Self {
        self.arg(&view.0.address)
    }
}

macro_rules! readable {
    ($($view:ident),*) => {$(
        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.tensor.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.visit.stream.cudarc
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.address_on(stream)
            }
        }
    )*};
}
readable!(DlCudaView, DlCudaViewMut);

impl<T> DevicePtrMut<T> for DlCudaViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.address_on(stream)
    }
}

impl<T, const CONTIGUOUS: bool> fmt::Debug for DlCudaView<'_, T, CONTIGUOUS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.layout().fmt_debug("DlCudaView", f)
    }
}
