//! Views of a handle's elements that need no other library. Nothing here copies.

use super::guard::check_values;
use super::handle::DlTensor;
use super::strided_view::{StridedView, StridedViewMut};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::ffi::DLTensor;
use crate::layout::HeaderDims;

impl DlTensor {
    /// Borrows the elements of a contiguous tensor.
    ///
    /// The handle keeps the borrow until it is dropped or [`end_views`](Self::end_views) is called.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`] if the tensor is not contiguous, and those of [`view`](Self::view).
    ///
    /// # Examples
    ///
    /// ```
    /// assert_eq!(dlbridge::DlTensor::from(vec![1u8, 2]).as_slice::<u8>()?, [1, 2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.layout().check_contiguous()?;
        self.view()?.as_slice()
    }

    /// Borrows the elements of a contiguous tensor mutably.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`] if the tensor is not contiguous, and those of [`view_mut`](Self::view_mut).
    ///
    /// # Examples
    ///
    /// ```
    /// let mut dl = dlbridge::DlTensor::from(vec![0u8; 2]);
    /// dl.as_slice_mut::<u8>()?.fill(7);
    /// assert_eq!(dl.to_vec::<u8>()?, [7, 7]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// ```compile_fail,E0499
    /// let mut dl = dlbridge::DlTensor::from(vec![0u8; 4]);
    /// let first = dl.as_slice_mut::<u8>().unwrap();
    /// let second = dl.as_slice_mut::<u8>().unwrap();
    /// first[0] = second[0];
    /// ```
    #[inline]
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.layout().check_contiguous()?;
        let layout = self.write_unguarded::<T>()?;
        // SAFETY: the elements are contiguous, valid `T`s that nothing else accesses while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(layout.typed_ptr(), layout.len()) })
    }

    /// Borrows the elements of a tensor of any layout.
    ///
    /// The handle keeps the borrow until it is dropped or [`end_views`](Self::end_views) is called.
    /// If other Candle tensors hold the storage of a Python argument, this views a snapshot.
    ///
    /// # Errors
    ///
    /// - [`Error::DType`], [`Error::Device`], [`Error::Misaligned`] or [`Error::InvalidBool`] unless
    ///   the elements are valid `T`s on the host.
    /// - [`Error::Borrowed`] during a mutable view of the same bytes.
    /// - [`Error::SharedStorage`] or [`Error::Variable`] if other Candle tensors hold the storage.
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1u8, 2, 3, 4]).with_shape(&[2, 2])?;
    /// assert_eq!(dl.view::<u8>()?[[1, 0]], 3);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn view<T: Element>(&self) -> Result<StridedView<'_, T>> {
        // SAFETY: the elements are valid `T`s that nothing writes while `self` is borrowed.
        Ok(unsafe { StridedView::new(self.read_unguarded::<T>()?) })
    }

    /// Borrows the elements of a tensor of any layout mutably.
    ///
    /// The handle keeps the exclusive borrow until it is next used.
    ///
    /// # Errors
    ///
    /// - [`Error::DType`], [`Error::Device`], [`Error::Misaligned`] or [`Error::InvalidBool`] unless
    ///   the elements are valid `T`s on the host.
    /// - [`Error::ReadOnly`] or [`Error::MaybeReadOnly`] unless the tensor [is writable](Self::is_writable).
    /// - [`Error::Overlapping`] if two indices may address one element.
    /// - [`Error::Borrowed`] during any other view of the same bytes.
    ///
    /// # Examples
    ///
    /// ```
    /// let mut dl = dlbridge::DlTensor::from(vec![0u8; 4]).with_shape(&[2, 2])?;
    /// dl.view_mut::<u8>()?[[1, 0]] = 7;
    /// assert_eq!(dl.to_vec::<u8>()?, [0, 0, 7, 0]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn view_mut<T: Element>(&mut self) -> Result<StridedViewMut<'_, T>> {
        // SAFETY: the elements are distinct, valid `T`s that nothing else accesses while `self` is borrowed.
        Ok(unsafe { StridedViewMut::new(self.write_unguarded::<T>()?) })
    }

    /// Passes a view of the elements to `read`, and keeps no borrow afterwards.
    ///
    /// This reads any Candle tensor in place, a `Var` included. If other tensors hold its storage,
    /// `read` runs under Candle's read lock, so it must not write to that storage or release the GIL.
    ///
    /// # Errors
    ///
    /// Those of [`view`](Self::view), other than [`Error::SharedStorage`] and [`Error::Variable`].
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1f32, 2.]);
    /// assert_eq!(dl.with_view(|view| view.iter().sum::<f32>())?, 3.);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn with_view<T: Element, R>(&self, read: impl FnOnce(StridedView<'_, T>) -> R) -> Result<R> {
        self.layout().check_host_view::<T>()?;
        let _guard = self.lock_on_host()?;
        // SAFETY: the guard keeps the aligned host memory unchanged until `read` has returned.
        let view = unsafe { check_values::<T>(self.layout()).map(|()| StridedView::new(self.layout())) }?;
        Ok(read(view))
    }

    /// Passes the C header, for any dtype and device, to a `call` that only reads the elements.
    ///
    /// Host memory is ready when `call` starts. Work on a CUDA tensor belongs on its `cuda_stream`.
    ///
    /// # Errors
    ///
    /// [`Error::Borrowed`] during a mutable view of the same bytes.
    ///
    /// # Examples
    ///
    /// ```
    /// extern "C" fn get_rank(tensor: &dlbridge::ffi::DLTensor) -> i32 {
    ///     tensor.ndim
    /// }
    ///
    /// assert_eq!(dlbridge::DlTensor::from(vec![1f32]).with_dltensor(|tensor| get_rank(tensor))?, 1);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// ```compile_fail
    /// let escaped = dlbridge::DlTensor::from(vec![1f32]).with_dltensor(|tensor| tensor);
    /// ```
    pub fn with_dltensor<R>(&self, call: impl FnOnce(&DLTensor) -> R) -> Result<R> {
        let borrow = self.borrow_shared()?;
        self.wait_if_on_host()?;
        let _guard = self.lock(borrow)?;
        Ok(call(&HeaderDims::default().write_header(self.layout())))
    }

    /// As [`with_dltensor`](Self::with_dltensor), for a `call` that writes the elements.
    ///
    /// # Errors
    ///
    /// Those of [`view_mut`](Self::view_mut) that do not concern the dtype or the device.
    ///
    /// # Examples
    ///
    /// ```
    /// let mut dl = dlbridge::DlTensor::from(vec![0u8]);
    /// // SAFETY: the tensor has one byte on the host.
    /// dl.with_dltensor_mut(|tensor| unsafe { tensor.data.cast::<u8>().write(7) })?;
    /// assert_eq!(dl.as_slice::<u8>()?, [7]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn with_dltensor_mut<R>(&mut self, call: impl FnOnce(&DLTensor) -> R) -> Result<R> {
        let _borrow = self.borrow_exclusive()?;
        self.wait_if_on_host()?;
        Ok(call(&HeaderDims::default().write_header(self.layout())))
    }
}

/// See [`DlTensor::as_slice`].
impl<'a, T: Element> TryFrom<&'a DlTensor> for &'a [T] {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &'a DlTensor) -> Result<Self> {
        tensor.as_slice()
    }
}

/// See [`DlTensor::as_slice_mut`].
impl<'a, T: Element> TryFrom<&'a mut DlTensor> for &'a mut [T] {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &'a mut DlTensor) -> Result<Self> {
        tensor.as_slice_mut()
    }
}
