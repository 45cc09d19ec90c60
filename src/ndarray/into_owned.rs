//! From handles and managed tensors to owned arrays: a moved buffer, or one copy.

use ndarray::{Array, Array1, ArrayD, Axis, Dimension, ShapeBuilder, Slice};

use super::layout::{check_array_type, create_dim, invert_negative_axes};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::managed::{Abi, Contents, Managed};
use crate::tensor::buffer::Buffer;
use crate::tensor::dl_view::DlView;
use crate::tensor::handle::DlTensor;
use crate::tensor::take::{MovePolicy, NotMoved, take_buffer};

/// Moves the buffer if it is a Rust allocation that nothing else holds, and that the elements fill
/// at least half of. Otherwise makes one row-major copy.
impl<T: Element, D: Dimension> TryFrom<DlTensor> for Array<T, D> {
    type Error = Error;

    fn try_from(mut tensor: DlTensor) -> Result<Self> {
        take_array(&mut tensor, MovePolicy::MostOfBuffer).or_else(|_| Self::try_from(&tensor))
    }
}

/// Makes one row-major copy.
impl<T: Element, D: Dimension> TryFrom<&DlTensor> for Array<T, D> {
    type Error = Error;

    fn try_from(tensor: &DlTensor) -> Result<Self> {
        copy_to_array(tensor.layout(), || tensor.to_vec())
    }
}

/// Makes one row-major copy.
impl<T: Element, D: Dimension> TryFrom<&DlView<'_>> for Array<T, D> {
    type Error = Error;

    fn try_from(view: &DlView<'_>) -> Result<Self> {
        copy_to_array(view.layout(), || view.to_vec())
    }
}

/// Converts as a [`DlTensor`] does if the managed tensor owns Rust memory, and otherwise makes one row-major copy.
impl<T: Element, D: Dimension, M: Abi> TryFrom<Managed<'_, M>> for Array<T, D> {
    type Error = Error;

    fn try_from(mut managed: Managed<'_, M>) -> Result<Self> {
        if let Some(array) =
            managed.with_buffer(|layout, buffer| move_to_array(layout, buffer, MovePolicy::MostOfBuffer))
        {
            return Ok(array);
        }
        managed.take_owned()?.map_or_else(|| Self::try_from(&managed), Self::try_from)
    }
}

/// Makes one row-major copy.
impl<T: Element, D: Dimension, M: Abi> TryFrom<&Managed<'_, M>> for Array<T, D> {
    type Error = Error;

    fn try_from(managed: &Managed<'_, M>) -> Result<Self> {
        match managed.get_contents()? {
            Contents::Tensor(tensor) => tensor.try_into(),
            Contents::View(view) => Self::try_from(&view),
        }
    }
}

impl DlTensor {
    /// Moves the buffer into an array, however little of it the elements fill. They keep their addresses.
    ///
    /// # Errors
    ///
    /// [`NotMoved`], which returns the tensor, if the dtype or the rank differs or a copy would be needed.
    ///
    /// # Examples
    ///
    /// ```
    /// let column = dlbridge::DlTensor::from(ndarray::array![[1u8, 2], [3, 4]]).slice_axis(1, 1.., 1)?;
    /// let address = column.data_ptr();
    /// let array: ndarray::Array2<u8> = column.into_array_no_copy()?;
    /// assert_eq!((array.as_ptr().cast(), array[[1, 0]]), (address, 4));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn into_array_no_copy<T: Element, D: Dimension>(mut self) -> Result<Array<T, D>, NotMoved> {
        take_array(&mut self, MovePolicy::Always).map_err(|error| NotMoved { error, tensor: self })
    }
}

/// `copy` returns one value for each index of `layout`, in row-major order.
#[inline]
fn copy_to_array<T: Element, D: Dimension>(
    layout: &Layout,
    copy: impl FnOnce() -> Result<Vec<T>>,
) -> Result<Array<T, D>> {
    check_array_type::<T, D>(layout)?;
    let shape: D = create_dim(layout.shape(), |extent| extent);
    Ok(Array::from_shape_vec(shape, copy()?).expect("a copy has one value for each index of a valid shape"))
}

/// After `Ok`, the handle must only be dropped.
fn take_array<T: Element, D: Dimension>(tensor: &mut DlTensor, policy: MovePolicy) -> Result<Array<T, D>> {
    check_array_type::<T, D>(tensor.layout())?;
    if tensor.is_empty() {
        return copy_to_array(tensor.layout(), || Ok(Vec::new()));
    }
    tensor.layout().check_no_overlap()?;
    let (layout, buffer) = tensor.get_buffer_mut()?;
    move_to_array(layout, buffer, policy)
}

