//! The Python framework that passed a tensor in, and when long work may release its GIL.

use std::any::Any;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The framework that an argument came from. Only work on such a handle releases the GIL.
pub(crate) struct SourceFramework {
    /// Runs its argument once, with the GIL released.
    pub(crate) run_detached: fn(&mut (dyn FnMut() + Send)),
    /// The Python layer's description of the framework.
    pub(crate) description: &'static (dyn Any + Send + Sync),
}

/// For a wait that has no handle: returns a framework if this thread holds the GIL. The Python layer sets it.
pub(crate) static FIND_IF_ATTACHED: OnceLock<fn() -> Option<&'static SourceFramework>> = OnceLock::new();

static LIVE_LOCK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Counts one held Candle lock for as long as it lives.
pub(crate) struct LockCounter(());

impl LockCounter {
    #[inline]
    pub(crate) fn increment() -> Self {
        LIVE_LOCK_COUNT.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for LockCounter {
    #[inline]
    fn drop(&mut self) {
        LIVE_LOCK_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `work`, which may take long, with the GIL released if there is a `framework` and no lock is held.
///
/// Holding Candle's read lock across a GIL release can deadlock with a writer that holds the GIL.
pub(crate) fn run_blocking<R: Send>(framework: Option<&SourceFramework>, work: impl FnOnce() -> R + Send) -> R {
    let Some(framework) = framework.filter(|_| LIVE_LOCK_COUNT.load(Ordering::Relaxed) == 0) else { return work() };
    let (mut work, mut result) = (Some(work), None);
    (framework.run_detached)(&mut || result = work.take().map(|work| work()));
    result.expect("`run_detached` calls its argument once")
}
