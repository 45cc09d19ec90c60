//! The checks, borrows and locks behind every view and copy.
//!
//! Two mechanisms keep a reader safe. A borrow excludes the writers that use this crate. The owner's
//! lock excludes Candle, which writes through `&self`, and is needed only while Candle shares the
//! storage. A lock is stored only in a [`ReadGuard`], and never on a handle.

use super::framework::run_blocking;
use super::handle::DlTensor;
use super::owner::{Access, KeepAlive, OwnerHooks, Sharing};
use crate::borrow::{ExclusiveBorrow, SharedBorrow};
use crate::copy;
use crate::deferred_drop;
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::layout::Layout;

/// Keeps all Rust code from writing to a tensor's elements. It must be dropped before the tensor is.
pub(crate) struct ReadGuard {
    /// `None` for a snapshot, which nothing else can reach.
    borrow: Option<SharedBorrow>,
    keep_alive: Option<KeepAlive>,
}

impl ReadGuard {
    /// Another guard on the same elements, whose layout is `layout`.
    pub(crate) fn duplicate(&self, layout: &Layout) -> Self {
        let borrow = self.borrow.as_ref().map(|_| SharedBorrow::acquire_unchecked(layout));
        Self { borrow, keep_alive: self.keep_alive.clone() }
    }
}

impl Access {
    #[inline]
    pub(crate) fn check_writable(self) -> Result<()> {
        match self {
            Self::Writable => Ok(()),
            Self::Shared | Self::ReadOnly => Err(Error::ReadOnly),
            Self::Unknown => Err(Error::MaybeReadOnly),
        }
    }

    /// The borrow that an export holds, so that [`Shared`](Self::Shared) data cannot return as writable.
    #[inline]
    pub(crate) fn borrow_for_export(self, layout: &Layout) -> Option<SharedBorrow> {
        (self == Self::Shared).then(|| SharedBorrow::acquire_for_export(layout))
    }
}

