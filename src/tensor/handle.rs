//! The owning handle, and its getters.

use std::any::Any;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::OnceLock;

use triomphe::Arc;

use super::context::{Backing, Context, DeviceOrder};
use super::framework::SourceFramework;
use super::owner::{Access, OwnerHooks, Sharing};
use crate::borrow::BorrowCell;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::Layout;

/// A tensor of any dtype on any device, which keeps its memory alive.
///
/// Its layout was validated when it was created. Clones are cheap and share the memory. See the
/// [crate docs](crate) for the conversions.
///
/// # Examples
///
/// ```
/// use dlbridge::{DType, DlTensor};
///
/// let dl = DlTensor::from(vec![1f32, 2., 3., 4., 5., 6.]).with_shape(&[2, 3])?;
/// assert_eq!((dl.dtype(), dl.shape()), (DType::F32, &[2, 3][..]));
/// assert_eq!(dl.as_slice::<f32>()?[4], 5.);
/// assert!(dl.as_slice::<i32>().is_err());
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub struct DlTensor {
    /// The borrow behind the slices and views of this handle. It is declared first, so that it is
    /// released before the memory is.
    pub(super) borrow: BorrowCell,
    /// The copy that those views read, if this is a Python argument whose storage Candle shares.
    pub(super) snapshot: OnceLock<Arc<Context>>,
    pub(super) context: Arc<Context>,
    /// Set on a Python argument, and inherited by the handles that are cloned, derived or copied from it.
    pub(crate) framework: Option<&'static SourceFramework>,
}

// No panic can leave a handle in an invalid state: its metadata is immutable, and its borrows are released on unwind.
impl UnwindSafe for DlTensor {}
impl RefUnwindSafe for DlTensor {}

impl DlTensor {
    /// # Safety
    ///
    /// 1. `layout` is valid, and describes initialized memory that stays in place as long as
    ///    `backing` lives and its `check_memory` passes, wherever `backing` moves.
    /// 2. While the owner is locked or its sharing is exclusive, Rust code writes to that memory
    ///    only under an exclusive borrow.
    /// 3. If `access` is `Writable` and the sharing is exclusive, the memory may be written, and
    ///    Rust code reads it only under a borrow.
    #[inline]
    pub(crate) unsafe fn from_backing(layout: Layout, access: Access, backing: Backing) -> Self {
        Self::from_context(Arc::new(Context { layout, access, backing, order: OnceLock::new() }))
    }

    /// # Safety
    ///
    /// The three conditions of [`from_backing`](Self::from_backing) hold for `owner`.
    #[inline]
    pub(crate) unsafe fn new(layout: Layout, access: Access, owner: impl OwnerHooks) -> Self {
        // SAFETY: the backing is `owner`, for which the caller guarantees the conditions.
        unsafe { Self::from_backing(layout, access, Backing::from_owner(owner)) }
    }

    #[inline]
    pub(crate) fn from_context(context: Arc<Context>) -> Self {
        Self { borrow: BorrowCell::default(), snapshot: OnceLock::new(), context, framework: None }
    }

    /// Ends this handle's views.
    #[inline(always)]
    pub(crate) fn into_context(self) -> Arc<Context> {
        self.context
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.layout().dtype
    }

    /// The device that holds the memory.
    #[inline]
    pub fn device(&self) -> Device {
        self.layout().device
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout().shape()
    }

