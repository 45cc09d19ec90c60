//! Run-time borrow checking by address: each byte has any number of shared borrows, or one exclusive borrow.
//!
//! The registry covers the Rust code in this binary. Foreign code takes no borrows.

mod cell;
mod global;
mod guard;
mod region;
mod region_map;
mod registry;

pub(crate) use self::cell::BorrowCell;
pub(crate) use self::guard::{ExclusiveBorrow, SharedBorrow, is_borrowed};
