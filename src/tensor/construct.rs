//! Tensors over memory that already exists. Nothing here copies.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::buffer::Buffer;
use super::context::Backing;
use super::dl_view::{DlView, DlViewMut};
use super::handle::DlTensor;
use super::owner::{Access, Owner};
use crate::device::Device;
use crate::dtype::DType;
use crate::element::Element;
use crate::error::Result;
use crate::layout::Layout;

/// The location and layout of a tensor's elements, for [`DlTensor::from_parts`].
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    /// An address, or the opaque handle of a device that has no addresses.
    pub data: *mut c_void,
    /// The distance from `data` to the element at index zero.
    pub byte_offset: u64,
    /// The device that `data` belongs to.
    pub device: Device,
    /// The element type.
    pub dtype: DType,
    /// The extent of each axis.
    pub shape: &'a [usize],
    /// The stride of each axis, in elements, or `None` for row-major order.
    pub strides: Option<&'a [isize]>,
    /// Whether the elements may be written.
    pub access: Access,
}

impl DlTensor {
    /// Creates a tensor over any pointer on any device, which `owner` keeps alive.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if the layout fails the validation of a foreign header.
    /// The owner is then dropped.
    ///
    /// # Safety
    ///
    /// 1. If the layout is valid, its elements are initialized, and stay in place until `owner` is
    ///    dropped, wherever `owner` itself moves.
    /// 2. Nothing else writes to them while Rust has a view.
    /// 3. With [`Access::Writable`], they may be written, and nothing else reads them while Rust
    ///    has a mutable view. Memory that other Rust values can read needs [`Access::Shared`].
    /// 4. A buffer from [`Owner::take_buffer`] holds the elements, at their current addresses.
    /// 5. Work on CUDA memory is finished, or ordered on the legacy default stream.
    ///
    /// # Examples
    ///
    /// ```
    /// use dlbridge::{Access, DType, Device, DlTensor, Parts};
    ///
    /// let mut values = vec![1f32, 2., 3., 4.];
    /// let parts = Parts {
    ///     data: values.as_mut_ptr().cast(),
    ///     byte_offset: 0,
    ///     device: Device::CPU,
    ///     dtype: DType::F32,
    ///     shape: &[2, 2],
    ///     strides: Some(&[1, 2]),
    ///     access: Access::Writable,
    /// };
    /// // SAFETY: these are the vector's four elements, and nothing else can access them.
    /// let columns = unsafe { DlTensor::from_parts(parts, values) }?;
    /// assert_eq!(columns.to_vec::<f32>()?, [1., 3., 2., 4.]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub unsafe fn from_parts(parts: Parts<'_>, owner: impl Owner) -> Result<Self> {
        let mut layout =
            Layout::scalar(parts.data.cast(), parts.dtype, parts.device).with_axes(parts.shape, parts.strides)?;
        layout.add_byte_offset(parts.byte_offset.into())?;
        layout.validate()?;
        // SAFETY: the layout is valid, and conditions 1 to 3 are the rest of what `new` requires.
        Ok(unsafe { Self::new(layout, parts.access, owner) })
    }

    /// Creates a read-only tensor over what `view` borrows from `owner`, such as an `Arc` or a memory map.
    /// The owner is dropped with the last handle or export, on whichever thread that happens.
    ///
    /// # Examples
    ///
    /// ```
    /// # use {dlbridge::DlTensor, std::sync::Arc};
    /// let file = Arc::new(vec![0u8; 32]);
    /// let image = DlTensor::from_owner(file, |file| file[8..].into()).with_shape(&[2, 4, 3])?;
    /// assert_eq!(image.strides(), [12, 3, 1]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// The owner must be `Send`:
    ///
    /// ```compile_fail,E0277
    /// # use {dlbridge::DlTensor, std::rc::Rc};
    /// let pixels: Rc<[u8]> = Rc::from([0; 24]);
    /// DlTensor::from_owner(pixels, |pixels| pixels[..].into());
    /// ```
    ///
    /// The view must borrow from the owner:
    ///
    /// ```compile_fail,E0597
    /// # use dlbridge::DlTensor;
    /// let pixels = vec![0u8; 24];
    /// DlTensor::from_owner((), |()| pixels[..].into());
    /// ```
    pub fn from_owner<O: Send + 'static>(owner: O, view: impl FnOnce(&O) -> DlView<'_>) -> Self {
        let owner = AliasableBox::new(owner);
        // SAFETY: the box is live, and nothing else accesses it until it is dropped.
        let layout = view(unsafe { owner.0.as_ref() }).into_layout();
        // SAFETY: the view is valid for as long as the value is borrowed, and the value is never moved or used again.
        unsafe { Self::new(layout, Access::Shared, owner) }
    }

    /// As [`from_owner`](Self::from_owner), but the tensor is writable.
    ///
    /// An owner that holds a `DlArrayMut` keeps its borrow, and so blocks every view of the new
    /// tensor. Convert that with `DlTensor::from` instead.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::DlTensor;
    /// let mut dl = DlTensor::from_owner_mut([0f32; 4], |values| (&mut values[..]).into());
    /// dl.as_slice_mut::<f32>()?[0] = 1.0;
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn from_owner_mut<O: Send + 'static>(owner: O, view: impl FnOnce(&mut O) -> DlViewMut<'_>) -> Self {
        let mut owner = AliasableBox::new(owner);
        // SAFETY: the box is live, and nothing else accesses it until it is dropped.
        let layout = view(unsafe { owner.0.as_mut() }).into_layout();
        // SAFETY: the view is exclusive for as long as the value is borrowed, and the value is never moved or used again.
        unsafe { Self::new(layout, Access::Writable, owner) }
    }

    /// # Safety
    ///
    /// `layout` is valid, and lies within the data of `buffer`.
    #[inline]
    pub(crate) unsafe fn from_buffer(layout: Layout, buffer: Buffer) -> Self {
        // SAFETY: the buffer owns the elements, and no other value can access them.
        unsafe { Self::from_backing(layout, Access::Writable, Backing::Buffer(buffer)) }
    }
}

