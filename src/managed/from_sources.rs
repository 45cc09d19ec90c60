//! Conversions into managed tensors. Nothing here copies.

use std::sync::Arc;

use super::abi::Abi;
use super::export::Source;
use super::pointer::Managed;
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::layout::Layout;
use crate::tensor::device_runtime::{Cuda, DeviceRuntime};
use crate::tensor::dl_view::{DlView, DlViewMut};
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

impl<M: Abi> Managed<'static, M> {
    /// Exports a handle with `extra_flags`. The caller has checked its memory, and ordered any device work.
    #[inline]
    pub(crate) fn from_ordered(mut tensor: DlTensor, extra_flags: u64) -> Self {
        tensor.end_views();
        Self::from_handle(tensor.access(), tensor, extra_flags)
    }

    /// As [`from_ordered`](Self::from_ordered), for a handle that nothing has used, so its sharing has not changed.
    #[inline]
    pub(crate) fn from_new_handle(tensor: DlTensor) -> Self {
        Self::from_handle(tensor.initial_access(), tensor, 0)
    }

    #[inline]
    fn from_handle(access: Access, tensor: DlTensor, extra_flags: u64) -> Self {
        let layout = std::ptr::from_ref(tensor.layout());
        // SAFETY: the layout is in the handle's context, which stays in place when the handle moves into
        // the export. The handle keeps the memory alive, and its views go through the registry.
        unsafe { Self::new(&*layout, access, extra_flags, Source::from_tensor(tensor, access)) }
    }
}

/// Owns the handle. The read-only flag is set unless the tensor [is writable](DlTensor::is_writable).
///
/// CUDA data is ordered on the legacy default stream. If the owner has moved or freed the memory, the
/// header has no data and a dtype of no bits, which every consumer rejects.
impl<M: Abi> From<DlTensor> for Managed<'_, M> {
    #[inline]
    fn from(tensor: DlTensor) -> Self {
        if tensor.check_memory().is_err() {
            return create_invalid_export(tensor);
        }
        if !tensor.device().is(Device::CPU) {
            Cuda::register_legacy_consumer(&tensor);
        }
        Managed::from_ordered(tensor, 0)
    }
}

#[cold]
fn create_invalid_export<M: Abi>(tensor: DlTensor) -> Managed<'static, M> {
    let layout = Layout::contiguous(std::ptr::null_mut(), DType::new(0, 0, 0), Device::CPU, &[0]);
    // SAFETY: the layout has no elements, and every conversion rejects its dtype.
    unsafe { Managed::new(&layout, Access::ReadOnly, 0, Source::from_tensor(tensor, Access::ReadOnly)) }
}

/// Owns a clone of the handle.
impl<M: Abi> From<&DlTensor> for Managed<'_, M> {
    fn from(tensor: &DlTensor) -> Self {
        tensor.clone().into()
    }
}

/// Owns the vector, as a writable tensor with one axis.
impl<T: Element, M: Abi> From<Vec<T>> for Managed<'_, M> {
    #[inline]
    fn from(mut values: Vec<T>) -> Self {
        let layout = Layout::from_slice(values.as_mut_ptr(), values.len());
        // SAFETY: the layout is that of the buffer, which nothing else can access.
        unsafe { Self::new(&layout, Access::Writable, 0, Source::Buffer(values.into())) }
    }
}

/// Borrows the elements, and sets the read-only flag.
impl<'a, M: Abi> From<DlView<'a>> for Managed<'a, M> {
    #[inline]
    fn from(view: DlView<'a>) -> Self {
        // SAFETY: the result takes over the view's shared borrow.
        unsafe { Self::new(view.layout(), Access::Shared, 0, Source::Borrowed) }
    }
}

/// Borrows the elements mutably.
impl<'a, M: Abi> From<DlViewMut<'a>> for Managed<'a, M> {
    #[inline]
    fn from(view: DlViewMut<'a>) -> Self {
        // SAFETY: the result takes over the view's exclusive borrow.
        unsafe { Self::new(view.layout(), Access::Writable, 0, Source::Borrowed) }
    }
}

/// Implements `From<$source> for Managed<'a, M>` by way of another type.
macro_rules! impl_from_via {
    ($([$($generics:tt)*] $source:ty => $via:ty;)*) => {$(
        #[doc = concat!("Converts by way of `", stringify!($via), "`.")]
        impl<'a, M: $crate::managed::Abi, $($generics)*> From<$source> for $crate::managed::Managed<'a, M> {
            #[inline]
            fn from(source: $source) -> Self {
                <$via>::from(source).into()
            }
        }
    )*};
}
pub(crate) use impl_from_via;

impl_from_via! {
    [T: Element] Box<[T]> => Vec<T>;
    [T: Element] Arc<[T]> => DlTensor;
    [T: Element] &'a [T] => DlView<'a>;
    [T: Element] &'a mut [T] => DlViewMut<'a>;
}
