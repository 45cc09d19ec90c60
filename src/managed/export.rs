//! The allocation behind each managed tensor that this crate creates.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use super::abi::{Abi, Deleter};
use crate::borrow::SharedBorrow;
use crate::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED as PADDED,
    DLPACK_FLAG_BITMASK_READ_ONLY as READ_ONLY,
};
use crate::layout::{HeaderDims, Layout};
use crate::tensor::buffer::Buffer;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

/// A read lock on memory that a managed tensor borrows.
pub(crate) trait LockedSource: Send + Sync {
    /// A handle on the same elements, which holds no lock.
    fn to_handle(&self) -> crate::error::Result<DlTensor>;
}

/// What keeps an export's memory valid.
pub(crate) enum Source {
    /// The lifetime of the managed tensor.
    Borrowed,
    /// The lifetime of the managed tensor, and a lock.
    Locked(Box<dyn LockedSource>),
    /// A buffer that nothing else can access. It needs no handle, which saves an allocation and all borrows.
    Buffer(Buffer),
    /// A handle, which also keeps the borrows of the managed tensor's views.
    Tensor { _export_borrow: Option<SharedBorrow>, tensor: DlTensor },
}

impl Source {
    #[inline]
    pub(super) fn from_tensor(tensor: DlTensor, access: Access) -> Self {
        Self::Tensor { _export_borrow: access.borrow_for_export(tensor.layout()), tensor }
    }

    /// Replaces a lock with a handle. If that cannot be created, the lock stays.
    #[cold]
    pub(super) fn unlock(&mut self) {
        if let Self::Locked(locked) = self
            && let Ok(tensor) = locked.to_handle()
        {
            *self = Self::from_tensor(tensor, Access::Shared);
        }
    }
}

/// A managed struct, followed by its shape and strides and its source. `manager_ctx` points to this too.
#[repr(C)]
pub(super) struct Export<M> {
    managed: M,
    pub(super) dims: HeaderDims,
    /// The flags that `managed` was given.
    pub(super) flags: u64,
    /// Unlike the flags, this survives the legacy ABI.
    pub(super) access: Access,
    pub(super) source: Source,
}

impl<M: Abi> Export<M> {
    /// Allocates an export with `extra_flags` beside those that `layout` and `access` imply.
    #[inline]
    pub(super) fn create(layout: &Layout, access: Access, extra_flags: u64, source: Source) -> NonNull<M> {
        let read_only = if access == Access::Writable { 0 } else { READ_ONLY };
        let flags = extra_flags | read_only | if layout.padded { PADDED } else { 0 };
        let export = NonNull::from(Box::leak(Box::<Self>::new_uninit())).cast::<Self>();
        let this = export.as_ptr();
        // SAFETY: this initializes each field of a new allocation. `dims` is at its final address
        // before the header points to it.
        unsafe {
            (&raw mut (*this).dims).write(HeaderDims::default());
            let header = (*this).dims.write_header(layout);
            (&raw mut (*this).managed).write(M::new(header, flags, this.cast(), Self::get_deleter()));
            (&raw mut (*this).flags).write(flags);
            (&raw mut (*this).access).write(access);
            (&raw mut (*this).source).write(source);
        }
        export.cast()
    }

    /// The export that starts with `managed`, if this crate created it.
    ///
    /// # Safety
    ///
    /// `managed` is live.
    #[inline]
    pub(super) unsafe fn find(managed: NonNull<M>) -> Option<NonNull<Self>> {
        // SAFETY: the caller guarantees that the struct is live.
        let deleter = unsafe { M::read_deleter(managed.as_ptr()) }?;
        std::ptr::fn_addr_eq(deleter, Self::get_deleter()).then(|| managed.cast())
    }

    #[inline]
    fn get_deleter() -> Deleter<M> {
        let deleter = if M::IS_VERSIONED { delete_versioned as *const () } else { delete_legacy as *const () };
        // SAFETY: `Abi` is sealed, so `IS_VERSIONED` identifies `M`, which is the function's parameter type.
        unsafe { std::mem::transmute::<*const (), Deleter<M>>(deleter) }
    }

    /// # Safety
    ///
    /// `managed` is null, or is from [`create`](Self::create) and is not used again.
    #[inline]
    unsafe fn delete(managed: *mut M) {
        if !managed.is_null() {
            // SAFETY: the export starts with `managed`, and was allocated as a box.
            let export = unsafe { Box::from_raw(managed.cast::<Self>()) };
            // A panic in an owner's destructor has been reported by now, and must not unwind into C.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(export)));
        }
    }
}

// The deleters are neither generic nor inlined, so that each has one address by which `find` recognizes it.

#[inline(never)]
unsafe extern "C" fn delete_versioned(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: DLPack requires the consumer to pass the managed tensor that has this deleter, once.
    unsafe { Export::delete(managed) }
}

#[inline(never)]
unsafe extern "C" fn delete_legacy(managed: *mut DLManagedTensor) {
    // SAFETY: DLPack requires the consumer to pass the managed tensor that has this deleter, once.
    unsafe { Export::delete(managed) }
}
