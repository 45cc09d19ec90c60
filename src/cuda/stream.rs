//! Streams that are known to be alive, and making one wait for another.

use std::cell::RefCell;
use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaStream, result};

use super::driver::{Event, Gpu, RelaxedCapture};
use crate::Error;
use crate::error::{CudaError, Result};

const LEGACY: CUstream = std::ptr::without_provenance_mut(1);
const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

/// A stream of a device's primary context, which lives at least as long as this does.
#[derive(Clone)]
pub(crate) struct Stream {
    pub(crate) gpu: &'static Gpu,
    pub(crate) cudarc: Arc<CudaStream>,
}

/// Another library's stream, and whatever keeps it from being destroyed.
pub(super) struct Borrowed(Arc<CudaStream>, Option<Box<dyn Send>>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Capture {
    Idle,
    /// Work on the stream goes into a graph.
    Active,
    /// This is the legacy stream, and any use of it would break the capture of a blocking stream.
    Barred,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.gpu, other.gpu) && self.handle() == other.handle()
    }
}

impl Stream {
    pub(crate) fn of(stream: &Arc<CudaStream>) -> Result<Self> {
        let stream = Self { gpu: Gpu::of(stream)?, cudarc: stream.clone() };
        stream.prepare_for_thread_end();
        Ok(stream)
    }

    pub(crate) fn legacy(gpu: &'static Gpu) -> Self {
        Self { gpu, cudarc: gpu.context.default_stream() }
    }

    /// # Safety
    ///
    /// `handle` is a default stream's, or that of a stream of `gpu` which outlives the result and
    /// every clone of its `cudarc`.
    pub(crate) unsafe fn from_handle(gpu: &'static Gpu, handle: CUstream) -> Self {
        // SAFETY: the stream is of this context, and outlives the wrapper.
        Self { gpu, cudarc: unsafe { gpu.context.wrap_borrowed_stream(handle) } }
    }

    /// A default stream, or one that [`remember`](Self::remember) was given and that is still alive.
    pub(crate) fn known(gpu: &'static Gpu, handle: CUstream) -> Option<Self> {
        if handle.addr() <= PER_THREAD.addr() {
            // SAFETY: this is a default stream's handle.
            return Some(unsafe { Self::from_handle(gpu, handle) });
        }
        let borrowed = gpu.borrowed.lock().unwrap_or_else(PoisonError::into_inner);
        borrowed.iter().find(|known| known.0.cu_stream() == handle).map(|known| Self { gpu, cudarc: known.0.clone() })
    }

    /// Another library's stream. `keep` is dropped by a later call, once nothing of ours uses the stream.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of `gpu` that lives as long as `keep`, or for good if that is `None`.
    pub(crate) unsafe fn remember(gpu: &'static Gpu, handle: CUstream, keep: Option<Box<dyn Send>>) -> Self {
        // SAFETY: the list holds `keep` for as long as any clone of the wrapper lives.
        let stream = unsafe { Self::from_handle(gpu, handle) };
        let mut borrowed = gpu.borrowed.lock().unwrap_or_else(PoisonError::into_inner);
        let is_unused = |known: &mut Borrowed| known.1.is_some() && Arc::get_mut(&mut known.0).is_some();
        let unused: Vec<_> = borrowed.extract_if(.., is_unused).collect();
        borrowed.push(Borrowed(stream.cudarc.clone(), keep));
        drop((borrowed, unused));
        stream
    }

    /// Whether any stream of `gpu` that we know of is being captured.
    pub(super) fn any_known_capture(gpu: &'static Gpu) -> bool {
        let borrowed = gpu.borrowed.lock().unwrap_or_else(PoisonError::into_inner);
        let mut streams = borrowed.iter().map(|known| Self { gpu, cudarc: known.0.clone() }).chain([Self::legacy(gpu)]);
        streams.any(|stream| !stream.is_idle())
    }

    /// The driver's handle. The legacy stream has two, of which this gives the one that is not null.
    pub(crate) fn handle(&self) -> CUstream {
        if self.cudarc.cu_stream().is_null() { LEGACY } else { self.cudarc.cu_stream() }
    }

    fn is_per_thread(&self) -> bool {
        self.handle() == PER_THREAD
    }