/// A `Box` that can move without invalidating pointers into its value, and gives no access to it.
struct AliasableBox<O>(NonNull<O>);

// SAFETY: it owns its value, as a `Box` does.
unsafe impl<O: Send> Send for AliasableBox<O> {}
// SAFETY: once it is shared, the value is only accessed by `drop`, which takes `&mut self`.
unsafe impl<O: Send> Sync for AliasableBox<O> {}

impl<O> AliasableBox<O> {
    fn new(value: O) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }
}

impl<O> Drop for AliasableBox<O> {
    fn drop(&mut self) {
        // SAFETY: the pointer is the box that `new` leaked.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<O: Send + 'static> Owner for AliasableBox<O> {}

/// A writable tensor with one axis. Never copies.
impl<T: Element> From<Vec<T>> for DlTensor {
    #[inline]
    fn from(mut values: Vec<T>) -> Self {
        // SAFETY: the layout is that of the vector.
        unsafe { Self::from_buffer(Layout::from_slice(values.as_mut_ptr(), values.len()), values.into()) }
    }
}

/// A writable tensor with one axis. Never copies.
impl<T: Element> From<Box<[T]>> for DlTensor {
    #[inline]
    fn from(values: Box<[T]>) -> Self {
        values.into_vec().into()
    }
}

/// A tensor with one axis, which is read-only unless this is the slice's only reference. Never copies.
impl<T: Element> From<Arc<[T]>> for DlTensor {
    fn from(mut values: Arc<[T]>) -> Self {
        struct SliceOwner<T>(Arc<[T]>);
        impl<T: Element> Owner for SliceOwner<T> {}

        let access = if Arc::get_mut(&mut values).is_some() { Access::Writable } else { Access::Shared };
        let owner = SliceOwner(values);
        let layout = Layout::from_slice(Arc::as_ptr(&owner.0).cast::<T>(), owner.0.len());
        // SAFETY: the `Arc` keeps the slice in place. Other references cannot write to it, and there
        // are none, strong or weak, if it is writable.
        unsafe { Self::new(layout, access, owner) }
    }
}