impl DlTensor {
    /// Releases the borrow behind the slices and views that were taken from this handle.
    ///
    /// Such a view has no destructor, so its handle keeps the borrow until it is dropped, or until this
    /// is called. `DlArray` and `DlArrayMut` release their own borrows.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::DlTensor;
    /// let mut writer = DlTensor::from(vec![1u8, 2]);
    /// let mut reader = writer.clone();
    /// assert_eq!(reader.as_slice::<u8>()?, [1, 2]);
    /// assert!(writer.as_slice_mut::<u8>().is_err());
    /// reader.end_views();
    /// writer.as_slice_mut::<u8>()?.fill(0);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn end_views(&mut self) {
        self.borrow.clear();
        self.snapshot.take();
    }

    /// See [`run_blocking`].
    pub(crate) fn run_blocking<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        run_blocking(self.framework, work)
    }

    /// Returns once the host may read the memory. It may release the GIL, so no lock is held yet.
    #[inline]
    pub(crate) fn wait_for_host(&self) -> Result<()> {
        if !self.device().is(Device::CPU) || self.order().is_some() {
            self.wait_for_device()?;
        }
        Ok(())
    }

    /// As [`wait_for_host`](Self::wait_for_host), but does nothing for memory that only a device can access.
    pub(super) fn wait_if_on_host(&self) -> Result<()> {
        if self.device().is_host_accessible() { self.wait_for_host() } else { Ok(()) }
    }

    fn wait_for_device(&self) -> Result<()> {
        self.layout().check_on_host()?;
        if let Some(order) = self.order() {
            self.run_blocking(|| order.wait_for_host())?;
        }
        self.context.hooks().map_or(Ok(()), |owner| owner.check_host_access(self.device()))
    }

    /// Fails if the owner has moved or freed the memory.
    #[inline]
    pub(crate) fn check_memory(&self) -> Result<()> {
        self.context.hooks().map_or(Ok(()), OwnerHooks::check_memory)
    }

    /// Shows the registry that this handle's mutable view has ended, as `&self` proves.
    #[inline]
    pub(crate) fn end_mutable_view(&self) {
        self.borrow.downgrade();
    }

    #[inline]
    pub(crate) fn borrow_shared(&self) -> Result<SharedBorrow> {
        self.end_mutable_view();
        SharedBorrow::acquire(self.layout())
    }

    /// The only condition for a write. No lock is needed: Candle does not share writable storage,
    /// and cannot get it back during a borrow.
    #[inline]
    pub(crate) fn borrow_exclusive(&mut self) -> Result<ExclusiveBorrow> {
        self.end_views();
        self.access().check_writable()?;
        self.layout().check_no_overlap()?;
        let borrow = ExclusiveBorrow::acquire(self.layout()).or_else(|_| {
            // The conflict may be with a loan that has ended, and only waits to be dropped.
            deferred_drop::sweep();
            ExclusiveBorrow::acquire(self.layout())
        })?;
        if let Some(owner) = self.context.hooks() {
            owner.check_memory()?;
            owner.before_write()?;
        }
        Ok(borrow)
    }

    /// Adds the owner's lock, if it needs one, to a borrow of this tensor.
    #[inline(always)]
    pub(crate) fn lock(&self, borrow: SharedBorrow) -> Result<ReadGuard> {
        let mut guard = ReadGuard { borrow: Some(borrow), keep_alive: None };
        if let Some(owner) = self.context.hooks().filter(|owner| owner.needs_checks()) {
            guard.keep_alive = owner.lock_if_shared()?;
        }
        Ok(guard)
    }

    /// Makes the memory readable on the host, for the duration of one call.
    #[inline(always)]
    pub(crate) fn lock_on_host(&self) -> Result<ReadGuard> {
        let borrow = self.borrow_shared()?;
        self.wait_for_host()?;
        self.lock(borrow)
    }

    /// Calls `create_view` with valid `T`s that nothing writes while the returned guard and this handle live.
    ///
    /// The user decides how long that is, so a lock that a program would wait for is replaced by a snapshot.
    #[inline(always)]
    pub(crate) fn read_guarded<T: Element, V>(&self, create_view: impl FnOnce(&Layout) -> V) -> Result<(V, ReadGuard)> {
        self.layout().check_host_view::<T>()?;
        let (mut guard, mut layout, snapshot_storage);
        (guard, layout) = (self.lock_on_host()?, self.layout());
        if guard.keep_alive.is_some() && (self.framework.is_some() || self.context.get_sharing() == Sharing::Variable) {
            drop(guard);
            let snapshot = std::sync::Arc::new(self.copy()?);
            (guard, snapshot_storage) = (ReadGuard { borrow: None, keep_alive: Some(snapshot.clone()) }, snapshot);
            layout = snapshot_storage.layout();
        }
        // SAFETY: the guard makes the memory readable on the host.
        unsafe { check_values::<T>(layout) }?;
        Ok((create_view(layout), guard))
    }

    /// Gives exclusive access to valid `T`s on the host while the borrow and this handle live.
    #[inline]
    pub(crate) fn write_guarded<T: Element>(&mut self) -> Result<ExclusiveBorrow> {
        self.layout().check_host_view::<T>()?;
        let borrow = self.borrow_exclusive()?;
        self.wait_for_host()?;
        // SAFETY: the host may read the memory, and the borrow excludes writers.
        unsafe { check_values::<T>(self.layout()) }?;
        Ok(borrow)
    }

    /// Returns the layout of valid `T`s that nothing writes until this handle is dropped or borrowed mutably.
    #[inline]
    pub(crate) fn read_unguarded<T: Element>(&self) -> Result<&Layout> {
        self.layout().check_host_view::<T>()?;
        let layout = self.borrow_on_handle()?;
        // SAFETY: the host may read the memory, and the handle's borrow excludes writers.
        unsafe { check_values::<T>(layout) }?;
        Ok(layout)
    }

    /// As [`read_unguarded`](Self::read_unguarded), for any dtype and device.
    #[inline]
    pub(crate) fn borrow_on_handle(&self) -> Result<&Layout> {
        // An earlier view has made the checks, unless a device has been given work, or a framework has run, since.
        let may_have_moved = || self.framework.is_some() && self.context.hooks().is_some_and(OwnerHooks::needs_checks);
        if self.borrow.downgrade() && self.order().is_none() && !may_have_moved() {
            Ok(self.layout())
        } else {
            self.acquire_on_handle()
        }
    }

    fn acquire_on_handle(&self) -> Result<&Layout> {
        if let Some(snapshot) = self.snapshot.get() {
            return Ok(&snapshot.layout);
        }
        let borrow = self.borrow_shared()?;
        self.wait_if_on_host()?;
        if !self.context.hooks().is_some_and(OwnerHooks::needs_checks) {
            self.borrow.store_shared(borrow);
            return Ok(self.layout());
        }
        // The sharing is read after the borrow is acquired, which keeps it exclusive from then on.
        match self.context.get_sharing() {
            Sharing::Exclusive => self.check_memory()?,
            // No Rust reference reaches such memory, and no lock could hold back a device's queued work.
            _ if !self.device().is_host_accessible() => self.check_memory()?,
            _ if self.framework.is_some() => {
                let snapshot = self.copy()?.into_context();
                return Ok(&self.snapshot.get_or_init(|| snapshot).layout);
            }
            Sharing::Shared => return Err(Error::SharedStorage { dtype: self.dtype() }),
            Sharing::Variable => return Err(Error::Variable { dtype: self.dtype() }),
        }
        self.borrow.store_shared(borrow);
        Ok(self.layout())
    }

    /// Returns the layout of valid `T`s that nothing else accesses until this handle is next used.
    #[inline]
    pub(crate) fn write_unguarded<T: Element>(&mut self) -> Result<&Layout> {
        let borrow = self.write_guarded::<T>()?;
        self.borrow.store_exclusive(borrow);
        Ok(self.layout())
    }
}

/// Checks that every element is a valid `T`.
///
/// # Safety
///
/// The host may read the memory of `layout`, and nothing writes to it during the call.
#[inline]
pub(crate) unsafe fn check_values<T: Element>(layout: &Layout) -> Result<()> {
    // SAFETY: the caller guarantees that every byte of the tensor is readable.
    if T::DTYPE == DType::BOOL { unsafe { copy::check_bools(layout) } } else { Ok(()) }
}
