//! The real values, each with its operations.

mod arrays;
mod candle;
mod convert;
mod derive;
mod guards;
mod handle;
mod managed;
mod sources;
mod views;

pub use self::handle::Handle;
pub use self::sources::create_source;
