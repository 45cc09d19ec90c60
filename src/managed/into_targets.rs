//! Conversions out of managed tensors. Each validates the header first.

use super::abi::Abi;
use super::export::Source;
use super::pointer::Managed;
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::ffi::{DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED as PADDED, DLPACK_FLAG_BITMASK_READ_ONLY as READ_ONLY};
use crate::layout::Layout;
use crate::tensor::buffer::Buffer;
use crate::tensor::builder::TensorBuilder;
use crate::tensor::context::Backing;
use crate::tensor::device_runtime::{Cuda, DeviceRuntime};
use crate::tensor::dl_view::{DlView, DlViewMut};
use crate::tensor::guard::check_values;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::{Access, OwnerHooks};
use crate::tensor::strided_view::StridedView;

/// The way to read a managed tensor's elements.
pub(crate) enum Contents<'a> {
    /// Other handles may have them, so access goes through the registry.
    Tensor(&'a DlTensor),
    /// The borrow of the managed tensor excludes writers.
    View(DlView<'a>),
}

/// As [`Contents`], for writing.
pub(crate) enum ContentsMut<'a> {
    Tensor(&'a mut DlTensor),
    View(DlViewMut<'a>),
}

/// The owner of an import.
pub(crate) struct ForeignOwner<M: Abi>(
    #[allow(dead_code, reason = "it is only dropped")] pub(crate) Managed<'static, M>,
);

impl<M: Abi> OwnerHooks for ForeignOwner<M> {
    fn has_foreign_writers(&self) -> bool {
        true
    }
}

impl<M: Abi> Managed<'_, M> {
    /// Validates the header as it is now, since a consumer may have changed it.
    #[inline]
    pub(super) fn parse_header(&self) -> Result<(Layout, Access)> {
        let mut layout = Layout::scalar(std::ptr::null_mut(), DType::U8, Device::CPU);
        self.parse_header_into(&mut layout).map(|access| (layout, access))
    }

    #[inline]
    fn parse_header_into(&self, layout: &mut Layout) -> Result<Access> {
        // SAFETY: `self` owns a live managed tensor, whose header has `ndim` extents and strides.
        let flags = unsafe {
            let (header, flags) = M::read_header(self.as_ptr())?;
            layout.read_header(&header)?;
            flags
        };
        layout.padded = flags.is_some_and(|flags| flags & PADDED != 0) && layout.is_packed();
        // SAFETY: `self` owns the export.
        let source_access = self.find_export().map(|export| unsafe { (*export.as_ptr()).access });
        Ok(match (flags.map(|flags| flags & READ_ONLY != 0), source_access) {
            (Some(true), Some(Access::Writable) | None) => Access::ReadOnly,
            (_, Some(access)) => access,
            (Some(false), None) => Access::Writable,
            (None, None) => Access::Unknown,
        })
    }

    /// The handle that this was created from, unless a consumer has changed the header since.
    #[inline]
    pub(crate) fn get_handle(&self) -> Result<Option<&DlTensor>> {
        let Some(export) = self.find_export() else { return Ok(None) };
        // SAFETY: `self` owns the export, and only `&mut self` changes it.
        let (export, (header, flags)) = unsafe { (export.as_ref(), M::read_header(self.as_ptr())?) };
        let Source::Tensor { tensor, .. } = &export.source else { return Ok(None) };
        if export.dims.is_unchanged(&header, tensor.layout()) && flags.is_none_or(|flags| flags == export.flags) {
            return Ok(Some(tensor));
        }
        tensor.check_memory().map(|()| None)
    }

    #[inline]
    pub(crate) fn get_contents(&self) -> Result<Contents<'_>> {
        if let Some(tensor) = self.get_handle()? {
            return Ok(Contents::Tensor(tensor));
        }
        // SAFETY: the layout is valid. The source, or the contract of `from_raw`, excludes writers while `self` is borrowed.
        let view = unsafe { DlView::new(self.parse_header()?.0) };
        view.wait_if_pinned()?;
        Ok(Contents::View(view))
    }

    #[inline]
    pub(crate) fn get_contents_mut(&mut self) -> Result<ContentsMut<'_>> {
        if self.get_handle()?.is_some() {
            let Some(Source::Tensor { tensor, .. }) = self.source_mut() else { unreachable!("it has a handle") };
            return Ok(ContentsMut::Tensor(tensor));
        }
        let (layout, access) = self.parse_header()?;
        access.check_writable()?;
        // SAFETY: the layout is valid and writable. The source, or the contract of `from_raw`, excludes
        // all other access while `self` is borrowed mutably.
        let view = unsafe { DlViewMut::new(layout) };
        view.wait_if_pinned()?;
        Ok(ContentsMut::View(view))
    }

    /// Takes the handle or the buffer that this was created from. After `Some`, `self` must only be dropped.
    #[inline]
    pub(crate) fn take_owned(&mut self) -> Result<Option<DlTensor>> {
        if self.get_handle()?.is_some()
            && let Some(Source::Tensor { mut tensor, .. }) = self.take_source()
        {
            tensor.end_views();
            return Ok(Some(tensor));
        }
        if !matches!(self.source_mut(), Some(Source::Buffer(_))) {
            return Ok(None);
        }
        let mut builder = TensorBuilder::with_placeholder();
        let access = self.parse_header_into(&mut builder)?;
        let Some(Source::Buffer(buffer)) = self.take_source() else { return Ok(None) };
        // SAFETY: the header is valid and describes the buffer, which nothing else can access.
        Ok(Some(unsafe { builder.finish(access, Backing::Buffer(buffer)) }))
    }

    /// Calls `take` with the validated layout and the buffer, if this was created from a buffer.
    #[inline]
    pub(crate) fn with_buffer<R>(&mut self, take: impl FnOnce(&Layout, &mut Buffer) -> Result<R>) -> Option<R> {
        self.source_mut().filter(|source| matches!(source, Source::Buffer(_)))?;
        let mut layout = Layout::scalar(std::ptr::null_mut(), DType::U8, Device::CPU);
        self.parse_header_into(&mut layout).ok()?;
        let Some(Source::Buffer(buffer)) = self.source_mut() else { return None };
        take(&layout, buffer).ok()
    }

    #[inline]
    fn take_source(&mut self) -> Option<Source> {
        self.source_mut().map(|source| std::mem::replace(source, Source::Borrowed))
    }

    /// Passes a view of the elements to `read`, as [`DlTensor::with_view`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the header is malformed, and those of [`DlTensor::with_view`].
    ///
    /// # Examples
    ///
    /// ```
    /// let managed = dlbridge::ManagedTensor::from(vec![1f32, 2.]);
    /// assert_eq!(managed.with_view(|view| view.iter().sum::<f32>())?, 3.);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn with_view<T: Element, R>(&self, read: impl FnOnce(StridedView<'_, T>) -> R) -> Result<R> {
        match self.get_contents()? {
            Contents::Tensor(tensor) => tensor.with_view(read),
            Contents::View(view) => Ok(read(view.as_strided()?)),
        }
    }

    /// Copies the elements into a new tensor, as [`DlTensor::copy`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the header is malformed, and those of [`DlTensor::copy`].
    ///
    /// # Examples
    ///
    /// ```
    /// let values = [1u8, 2];
    /// let dl = dlbridge::ManagedTensor::from(&values[..]).copy()?;
    /// assert_eq!(dl.as_slice::<u8>()?, values);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn copy(&self) -> Result<DlTensor> {
        match self.get_contents()? {
            Contents::Tensor(tensor) => tensor.copy(),
            Contents::View(view) => view.copy(),
        }
    }
}

