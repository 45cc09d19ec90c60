//! From owned and shared arrays to handles and managed tensors. Nothing here copies.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ndarray::{ArcArray, Array, Dimension};

use super::layout::{create_builder, create_layout};
use crate::element::Element;
use crate::managed::{Abi, Managed, Source, impl_from_via};
use crate::tensor::buffer::Buffer;
use crate::tensor::context::Backing;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::{Access, Owner};

#[inline]
fn into_buffer<T: Element, D: Dimension>(array: Array<T, D>) -> Buffer {
    array.into_raw_vec_and_offset().0.into()
}

/// A writable tensor.
impl<T: Element, D: Dimension> From<Array<T, D>> for DlTensor {
    #[inline(always)]
    fn from(array: Array<T, D>) -> Self {
        // SAFETY: the layout is that of the array, whose elements are in the buffer.
        unsafe { create_builder(&array).finish(Access::Writable, Backing::Buffer(into_buffer(array))) }
    }
}

/// Owns the array, as a writable tensor.
impl<T: Element, D: Dimension, M: Abi> From<Array<T, D>> for Managed<'_, M> {
    #[inline]
    fn from(array: Array<T, D>) -> Self {
        // SAFETY: the layout is that of the array, whose elements are in the buffer, which nothing else can access.
        unsafe { Self::new(&create_layout(&array), Access::Writable, 0, Source::Buffer(into_buffer(array))) }
    }
}

/// A reference-counted array, which is `None` once its buffer has been taken.
struct SharedArray<A>(Option<A>);

impl<A> SharedArray<A> {
    fn try_take<T: Element, D: Dimension>(&mut self, try_unwrap: fn(A) -> Result<Array<T, D>, A>) -> Option<Buffer> {
        try_unwrap(self.0.take()?).map(into_buffer).map_err(|shared| self.0 = Some(shared)).ok()
    }
}

impl<T: Element, D: Dimension + 'static> Owner for SharedArray<ArcArray<T, D>> {
    fn take_buffer(&mut self) -> Option<Buffer> {
        self.try_take(ArcArray::try_into_owned_nocopy)
    }
}

impl<T: Element, D: Dimension + 'static> Owner for SharedArray<Arc<Array<T, D>>> {
    fn take_buffer(&mut self) -> Option<Buffer> {
        self.try_take(Arc::try_unwrap)
    }
}

/// A read-only tensor, unless this is the array's only reference.
impl<T: Element, D: Dimension + 'static> From<ArcArray<T, D>> for DlTensor {
    #[inline]
    fn from(array: ArcArray<T, D>) -> Self {
        let access = if array.is_unique() { Access::Writable } else { Access::Shared };
        // `is_unique` reads the count without ordering, and another thread may just have dropped its reference.
        fence(Ordering::Acquire);
        // SAFETY: the array keeps its elements in place. Other references copy them before they
        // write, and there are none if the tensor is writable.
        unsafe { create_builder(&array).finish(access, Backing::from_owner(SharedArray(Some(array)))) }
    }
}

/// A read-only tensor, unless this is the array's only reference.
impl<T: Element, D: Dimension + 'static> From<Arc<Array<T, D>>> for DlTensor {
    #[inline]
    fn from(mut array: Arc<Array<T, D>>) -> Self {
        let is_unique = Arc::strong_count(&array) == 1 && Arc::get_mut(&mut array).is_some();
        let access = if is_unique { Access::Writable } else { Access::Shared };
        // SAFETY: the array keeps its elements in place. Other references cannot write to them, and
        // there are none, strong or weak, if the tensor is writable.
        unsafe { create_builder(&array).finish(access, Backing::from_owner(SharedArray(Some(array)))) }
    }
}

impl_from_via! {
    [T: Element, D: Dimension + 'static] ArcArray<T, D> => DlTensor;
    [T: Element, D: Dimension + 'static] Arc<Array<T, D>> => DlTensor;
}
