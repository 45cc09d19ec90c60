//! The loops that copy one block. `dispatch` lists them with their preconditions.

mod channels;
mod dispatch;
mod rows;
mod shuffle;
mod small;
mod transpose;
mod unit;
mod vector;

pub(super) use self::dispatch::Kernel;
pub(super) use self::shuffle::Shuffle;
pub(super) use self::small::copy_small;
pub(super) use self::transpose::estimate_transpose_cost;
