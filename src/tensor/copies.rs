//! Copies and casts on the host.

use super::allocate::{allocate_like, create_copy_prototype};
use super::buffer::Buffer;
use super::device_runtime::{Cuda, DeviceRuntime};
use super::dl_view::DlView;
use super::framework::{SourceFramework, run_blocking};
use super::handle::DlTensor;
use super::owner::Sharing;
use crate::copy::{self, Cast, LARGE_COPY_BYTES};
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::layout::Layout;

impl DlTensor {
    /// Copies the elements into a new tensor: row-major, writable, and aligned to 64 bytes.
    ///
    /// The source may have any dtype and alignment. `bool` bytes become 0 or 1.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the memory is not on the host, [`Error::Borrowed`] during a mutable view
    /// of it, and [`Error::Allocation`] if memory is exhausted.
    ///
    /// # Examples
    ///
    /// ```
    /// let reversed = dlbridge::DlTensor::from(vec![1u8, 2, 3]).slice_axis(0, .., -1)?;
    /// assert_eq!(reversed.copy()?.as_slice::<u8>()?, [3, 2, 1]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn copy(&self) -> Result<Self> {
        // SAFETY: `with_host_read` makes the memory readable during the closure.
        let copy = self.with_host_read(self.framework, |layout| unsafe { copy_to_tensor(layout) })?;
        Ok(copy.with_framework(self.framework))
    }

    /// Returns this tensor if a slice can borrow it in place, and otherwise a row-major copy on the
    /// same device: the host, or with the `cuda` feature a GPU.
    ///
    /// # Errors
    ///
    /// Those of [`copy`](Self::copy), if a copy is needed.
    ///
    /// # Examples
    ///
    /// ```
    /// let stepped = dlbridge::DlTensor::from(vec![1u8, 2, 3]).slice_axis(0, .., 2)?;
    /// assert_eq!(stepped.into_contiguous()?.as_slice::<u8>()?, [1, 3]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn into_contiguous(self) -> Result<Self> {
        let is_on_host = self.device().is_host_accessible();
        let needs_lock = is_on_host && self.context.get_sharing() != Sharing::Exclusive;
        if self.is_contiguous() && !self.layout().is_misaligned() && !needs_lock {
            Ok(self)
        } else if is_on_host {
            self.copy()
        } else {
            Cuda::copy_on_device(&self)
        }
    }

    /// Copies the elements into a vector, in row-major order.
    ///
    /// # Errors
    ///
    /// [`Error::DType`] if the dtype is not that of `T`, and those of [`copy`](Self::copy).
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1u8, 2, 3, 4]).with_shape(&[2, 2])?.permute(&[1, 0])?;
    /// assert_eq!(dl.to_vec::<u8>()?, [1, 3, 2, 4]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.layout().check_dtype::<T>()?;
        // SAFETY: the buffer was allocated for this dtype, which is `T`'s, and a copy normalizes `bool` bytes.
        Ok(unsafe { self.copy_to_buffer()?.into_vec() })
    }

    /// Copies the elements into a new row-major tensor of `T`.
    ///
    /// | Target | Rule |
    /// |---|---|
    /// | an integer | a float is truncated; NaN, or a value that does not fit, is an error |
    /// | a float | the nearest value, ties to even; too large becomes infinite |
    /// | `bool` | whatever is not zero is true |
    /// | a real, from complex | an error, unless the imaginary part is zero |
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] by the rules above, [`Error::UnsupportedDType`] unless the source is an
    /// [`Element`] or an 8-bit float, and those of [`copy`](Self::copy).
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1i32, 300]);
    /// assert_eq!(dl.cast::<f32>()?.as_slice::<f32>()?, [1., 300.]);
    /// assert!(dl.cast::<u8>().is_err());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn cast<T: Element>(&self) -> Result<Self> {
        self.cast_to(T::DTYPE)
    }

    /// As [`cast`](Self::cast), to a dtype that is chosen at run time.
    ///
    /// # Errors
    ///
    /// Those of [`cast`](Self::cast), and [`Error::UnsupportedDType`] unless `dtype` is that of an
    /// [`Element`] or of this tensor.
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlTensor::from(vec![1i32]).cast_to("bfloat16".parse()?)?;
    /// assert_eq!(dl.as_slice::<half::bf16>()?, [half::bf16::ONE]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn cast_to(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() && !dtype.has_element() {
            return self.copy();
        }
        let cast = Cast::new(self.dtype(), dtype)?;
        // SAFETY: the memory is readable during the closure, and `cast` converts its dtype to `dtype`.
        let buffer = self.with_host_read(self.framework, |layout| unsafe { cast_to_buffer(layout, dtype, cast) })?;
        let layout = Layout::contiguous(buffer.data_ptr(), dtype, Device::CPU, self.shape());
        // SAFETY: the buffer has one element of `dtype` for each index of the shape.
        Ok(unsafe { Self::from_buffer(layout, buffer) }.with_framework(self.framework))
    }

    /// Overwrites the elements with those of `source`. Both may have any layout and alignment on the host.
    ///
    /// # Errors
    ///
    /// [`Error::DType`] or [`Error::Shape`] if the two differ, [`Error::Borrowed`] if they overlap,
    /// and those of [`view_mut`](Self::view_mut) other than alignment.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let mut rows = DlTensor::zeros(&[2, 2], DType::U8)?;
    /// rows.copy_from(&DlTensor::from(vec![1u8, 2, 3, 4]).with_shape(&[2, 2])?.permute(&[1, 0])?)?;
    /// assert_eq!(rows.as_slice::<u8>()?, [1, 3, 2, 4]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        if self.dtype() != source.dtype() {
            return Err(Error::DType { expected: source.dtype(), actual: self.dtype() });
        }
        if self.shape() != source.shape() {
            let expected = source.shape().iter().copied().map(Some).collect();
            return Err(Error::Shape { name: "out".into(), expected, actual: self.shape().into() });
        }
        self.layout().check_on_host()?;
        let _borrow = self.borrow_exclusive()?;
        self.wait_for_host()?;
        let dst = self.layout();
        // SAFETY: the two borrows allow the read and the write, and could not coexist if they shared
        // a byte. The shapes and dtypes are equal, and `dst` does not overlap itself.
        source.with_host_read(source.framework.or(self.framework), |src| unsafe {
            copy::copy_strided(src, dst, Cast::normalize(src.dtype))
        })
    }

    /// Copies the elements, which are not packed, to the start of a buffer that is allocated for their type.
    pub(crate) fn copy_to_buffer(&self) -> Result<Buffer> {
        // SAFETY: `with_host_read` makes the memory readable during the closure.
        self.with_host_read(self.framework, |layout| unsafe { copy_to_buffer(layout) })
    }

    /// Runs `work` while the host may read the memory. Long work releases the GIL of `framework`.
    #[inline]
    fn with_host_read<R: Send>(
        &self,
        framework: Option<&SourceFramework>,
        work: impl FnOnce(&Layout) -> Result<R> + Send,
    ) -> Result<R> {
        let borrow = self.borrow_shared()?;
        self.wait_for_host()?;
        let is_long = framework.is_some() && self.len().saturating_mul(self.dtype().size()) >= LARGE_COPY_BYTES;
        if is_long {
            // Some owners can only be checked with the GIL.
            self.check_memory()?;
        }
        // The lock is acquired and released inside, so it is never held while waiting for the GIL.
        run_blocking(framework.filter(|_| is_long), || self.lock(borrow).and_then(|_guard| work(self.layout())))
    }
}

