//! ndarray's views to and from handles, managed tensors and C views. Nothing here copies.

use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::layout::{check_array_type, create_layout, create_view, create_view_mut};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::managed::{Abi, Contents, ContentsMut, Managed, impl_from_via};
use crate::tensor::dl_view::{DlView, DlViewMut};
use crate::tensor::handle::DlTensor;
use crate::tensor::strided_view::StridedView;

/// Checks the rank, and borrows as [`DlTensor::view`] does.
///
/// ```compile_fail,E0505
/// let dl = dlbridge::DlTensor::from(vec![1f32]);
/// let view = ndarray::ArrayView1::<f32>::try_from(&dl).unwrap();
/// drop(dl);
/// view.sum();
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<&'a DlTensor> for ArrayView<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &'a DlTensor) -> Result<Self> {
        check_array_type::<T, D>(tensor.layout())?;
        // SAFETY: the rank is checked, and the elements are valid `T`s that nothing writes while the handle is borrowed.
        Ok(unsafe { create_view(tensor.read_unguarded::<T>()?) })
    }
}

/// Checks the rank, and borrows as [`DlTensor::view_mut`] does.
///
/// ```compile_fail,E0499
/// let mut dl = dlbridge::DlTensor::from(vec![1f32]);
/// let mut first = ndarray::ArrayViewMut1::<f32>::try_from(&mut dl).unwrap();
/// let second = ndarray::ArrayViewMut1::<f32>::try_from(&mut dl).unwrap();
/// first.assign(&second);
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<&'a mut DlTensor> for ArrayViewMut<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &'a mut DlTensor) -> Result<Self> {
        check_array_type::<T, D>(tensor.layout())?;
        // SAFETY: the rank is checked, and the elements are distinct, valid `T`s that nothing else
        // accesses while the handle is borrowed.
        Ok(unsafe { create_view_mut(tensor.write_unguarded::<T>()?) })
    }
}

/// Validates the header, checks dtype, rank and device, and borrows for as long as the reference.
///
/// ```compile_fail,E0505
/// let managed = dlbridge::ManagedTensor::from(ndarray::array![1f32]);
/// let view = ndarray::ArrayView1::<f32>::try_from(&managed).unwrap();
/// drop(managed);
/// view.sum();
/// ```
impl<'a, T: Element, D: Dimension, M: Abi> TryFrom<&'a Managed<'_, M>> for ArrayView<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(managed: &'a Managed<'_, M>) -> Result<Self> {
        match managed.get_contents()? {
            Contents::Tensor(tensor) => tensor.try_into(),
            Contents::View(view) => view.try_into(),
        }
    }
}

/// As for an `ArrayView`. The tensor must also be writable, and its elements must not overlap.
impl<'a, T: Element, D: Dimension, M: Abi> TryFrom<&'a mut Managed<'_, M>> for ArrayViewMut<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(managed: &'a mut Managed<'_, M>) -> Result<Self> {
        match managed.get_contents_mut()? {
            ContentsMut::Tensor(tensor) => tensor.try_into(),
            ContentsMut::View(view) => view.try_into(),
        }
    }
}

/// Checks the rank.
impl<'a, T: Element, D: Dimension> TryFrom<StridedView<'a, T>> for ArrayView<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(view: StridedView<'a, T>) -> Result<Self> {
        check_array_type::<T, D>(view.layout())?;
        // SAFETY: the rank is checked, and the result takes over the view's borrow of valid `T`s.
        Ok(unsafe { create_view(view.layout()) })
    }
}

/// Checks dtype, rank and device.
impl<'a, T: Element, D: Dimension> TryFrom<DlView<'a>> for ArrayView<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(view: DlView<'a>) -> Result<Self> {
        check_array_type::<T, D>(view.layout())?;
        // SAFETY: the rank and the elements are checked, and the result takes over the view's borrow.
        Ok(unsafe { create_view(view.as_strided::<T>()?.layout()) })
    }
}

/// Checks dtype, rank and device.
impl<'a, T: Element, D: Dimension> TryFrom<&'a DlView<'_>> for ArrayView<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(view: &'a DlView<'_>) -> Result<Self> {
        view.as_strided()?.try_into()
    }
}

/// Checks dtype, rank and device, and that the elements do not overlap.
impl<'a, T: Element, D: Dimension> TryFrom<DlViewMut<'a>> for ArrayViewMut<'a, T, D> {
    type Error = Error;

    #[inline]
    fn try_from(view: DlViewMut<'a>) -> Result<Self> {
        check_array_type::<T, D>(view.layout())?;
        view.layout().check_no_overlap()?;
        // SAFETY: the rank and the elements are checked, and the result takes over the view's exclusive borrow.
        Ok(unsafe { create_view_mut(view.as_strided::<T>()?.layout()) })
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for DlView<'a> {
    #[inline]
    fn from(array: ArrayView<'a, T, D>) -> Self {
        // SAFETY: the result takes over the array's shared borrow.
        unsafe { Self::new(create_layout(&array)) }
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for DlViewMut<'a> {
    #[inline]
    fn from(array: ArrayViewMut<'a, T, D>) -> Self {
        // SAFETY: the result takes over the array's exclusive borrow.
        unsafe { Self::new(create_layout(&array)) }
    }
}

impl<'a, T: Element, D: Dimension> From<&'a ArrayRef<T, D>> for DlView<'a> {
    #[inline]
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        // SAFETY: nothing writes to the elements of an array that is borrowed for `'a`.
        unsafe { Self::new(create_layout(array)) }
    }
}

/// Borrows an `Array`, `ArcArray`, `CowArray` or view.
impl<'a, S: Data<Elem: Element>, D: Dimension> From<&'a ArrayBase<S, D>> for DlView<'a> {
    #[inline]
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        Self::from(&**array)
    }
}

/// Borrows an array mutably. An `ArcArray` or `CowArray` that shares its elements copies them first.
impl<'a, S: DataMut<Elem: Element>, D: Dimension> From<&'a mut ArrayBase<S, D>> for DlViewMut<'a> {
    #[inline]
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}

impl_from_via! {
    [T: Element, D: Dimension] ArrayView<'a, T, D> => DlView<'a>;
    [T: Element, D: Dimension] ArrayViewMut<'a, T, D> => DlViewMut<'a>;
    [T: Element, D: Dimension] &'a ArrayRef<T, D> => DlView<'a>;
    [S: Data<Elem: Element>, D: Dimension] &'a ArrayBase<S, D> => DlView<'a>;
    [S: DataMut<Elem: Element>, D: Dimension] &'a mut ArrayBase<S, D> => DlViewMut<'a>;
}
