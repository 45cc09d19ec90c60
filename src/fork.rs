//! Keeping a process-wide lock usable in the child of a `fork`.
//!
//! The forking thread holds the lock across the fork. Otherwise the child could inherit it locked
//! by a thread that no longer exists.

use std::sync::atomic::{AtomicBool, Ordering};

/// The handlers that run before a fork, after it in the parent, and after it in the child.
pub(crate) struct ForkHandlers {
    handlers: [extern "C" fn(); 3],
    is_registered: AtomicBool,
}

impl ForkHandlers {
    pub(crate) const fn new(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) -> Self {
        Self { handlers: [before, in_parent, in_child], is_registered: AtomicBool::new(false) }
    }

    /// Registers the handlers on the first call. A child could inherit a `Once` in its running state.
    #[inline]
    pub(crate) fn register(&self) {
        if !self.is_registered.load(Ordering::Relaxed) && !self.is_registered.swap(true, Ordering::Relaxed) {
            let [before, in_parent, in_child] = self.handlers;
            // SAFETY: the handlers are safe functions without arguments, which cannot unwind.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        }
    }
}
