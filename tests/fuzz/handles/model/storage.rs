//! Candle's storage, its holders and its read lock.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::handle::HandleModel;
use super::memory::{Borrow, Memory};
use super::region::Region;

/// What a loan's storage keeps until its last tensor is dropped.
pub struct LentSource {
    pub source: HandleModel,
    pub _borrow: Rc<Borrow>,
    pub _alias_token: Rc<()>,
}

pub struct Storage {
    pub memory: RefCell<Rc<Memory>>,
    pub lock_count: Cell<usize>,
    pub loan: Option<LentSource>,
}

/// Holds the read lock, and keeps the storage shared.
pub struct Lock(Rc<Storage>);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.lock_count.update(|count| count - 1);
    }
}

#[derive(Clone)]
pub struct TensorModel {
    pub storage: Rc<Storage>,
    /// Its memory is out of date once an op has replaced the buffer.
    region: Region,
    /// Whether this is a `Var`, or a view of one that is not detached.
    pub is_variable: bool,
}

impl TensorModel {
    pub fn new(region: Region, loan: Option<LentSource>) -> Self {
        let storage = Storage { memory: RefCell::new(region.memory.clone()), lock_count: Cell::new(0), loan };
        Self { storage: Rc::new(storage), region, is_variable: false }
    }

    pub fn get_region(&self) -> Region {
        Region { memory: self.storage.memory.borrow().clone(), ..self.region.clone() }
    }

    pub fn create_view(&self, region: Region) -> Self {
        Self { region, ..self.clone() }
    }

    pub fn detach(mut self) -> Self {
        self.is_variable = false;
        self
    }

    pub fn is_unique(&self) -> bool {
        Rc::strong_count(&self.storage) == 1 && self.storage.loan.is_none()
    }

    pub fn is_locked(&self) -> bool {
        self.storage.lock_count.get() > 0
    }

    pub fn lock(&self) -> Rc<Lock> {
        self.storage.lock_count.update(|count| count + 1);
        Rc::new(Lock(self.storage.clone()))
    }

    /// Whether an in-place op would return, and would break no safety contract of a loan or an import.
    pub fn allows_write(&self) -> bool {
        let memory = self.storage.memory.borrow();
        let is_exclusive_loan = |loan: &LentSource| {
            loan.source.check_writable().is_ok() && memory.count_aliases() == 1 && memory.find_all_borrows().len() == 1
        };
        !self.is_locked() && self.storage.loan.as_ref().map_or(memory.count_aliases() == 0, is_exclusive_loan)
    }
}
