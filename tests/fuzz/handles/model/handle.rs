//! The rules for a handle's borrows, locks and access.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;

use dlbridge::{Access, DType};

use super::failure::{Expected, Failure, require};
use super::memory::{Borrow, BorrowKind};
use super::region::Region;
use super::storage::{Lock, TensorModel};

pub enum Owner {
    /// A vector's allocation.
    Buffer,
    /// An `ArcArray` or `Arc<Array>`. Each reference to the array holds a clone of the token.
    SharedArray(Rc<()>),
    /// `return_borrow` is set once Candle has had the storage back.
    Candle { tensor: TensorModel, return_borrow: Option<Rc<Borrow>> },
    /// An owner that never gives up its buffer.
    Opaque { _keep_alive: Box<dyn Any> },
    /// The lifetime of a view, whose accesses never enter the registry.
    Lifetime,
}

impl Owner {
    pub fn opaque(keep_alive: impl Any) -> Self {
        Self::Opaque { _keep_alive: Box::new(keep_alive) }
    }
}

#[derive(Clone)]
pub struct ReadGuard {
    _borrow: Option<Rc<Borrow>>,
    _lock: Option<Rc<Lock>>,
}

pub struct HandleModel {
    pub region: Region,
    /// Shared by every clone, part and export.
    pub owner: Rc<RefCell<Owner>>,
    /// The access while Candle does not share the storage.
    pub access: Access,
    pub is_derived: bool,
    /// The borrow that bare views leave on the handle.
    view_borrow: RefCell<Option<Rc<Borrow>>>,
}

impl HandleModel {
    pub fn new(region: Region, access: Access, owner: Owner) -> Self {
        Self { region, owner: Rc::new(RefCell::new(owner)), access, is_derived: false, view_borrow: RefCell::default() }
    }

    pub fn from_buffer(region: Region) -> Self {
        Self::new(region, Access::Writable, Owner::Buffer)
    }

    pub fn from_tensor(tensor: TensorModel) -> Self {
        let access = if tensor.is_unique() { Access::Writable } else { Access::Shared };
        Self::new(tensor.get_region(), access, Owner::Candle { tensor, return_borrow: None })
    }

    /// Ends a mutable view of this handle, as any use through `&self` does.
    pub fn clone_handle(&self) -> Self {
        self.end_mutable_view();
        let Self { access, is_derived, .. } = *self;
        Self {
            region: self.region.clone(),
            owner: self.owner.clone(),
            access,
            is_derived,
            view_borrow: RefCell::default(),
        }
    }

    pub fn derive(&self, region: Region) -> Self {
        let is_bool_reinterpreted = self.region.dtype == DType::BOOL && region.dtype != DType::BOOL;
        let access = if is_bool_reinterpreted { Access::Shared } else { self.access };
        Self { region, access, is_derived: true, ..self.clone_handle() }
    }

    pub fn end_views(&self) {
        self.view_borrow.take();
    }

    pub fn end_mutable_view(&self) {
        self.view_borrow.borrow().iter().for_each(|borrow| borrow.kind.set(BorrowKind::Shared));
    }

    /// Whether the fuzz target may read the elements through a raw pointer.
    pub fn is_readable(&self) -> bool {
        let is_unaliased = self.view_borrow.borrow().is_some() || !self.region.is_borrowed_exclusively();
        is_unaliased && !self.region.memory.is_replaced.get()
    }

    /// Whether the rules decide the result of a mutable view. See `Memory::has_expired_borrow`.
    pub fn is_write_predictable(&self) -> bool {
        matches!(*self.owner.borrow(), Owner::Candle { .. }) || !self.region.memory.has_expired_borrow()
    }

    /// Fails if other Candle tensors hold the storage.
    pub fn check_unshared(&self) -> Expected {
        match &*self.owner.borrow() {
            Owner::Candle { tensor, .. } if !tensor.is_unique() => {
                Err(if tensor.is_variable { Failure::Variable } else { Failure::SharedStorage })
            }
            _ => Ok(()),
        }
    }

    pub fn check_memory(&self) -> Expected {
        require(!self.region.memory.is_replaced.get(), Failure::BufferReplaced)
    }

    pub fn get_access(&self) -> Access {
        if self.access == Access::Writable && self.check_unshared().is_err() { Access::Shared } else { self.access }
    }

    pub fn check_writable(&self) -> Expected {
        require(self.get_access() != Access::Unknown, Failure::MaybeReadOnly)?;
        require(self.get_access() == Access::Writable, Failure::ReadOnly)
    }

    fn acquire_borrow(&self, kind: BorrowKind) -> Expected<Option<Rc<Borrow>>> {
        if matches!(*self.owner.borrow(), Owner::Lifetime) {
            return Ok(None);
        }
        let conflicts = |other| kind == BorrowKind::Exclusive || other == BorrowKind::Exclusive;
        require(!self.region.find_borrows().into_iter().any(conflicts), Failure::Borrowed)?;
        Ok(Some(self.region.add_borrow(kind)))
    }

    /// A read of any dtype, as for a copy.
    pub fn begin_read(&self) -> Expected<ReadGuard> {
        self.end_mutable_view();
        let _borrow = self.acquire_borrow(BorrowKind::Shared)?;
        self.check_memory()?;
        let _lock = match &*self.owner.borrow() {
            Owner::Candle { tensor, .. } if !tensor.is_unique() => Some(tensor.lock()),
            _ => None,
        };
        Ok(ReadGuard { _borrow, _lock })
    }

    /// A write of any dtype.
    pub fn begin_write(&self) -> Expected<Option<Rc<Borrow>>> {
        self.end_views();
        self.check_writable()?;
        require(!self.region.may_overlap(), Failure::Overlapping)?;
        let borrow = self.acquire_borrow(BorrowKind::Exclusive)?;
        self.check_memory().map(|()| borrow)
    }

    pub fn begin_typed_read(&self, dtype: DType) -> Expected<ReadGuard> {
        self.region.check_view(dtype)?;
        let guard = self.begin_read()?;
        self.region.check_bools().map(|()| guard)
    }

    pub fn begin_typed_write(&self, dtype: DType) -> Expected<Option<Rc<Borrow>>> {
        self.region.check_view(dtype)?;
        let borrow = self.begin_write()?;
        self.region.check_bools().map(|()| borrow)
    }

    /// A bare view of any dtype, whose borrow stays on the handle.
    pub fn take_untyped_view(&self) -> Expected {
        self.end_mutable_view();
        if self.view_borrow.borrow().is_none() {
            let borrow = self.acquire_borrow(BorrowKind::Shared)?;
            self.check_unshared()?;
            self.check_memory()?;
            self.view_borrow.replace(borrow);
        }
        Ok(())
    }

    pub fn take_view(&self, dtype: DType) -> Expected {
        self.region.check_view(dtype)?;
        self.take_untyped_view()?;
        self.region.check_bools()
    }

    pub fn take_view_mut(&self, dtype: DType) -> Expected {
        let borrow = self.begin_typed_write(dtype)?;
        self.view_borrow.replace(borrow);
        Ok(())
    }
}
