//! The shadow model. It calls nothing in the crate, and uses `Rc` for liveness: a borrow, a lock or
//! an allocation is live for as long as the model of some value holds it.

mod conversion;
mod failure;
mod handle;
mod memory;
mod region;
mod storage;

pub use self::conversion::{Outcome, Policy, TargetKind};
pub use self::failure::{Expected, Failure, require, verify};
pub use self::handle::{HandleModel, Owner, ReadGuard};
pub use self::memory::{Borrow, BorrowKind, Memory};
pub use self::region::Region;
pub use self::storage::{LentSource, TensorModel};
