//! Typed views of any layout, for users without ndarray.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use crate::error::Result;
use crate::layout::{Layout, PerAxis};

/// The elements of a host tensor of any layout, checked to be `T`s. It converts into an `ArrayView`.
///
/// # Examples
///
/// ```
/// let dl = dlbridge::DlTensor::from(vec![1u8, 2, 3, 4, 5, 6]).with_shape(&[2, 3])?.permute(&[1, 0])?;
/// let view = dl.view::<u8>()?;
/// assert_eq!((view[[2, 0]], view.get(&[3, 0])), (3, None));
/// assert!(view.iter().eq(&[1, 4, 2, 5, 3, 6]));
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct StridedView<'a, T> {
    layout: &'a Layout,
    element: PhantomData<&'a [T]>,
}

/// As [`StridedView`], with exclusive access to the elements.
///
/// # Examples
///
/// ```
/// let mut dl = dlbridge::DlTensor::from(vec![1u8, 2, 3]).slice_axis(0, .., 2)?;
/// dl.view_mut::<u8>()?.iter_mut().for_each(|value| *value *= 2);
/// assert_eq!(dl.to_vec::<u8>()?, [2, 6]);
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub struct StridedViewMut<'a, T> {
    layout: &'a Layout,
    element: PhantomData<&'a mut [T]>,
}

/// The address of the element at `index`, if that is within the shape.
#[inline]
fn locate_element<T>(layout: &Layout, index: &[usize]) -> Option<*mut T> {
    let is_in_bounds = index.len() == layout.rank() && index.iter().zip(layout.shape()).all(|(i, extent)| i < extent);
    let compute_offset = || index.iter().zip(layout.strides()).map(|(&i, stride)| i as isize * stride).sum();
    is_in_bounds.then(|| layout.data.cast::<T>().wrapping_offset(compute_offset()))
}

/// The address of each element, in row-major order.
#[inline]
fn iter_elements<T>(layout: &Layout) -> impl Iterator<Item = *mut T> + use<'_, T> {
    let (shape, strides) = (layout.shape(), layout.strides());
    // The last axes form one row for as long as each continues where the next one ends.
    let (mut outer_rank, mut row_len, mut row_stride) = (shape.len(), 1, 0isize);
    while outer_rank > 0 && (row_len == 1 || row_stride.checked_mul(row_len as isize) == Some(strides[outer_rank - 1]))
    {
        outer_rank -= 1;
        row_stride = if row_len == 1 { strides[outer_rank] } else { row_stride };
        row_len *= shape[outer_rank];
    }
    let (mut index, mut next_row) = (PerAxis::from_elem(0, outer_rank), layout.data.cast::<T>());
    (0..layout.len() / row_len.max(1)).flat_map(move |_| {
        let row = next_row;
        for (axis, i) in index.iter_mut().enumerate().rev() {
            (*i, next_row) = (*i + 1, next_row.wrapping_offset(strides[axis]));
            if *i < shape[axis] {
                break;
            }
            (*i, next_row) = (0, next_row.wrapping_offset(strides[axis].wrapping_mul(-(shape[axis] as isize))));
        }
        (0..row_len as isize).map(move |i| row.wrapping_offset(i * row_stride))
    })
}

impl<'a, T> StridedView<'a, T> {
    /// # Safety
    ///
    /// `layout` is valid, and its elements are aligned, valid `T`s that nothing writes during `'a`.
    #[inline]
    pub(crate) unsafe fn new(layout: &'a Layout) -> Self {
        Self { layout, element: PhantomData }
    }

    pub(crate) fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.layout.shape()
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &'a [isize] {
        self.layout.strides()
    }

    /// The element at index zero. The pointer is aligned and not null even if there are no elements.
    pub fn as_ptr(&self) -> *const T {
        self.layout.typed_ptr()
    }

    /// The elements as a slice.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`](crate::Error::NeedsCopy) if they are not contiguous.
    #[inline]
    pub fn as_slice(&self) -> Result<&'a [T]> {
        self.layout.check_contiguous()?;
        // SAFETY: the elements are contiguous, valid `T`s that nothing writes during `'a`.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.layout.len()) })
    }

    /// The element at `index`, or `None` if that is out of bounds.
    #[inline]
    pub fn get(&self, index: &[usize]) -> Option<&'a T> {
        // SAFETY: the address is that of an element, which is valid and which nothing writes during `'a`.
        locate_element(self.layout, index).map(|element| unsafe { &*element })
    }

    /// The elements in row-major order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        // SAFETY: each address is that of an element, which is valid and which nothing writes during `'a`.
        iter_elements(self.layout).map(|element| unsafe { &*element })
    }
}

impl<'a, T> StridedViewMut<'a, T> {
    /// # Safety
    ///
    /// `layout` is valid, and its elements are distinct, aligned, valid `T`s that nothing else accesses during `'a`.
    #[inline]
    pub(crate) unsafe fn new(layout: &'a Layout) -> Self {
        Self { layout, element: PhantomData }
    }

    /// A shared view of the same elements, which also gives their shape and strides.
    pub fn view(&self) -> StridedView<'_, T> {
        StridedView { layout: self.layout, element: PhantomData }
    }

    /// The element at index zero. The pointer is aligned and not null even if there are no elements.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.layout.typed_ptr()
    }

    /// The element at `index`, or `None` if that is out of bounds.
    #[inline]
    pub fn get_mut(&mut self, index: &[usize]) -> Option<&mut T> {
        // SAFETY: the address is that of an element, which nothing else accesses while `self` is borrowed.
        locate_element(self.layout, index).map(|element| unsafe { &mut *element })
    }

    /// The elements in row-major order.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        // SAFETY: the elements are distinct, each is visited once, and nothing else accesses them while `self` is borrowed.
        iter_elements(self.layout).map(|element| unsafe { &mut *element })
    }
}

#[cold]
#[track_caller]
fn panic_out_of_bounds(layout: &Layout, index: &[usize]) -> ! {
    panic!("the index {index:?} is out of bounds for shape {:?}", layout.shape())
}

/// # Panics
///
/// If the index is out of bounds.
impl<T, const N: usize> Index<[usize; N]> for StridedView<'_, T> {
    type Output = T;

    fn index(&self, index: [usize; N]) -> &T {
        self.get(&index).unwrap_or_else(|| panic_out_of_bounds(self.layout, &index))
    }
}

/// # Panics
///
/// If the index is out of bounds.
impl<T, const N: usize> Index<[usize; N]> for StridedViewMut<'_, T> {
    type Output = T;

    fn index(&self, index: [usize; N]) -> &T {
        self.view().get(&index).unwrap_or_else(|| panic_out_of_bounds(self.layout, &index))
    }
}

impl<T, const N: usize> IndexMut<[usize; N]> for StridedViewMut<'_, T> {
    fn index_mut(&mut self, index: [usize; N]) -> &mut T {
        let layout = self.layout;
        self.get_mut(&index).unwrap_or_else(|| panic_out_of_bounds(layout, &index))
    }
}

impl<T> fmt::Debug for StridedView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt_debug("StridedView", f)
    }
}

impl<T> fmt::Debug for StridedViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt_debug("StridedViewMut", f)
    }
}