impl DlView<'_> {
    /// Copies the elements into a new tensor, as [`DlTensor::copy`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the memory is not on the host, and [`Error::Allocation`] if memory is exhausted.
    ///
    /// # Examples
    ///
    /// ```
    /// let dl = dlbridge::DlView::from(&[1u8, 2][..]).copy()?;
    /// assert_eq!(dl.as_slice::<u8>()?, [1, 2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn copy(&self) -> Result<DlTensor> {
        self.layout().check_on_host()?;
        // SAFETY: the view's lifetime keeps the host memory readable.
        unsafe { copy_to_tensor(self.layout()) }
    }

    /// See [`DlTensor::copy_to_buffer`].
    pub(crate) fn copy_to_buffer(&self) -> Result<Buffer> {
        self.layout().check_on_host()?;
        // SAFETY: the view's lifetime keeps the host memory readable.
        unsafe { copy_to_buffer(self.layout()) }
    }

    /// See [`DlTensor::to_vec`].
    pub(crate) fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.layout().check_dtype::<T>()?;
        // SAFETY: the buffer was allocated for this dtype, which is `T`'s, and a copy normalizes `bool` bytes.
        Ok(unsafe { self.copy_to_buffer()?.into_vec() })
    }
}

/// Copies the elements in row-major order.
impl<T: Element> TryFrom<&DlTensor> for Vec<T> {
    type Error = Error;

    fn try_from(tensor: &DlTensor) -> Result<Self> {
        tensor.to_vec()
    }
}

/// # Safety
///
/// The host may read the memory of `src`.
unsafe fn copy_to_tensor(src: &Layout) -> Result<DlTensor> {
    // SAFETY: the source is readable, and the copy fills the `size` bytes at `dst`. `allocate_like`
    // rejects a packed layout that is not one run of bytes.
    unsafe {
        allocate_like(create_copy_prototype(src)?, false, |dst, size| match src.is_packed() {
            true => copy::copy_to_contiguous(&Layout::from_slice(src.data, size), dst, None),
            false => copy::copy_to_contiguous(src, dst, Cast::normalize(src.dtype)),
        })
    }
}

/// # Safety
///
/// The host may read the memory of `src`, which is not packed.
#[inline]
unsafe fn copy_to_buffer(src: &Layout) -> Result<Buffer> {
    // SAFETY: the source is readable, and normalizing keeps the dtype.
    unsafe { cast_to_buffer(src, src.dtype, Cast::normalize(src.dtype)) }
}

/// # Safety
///
/// The host may read the memory of `src`, which is not packed. `cast` converts its dtype to `dtype`,
/// or is `None` and the two are equal.
#[inline]
unsafe fn cast_to_buffer(src: &Layout, dtype: DType, cast: Option<Cast>) -> Result<Buffer> {
    // SAFETY: the copy initializes the whole buffer, which has aligned capacity for every element.
    unsafe {
        let allocate = |size| Buffer::allocate(size, dtype.element_alignment(), false);
        let Some(buffer) = src.len().checked_mul(dtype.size()).and_then(allocate) else {
            return Err(Error::Allocation { len: src.len(), dtype });
        };
        copy::copy_to_contiguous(src, buffer.data_ptr(), cast)?;
        Ok(buffer)
    }
}