impl<M: Abi> Managed<'static, M> {
    /// Converts into a handle without ordering device work. Unless this crate created the managed
    /// tensor from a handle or a buffer, the result of `create_owner` must hold it until it is dropped.
    #[inline]
    pub(crate) fn into_handle<O: OwnerHooks>(mut self, create_owner: impl FnOnce(Self) -> O) -> Result<DlTensor> {
        self.release_guards();
        if let Some(tensor) = self.take_owned()? {
            return Ok(tensor);
        }
        let mut builder = TensorBuilder::with_placeholder();
        let access = self.parse_header_into(&mut builder)?;
        // SAFETY: the layout is valid, and the owner holds the managed tensor, which keeps the memory
        // in place for `'static` and allows `access`.
        Ok(unsafe { builder.finish(access, Backing::from_owner(create_owner(self))) })
    }
}

impl DlView<'_> {
    /// The elements as `T`s.
    #[inline]
    pub(crate) fn as_strided<T: Element>(&self) -> Result<StridedView<'_, T>> {
        self.layout().check_host_view::<T>()?;
        // SAFETY: the memory is aligned and on the host, and nothing writes to it while `self` is borrowed.
        unsafe { check_values::<T>(self.layout()).map(|()| StridedView::new(self.layout())) }
    }

    /// Runs `work` on a temporary handle, whose device work is ordered on the legacy default stream.
    ///
    /// # Safety
    ///
    /// No handle on the memory, and no device work on it, outlives `work`.
    pub(crate) unsafe fn with_temporary_handle<R>(&self, work: impl FnOnce(&DlTensor) -> R) -> R {
        // SAFETY: the view keeps the memory readable for as long as the handle is used, and the buffer owns nothing.
        let tensor =
            unsafe { DlTensor::from_backing(self.layout().clone(), Access::ReadOnly, Backing::Buffer(Buffer::EMPTY)) };
        Cuda::adopt_on_legacy_stream(&tensor);
        work(&tensor)
    }

    /// Waits for the legacy default stream, if a device may be writing to this host memory.
    #[inline]
    fn wait_if_pinned(&self) -> Result<()> {
        if self.device().is(Device::CPU) || !self.device().is_host_accessible() {
            return Ok(());
        }
        // SAFETY: waiting creates no handle and queues no work.
        unsafe { self.with_temporary_handle(DlTensor::wait_for_host) }
    }
}

