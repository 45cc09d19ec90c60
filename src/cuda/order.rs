//! Which streams have had a tensor, and who has to wait for whom.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::CudaStream;
use smallvec::SmallVec;

use super::driver::Gpu;
use super::stream::{Capture, Stream};
use crate::borrow::{ExclusiveBorrow, SharedBorrow};
use crate::error::{CudaError, Result};
use crate::tensor::context::DeviceOrder;
use crate::tensor::framework::SourceFramework;
use crate::{Device, DlTensor, Error};

/// What becomes of the memory when its owner is dropped.
pub(crate) enum Reuse {
    /// A framework's pool gives it to later work on home, as torch's and CuPy's do.
    Pooled,
    /// cudarc queues a free on this stream, which is nearly always home.
    Freed {
        stream: Stream,
        /// Only memory from inside a capture may be freed inside one.
        from_capture: bool,
    },
    /// It may be overwritten at once, from anywhere.
    AtOnce,
}

impl Reuse {
    pub(crate) fn freed_on(stream: Stream) -> Result<Self> {
        Ok(Self::Freed { from_capture: stream.capture()? == Capture::Active, stream })
    }
}

/// Foreign code that takes a tensor, by what we know of its stream.
pub(crate) enum Consumer {
    /// Its stream stays alive, so it can be joined when the tensor is released.
    Known(Stream),
    /// It only reads, and calls the deleter after its work is done, as JAX does.
    Patient(Stream),
    /// Its stream is alive now, but may be destroyed at any time.
    Stranger(Stream),
    /// It names no stream, and orders its own work.
    Unnamed,
}

/// The borrow behind work on a device.
pub(super) enum ViewBorrow {
    Shared { _borrow: SharedBorrow },
    Exclusive { _borrow: ExclusiveBorrow },
}

impl ViewBorrow {
    pub(super) fn shared(tensor: &DlTensor) -> Result<Self> {
        Ok(Self::Shared { _borrow: tensor.borrow_shared()? })
    }

    pub(super) fn exclusive(tensor: &mut DlTensor) -> Result<Self> {
        Ok(Self::Exclusive { _borrow: tensor.borrow_exclusive()? })
    }
}

/// A stream that may have work on the memory which home does not wait for yet.
pub(super) struct Guest {
    pub(super) stream: Stream,
    /// The number and the borrow of the view that is open on it. They are kept here, so that a view
    /// which is forgotten still ends with the tensor.
    pub(super) view: Option<(u64, ViewBorrow)>,
    /// Whether later users must wait for it.
    may_write: bool,
}

#[derive(Default)]
pub(super) struct Users {
    pub(super) guests: SmallVec<[Guest; 2]>,
    views: u64,
    /// Whether there may be work on a stream that can only be waited for with the whole device.
    pub(super) has_strangers: bool,
    /// The handles of those that may write. They are only compared, never used.
    writing_strangers: SmallVec<[usize; 1]>,
    /// Whether the producer itself named no stream, and has not been waited for.
    unordered: bool,
    /// Who last handed the tensor to a stranger, and so should not be held up by the wait for it.
    pub(super) framework: Option<&'static SourceFramework>,
}

/// The order of work on one piece of memory.
pub(crate) struct StreamOrder {
    /// An import that names no stream is at home on the legacy one, which is looked up on first use.
    pub(super) home: OnceLock<Stream>,
    device: Device,
    address: usize,
    pub(super) reuse: Reuse,
    pub(super) users: Mutex<Users>,
}

impl StreamOrder {
    fn attach(tensor: &DlTensor, home: Option<Stream>, reuse: Reuse) -> &Self {
        let device = if tensor.device().is(Device::CPU) { Device::CUDA_HOST } else { tensor.device() };
        let address = tensor.root_layout().data.addr();
        let home = home.map_or_else(OnceLock::new, OnceLock::from);
        let order: &dyn Any =
            tensor.get_or_init_order(|| Box::new(Self { home, device, address, reuse, users: Mutex::default() }));
        order.downcast_ref().expect("this is the only kind of order")
    }

