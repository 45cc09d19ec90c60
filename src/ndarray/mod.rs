//! The adapter for ndarray: owned arrays, views, and the guards.

mod from_owned;
mod guards;
mod into_owned;
mod layout;
mod views;

pub use self::guards::{DlArray, DlArrayMut};
