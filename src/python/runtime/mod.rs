//! What the bridge needs from the interpreter, whichever protocol or framework is in use.

pub(super) mod attach;
pub(super) mod cache;
pub(super) mod errors;
pub(super) mod hints;
pub(super) mod modules;
pub(super) mod release;
