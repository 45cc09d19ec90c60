//! Layouts to and from ndarray's dimensions and views.

use ndarray::{ArrayRef, ArrayView, ArrayViewMut, Axis, Dimension, LayoutRef, ShapeBuilder, StrideShape};

use crate::device::Device;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::tensor::builder::TensorBuilder;

/// The layout of an array, which ndarray's own invariants make valid.
#[inline]
pub(super) fn create_layout<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Layout {
    let mut layout = Layout::scalar(array.as_ptr().cast_mut().cast(), T::DTYPE, Device::CPU);
    copy_axes(array, &mut layout);
    layout
}

/// A builder with the layout of `array`.
#[inline(always)]
pub(super) fn create_builder<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> TensorBuilder {
    let mut builder = TensorBuilder::new(array.as_ptr().cast_mut().cast(), T::DTYPE, Device::CPU);
    copy_axes(array, &mut builder);
    builder
}

#[inline(always)]
fn copy_axes<T, D: Dimension>(array: &ArrayRef<T, D>, layout: &mut Layout) {
    let (shape, strides) = (array.shape(), array.strides());
    layout.set_axes(shape.len(), |axis| shape[axis], |axis| Some(strides[axis]));
}

/// Checks the dtype and the rank. It runs before any borrow or copy, so that a mismatch has no effect.
#[inline]
pub(super) fn check_array_type<T: Element, D: Dimension>(layout: &Layout) -> Result<()> {
    layout.check_dtype::<T>()?;
    match D::NDIM {
        Some(expected) if expected != layout.rank() => Err(Error::Rank { expected, actual: layout.rank() }),
        _ => Ok(()),
    }
}

/// One value per axis, as ndarray's `D`, whose rank must match.
#[inline]
pub(super) fn create_dim<D: Dimension, V: Copy>(values: &[V], convert: impl Fn(V) -> usize) -> D {
    let mut dim = D::zeros(D::NDIM.unwrap_or(values.len()));
    let slots = dim.slice_mut();
    let values = &values[..slots.len()];
    for (slot, &value) in slots.iter_mut().zip(values) {
        *slot = convert(value);
    }
    dim
}

/// Inverts each axis of `array` that has a negative stride in `layout`.
pub(super) fn invert_negative_axes<T, D: Dimension>(array: &mut LayoutRef<T, D>, layout: &Layout) {
    for (axis, _) in layout.strides().iter().enumerate().filter(|&(_, &stride)| stride < 0) {
        array.invert_axis(Axis(axis));
    }
}

/// Builds a view with `construct`, one of ndarray's pointer constructors. Those reject negative
/// strides, so such axes start from their far end and are inverted afterwards.
#[inline(always)]
fn build_view<T, D: Dimension, V: AsMut<LayoutRef<T, D>>>(
    layout: &Layout,
    construct: impl Fn(StrideShape<D>, *mut T) -> V,
) -> V {
    let shape: D = create_dim(layout.shape(), |extent| extent);
    if layout.is_empty() {
        // ndarray's debug checks reject some strides on empty arrays, but never its own.
        return construct(shape.into(), layout.typed_ptr());
    }
    if !layout.has_negative_stride() {
        return construct(shape.strides(create_dim(layout.strides(), isize::cast_unsigned)), layout.data.cast());
    }
    let lowest = layout.data.cast::<T>().wrapping_sub(layout.element_span().0);
    let mut view = construct(shape.strides(create_dim(layout.strides(), isize::unsigned_abs)), lowest);
    invert_negative_axes(view.as_mut(), layout);
    view
}

/// # Safety
///
/// `layout` is valid and has `D`'s rank, and its elements are aligned, valid `T`s that nothing writes during `'a`.
#[inline(always)]
pub(super) unsafe fn create_view<'a, T, D: Dimension>(layout: &Layout) -> ArrayView<'a, T, D> {
    // SAFETY: a valid layout is within ndarray's size limits, and `build_view` passes no negative stride.
    build_view(layout, |shape, data| unsafe { ArrayView::from_shape_ptr(shape, data) })
}

/// # Safety
///
/// `layout` is valid and has `D`'s rank, and its elements are distinct, aligned, valid `T`s that
/// nothing else accesses during `'a`.
#[inline(always)]
pub(super) unsafe fn create_view_mut<'a, T, D: Dimension>(layout: &Layout) -> ArrayViewMut<'a, T, D> {
    // SAFETY: a valid layout is within ndarray's size limits, and `build_view` passes no negative stride.
    build_view(layout, |shape, data| unsafe { ArrayViewMut::from_shape_ptr(shape, data) })
}
