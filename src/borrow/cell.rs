//! Storage for the borrow behind a view that has no destructor, such as a slice.

#[cfg(not(all(test, dlbridge_loom)))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

#[cfg(all(test, dlbridge_loom))]
use loom::sync::atomic::AtomicU64;

use super::global::{get_first_trusted_id, lock_registry};
use super::guard::{ExclusiveBorrow, Registration, SharedBorrow};
use super::registry::BorrowId;

/// Ids count up from 1, so none reaches this bit.
const EXCLUSIVE: u64 = 1 << 63;

/// An optional borrow that can be stored and downgraded through a shared reference.
///
/// It is an atomic, and not a mutex, so that a handle stays small and each view after the first costs one load.
#[derive(Default)]
pub(crate) struct BorrowCell(AtomicU64);

impl BorrowCell {
    /// Makes an exclusive borrow shared, and returns whether the cell holds a borrow that is certainly live.
    ///
    /// A shared reference to the cell proves that the mutable view, which needed `&mut`, has ended.
    #[inline]
    pub(crate) fn downgrade(&self) -> bool {
        let state = self.0.load(Acquire);
        if state & EXCLUSIVE != 0 {
            self.downgrade_exclusive(state & !EXCLUSIVE);
        }
        state & !EXCLUSIVE >= get_first_trusted_id()
    }

    /// Threads may race here, and with `store_shared`, because each step is idempotent.
    fn downgrade_exclusive(&self, id: u64) {
        BorrowId::new(id).into_iter().for_each(|id| lock_registry().downgrade(id));
        self.0.fetch_and(!EXCLUSIVE, Release);
    }

    /// Stores `borrow`, and releases the previous one, which covers the same bytes and has been downgraded.
    #[inline]
    pub(crate) fn store_shared(&self, borrow: SharedBorrow) {
        drop(BorrowId::new(self.0.swap(borrow.into_id().get(), AcqRel)).map(Registration));
    }

    #[inline]
    pub(crate) fn store_exclusive(&mut self, borrow: ExclusiveBorrow) {
        self.clear();
        self.0.store(borrow.into_id().get() | EXCLUSIVE, Relaxed);
    }

    /// Releases the borrow, if there is one.
    #[inline]
    pub(crate) fn clear(&mut self) {
        #[cfg(not(all(test, dlbridge_loom)))]
        let state = std::mem::take(self.0.get_mut());
        #[cfg(all(test, dlbridge_loom))]
        let state = self.0.with_mut(std::mem::take);
        drop(BorrowId::new(state & !EXCLUSIVE).map(Registration));
    }
}

impl Drop for BorrowCell {
    #[inline]
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(all(test, dlbridge_loom))]
mod tests {
    use loom::sync::Arc;

    use super::*;
    use crate::borrow::guard::is_borrowed;
    use crate::layout::Layout;

    fn create_layout() -> Layout {
        Layout::from_slice(std::ptr::dangling::<u8>(), 1)
    }

    /// Runs `work` on two threads at once, and checks that dropping the cell leaves no borrow.
    fn model_two_threads(create_cell: fn() -> BorrowCell, work: fn(&BorrowCell)) {
        loom::model(move || {
            let cell = Arc::new(create_cell());
            let other = cell.clone();
            let thread = loom::thread::spawn(move || work(&other));
            work(&cell);
            thread.join().unwrap();
            drop(cell);
            assert!(!is_borrowed(create_layout().address_range()));
        });
    }

    #[test]
    fn racing_stores_keep_one_borrow() {
        model_two_threads(BorrowCell::default, |cell| {
            if !cell.downgrade() {
                cell.store_shared(SharedBorrow::acquire(&create_layout()).unwrap());
            }
            assert!(ExclusiveBorrow::acquire(&create_layout()).is_err());
        });
    }

    #[test]
    fn racing_downgrades_allow_readers() {
        let create_cell = || {
            let mut cell = BorrowCell::default();
            cell.store_exclusive(ExclusiveBorrow::acquire(&create_layout()).unwrap());
            cell
        };
        model_two_threads(create_cell, |cell| {
            assert!(cell.downgrade());
            assert!(SharedBorrow::acquire(&create_layout()).is_ok());
        });
    }
}
