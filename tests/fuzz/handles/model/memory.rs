//! One allocation: its expected bytes, and its live borrows.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

#[derive(Clone, Copy, PartialEq)]
pub enum BorrowKind {
    /// A view that reads.
    Shared,
    /// A view that writes.
    Exclusive,
    /// An export of shared data. It blocks mutable views, and does not stop Candle from getting its storage back.
    Export,
    /// A loan, or a storage that Candle has back. It blocks mutable views, and is not itself a view.
    Reserved,
}

pub struct Borrow {
    pub kind: Cell<BorrowKind>,
    /// Whether each byte of the memory is borrowed.
    mask: Vec<bool>,
    /// If set, the borrow applies only while this Candle storage has several holders.
    storage: Option<Weak<dyn Any>>,
}

impl Borrow {
    fn is_active(&self) -> bool {
        self.storage.as_ref().is_none_or(|storage| storage.strong_count() > 1)
    }
}

pub struct Memory {
    pub address: usize,
    pub bytes: RefCell<Vec<u8>>,
    /// The size of the element type that it was allocated for.
    pub element_size: usize,
    /// The bytes that its vector holds. A move can truncate the vector.
    pub buffer_size: Cell<usize>,
    /// Whether an unknown number of alignment bytes precedes `address` in the allocation.
    pub is_padded: Cell<bool>,
    /// Whether a Candle op has freed it.
    pub is_replaced: Cell<bool>,
    /// Each loan and foreign header holds a clone. Their safety contracts forbid Candle's writes.
    pub alias_token: Rc<()>,
    borrows: RefCell<Vec<Weak<Borrow>>>,
}

impl Memory {
    pub fn new(address: usize, element_size: usize, bytes: Vec<u8>) -> Self {
        Self {
            address,
            element_size,
            buffer_size: Cell::new(bytes.len()),
            bytes: RefCell::new(bytes),
            is_padded: Cell::new(false),
            is_replaced: Cell::new(false),
            alias_token: Rc::new(()),
            borrows: RefCell::default(),
        }
    }

    pub fn contains(&self, address: usize) -> bool {
        (self.address..self.address + self.buffer_size.get()).contains(&address)
    }

    pub fn count_aliases(&self) -> usize {
        Rc::strong_count(&self.alias_token) - 1
    }

    /// Borrows the bytes at `offsets`, whether or not that conflicts.
    pub fn add_borrow(&self, kind: BorrowKind, offsets: &[usize], storage: Option<Weak<dyn Any>>) -> Rc<Borrow> {
        let mut mask = vec![false; self.bytes.borrow().len()];
        offsets.iter().for_each(|&offset| mask[offset] = true);
        let borrow = Rc::new(Borrow { kind: Cell::new(kind), mask, storage });
        let mut borrows = self.borrows.borrow_mut();
        borrows.retain(|borrow| borrow.strong_count() > 0);
        borrows.push(Rc::downgrade(&borrow));
        borrow
    }

    /// The kind of each active borrow that covers one of `offsets`.
    pub fn find_borrows(&self, offsets: &[usize]) -> Vec<BorrowKind> {
        let overlaps = |borrow: &Rc<Borrow>| borrow.is_active() && offsets.iter().any(|&offset| borrow.mask[offset]);
        self.borrows
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .filter(overlaps)
            .map(|borrow| borrow.kind.get())
            .collect()
    }

    /// The kind of each active borrow that covers any byte.
    pub fn find_all_borrows(&self) -> Vec<BorrowKind> {
        let borrows = self.borrows.borrow();
        let borrows = borrows.iter().filter_map(Weak::upgrade);
        borrows
            .filter(|borrow| borrow.is_active() && borrow.mask.contains(&true))
            .map(|borrow| borrow.kind.get())
            .collect()
    }

    pub fn has_exclusive_borrow(&self) -> bool {
        self.borrows.borrow().iter().filter_map(Weak::upgrade).any(|borrow| borrow.kind.get() == BorrowKind::Exclusive)
    }

    /// Whether Candle had the storage back and has dropped it. The crate may release that borrow at any later time.
    pub fn has_expired_borrow(&self) -> bool {
        self.borrows.borrow().iter().filter_map(Weak::upgrade).any(|borrow| !borrow.is_active())
    }
}
