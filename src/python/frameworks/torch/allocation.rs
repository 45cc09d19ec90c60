//! Sharing the ownership of the memory behind a torch storage.
//!
//! Holding a storage does not hold its memory: `share_memory_()`, `resize_()` and an `out=` that
//! grows all free it. A storage frees by calling a deleter with a context, and torch lets a library
//! wrap that deleter (`DataPtr::compare_exchange_deleter`, in `Allocator.h`). The wrapper only gives
//! up a reference, and whoever drops the last one calls the original:
//!
//! ```text
//!  torch's storage ──> the wrapper ──> REGISTRY ──┐
//!                                                 ├──> Allocation ──> the original deleter
//!  our handles ───────────────────────────────────┘
//! ```
//!
//! The address and the context stay as they were. torch recognizes some memory by its deleter, so only
//! registered deleters are wrapped. All extensions use the functions of the first one that was loaded.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use spin::mutex::{SpinMutex, SpinMutexGuard};
use spin::relax::Yield;
use triomphe::Arc;

use crate::python::runtime::modules::share_between_extensions;
use crate::python::runtime::release::DropAttached;

type Deleter = unsafe extern "C" fn(*mut c_void);

/// Other extensions, and other releases, rely on the layouts of the two structs below under this name.
const API_NAME: &CStr = c"_dlbridge_torch_allocations_v1";

/// Memory that torch allocated or took over. Dropping it may wait for the GIL.
#[repr(C)]
pub(super) struct Allocation {
    pub(super) deleter: Deleter,
    pub(super) context: *mut c_void,
    /// Whether the storage has given up this memory.
    is_abandoned: AtomicBool,
}

#[repr(C)]
pub(super) struct AllocationApi {
    /// Allows the deleter at this address to be wrapped.
    pub(super) register_deleter: extern "C" fn(usize),
    acquire: unsafe extern "C" fn(&AtomicPtr<c_void>, *mut c_void) -> Option<NonNull<Allocation>>,
    release: unsafe extern "C" fn(NonNull<Allocation>),
}

// SAFETY: torch itself calls a deleter on whichever thread drops the storage.
unsafe impl Send for Allocation {}
// SAFETY: the pointer does not change, and the flag is atomic.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the storage gave up this one call when its deleter was replaced.
        unsafe { (self.deleter)(self.context) }
    }
}

/// One reference to an allocation.
pub(super) struct AllocationRef(NonNull<Allocation>, &'static AllocationApi);

// SAFETY: it is an `Arc<Allocation>`, whose last reference is released while attached.
unsafe impl Send for AllocationRef {}
// SAFETY: `Allocation` is `Sync`.
unsafe impl Sync for AllocationRef {}

impl AllocationRef {
    #[inline]
    pub(super) fn get(&self) -> &Allocation {
        // SAFETY: this reference keeps the allocation alive.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.get().is_abandoned.load(Relaxed)
    }
}

impl Drop for AllocationRef {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointer came from the same table's `acquire`, and is released once.
        unsafe { (self.1.release)(self.0) }
    }
}

impl AllocationApi {
    pub(super) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static OWN: AllocationApi =
            AllocationApi { register_deleter, acquire: acquire_reference, release: release_reference };
        // SAFETY: the table is static, and a capsule of this name holds one, in an extension that is never unloaded.
        unsafe {
            let own = PyCapsule::new_with_pointer(py, NonNull::from(&OWN).cast(), API_NAME)?;
            let shared = share_between_extensions(&API_NAME.to_string_lossy(), own.into_any())?;
            Ok(shared.cast::<PyCapsule>()?.pointer_checked(Some(API_NAME))?.cast().as_ref())
        }
    }

    /// A reference to a storage's memory. `None` if it owns none, or its deleter is not registered.
    ///
    /// # Safety
    ///
    /// `deleter` is the field of a live storage, and `context` is that storage's context.
    #[inline]
    pub(super) unsafe fn acquire(
        &'static self,
        deleter: &AtomicPtr<c_void>,
        context: *mut c_void,
    ) -> Option<AllocationRef> {
        // SAFETY: the caller guarantees the function's conditions.
        unsafe { (self.acquire)(deleter, context) }.map(|allocation| AllocationRef(allocation, self))
    }
}

struct Registry {
    /// The storages' own references, by their contexts.
    allocations: BTreeMap<usize, Arc<Allocation>>,
    deleters: Vec<usize>,
}

/// Unlike std's mutex, this one can be unlocked without its guard after a `fork`.
static REGISTRY: SpinMutex<Registry, Yield> =
    SpinMutex::new(Registry { allocations: BTreeMap::new(), deleters: Vec::new() });

/// No deleter and no Python may run under this lock.
#[inline]
fn lock_registry() -> SpinMutexGuard<'static, Registry, Yield> {
    REGISTRY.lock()
}

extern "C" fn register_deleter(address: usize) {
    #[cfg(unix)]
    fork::HANDLERS.register();
    let deleters = &mut lock_registry().deleters;
    if !deleters.contains(&address) {
        deleters.push(address);
    }
}

unsafe extern "C" fn acquire_reference(
    deleter: &AtomicPtr<c_void>,
    context: *mut c_void,
) -> Option<NonNull<Allocation>> {
    let mut registry = lock_registry();
    let (current, wrapper) = (deleter.load(Relaxed), abandon_allocation as Deleter as *mut c_void);
    let allocation = match registry.allocations.get(&context.addr()) {
        // Slices of one storage have the same context, and only the first is wrapped.
        Some(allocation) if allocation.deleter as *mut c_void == current => return None,
        Some(allocation) => allocation.clone(),
        None if context.is_null() || !registry.deleters.contains(&current.addr()) => return None,
        None => {
            deleter.compare_exchange(current, wrapper, Relaxed, Relaxed).ok()?;
            // SAFETY: a registered deleter is a function of this type.
            let deleter = unsafe { std::mem::transmute::<*mut c_void, Deleter>(current) };
            let allocation = Arc::new(Allocation { deleter, context, is_abandoned: AtomicBool::new(false) });
            registry.allocations.entry(context.addr()).or_insert(allocation).clone()
        }
    };
    NonNull::new(Arc::into_raw(allocation).cast_mut())
}

unsafe extern "C" fn release_reference(allocation: NonNull<Allocation>) {
    // SAFETY: the pointer is a reference from `acquire_reference`.
    drop(Arc::into_unique(unsafe { Arc::from_raw(allocation.as_ptr()) }).map(DropAttached::new));
}

/// The deleter that a wrapped storage has.
unsafe extern "C" fn abandon_allocation(context: *mut c_void) {
    let allocation = lock_registry().allocations.remove(&context.addr());
    allocation.inspect(|allocation| allocation.is_abandoned.store(true, Relaxed));
}

/// torch frees on threads that have no GIL, so one could hold the lock as another forks.
#[cfg(unix)]
mod fork {
    pub(super) static HANDLERS: crate::fork::ForkHandlers = crate::fork::ForkHandlers::new(lock, unlock, unlock);

    extern "C" fn lock() {
        std::mem::forget(super::lock_registry());
    }

    extern "C" fn unlock() {
        // SAFETY: `lock` ran on this thread just before the fork, and forgot its guard.
        unsafe { super::REGISTRY.force_unlock() };
    }
}
