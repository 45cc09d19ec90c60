//! The sequence of Candle's view operations that turns a row-major tensor into a given layout.
//!
//! The base tensor may be longer than its buffer. Nothing is computed on it, and the final view has
//! exactly the layout's elements.

use std::borrow::Cow;

use candle_core::Tensor;

use crate::error::{Result, ZeroCopyError};
use crate::layout::{Layout, PerAxis};

pub(super) enum ViewPlan {
    Contiguous,
    /// From the array that the layout was sliced out of, whose axis `i` is the layout's `order[i]`.
    Nested {
        base_shape: PerAxis<usize>,
        order: PerAxis<usize>,
    },
    /// From one long axis, off which `unfold` splits each axis with its stride. The lengths are
    /// those of the axis that remains at each step. It is slower, but can produce any strides.
    Unfold {
        lengths: Vec<usize>,
    },
}

/// The extent of an axis before any broadcast.
fn get_stored_extent(layout: &Layout, axis: usize) -> usize {
    if layout.strides()[axis] == 0 { 1 } else { layout.shape()[axis] }
}

impl ViewPlan {
    /// `layout` has elements, and no negative stride.
    pub(super) fn new(layout: &Layout) -> Result<Self> {
        if layout.is_contiguous() {
            Ok(Self::Contiguous)
        } else {
            Self::plan_nested(layout).map_or_else(|| Self::plan_unfold(layout), Ok)
        }
    }

    fn plan_nested(layout: &Layout) -> Option<Self> {
        let (rank, strides) = (layout.rank(), layout.strides());
        let long_axes: PerAxis<usize> = (0..rank).filter(|&axis| get_stored_extent(layout, axis) > 1).collect();
        let mut sorted_axes = long_axes.clone();
        sorted_axes.sort_unstable_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let (mut base_shape, mut order) = (PerAxis::from_elem(1, rank), (0..rank).collect::<PerAxis<_>>());
        let mut outer_stride: Option<usize> = None;
        for (&base_axis, &axis) in long_axes.iter().zip(&sorted_axes) {
            let (extent, stride) = (layout.shape()[axis], strides[axis] as usize);
            let base_extent =
                outer_stride.map_or(Some(extent), |outer| outer.is_multiple_of(stride).then(|| outer / stride));
            base_shape[base_axis] = base_extent.filter(|&base_extent| base_extent >= extent)?;
            (order[base_axis], outer_stride) = (axis, Some(stride));
        }
        outer_stride.is_none_or(|innermost| innermost == 1).then_some(Self::Nested { base_shape, order })
    }

    fn plan_unfold(layout: &Layout) -> Result<Self> {
        // `unfold` counts its windows in `f32`, so each length has a margin that `narrow` removes.
        let mut lengths = vec![1usize; layout.rank() + 1];
        for (axis, (extent, stride)) in layout.shape().iter().zip(layout.strides()).enumerate().rev() {
            let length = extent.checked_mul(*stride as usize).and_then(|span| span.checked_add(lengths[axis + 1]));
            lengths[axis] =
                length.and_then(|length| length.checked_add(length / 1024)).ok_or(ZeroCopyError::StrideOverflow)?;
        }
        Ok(Self::Unfold { lengths })
    }

    /// The shape of the row-major tensor to start from.
    pub(super) fn get_base_shape<'a>(&'a self, layout: &'a Layout) -> &'a [usize] {
        match self {
            Self::Contiguous => layout.shape(),
            Self::Nested { base_shape, .. } => base_shape,
            Self::Unfold { lengths } => &lengths[..1],
        }
    }

    pub(super) fn create_view(&self, base: &Tensor, layout: &Layout) -> candle_core::Result<Tensor> {
        // Each view costs several allocations, and even a clone two atomic writes.
        let mut view = Cow::Borrowed(base);
        match self {
            Self::Contiguous => return Ok(base.clone()),
            Self::Nested { base_shape, order } => {
                for (base_axis, &axis) in order.iter().enumerate() {
                    if base_shape[base_axis] != get_stored_extent(layout, axis) {
                        view = Cow::Owned(view.narrow(base_axis, 0, get_stored_extent(layout, axis))?);
                    }
                }
                if !order.is_sorted() {
                    let mut inverse_order = order.clone();
                    order.iter().enumerate().for_each(|(base_axis, &axis)| inverse_order[axis] = base_axis);
                    view = Cow::Owned(view.permute(&inverse_order[..])?);
                }
            }
            Self::Unfold { lengths } => {
                for (axis, &stride) in layout.strides().iter().enumerate() {
                    let windows = view.unfold(axis, lengths[axis + 1], stride.max(1) as usize)?;
                    view = Cow::Owned(windows.narrow(axis, 0, get_stored_extent(layout, axis))?);
                }
                view = Cow::Owned(view.squeeze(layout.rank())?);
            }
        }
        if view.dims() == layout.shape() { Ok(view.into_owned()) } else { view.broadcast_as(layout.shape()) }
    }
}
