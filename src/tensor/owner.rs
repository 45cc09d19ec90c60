//! What keeps a tensor's memory alive.

use std::any::Any;
use std::sync::Arc;

use super::buffer::Buffer;
use crate::device::Device;
use crate::element::Element;
use crate::error::Result;

/// A value that releases a tensor's memory when it is dropped, for [`DlTensor::from_parts`](crate::DlTensor::from_parts).
///
/// # Examples
///
/// ```
/// struct Pixels(Vec<u8>);
///
/// impl dlbridge::Owner for Pixels {
///     fn take_buffer(&mut self) -> Option<dlbridge::Buffer> {
///         Some(std::mem::take(&mut self.0).into())
///     }
/// }
/// ```
pub trait Owner: Send + Sync + 'static {
    /// Gives up the allocation that holds the elements, so that a conversion can move it without a copy.
    ///
    /// It is called only when no other handle exists. After `Some`, the owner is only dropped.
    fn take_buffer(&mut self) -> Option<Buffer> {
        None
    }
}

impl<T: Element> Owner for Vec<T> {
    fn take_buffer(&mut self) -> Option<Buffer> {
        Some(std::mem::take(self).into())
    }
}

/// Whether a tensor may be written, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// It may be written.
    Writable,
    /// Other Rust values can read it. Each export holds a shared borrow, so that a consumer which
    /// drops the read-only flag cannot pass the memory back for a mutable view.
    Shared,
    /// Its producer marks it read-only.
    ReadOnly,
    /// Its producer cannot tell, as in the legacy ABI.
    Unknown,
}

/// Whether safe Rust code can write to the memory without a borrow, as Candle does through `&Tensor`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    /// It cannot, for as long as any borrow that is live now stays live.
    Exclusive,
    /// It can, unless the owner is locked.
    Shared,
    /// It can, and the memory exists to be overwritten, so no lock may outlast a call.
    Variable,
}

/// Keeps an owner locked, or a snapshot alive.
pub(crate) type KeepAlive = Arc<dyn Send + Sync>;

/// An owner as the crate's own adapters implement it. Every default suits memory with no other users.
pub(crate) trait OwnerHooks: Any + Send + Sync {
    /// See [`Owner::take_buffer`].
    fn take_buffer(&mut self) -> Option<Buffer> {
        None
    }

    /// Whether any of the next three methods has anything to do. Views skip them otherwise.
    fn needs_checks(&self) -> bool {
        false
    }

    /// Fails if the memory has been moved or freed.
    fn check_memory(&self) -> Result<()> {
        Ok(())
    }

    fn get_sharing(&self) -> Sharing {
        Sharing::Exclusive
    }

    /// Checks the memory, and blocks its other writers unless the sharing is exclusive.
    fn lock_if_shared(&self) -> Result<Option<KeepAlive>> {
        self.check_memory().map(|()| None)
    }

    /// Runs before each mutable view, and fails if the memory's other users would not see the write.
    fn before_write(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if this build cannot wait for a device's writes to host-accessible memory.
    fn check_host_access(&self, _device: Device) -> Result<()> {
        Ok(())
    }

    /// Whether foreign code also has the memory, and may write to it between Rust's views.
    fn has_foreign_writers(&self) -> bool {
        false
    }
}

impl<O: Owner> OwnerHooks for O {
    fn take_buffer(&mut self) -> Option<Buffer> {
        Owner::take_buffer(self)
    }
}