    /// The order of a tensor that CUDA can reach.
    pub(crate) fn of(tensor: &DlTensor) -> Result<&Self> {
        let actual = tensor.device();
        if tensor.order().is_none() && !actual.has_cuda_streams() && !actual.is(Device::CUDA_HOST) {
            return Err(Error::Device { actual, expected: Device::CUDA });
        }
        Ok(Self::attach(tensor, None, Reuse::AtOnce))
    }

    /// Gives a new tensor its home. One of our own exports that has come back keeps the one that it has.
    pub(crate) fn adopt(tensor: &DlTensor, home: Stream, reuse: Reuse) {
        match tensor.order() {
            None => drop(Self::attach(tensor, Some(home), reuse)),
            Some(_) => Self::attach(tensor, None, reuse).users().add_guest(home, tensor.is_writable()),
        }
    }

    /// Notes that host memory is pinned, though its header may call it the CPU's.
    pub(crate) fn adopt_pinned(tensor: &DlTensor) {
        Self::attach(tensor, None, Reuse::AtOnce);
    }

    /// Notes that the producer may have work pending on any stream.
    pub(crate) fn adopt_unordered(tensor: &DlTensor) {
        // One of our own exports has a home already, and knows whom it was handed to.
        if let Some(order) = Self::of(tensor).ok().filter(|order| order.home.get().is_none()) {
            order.users().unordered = true;
        }
    }

    fn users(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn home(&self) -> Result<&Stream> {
        if let Some(home) = self.home.get() {
            return Ok(home);
        }
        let gpu = Gpu::of_memory(self.device, self.address)?;
        Ok(self.home.get_or_init(|| Stream::legacy(gpu)))
    }

    /// Makes later work on `stream` wait for home and for every other user that may write. With
    /// `readers_too`, it waits for them all, as it must before it overwrites or frees the memory.
    pub(crate) fn lead_to(&self, tensor: &DlTensor, stream: &Stream, readers_too: bool) -> Result<()> {
        let home = self.home()?;
        let users = self.users();
        let is_another = |&handle: &usize| handle != stream.handle().addr();
        let needs_device =
            users.unordered || users.writing_strangers.iter().any(is_another) || (readers_too && users.has_strangers);
        let others = users.guests.iter().filter(|guest| (guest.may_write || readers_too) && guest.stream != *home);
        let others: SmallVec<[_; 2]> = others.map(|guest| guest.stream.clone()).collect();
        drop(users);
        if needs_device {
            self.wait_for_device(tensor)?;
        }
        stream.wait_for(home, true)?;
        others.iter().try_for_each(|other| stream.wait_for(other, false).map(drop))
    }

    /// The one slow path.
    fn wait_for_device(&self, tensor: &DlTensor) -> Result<()> {
        let gpu = self.home()?.gpu;
        if Stream::any_known_capture(gpu) {
            return Err(CudaError::UntrackedStream.into());
        }
        let were_gone = tensor.is_sole_holder();
        tensor.run_blocking(|| gpu.synchronize())?;
        let mut users = self.users();
        users.unordered = false;
        if were_gone {
            (users.has_strangers, users.writing_strangers) = Default::default();
        }
        Ok(())
    }

    /// Makes home wait for the work now queued on `stream`. If a capture is in the way, or if the
    /// memory's reuse does not follow home, the release of the tensor deals with the stream.
    pub(crate) fn lead_home(&self, stream: &Stream) {
        let joined = self.home().and_then(|home| home.wait_for(stream, false)) == Ok(true);
        if !joined || matches!(self.reuse, Reuse::AtOnce) {
            self.users().add_guest(stream.clone(), !joined);
        }
    }

    /// Prepares the tensor for foreign code.
    pub(crate) fn hand_to(tensor: &DlTensor, consumer: Consumer) -> Result<()> {
        let (order, may_write) = (Self::of(tensor)?, tensor.is_writable());
        let home = order.home()?;
        if let Consumer::Known(stream) | Consumer::Patient(stream) | Consumer::Stranger(stream) = &consumer {
            order.lead_to(tensor, stream, false)?;
        }
        let mut users = order.users();
        match consumer {
            Consumer::Patient(_) => {}
            Consumer::Known(stream) | Consumer::Stranger(stream) if stream == *home => {
                if matches!(order.reuse, Reuse::AtOnce) {
                    users.add_guest(home.clone(), false);
                }
            }
            Consumer::Known(stream) => users.add_guest(stream, may_write),
            Consumer::Stranger(stream) => {
                (users.has_strangers, users.framework) = (true, tensor.framework);
                if may_write && !users.writing_strangers.contains(&stream.handle().addr()) {
                    users.writing_strangers.push(stream.handle().addr());
                }
            }
            Consumer::Unnamed => (users.has_strangers, users.framework) = (true, tensor.framework),
        }
        Ok(())
    }

    /// Forgets the users of memory that has moved to a new owner, which has waited for them.
    pub(crate) fn forget_users(&self) {
        drop(std::mem::take(&mut *self.users()));
    }
}

impl Users {
    fn add_guest(&mut self, stream: Stream, may_write: bool) {
        match self.guests.iter_mut().find(|guest| guest.view.is_none() && guest.stream == stream) {
            Some(guest) => guest.may_write |= may_write,
            None => self.guests.push(Guest { stream, view: None, may_write }),
        }
    }
}

/// Our own work on a tensor, on one stream. Home waits for it once this is dropped.
pub(super) struct Visit<'a> {
    order: &'a StreamOrder,
    pub(super) stream: Stream,
    number: u64,
}