/// Never copies. An export of a `DlTensor` gives that tensor back. On an error, the deleter runs.
impl<M: Abi> TryFrom<Managed<'static, M>> for DlTensor {
    type Error = Error;

    #[inline]
    fn try_from(managed: Managed<'static, M>) -> Result<Self> {
        let tensor = managed.into_handle(ForeignOwner)?;
        if !tensor.device().is(Device::CPU) {
            Cuda::adopt_on_legacy_stream(&tensor);
        }
        Ok(tensor)
    }
}

/// Borrows the elements of any dtype on any device, as [`DlTensor::view`] does. Never copies.
impl<'a, M: Abi> TryFrom<&'a Managed<'_, M>> for DlView<'a> {
    type Error = Error;

    fn try_from(managed: &'a Managed<'_, M>) -> Result<Self> {
        match managed.get_contents()? {
            // SAFETY: the handle's borrow excludes writers while `managed` is borrowed.
            Contents::Tensor(tensor) => Ok(unsafe { Self::new(tensor.borrow_on_handle()?.clone()) }),
            Contents::View(view) => Ok(view),
        }
    }
}

/// Copies the elements in row-major order.
impl<T: Element, M: Abi> TryFrom<&Managed<'_, M>> for Vec<T> {
    type Error = Error;

    fn try_from(managed: &Managed<'_, M>) -> Result<Self> {
        match managed.get_contents()? {
            Contents::Tensor(tensor) => tensor.to_vec(),
            Contents::View(view) => view.to_vec(),
        }
    }
}

/// Converts as a [`DlTensor`] does if the managed tensor owns Rust memory, and otherwise makes one copy.
impl<T: Element, M: Abi> TryFrom<Managed<'_, M>> for Vec<T> {
    type Error = Error;

    fn try_from(mut managed: Managed<'_, M>) -> Result<Self> {
        managed.take_owned()?.map_or_else(|| Self::try_from(&managed), Self::try_from)
    }
}
