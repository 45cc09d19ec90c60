//! The two guards. Each acquires its borrow in a constructor, and releases it in `Drop`.

use std::mem::ManuallyDrop;
use std::ops::Range;

use super::global::{get_thread_id, lock_registry};
use super::region::MemoryRegion;
use super::registry::{BorrowId, BorrowInfo, BorrowKind};
use crate::error::{Error, Result};
use crate::layout::Layout;

/// Prevents exclusive borrows of some bytes.
pub(crate) struct SharedBorrow(Registration);

/// Prevents all other borrows of some bytes.
pub(crate) struct ExclusiveBorrow(Registration);

/// One entry of the registry.
pub(super) struct Registration(pub(super) BorrowId);

impl Registration {
    fn acquire(layout: &Layout, kind: BorrowKind, is_for_thread: bool) -> Option<Self> {
        let (region, thread_id) = (MemoryRegion::from_layout(layout), if is_for_thread { get_thread_id() } else { 0 });
        let mut registry = lock_registry();
        let has_conflict = registry.has_overlap(&region, |other| kind.conflicts_with(other));
        (!has_conflict).then(|| Self(registry.insert(region, BorrowInfo { kind, thread_id })))
    }

    fn acquire_unchecked(layout: &Layout, kind: BorrowKind) -> Self {
        let region = MemoryRegion::from_layout(layout);
        Self(lock_registry().insert(region, BorrowInfo { kind, thread_id: 0 }))
    }

    /// Leaves the entry in the registry.
    #[inline]
    fn into_id(self) -> BorrowId {
        ManuallyDrop::new(self).0
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock_registry().remove(self.0);
    }
}

impl SharedBorrow {
    /// For a view that this thread takes.
    #[inline]
    pub(crate) fn acquire(layout: &Layout) -> Result<Self> {
        match Registration::acquire(layout, BorrowKind::Shared, true) {
            Some(registration) => Ok(Self(registration)),
            None => Err(Error::Borrowed),
        }
    }

    /// For another library that reads the memory. The borrow belongs to no thread, so it survives a `fork`.
    pub(crate) fn acquire_for_library(layout: &Layout) -> Result<Self> {
        Registration::acquire(layout, BorrowKind::Shared, false).map(Self).ok_or(Error::Borrowed)
    }

    /// Blocks later exclusive borrows, and ignores a current one. It grants no access by itself.
    pub(crate) fn acquire_unchecked(layout: &Layout) -> Self {
        Self(Registration::acquire_unchecked(layout, BorrowKind::Shared))
    }

    /// As [`acquire_unchecked`](Self::acquire_unchecked), for an export, which [`is_borrowed`] ignores.
    pub(crate) fn acquire_for_export(layout: &Layout) -> Self {
        Self(Registration::acquire_unchecked(layout, BorrowKind::Export))
    }

    #[inline]
    pub(super) fn into_id(self) -> BorrowId {
        self.0.into_id()
    }
}

impl ExclusiveBorrow {
    #[inline]
    pub(crate) fn acquire(layout: &Layout) -> Result<Self> {
        match Registration::acquire(layout, BorrowKind::Exclusive, true) {
            Some(registration) => Ok(Self(registration)),
            None => Err(Error::Borrowed),
        }
    }

    #[inline]
    pub(super) fn into_id(self) -> BorrowId {
        self.0.into_id()
    }
}

/// Whether any live borrow of Rust code covers one of these addresses.
pub(crate) fn is_borrowed(addresses: Range<usize>) -> bool {
    lock_registry().has_overlap(&MemoryRegion::from_range(addresses), |kind| kind != BorrowKind::Export)
}
