//! The guards: handles that are checked for dtype and rank, and that release their borrow in `Drop`.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};

use ndarray::{Array, ArrayRef, ArrayView, ArrayViewMut, Dimension, IxDyn};

use super::layout::{check_array_type, create_view, create_view_mut};
use crate::borrow::ExclusiveBorrow;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::managed::{Abi, Managed, impl_from_via};
use crate::tensor::guard::ReadGuard;
use crate::tensor::handle::DlTensor;

/// A read guard on a host tensor of `T` at rank `D`, which is used as an ndarray array.
///
/// Create one with `TryFrom`, from a [`DlTensor`], a `'static` managed tensor or a Candle tensor. With
/// the `python` feature it is a PyO3 argument type.
///
/// If other Candle tensors hold the storage, the guard holds Candle's read lock, so in-place ops such
/// as `slice_set` wait until it is dropped. For a `Var`, and for such storage as a Python argument,
/// it takes a snapshot instead.
///
/// # Errors
///
/// The conversions fail with [`Error::Rank`], and with the errors of [`DlTensor::with_view`].
///
/// # Examples
///
/// ```
/// use dlbridge::{DlArray, DlTensor};
/// use ndarray::{Ix2, array};
///
/// let dl = DlTensor::from(array![[1f32, 2.], [3., 4.]]);
/// assert_eq!(DlArray::<f32, Ix2>::try_from(&dl)?.sum(), 10.);
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub struct DlArray<T: 'static, D = IxDyn> {
    /// Only ever lent for the lifetime of `self`.
    view: ArrayView<'static, T, D>,
    /// Declared before `tensor`, so that it is released before the memory is.
    guard: ReadGuard,
    tensor: DlTensor,
}

/// As [`DlArray`], with exclusive access to the elements.
///
/// # Errors
///
/// The conversions fail with [`Error::Rank`], and with the errors of [`DlTensor::view_mut`].
///
/// # Examples
///
/// ```
/// use dlbridge::{DlArrayMut, DlTensor};
///
/// let mut dl = DlTensor::from(vec![1, 2]);
/// DlArrayMut::<i32>::try_from(&mut dl)?.fill(7);
/// assert_eq!(dl.as_slice::<i32>()?, [7, 7]);
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub struct DlArrayMut<T: 'static, D = IxDyn> {
    /// Only ever lent for the lifetime of `self`, and as an `ArrayRef`, which cannot be swapped.
    view: ArrayViewMut<'static, T, D>,
    /// Declared before `tensor`, so that it is released before the memory is.
    _borrow: ExclusiveBorrow,
    tensor: DlTensor,
}

impl<T: RefUnwindSafe, D: UnwindSafe> UnwindSafe for DlArray<T, D> {}
impl<T: RefUnwindSafe, D: RefUnwindSafe> RefUnwindSafe for DlArray<T, D> {}

impl<T: Element, D: Dimension> TryFrom<DlTensor> for DlArray<T, D> {
    type Error = Error;

    // Returning the guard from a call of its own moves it through memory once more for each argument from Python.
    #[inline(always)]
    fn try_from(mut tensor: DlTensor) -> Result<Self> {
        check_array_type::<T, D>(tensor.layout())?;
        tensor.end_views();
        // SAFETY: the rank is checked. The guard and the handle keep the elements valid and unchanged,
        // and live as long as the view can be lent.
        let (view, guard) = tensor.read_guarded::<T, _>(
            #[inline(always)]
            |layout| unsafe { create_view(layout) },
        )?;
        Ok(Self { view, guard, tensor })
    }
}

impl<T: Element, D: Dimension> TryFrom<DlTensor> for DlArrayMut<T, D> {
    type Error = Error;

    #[inline(always)]
    fn try_from(mut tensor: DlTensor) -> Result<Self> {
        check_array_type::<T, D>(tensor.layout())?;
        let _borrow = tensor.write_guarded::<T>()?;
        // SAFETY: the rank is checked. The borrow and the handle give exclusive access to distinct,
        // valid elements, and live as long as the view can be lent.
        Ok(Self { view: unsafe { create_view_mut(tensor.layout()) }, _borrow, tensor })
    }
}

/// The guard holds a clone of the handle.
impl<T: Element, D: Dimension> TryFrom<&DlTensor> for DlArray<T, D> {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &DlTensor) -> Result<Self> {
        tensor.clone().try_into()
    }
}

/// Ends the handle's own views. The guard holds a clone of the handle.
impl<T: Element, D: Dimension> TryFrom<&mut DlTensor> for DlArrayMut<T, D> {
    type Error = Error;

    #[inline]
    fn try_from(tensor: &mut DlTensor) -> Result<Self> {
        tensor.end_views();
        tensor.clone().try_into()
    }
}

impl<T, D> DlArray<T, D> {
    /// The tensor that the guard was created from.
    #[inline]
    pub fn tensor(&self) -> &DlTensor {
        &self.tensor
    }

    /// Copies the elements into an `Array`, as for any ndarray type. `clone` creates a second guard.
    ///
    /// # Examples
    ///
    /// ```
    /// let guard = dlbridge::DlArray::<u8>::try_from(dlbridge::DlTensor::from(vec![1u8, 2]))?;
    /// let array: ndarray::ArrayD<u8> = guard.to_owned();
    /// assert_ne!(array.as_ptr(), guard.as_ptr());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn to_owned(&self) -> Array<T, D>
    where
        T: Clone,
        D: Dimension,
    {
        self.view.to_owned()
    }
}

/// A second guard on the same elements.
impl<T, D: Clone> Clone for DlArray<T, D> {
    fn clone(&self) -> Self {
        Self { view: self.view.clone(), guard: self.guard.duplicate(self.tensor.layout()), tensor: self.tensor.clone() }
    }
}

impl<T, D: Dimension> DerefMut for DlArrayMut<T, D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut ArrayRef<T, D> {
        &mut self.view
    }
}

macro_rules! impl_guard_traits {
    ($($guard:ident),*) => {$(
        impl<T, D> Deref for $guard<T, D> {
            type Target = ArrayRef<T, D>;

            #[inline]
            fn deref(&self) -> &ArrayRef<T, D> {
                &self.view
            }
        }

        /// The tensor that the guard was created from. The guard's borrow applies to it too.
        impl<T, D> AsRef<DlTensor> for $guard<T, D> {
            #[inline]
            fn as_ref(&self) -> &DlTensor {
                &self.tensor
            }
        }

        /// Releases the guard, and returns the tensor that it was created from, with its original layout.
        impl<T, D> From<$guard<T, D>> for DlTensor {
            #[inline]
            fn from(guard: $guard<T, D>) -> Self {
                let mut tensor = guard.tensor;
                tensor.end_views();
                tensor
            }
        }

        /// Converts by way of `DlTensor`.
        impl<T: Element, D: Dimension, M: Abi> TryFrom<Managed<'static, M>> for $guard<T, D> {
            type Error = Error;

            fn try_from(managed: Managed<'static, M>) -> Result<Self> {
                DlTensor::try_from(managed)?.try_into()
            }
        }

        impl_from_via! {
            [T, D] $guard<T, D> => DlTensor;
        }

        impl<T: fmt::Debug, D: Dimension> fmt::Debug for $guard<T, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.view.fmt(f)
            }
        }
    )*};
}
impl_guard_traits!(DlArray, DlArrayMut);
