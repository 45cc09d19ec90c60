//! Finding the driver and its devices, making a device's context current, and events.

use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUcontext, CUevent, CUresult, CUstream, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use super::kernels::Kernels;
use super::stream::Borrowed;
use crate::error::{CudaError, Result};
use crate::{Device, Error};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Backend(error.into())
    }
}

struct Driver {
    gpus: Box<[OnceLock<Gpu>]>,
    _library: libloading::Library,
}

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Loads the driver before cudarc tries to, because cudarc panics if there is none. `None` if the
/// machine has no driver or no device.
fn driver() -> Result<Option<&'static Driver>> {
    static DRIVER: OnceLock<Result<Option<Driver>>> = OnceLock::new();
    let load = || {
        // SAFETY: this is NVIDIA's driver, whose initialisers are safe to run.
        let Ok(library) = (unsafe { libloading::Library::new(LIBRARY) }) else { return Ok(None) };
        let count = match CudaContext::device_count() {
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => return Ok(None),
            count => count?,
        };
        crate::deferred_drop::stop_at_exit();
        Ok(Some(Driver { gpus: (0..count).map(|_| OnceLock::new()).collect(), _library: library }))
    };
    DRIVER.get_or_init(load).as_ref().map(Option::as_ref).map_err(Error::clone)
}

/// A device and its primary context, which is the one that frameworks share.
pub(crate) struct Gpu {
    pub(super) context: Arc<CudaContext>,
    pub(super) kernels: Kernels,
    /// For one record and wait at a time.
    pub(super) event: Mutex<Event>,
    pub(super) borrowed: Mutex<Vec<Borrowed>>,
    recording: OnceLock<Arc<CudaStream>>,
}

impl Gpu {
    pub(crate) fn get(ordinal: i32) -> Result<&'static Self> {
        let missing = || CudaError::NoDriver { library: LIBRARY };
        let gpus = &driver()?.ok_or_else(missing)?.gpus;
        let slot = usize::try_from(ordinal)
            .ok()
            .and_then(|ordinal| gpus.get(ordinal))
            .ok_or(CudaError::NoDevice { ordinal, device_count: gpus.len() })?;
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let _restore = Current::after_using(ordinal as usize, result::ctx::get_current()?);
        let (context, event) = (CudaContext::new(ordinal as usize)?, Mutex::new(Event::new()?));
        let (kernels, borrowed, recording) = Default::default();
        Ok(slot.get_or_init(|| Self { context, kernels, event, borrowed, recording }))
    }

    pub(crate) fn of(stream: &CudaStream) -> Result<&'static Self> {
        let gpu = Self::get(stream.context().ordinal() as i32)?;
        if stream.context().cu_ctx() != gpu.context.cu_ctx() {
            return Err(CudaError::NotPrimaryContext.into());
        }
        Ok(gpu)
    }

    /// The device that allocated or pinned an address, or `None` if no driver knows the address.
    pub(crate) fn owning(address: usize) -> Result<Option<&'static Self>> {
        let (Some(_), mut ordinal) = (driver()?, -1i32) else { return Ok(None) };
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is an `int`, and the driver only compares the address.
        match unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address as _) } {
            CUresult::CUDA_ERROR_INVALID_VALUE => Ok(None),
            code => code.result().map_err(Error::from).and_then(|()| Self::get(ordinal)).map(Some),
        }
    }

    /// The device of memory that CUDA can reach. Pinned and managed memory always have the id 0.
    pub(crate) fn of_memory(actual: Device, address: usize) -> Result<&'static Self> {
        if actual.is(Device::CUDA) {
            return Self::get(actual.id());
        }
        if !actual.is(Device::CUDA_MANAGED) && !actual.is(Device::CUDA_HOST) {
            return Err(Error::Device { actual, expected: Device::CUDA });
        }
        Self::owning(address)?.map_or_else(|| Self::get(actual.id()), Ok)
    }

    /// This device's context in the mode in which cudarc's guards record their events, which it
    /// enters with its first stream.
    pub(super) fn recording_context(&self) -> Result<&Arc<CudaContext>> {
        if self.recording.get().is_none() {
            let (_current, context) = (self.bind()?, CudaContext::new(self.context.ordinal())?);
            // SAFETY: no slice is made from this context. With tracking on, the first stream would
            // wait for the whole device.
            let stream = unsafe {
                context.disable_event_tracking();
                let stream = context.new_stream();
                context.enable_event_tracking();
                stream?
            };
            self.recording.get_or_init(|| stream);
        }
        Ok(self.recording.wait().context())
    }

    /// The devices that this crate has used.
    pub(super) fn in_use() -> impl Iterator<Item = &'static Self> {
        driver().into_iter().flatten().flat_map(|driver| &driver.gpus).filter_map(OnceLock::get)
    }

    pub(crate) fn device(&self) -> Device {
        Device::CUDA.with_id(self.context.ordinal() as i32)
    }

    /// Makes this device current on this thread until the result is dropped.
    pub(crate) fn bind(&self) -> Result<Current> {
        let before = result::ctx::get_current()?;
        if before == Some(self.context.cu_ctx()) {
            return Ok(Current(None));
        }
        // SAFETY: the context is retained for good.
        unsafe { result::ctx::set_current(self.context.cu_ctx()) }?;
        Ok(Current::after_using(self.context.ordinal(), before))
    }

    /// Waits on the host for all the work queued on this device.
    pub(super) fn synchronize(&self) -> Result<()> {
        let _current = self.bind()?;
        Ok(result::ctx::synchronize()?)
    }
}

/// Restores the thread's context, which is also what torch and CuPy take as the current device.
pub(crate) struct Current(Option<CUcontext>);

impl Current {
    /// A thread with no context counts as being on device 0, so only that device's may stay.
    fn after_using(ordinal: usize, before: Option<CUcontext>) -> Self {
        Self(before.or((ordinal != 0).then(std::ptr::null_mut)))
    }

    /// Leaves the device current if the thread had none.
    pub(crate) fn or_stay(mut self) -> Self {
        self.0.take_if(|before| before.is_null());
        self
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the context is null, or was current on this thread a moment ago.
        let _ = self.0.map(|before| unsafe { result::ctx::set_current(before) });
    }
}

/// While this lives, a capture on another stream does not refuse this thread's calls, nor do they break it.
pub(super) struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    pub(super) fn enter() -> Self {
        let mut mode = Self(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        mode.exchange();
        mode
    }

    fn exchange(&mut self) {
        // SAFETY: the call only swaps this thread's mode with the value.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// A CUDA event, of the device that was current when it was made.
pub(super) struct Event(CUevent);

// SAFETY: the driver's events may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: the driver locks an event for each call.
unsafe impl Sync for Event {}

impl Event {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?))
    }

    /// # Safety
    ///
    /// `stream` is a live stream of this event's device, or one of the default streams' handles.
    pub(super) unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the event and the stream are alive, and of one device.
        Ok(unsafe { result::event::record(self.0, stream) }?)
    }

    /// Makes later work on `stream` wait for this event.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the current device, or one of the default streams' handles.
    pub(super) unsafe fn hold(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        Ok(unsafe { result::stream::wait_event(stream, self.0, sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }?)
    }

    /// A query that fails, as one does during a capture, says nothing of the work.
    pub(super) fn has_passed(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { result::event::query(self.0) }.is_ok()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. Waits that are queued on it stay valid.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}
