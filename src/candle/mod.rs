//! The adapter for Candle: tensors in and out by `TryFrom`, and [`Loan`]s of foreign memory.

#[cfg(feature = "ndarray")]
pub(crate) mod arrays;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod dtype;
mod errors;
mod export;
#[cfg(feature = "ndarray")]
mod guards;
mod import;
mod loan;
mod owner;
mod storage_lock;
mod view_plan;
mod weights;

pub use self::loan::{Loan, sweep};
pub use self::weights::{lend_all, lend_all_or_copy};