/// `layout` is valid. After `Ok`, the holder of `buffer` must only be dropped.
#[inline]
fn move_to_array<T: Element, D: Dimension>(
    layout: &Layout,
    buffer: &mut Buffer,
    policy: MovePolicy,
) -> Result<Array<T, D>> {
    check_array_type::<T, D>(layout)?;
    if layout.is_empty() {
        return copy_to_array(layout, || Ok(Vec::new()));
    }
    layout.check_no_overlap()?;
    // SAFETY: the layout has elements, `T` is its dtype's type, and each caller drops the holder after `Ok`.
    let (values, plan) = unsafe { take_buffer(layout, buffer, policy, |offset| OffsetPlan::new(layout, offset)) }?;
    Ok(plan.build_array(values, layout).expect("the layout is within the buffer, has `D`'s rank and does not overlap"))
}

/// How to get an array whose lowest element is at some offset in its vector. ndarray's constructors
/// put that element first, so the array is sliced out of a larger one.
enum OffsetPlan {
    /// The offset is zero.
    Direct,
    /// The elements have no gaps. They are sliced out of one axis, and then given their shape.
    Dense { offset: usize },
    /// Each axis is extended at its low end by `paddings[axis]` elements. The rest of the offset is
    /// the stride of an extra axis of extent 2.
    Strided { paddings: Vec<usize>, remainder: usize },
}

/// The axes from the largest absolute stride to the smallest.
fn sort_axes(layout: &Layout) -> Vec<usize> {
    let mut axes = Vec::new();
    for (axis, stride) in layout.strides().iter().enumerate() {
        let index =
            axes.partition_point(|&other: &usize| layout.strides()[other].unsigned_abs() >= stride.unsigned_abs());
        axes.insert(index, axis);
    }
    axes
}

impl OffsetPlan {
    /// `None` if the larger array would overlap itself, which it never does for a slice of a whole array.
    #[inline]
    fn new(layout: &Layout, offset: usize) -> Option<Self> {
        if offset == 0 { Some(Self::Direct) } else { Self::with_offset(layout, offset) }
    }

    fn with_offset(layout: &Layout, offset: usize) -> Option<Self> {
        let (below, above) = layout.element_span();
        if below + above == layout.len() {
            return Some(Self::Dense { offset });
        }
        let (mut paddings, mut remainder) = (vec![0; layout.rank()], offset);
        // The distance from the lowest to the highest element, along the axes that are not padded yet.
        let mut inner_distance = below + above - 1;
        for axis in sort_axes(layout).into_iter().filter(|&axis| layout.shape()[axis] > 1) {
            if remainder > inner_distance {
                break;
            }
            let stride = layout.strides()[axis].unsigned_abs();
            (paddings[axis], remainder) = (remainder / stride, remainder % stride);
            inner_distance -= (layout.shape()[axis] - 1) * stride;
            if remainder + inner_distance >= stride {
                return None;
            }
        }
        Some(Self::Strided { paddings, remainder })
    }

    fn build_array<T, D: Dimension>(self, values: Vec<T>, layout: &Layout) -> Result<Array<T, D>, ndarray::ShapeError> {
        let mut array = match self {
            Self::Direct if layout.is_contiguous() && values.len() == layout.len() => {
                return Array::from_shape_vec(create_dim::<D, _>(layout.shape(), |extent| extent), values);
            }
            Self::Direct => {
                let shape: D = create_dim(layout.shape(), |extent| extent);
                return Array::from_shape_vec(
                    shape.strides(create_dim(layout.strides(), isize::cast_unsigned)),
                    values,
                );
            }
            Self::Dense { offset } => slice_dense(values, layout, offset)?,
            Self::Strided { paddings, remainder } => slice_strided(values, layout, &paddings, remainder)?,
        };
        invert_negative_axes(array.as_mut(), layout);
        array.into_dimensionality()
    }
}

fn slice_dense<T>(values: Vec<T>, layout: &Layout, offset: usize) -> Result<ArrayD<T>, ndarray::ShapeError> {
    let order = sort_axes(layout);
    let (mut sorted_shape, mut inverse_order) = (order.clone(), order.clone());
    for (index, &axis) in order.iter().enumerate() {
        (sorted_shape[index], inverse_order[axis]) = (layout.shape()[axis], index);
    }
    let elements = Array1::from(values).slice_axis_move(Axis(0), Slice::from(offset..offset + layout.len()));
    Ok(elements.into_shape_with_order(sorted_shape)?.permuted_axes(inverse_order))
}

fn slice_strided<T>(
    values: Vec<T>,
    layout: &Layout,
    paddings: &[usize],
    remainder: usize,
) -> Result<ArrayD<T>, ndarray::ShapeError> {
    let extra_index = usize::from(remainder != 0);
    let extents = layout.shape().iter().zip(paddings).map(|(extent, padding)| extent + padding);
    let shape = Vec::from_iter(extents.chain([extra_index + 1]));
    let strides = Vec::from_iter(layout.strides().iter().map(|stride| stride.unsigned_abs()).chain([remainder]));
    let mut array =
        ArrayD::from_shape_vec(shape.strides(strides), values)?.index_axis_move(Axis(layout.rank()), extra_index);
    array.slice_each_axis_inplace(|axis| Slice::from(paddings[axis.axis.index()]..));
    Ok(array)
}
