//! Creating a handle whose layout is written at its final address.
//!
//! Moving a layout that was just written stalls the processor, so the paths that every call takes use this.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use triomphe::UniqueArc;

use super::buffer::Buffer;
use super::context::{Backing, Context};
use super::handle::DlTensor;
use super::owner::Access;
use crate::device::Device;
use crate::dtype::DType;
use crate::layout::Layout;

/// A context without memory yet. It dereferences to its layout.
pub(crate) struct TensorBuilder(UniqueArc<Context>);

impl TensorBuilder {
    /// Starts with the layout of one element at `data`.
    #[inline(always)]
    pub(crate) fn new(data: *mut u8, dtype: DType, device: Device) -> Self {
        let mut context = UniqueArc::<Context>::new_uninit();
        let fields = context.as_mut_ptr().cast::<Context>();
        // SAFETY: this writes all four fields of the new allocation. Writing a whole `Context` would copy its unused bytes.
        unsafe {
            (&raw mut (*fields).layout).write(Layout::scalar(data, dtype, device));
            (&raw mut (*fields).access).write(Access::ReadOnly);
            (&raw mut (*fields).backing).write(Backing::Buffer(Buffer::EMPTY));
            (&raw mut (*fields).order).write(OnceLock::new());
            Self(UniqueArc::assume_init(context))
        }
    }

    /// A builder whose layout is about to be replaced.
    #[inline(always)]
    pub(crate) fn with_placeholder() -> Self {
        Self::new(std::ptr::null_mut(), DType::U8, Device::CPU)
    }

    /// # Safety
    ///
    /// The three conditions of [`DlTensor::from_backing`] hold for the layout, `access` and `backing`.
    #[inline(always)]
    pub(crate) unsafe fn finish(mut self, access: Access, backing: Backing) -> DlTensor {
        self.0.access = access;
        // The placeholder owns nothing.
        std::mem::forget(std::mem::replace(&mut self.0.backing, backing));
        DlTensor::from_context(self.0.shareable())
    }
}

impl Deref for TensorBuilder {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        &self.0.layout
    }
}

impl DerefMut for TensorBuilder {
    #[inline]
    fn deref_mut(&mut self) -> &mut Layout {
        &mut self.0.layout
    }
}