    /// The driver never lets a thread end whose per-thread stream has used the memory pool and is
    /// still busy. So a thread on which we may allocate or free there waits for the stream first.
    pub(super) fn prepare_for_thread_end(&self) {
        struct WaitAtEnd(RefCell<Vec<&'static Gpu>>);
        impl Drop for WaitAtEnd {
            fn drop(&mut self) {
                for gpu in self.0.get_mut() {
                    let (_current, _relaxed) = (gpu.bind(), RelaxedCapture::enter());
                    // SAFETY: this is a default stream's handle.
                    let _ = Stream::legacy(gpu).is_idle().then(|| unsafe { result::stream::synchronize(PER_THREAD) });
                }
            }
        }
        thread_local!(static USED: WaitAtEnd = const { WaitAtEnd(RefCell::new(Vec::new())) });
        if self.is_per_thread() {
            let _ = USED.try_with(|WaitAtEnd(gpus)| {
                if !gpus.borrow().iter().any(|&gpu| std::ptr::eq(gpu, self.gpu)) {
                    gpus.borrow_mut().push(self.gpu);
                }
            });
        }
    }

    /// This stream, or the legacy one in place of the per-thread one. That handle means another
    /// stream on each thread, and the legacy stream both follows and precedes them all.
    pub(crate) fn on_any_thread(&self) -> Self {
        if self.is_per_thread() { Self::legacy(self.gpu) } else { self.clone() }
    }

    /// The handle to record on or hold up, and whether it is being captured. The device is current.
    fn endpoint(&self) -> Result<(CUstream, Capture)> {
        let capture = |handle| {
            let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            // SAFETY: the stream is alive, and the call only writes the status.
            match (unsafe { sys::cuStreamIsCapturing(handle, &mut status) }, status) {
                (CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, _) => Ok((handle, Capture::Barred)),
                (code, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => {
                    code.result().map(|()| (handle, Capture::Idle))
                }
                (code, _) => code.result().map(|()| (handle, Capture::Active)),
            }
        };
        match capture(self.handle())? {
            (PER_THREAD, Capture::Idle) => Ok(capture(LEGACY)?),
            endpoint => Ok(endpoint),
        }
    }

    pub(super) fn capture(&self) -> Result<Capture> {
        let _current = self.gpu.bind()?;
        Ok(self.endpoint()?.1)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.capture() == Ok(Capture::Idle)
    }

    pub(super) fn check_idle(&self, operation: &'static str) -> Result<()> {
        if self.capture()? == Capture::Idle { Ok(()) } else { Err(during_capture(operation)) }
    }

    /// Makes later work on this stream wait for the work now queued on `earlier`.
    ///
    /// An edge cannot cross the border of a graph capture, so it then does nothing and returns
    /// `false`. The exception is a `fork`, which brings this stream into `earlier`'s capture.
    pub(crate) fn wait_for(&self, earlier: &Self, fork: bool) -> Result<bool> {
        if self == earlier && !self.is_per_thread() {
            return Ok(true);
        }
        let _theirs = earlier.gpu.bind()?;
        let (from, from_capture) = earlier.endpoint()?;
        let ours = || (!std::ptr::eq(self.gpu, earlier.gpu)).then(|| self.gpu.bind()).transpose();
        let (to, to_capture) = ours().and_then(|_current| self.endpoint())?;
        match (from_capture, to_capture) {
            (Capture::Idle, Capture::Idle) | (Capture::Active, Capture::Active) => {}
            (Capture::Active, Capture::Idle) if fork && to != LEGACY => {}
            (Capture::Active, _) if fork => return Err(during_capture("be used on a default stream")),
            _ => return Ok(false),
        }
        // A wait keeps what the event held when it was queued, so one event serves again and again.
        let (shared, fresh) = (earlier.gpu.event.try_lock(), std::cell::OnceCell::new());
        let event = match &shared {
            Ok(event) => event,
            Err(_) => fresh.get_or_init(Event::new).as_ref().map_err(Error::clone)?,
        };
        // SAFETY: both streams are alive, and the device of each is current when it is used.
        unsafe {
            event.record(from)?;
            ours().and_then(|_current| event.hold(to))?;
        }
        Ok(true)
    }

    /// An event that passes once the work now queued is done, or `None` during a capture.
    pub(super) fn mark(&self) -> Result<Option<Event>> {
        let _current = self.gpu.bind()?;
        let (handle, Capture::Idle) = self.endpoint()? else { return Ok(None) };
        let event = Event::new()?;
        // SAFETY: the stream is alive, and its device is current.
        unsafe { event.record(handle) }?;
        Ok(Some(event))
    }

    /// Waits on the host for the work now queued.
    pub(super) fn synchronize(&self) -> Result<()> {
        let _current = self.gpu.bind()?;
        let (handle, Capture::Idle) = self.endpoint()? else { return Err(during_capture("be read on the host")) };
        // SAFETY: the stream is alive, and its device is current.
        Ok(unsafe { result::stream::synchronize(handle) }?)
    }
}

fn during_capture(operation: &'static str) -> Error {
    CudaError::Capturing { operation }.into()
}
