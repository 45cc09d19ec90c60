//! The state that the clones and exports of a handle share.

use std::any::Any;
use std::sync::OnceLock;

use smallbox::space::S8;
use smallbox::{SmallBox, smallbox};
use triomphe::Arc;

use super::buffer::Buffer;
use super::owner::{Access, OwnerHooks, Sharing};
use crate::device::Device;
use crate::error::Result;
use crate::layout::Layout;

/// The work that a device has queued on some memory. It is separate from the owner, because the
/// memory of any owner can be used on a device's streams.
pub(crate) trait DeviceOrder: Any + Send + Sync {
    /// Returns once the host may read the memory.
    fn wait_for_host(&self) -> Result<()>;

    /// Drops `owner`, which holds `size` bytes, once that cannot affect the queued work.
    fn release(self: Box<Self>, owner: Box<dyn Send>, size: usize);
}

/// What keeps a context's memory alive.
pub(crate) enum Backing {
    Buffer(Buffer),
    /// The context that this one describes anew. It is never itself derived, so chains do not grow.
    Root(Arc<Context>),
    /// Stored inline if it is small, which saves an allocation for each argument from Python.
    Owner(SmallBox<dyn OwnerHooks, S8>),
}

impl Backing {
    #[inline]
    pub(crate) fn from_owner(owner: impl OwnerHooks) -> Self {
        Self::Owner(smallbox!(owner))
    }
}

pub(crate) struct Context {
    pub(super) layout: Layout,
    pub(super) access: Access,
    pub(super) backing: Backing,
    /// Only set on a context that is not derived.
    pub(super) order: OnceLock<Box<dyn DeviceOrder>>,
}

impl Context {
    /// The context that owns the memory.
    #[inline]
    pub(super) fn root(&self) -> &Self {
        if let Backing::Root(root) = &self.backing { root } else { self }
    }

    /// The owner of the memory, unless that is a plain buffer.
    #[inline]
    pub(super) fn hooks(&self) -> Option<&dyn OwnerHooks> {
        if let Backing::Owner(owner) = &self.root().backing { Some(&**owner) } else { None }
    }

    /// The layout, if this is a writable buffer on the CPU that no device has used.
    #[inline]
    pub(crate) fn get_buffer_layout(&self) -> Option<&Layout> {
        let is_buffer = matches!(self.backing, Backing::Buffer(_)) && self.order.get().is_none();
        (is_buffer && self.access == Access::Writable && self.layout.device.is(Device::CPU)).then_some(&self.layout)
    }

    /// Whether dropping this can run any code but the allocator's.
    #[inline]
    pub(crate) fn has_owner(&self) -> bool {
        self.hooks().is_some() || self.root().order.get().is_some()
    }

    #[inline]
    pub(super) fn get_sharing(&self) -> Sharing {
        self.hooks().map_or(Sharing::Exclusive, OwnerHooks::get_sharing)
    }
}

impl Drop for Context {
    #[inline]
    fn drop(&mut self) {
        if let Some(order) = self.order.take() {
            let backing = std::mem::replace(&mut self.backing, Backing::Buffer(Buffer::EMPTY));
            order.release(Box::new(backing), self.layout.address_range().len());
        }
    }
}
