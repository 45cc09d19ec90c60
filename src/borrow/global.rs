//! The process's registry behind its mutex, and what a `fork` does to it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(all(test, dlbridge_loom))]
use loom::sync::{Mutex, MutexGuard};

use super::registry::Registry;

/// Unlike std's, this mutex unlocks with a plain store, so each view takes two fewer atomic exchanges. A waiter yields.
#[cfg(not(all(test, dlbridge_loom)))]
type Mutex<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;
#[cfg(not(all(test, dlbridge_loom)))]
type MutexGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, spin::relax::Yield>;

#[cfg(not(all(test, dlbridge_loom)))]
static REGISTRY: Mutex<Registry> = Mutex::new(Registry::new());
#[cfg(all(test, dlbridge_loom))]
loom::lazy_static! {
    static ref REGISTRY: Mutex<Registry> = Mutex::new(Registry::new());
}

/// Only written in the child of a `fork`, while that has one thread.
static FIRST_TRUSTED_ID: AtomicU64 = AtomicU64::new(1);

/// A borrow with a lower id may have been removed by a `fork`.
#[inline]
pub(super) fn get_first_trusted_id() -> u64 {
    FIRST_TRUSTED_ID.load(Relaxed)
}

/// No code outside this module runs under the lock.
#[inline]
pub(super) fn lock_registry() -> MutexGuard<'static, Registry> {
    #[cfg(all(unix, not(dlbridge_loom)))]
    fork::HANDLERS.register();
    #[cfg(all(test, dlbridge_loom))]
    return REGISTRY.lock().unwrap();
    #[cfg(not(all(test, dlbridge_loom)))]
    REGISTRY.lock()
}

#[cfg(all(unix, not(dlbridge_loom)))]
pub(super) use fork::get_thread_id;

/// Without `fork`, no borrow needs a thread.
#[cfg(not(all(unix, not(dlbridge_loom))))]
pub(super) fn get_thread_id() -> u64 {
    0
}

/// The child of a `fork` has only the forking thread, so the borrows of the other running threads
/// would never end there, and are removed. A thread that had exited passed its borrows on, so those stay.
#[cfg(all(unix, not(dlbridge_loom)))]
mod fork {
    use std::cell::Cell;

    use super::{FIRST_TRUSTED_ID, MutexGuard, Registry, Relaxed, lock_registry};
    use crate::fork::ForkHandlers;

    pub(super) static HANDLERS: ForkHandlers = ForkHandlers::new(before_fork, in_parent, in_child);

    thread_local! {
        /// Zero until the thread's first borrow. It has no destructor, so it is quicker to read than `REGISTRATION`.
        static THREAD_ID: Cell<u64> = const { Cell::new(0) };
        static REGISTRATION: Registration = const { Registration };
        static GUARD: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
    }

    /// A nonzero number that no other thread has had.
    #[inline]
    pub(in crate::borrow) fn get_thread_id() -> u64 {
        match THREAD_ID.get() {
            0 => register_thread(),
            thread_id => thread_id,
        }
    }

    #[cold]
    fn register_thread() -> u64 {
        let will_unregister = REGISTRATION.try_with(|_| ()).is_ok();
        let mut registry = lock_registry();
        let thread_id = registry.create_id().get();
        registry.running_threads.extend(will_unregister.then_some(thread_id));
        THREAD_ID.set(thread_id);
        thread_id
    }

    struct Registration;

    impl Drop for Registration {
        fn drop(&mut self) {
            lock_registry().running_threads.retain(|&thread_id| thread_id != THREAD_ID.get());
        }
    }

    extern "C" fn before_fork() {
        let _ = GUARD.try_with(|guard| guard.set(Some(lock_registry())));
    }

    extern "C" fn in_parent() {
        let _ = GUARD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        if let Ok(Some(mut registry)) = GUARD.try_with(Cell::take) {
            registry.remove_other_threads(THREAD_ID.get());
            FIRST_TRUSTED_ID.store(registry.create_id().get(), Relaxed);
        }
    }
}
