//! Borrowed tensors of any dtype, which give a plain `DLTensor` for the duration of a C call.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::Result;
use crate::ffi::DLTensor;
use crate::layout::Layout;

/// A borrowed slice, array or C tensor, of any dtype.
///
/// # Examples
///
/// ```
/// use dlbridge::{DlView, ffi::DLTensor};
///
/// extern "C" fn get_rank(tensor: &DLTensor) -> i32 {
///     tensor.ndim
/// }
///
/// let values = [1f32, 2., 3.];
/// let view = DlView::from(&values[..]);
/// assert_eq!(get_rank(&view.as_dltensor()), 1);
/// ```
///
/// It cannot outlive its source:
///
/// ```compile_fail,E0505
/// let values = vec![1f32];
/// let view = dlbridge::DlView::from(&values[..]);
/// drop(values);
/// view.as_dltensor();
/// ```
///
/// It becomes a `DlTensor` only by [`copy`](Self::copy). To share what it borrows, use
/// [`DlTensor::from_owner`](crate::DlTensor::from_owner).
///
/// ```compile_fail,E0277
/// let values = vec![1f32];
/// dlbridge::DlTensor::from(dlbridge::DlView::from(&values[..]));
/// ```
// Not `Clone`: a clone made through `DlViewMut`'s `Deref` would outlive that shared borrow.
pub struct DlView<'a> {
    layout: Layout,
    /// C's extents and strides have 64 bits, so on other targets the header cannot point to the layout's.
    #[cfg(not(target_pointer_width = "64"))]
    dims: crate::layout::HeaderDims,
    borrow: PhantomData<&'a [u8]>,
}

/// A mutably borrowed slice, array or C tensor, of any dtype.
///
/// # Examples
///
/// ```
/// let mut values = [0u8];
/// let mut view = dlbridge::DlViewMut::from(&mut values[..]);
/// // SAFETY: the tensor has one byte on the host.
/// unsafe { view.as_dltensor_mut().data.cast::<u8>().write(7) };
/// assert_eq!(values, [7]);
/// ```
pub struct DlViewMut<'a>(DlView<'a>);

/// A [`DLTensor`] whose shape and strides are borrowed from a [`DlView`]. It dereferences to the C struct.
///
/// # Examples
///
/// It cannot outlive the view:
///
/// ```compile_fail,E0515
/// let (a, b) = (&[1f32][..], &[2f32][..]);
/// let headers = [a, b].map(|values| dlbridge::DlView::from(values).as_dltensor());
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct DlHeader<'a>(DLTensor, PhantomData<&'a ()>);

impl DlHeader<'_> {
    /// A pointer to the C struct, which is valid until this value is moved or dropped.
    pub fn as_ptr(&self) -> *const DLTensor {
        &self.0
    }
}

impl Deref for DlHeader<'_> {
    type Target = DLTensor;

    #[inline]
    fn deref(&self) -> &DLTensor {
        &self.0
    }
}

impl DlView<'_> {
    /// # Safety
    ///
    /// `layout` is valid, and describes initialized memory that nothing writes during the view's lifetime.
    #[inline]
    pub(crate) unsafe fn new(layout: Layout) -> Self {
        Self {
            #[cfg(not(target_pointer_width = "64"))]
            dims: {
                let mut dims = crate::layout::HeaderDims::default();
                dims.write_header(&layout);
                dims
            },
            layout,
            borrow: PhantomData,
        }
    }

    /// Validates the header of a tensor that C passed to a Rust function, and borrows its elements.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if the header is malformed.
    ///
    /// # Safety
    ///
    /// If its header is well-formed, `tensor` describes initialized memory that stays in place, and
    /// that nothing writes, for the lifetime that the caller gives the view.
    ///
    /// # Examples
    ///
    /// ```
    /// unsafe extern "C" fn count_rows(tensor: &dlbridge::ffi::DLTensor) -> usize {
    ///     // SAFETY: C keeps the tensor alive and unchanged during the call.
    ///     let view = unsafe { dlbridge::DlView::from_raw(tensor) };
    ///     view.ok().and_then(|view| view.shape().first().copied()).unwrap_or(0)
    /// }
    /// ```
    pub unsafe fn from_raw(tensor: &DLTensor) -> Result<Self> {
        // SAFETY: a well-formed header has `ndim` extents and strides, and nothing writes to its memory.
        unsafe { Layout::from_header(tensor).map(|layout| Self::new(layout)) }
    }

    /// The C header. C must not write to the elements, the shape or the strides.
    #[inline]
    pub fn as_dltensor(&self) -> DlHeader<'_> {
        #[cfg(target_pointer_width = "64")]
        let dims = self.layout.shape_and_strides().as_ptr().cast();
        #[cfg(not(target_pointer_width = "64"))]
        let dims = self.dims.as_ptr();
        DlHeader(self.layout.to_header(dims), PhantomData)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The device that holds the memory.
    pub fn device(&self) -> Device {
        self.layout.device
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn into_layout(self) -> Layout {
        self.layout
    }
}

impl DlViewMut<'_> {
    /// # Safety
    ///
    /// `layout` is valid, and describes initialized, writable memory that nothing else accesses
    /// during the view's lifetime.
    #[inline]
    pub(crate) unsafe fn new(layout: Layout) -> Self {
        // SAFETY: nothing else accesses the memory, so nothing else writes to it.
        Self(unsafe { DlView::new(layout) })
    }

    /// Validates the header of a tensor that C passed to a Rust function, and borrows its elements mutably.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if the header is malformed.
    ///
    /// # Safety
    ///
    /// If its header is well-formed, `tensor` describes initialized, writable memory that stays in
    /// place, and that nothing else accesses, for the lifetime that the caller gives the view.
    pub unsafe fn from_raw(tensor: &DLTensor) -> Result<Self> {
        // SAFETY: nothing else accesses the memory, so nothing else writes to it.
        unsafe { DlView::from_raw(tensor).map(Self) }
    }

    /// The C header. C may write to the elements, but not to the shape or the strides.
    #[inline]
    pub fn as_dltensor_mut(&mut self) -> DlHeader<'_> {
        self.0.as_dltensor()
    }

    pub(crate) fn into_layout(self) -> Layout {
        self.0.layout
    }
}

impl<'a> Deref for DlViewMut<'a> {
    type Target = DlView<'a>;

    fn deref(&self) -> &DlView<'a> {
        &self.0
    }
}

impl<'a, T: Element> From<&'a [T]> for DlView<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        // SAFETY: the view has the slice's lifetime.
        unsafe { Self::new(Layout::from_slice(values.as_ptr(), values.len())) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for DlViewMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        // SAFETY: the view has the slice's lifetime and its exclusive access.
        unsafe { Self::new(Layout::from_slice(values.as_mut_ptr(), values.len())) }
    }
}

impl fmt::Debug for DlView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt_debug("DlView", f)
    }
}

impl fmt::Debug for DlViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt_debug("DlViewMut", f)
    }
}