    /// The stride of each axis, in elements. An axis of extent 1, and every axis of an empty
    /// tensor, has its row-major stride.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.layout().strides()
    }

    /// The number of axes.
    #[inline]
    pub fn ndim(&self) -> usize {
        self.layout().rank()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout().len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.layout().is_empty()
    }

    /// Whether the elements are in row-major order without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.layout().is_contiguous()
    }

    /// Whether the memory may be written: Rust data with no other owner, or an import that its
    /// producer marks writable.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.access() == Access::Writable
    }

    /// The address of the first element, or the handle on a device whose pointers are opaque.
    #[inline]
    pub fn data_ptr(&self) -> *const std::ffi::c_void {
        self.layout().data.cast()
    }

    /// The distance from [`data_ptr`](Self::data_ptr) to the first element. It is zero unless the
    /// device's pointers are opaque, since an offset is otherwise added to the address.
    #[inline]
    pub fn byte_offset(&self) -> u64 {
        self.layout().byte_offset
    }

    /// Returns the shape as an array if it matches `expected`, in which `None` stands for any extent.
    /// To require two axes to be equal, pass on an extent that an earlier call returned.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`], which calls the tensor `name`.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::{DType, DlTensor};
    /// let (x, weight) = (DlTensor::zeros(&[8, 4], DType::F32)?, DlTensor::zeros(&[3], DType::F32)?);
    /// let [_rows, width] = x.check_shape("x", [None, None])?;
    /// let error = weight.check_shape("weight", [Some(width)]).unwrap_err();
    /// assert_eq!(error.to_string(), "expected `weight` to have shape [4], found [3]");
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn check_shape<const N: usize>(&self, name: &str, expected: [Option<usize>; N]) -> Result<[usize; N]> {
        let matches = |actual: &[usize; N]| actual.iter().zip(expected).all(|(&a, e)| e.is_none_or(|e| e == a));
        let shape = self.shape().try_into().ok().filter(matches);
        shape.ok_or_else(|| Error::Shape { name: name.into(), expected: expected.into(), actual: self.shape().into() })
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.context.layout
    }

    /// The layout of the context that owns the memory.
    #[inline]
    pub(crate) fn root_layout(&self) -> &Layout {
        &self.context.root().layout
    }

    #[inline]
    pub(crate) fn access(&self) -> Access {
        match self.context.access {
            Access::Writable if self.context.get_sharing() != Sharing::Exclusive => Access::Shared,
            access => access,
        }
    }

    /// Whether the memory belongs to anything but a plain buffer.
    #[inline]
    pub(crate) fn has_owner(&self) -> bool {
        self.context.has_owner()
    }

    /// The access that the context was created with, whatever the owner's sharing is now.
    #[inline]
    pub(crate) fn initial_access(&self) -> Access {
        self.context.access
    }

    /// The owner of the memory, if it is an `O`.
    #[inline]
    pub(crate) fn get_owner<O: OwnerHooks>(&self) -> Option<&O> {
        (self.context.hooks()? as &dyn Any).downcast_ref()
    }

    /// Whether foreign code also has the memory, and may write to it between Rust's views.
    #[inline]
    pub(crate) fn has_foreign_writers(&self) -> bool {
        self.context.hooks().is_some_and(OwnerHooks::has_foreign_writers)
    }

    /// Whether this handle describes the memory of another context.
    #[inline]
    pub(crate) fn is_derived(&self) -> bool {
        matches!(self.context.backing, Backing::Root(_))
    }

    /// Whether no clone or export of this handle is alive.
    #[inline]
    pub(crate) fn is_unique(&self) -> bool {
        self.context.is_unique()
    }

    /// Whether no other handle or export, derived or not, has this one's owner.
    #[inline]
    pub(crate) fn is_sole_holder(&self) -> bool {
        self.is_unique() && !matches!(&self.context.backing, Backing::Root(root) if !root.is_unique())
    }

    #[inline]
    pub(crate) fn with_framework(mut self, framework: Option<&'static SourceFramework>) -> Self {
        self.framework = framework;
        self
    }

    #[inline]
    pub(crate) fn order(&self) -> Option<&dyn DeviceOrder> {
        self.context.root().order.get().map(Box::as_ref)
    }

    pub(crate) fn get_or_init_order(&self, create: impl FnOnce() -> Box<dyn DeviceOrder>) -> &dyn DeviceOrder {
        self.context.root().order.get_or_init(create).as_ref()
    }
}

impl Clone for DlTensor {
    #[inline]
    fn clone(&self) -> Self {
        self.borrow.downgrade();
        Self::from_context(self.context.clone()).with_framework(self.framework)
    }
}

impl AsRef<Self> for DlTensor {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for DlTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout().fmt_debug("DlTensor", f)
    }
}
