//! Releasing a tensor's memory without harming the work that is queued on it.

use std::sync::PoisonError;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::driver::{Event, Gpu, RelaxedCapture};
use super::order::{Reuse, StreamOrder, Users};
use super::stream::Stream;
use crate::deferred_drop::{self, Pending};
use crate::error::Result;
use crate::tensor::framework::{FIND_IF_ATTACHED, run_blocking};

/// The tensors that are in the release queue.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// A tensor whose last handle is gone.
struct Retiring {
    home: Stream,
    reuse: Reuse,
    users: Users,
    /// Work that must be over, as opposed to ordered, before the memory goes.
    events: Vec<Event>,
    context: Box<dyn Send>,
}

pub(super) fn retire(order: Box<StreamOrder>, context: Box<dyn Send>, bytes: usize) {
    let StreamOrder { home, reuse, users, .. } = *order;
    let mut users = users.into_inner().unwrap_or_else(PoisonError::into_inner);
    let is_unused = users.guests.is_empty() && !users.has_strangers && !matches!(reuse, Reuse::Freed { .. });
    let Some(home) = home.into_inner().filter(|_| !is_unused) else {
        // A foreign deleter may call the driver, which would otherwise break any thread's capture.
        let _relaxed = (matches!(reuse, Reuse::AtOnce) && Gpu::in_use().next().is_some()).then(RelaxedCapture::enter);
        return drop(context);
    };
    users.guests.iter_mut().for_each(|guest| guest.view = None);
    let mut retiring = Retiring { home, reuse, users, events: Vec::new(), context };
    if retiring.is_ready() {
        return retiring.finish();
    }
    WAITING.fetch_add(1, Ordering::SeqCst);
    let queued = Box::new(Queued(Some(retiring)));
    deferred_drop::defer_until_ready(std::ptr::from_ref(&*queued).addr(), bytes, queued);
}

impl Retiring {
    /// Does whatever can be done now. A driver call that fails is tried again: it says nothing of the work.
    fn is_ready(&mut self) -> bool {
        let (Ok(_current), _relaxed) = (self.home.gpu.bind(), RelaxedCapture::enter()) else { return false };
        let follows_home = !matches!(self.reuse, Reuse::AtOnce);
        self.users.guests.retain(|guest| {
            if follows_home && self.home.wait_for(&guest.stream, false) == Ok(true) {
                return false;
            }
            let Ok(Some(event)) = guest.stream.mark() else { return true };
            self.events.push(event);
            false
        });
        self.events.retain(|event| !event.has_passed());
        let others_are_done = self.users.guests.is_empty() && self.events.is_empty();
        others_are_done && self.can_wait_for_strangers() && self.can_free()
    }

    fn can_wait_for_strangers(&self) -> bool {
        !self.users.has_strangers || (self.home.is_idle() && !Stream::any_known_capture(self.home.gpu))
    }

    /// Also orders the free after home, which matters if that is another stream, or the per-thread one.
    fn can_free(&self) -> bool {
        let Reuse::Freed { stream, from_capture } = &self.reuse else { return true };
        (*from_capture || stream.is_idle()) && stream.wait_for(&self.home, false) == Ok(true)
    }

    fn finish(self) {
        let gpu = self.home.gpu;
        // cudarc frees without making the device current, and other threads' captures must not refuse the free.
        let (_current, _relaxed) = (gpu.bind(), RelaxedCapture::enter());
        // If the wait fails, the memory may still be in use, so it is never reused.
        if self.users.has_strangers && run_blocking(self.users.framework, || gpu.synchronize()).is_err() {
            return std::mem::forget(self.context);
        }
        if let Reuse::Freed { stream, .. } = &self.reuse {
            stream.prepare_for_thread_end();
        }
        drop(self);
    }
}

struct Queued(Option<Retiring>);

impl Pending for Queued {
    fn is_ready(&mut self) -> bool {
        self.0.as_mut().is_none_or(Retiring::is_ready)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Retiring::finish);
        WAITING.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Releases every CUDA tensor that has been dropped so far, waiting for the devices if any needs that.
///
/// That happens by itself in the background, so this is only for measuring memory, or for retrying
/// an allocation at once. Do not call it during a graph capture.
pub fn flush() -> Result<()> {
    let framework = FIND_IF_ATTACHED.get().and_then(|find| find());
    run_blocking(framework, || {
        // Releasing one tensor can drop another, which then has work of its own to wait for.
        deferred_drop::sweep();
        while WAITING.load(Ordering::SeqCst) != 0 {
            Gpu::in_use().try_for_each(Gpu::synchronize)?;
            if deferred_drop::sweep() == 0 {
                break;
            }
        }
        Ok::<_, crate::Error>(())
    })?;
    if framework.is_some() {
        deferred_drop::drain_gil_queue();
    }
    Ok(())
}