impl<'a> Visit<'a> {
    pub(super) fn begin(tensor: &'a DlTensor, stream: Stream, borrow: ViewBorrow) -> Result<Self> {
        // The owner's lock could not keep queued work away, so it is not held.
        tensor.check_memory()?;
        let order = StreamOrder::of(tensor)?;
        order.lead_to(tensor, &stream, matches!(borrow, ViewBorrow::Exclusive { .. }))?;
        let mut users = order.users();
        users.views += 1;
        let number = users.views;
        users.guests.push(Guest { stream: stream.clone(), view: Some((number, borrow)), may_write: false });
        Ok(Self { order, stream, number })
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.order.lead_home(&self.stream);
        self.order.users().guests.retain(|guest| guest.view.as_ref().is_none_or(|view| view.0 != self.number));
    }
}

impl DeviceOrder for StreamOrder {
    fn wait_for_host(&self) -> Result<()> {
        // Memory that no driver knows of has no work pending. Any other failure may hide some.
        if self.home.get().is_none() && Gpu::owning(self.address)?.is_none() {
            return Ok(());
        }
        let (home, users) = (self.home()?, self.users());
        let needs_device = users.unordered || users.has_strangers;
        let guests: SmallVec<[_; 2]> = users.guests.iter().map(|guest| guest.stream.clone()).collect();
        drop(users);
        if needs_device {
            home.gpu.synchronize()
        } else {
            guests.iter().chain([home]).try_for_each(Stream::synchronize)
        }
    }

    fn release(self: Box<Self>, owner: Box<dyn Send>, bytes: usize) {
        super::retire::retire(self, owner, bytes);
    }
}

impl DlTensor {
    /// The tensor's home: the stream of the slice or the Candle device that it came from, or the
    /// one that was current in torch or CuPy when it was passed in. For any other import it is the
    /// legacy default stream.
    ///
    /// A view on this stream makes no event and no wait, and a graph capture records the work on it.
    ///
    /// ```no_run
    /// # use dlbridge::cuda::cudarc::driver::*;
    /// # fn scale(kernel: &CudaFunction, mut x: dlbridge::DlTensor) -> Result<(), dlbridge::Error> {
    /// let (stream, len) = (x.cuda_stream()?, x.len() as u32);
    /// let mut view = x.cuda_view_mut::<f32>(&stream)?;
    /// // SAFETY: the kernel takes `(float *x, unsigned len)`.
    /// unsafe { stream.launch_builder(kernel).arg(&mut view).arg(&len).launch(LaunchConfig::for_num_elems(len)) }?;
    /// # Ok(()) }
    /// ```
    pub fn cuda_stream(&self) -> Result<Arc<CudaStream>> {
        let home = StreamOrder::of(self)?.home()?.clone();
        // Work may follow on a bare pointer, as in a C call, so this counts as handing the tensor on.
        StreamOrder::hand_to(self, Consumer::Known(home.clone()))?;
        Ok(home.cudarc)
    }
}
