//! The owning pointer to a managed tensor.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

use super::abi::Abi;
use super::export::{Export, Source};
use crate::error::{LayoutError, Result};
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::layout::Layout;
use crate::tensor::owner::Access;

/// An owned [`DLManagedTensorVersioned`], whose deleter runs when this is dropped.
///
/// One that was created from a view borrows its source for `'a`. One that owns its memory is
/// `'static`. Every conversion out of it validates the header, and checks dtype, rank and device.
///
/// # Examples
///
/// ```
/// use dlbridge::{ManagedTensor, ffi::DLManagedTensorVersioned};
///
/// unsafe extern "C" fn get_rank(tensor: *mut DLManagedTensorVersioned) -> i32 {
///     unsafe { (*tensor).dl_tensor.ndim }
/// }
///
/// let values = [1f32, 2., 3.];
/// let managed = ManagedTensor::from(&values[..]);
/// assert_eq!(unsafe { get_rank(managed.as_ptr()) }, 1);
/// assert_eq!(Vec::<f32>::try_from(&managed)?, values);
/// # Ok::<(), dlbridge::Error>(())
/// ```
///
/// A borrowing one cannot outlive its source,
///
/// ```compile_fail,E0505
/// let values = vec![1f32];
/// let managed = dlbridge::ManagedTensor::from(&values[..]);
/// drop(values);
/// managed.as_ptr();
/// ```
///
/// become a [`DlTensor`](crate::DlTensor),
///
/// ```compile_fail,E0597
/// let values = vec![1f32];
/// let dl = dlbridge::DlTensor::try_from(dlbridge::ManagedTensor::from(&values[..]));
/// ```
///
/// or be passed to a new owner:
///
/// ```compile_fail,E0597
/// let values = vec![1f32];
/// let raw = dlbridge::ManagedTensor::from(&values[..]).into_raw();
/// ```
pub type ManagedTensor<'a> = Managed<'a, DLManagedTensorVersioned>;

/// As [`ManagedTensor`], for a [`DLManagedTensor`] in the ABI from before DLPack 1.0.
///
/// That ABI has no read-only flag. So a consumer must not write unless the source is writable, and a
/// foreign tensor cannot be viewed mutably. Nor can it describe padded sub-byte types or packed
/// `uint1`, which are exported with a width of zero so that consumers reject them.
///
/// # Examples
///
/// ```
/// let managed = dlbridge::LegacyManagedTensor::from(vec![1u8, 2]);
/// assert_eq!(Vec::<u8>::try_from(managed)?, [1, 2]);
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub type LegacyManagedTensor<'a> = Managed<'a, DLManagedTensor>;

/// An owned managed tensor of either ABI. Name it as [`ManagedTensor`] or [`LegacyManagedTensor`].
#[repr(transparent)]
pub struct Managed<'a, M: Abi> {
    pub(super) raw: NonNull<M>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: every `Source` is `Send`, and `from_raw` requires a deleter that may run on any thread.
unsafe impl<M: Abi> Send for Managed<'_, M> {}
// SAFETY: through a shared reference, the header and the elements are only read, and every `Source` is `Sync`.
unsafe impl<M: Abi> Sync for Managed<'_, M> {}

impl<M: Abi> UnwindSafe for Managed<'_, M> {}
impl<M: Abi> RefUnwindSafe for Managed<'_, M> {}

impl<M: Abi> Managed<'_, M> {
    /// Takes ownership of a managed tensor. It checks nothing: each conversion validates the header.
    ///
    /// # Safety
    ///
    /// 1. `raw` is a live managed tensor, and not null. The caller owns it, and does not use it again.
    /// 2. If its header is well-formed, it describes initialized memory that stays in place until the
    ///    deleter runs or the lifetime ends. In the versioned ABI, that is writable unless flagged read-only.
    /// 3. Nothing else writes to the memory during a view of the result, nor accesses it during a mutable
    ///    view. That includes other Rust views: this crate does not track those of a foreign managed tensor.
    /// 4. The deleter may run on any thread.
    /// 5. Device work on CUDA memory is finished, or ordered on the legacy default stream.
    ///    Without the `cuda` feature, work on pinned and managed memory is finished.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::ManagedTensor;
    /// let raw = ManagedTensor::from(vec![1i64, 2]).into_raw();
    /// // SAFETY: `raw` is a live managed tensor, and this takes ownership of it.
    /// let managed = unsafe { ManagedTensor::from_raw(raw) };
    /// assert_eq!(Vec::<i64>::try_from(managed)?, [1, 2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub unsafe fn from_raw(raw: *mut M) -> Self {
        // SAFETY: condition 1 excludes null.
        Self { raw: unsafe { NonNull::new_unchecked(raw) }, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// `raw` is null, or meets the conditions of [`from_raw`](Self::from_raw).
    #[inline]
    pub(crate) unsafe fn from_nullable(raw: *mut M) -> Result<Self> {
        match NonNull::new(raw) {
            Some(raw) => Ok(Self { raw, borrow: PhantomData }),
            None => Err(LayoutError::NullTensor.into()),
        }
    }

    /// Creates an export. `extra_flags` are set beside those that `layout` and `access` imply.
    ///
    /// # Safety
    ///
    /// `layout` is valid, and `source` and the lifetime keep its memory as that variant of [`Source`]
    /// describes. Unless the source is a handle, nothing else writes to the memory, nor reads it if
    /// `access` is `Writable`.
    #[inline]
    pub(crate) unsafe fn new(layout: &Layout, access: Access, extra_flags: u64, source: Source) -> Self {
        Self { raw: Export::create(layout, access, extra_flags, source), borrow: PhantomData }
    }

    /// The C struct, which is valid until this value is dropped. The callee must not call its deleter.
    #[inline]
    pub fn as_ptr(&self) -> *mut M {
        self.raw.as_ptr()
    }

    /// The export that starts with the C struct, if this crate created it.
    #[inline]
    pub(super) fn find_export(&self) -> Option<NonNull<Export<M>>> {
        // SAFETY: `self` owns a live managed tensor.
        unsafe { Export::find(self.raw) }
    }

    /// The source, if this crate created the managed tensor.
    #[inline]
    pub(super) fn source_mut(&mut self) -> Option<&mut Source> {
        // SAFETY: `self` owns the export, and is borrowed mutably.
        self.find_export().map(|export| unsafe { &mut (*export.as_ptr()).source })
    }
}

impl<M: Abi> Managed<'static, M> {
    /// Passes ownership to the caller, who must call the deleter once, on any thread.
    ///
    /// # Examples
    ///
    /// ```
    /// let raw = dlbridge::ManagedTensor::from(vec![1u8]).into_raw();
    /// // SAFETY: `raw` is live, and is not used again.
    /// unsafe { (*raw).deleter.unwrap()(raw) };
    /// ```
    #[must_use = "the tensor leaks unless its deleter is called"]
    #[inline]
    pub fn into_raw(mut self) -> *mut M {
        self.release_guards();
        ManuallyDrop::new(self).as_ptr()
    }

    /// Ends the borrows of past views, and replaces a lock with a handle, since no Rust value will hold it.
    #[inline]
    pub(super) fn release_guards(&mut self) {
        match self.source_mut() {
            Some(Source::Tensor { tensor, .. }) => tensor.end_views(),
            Some(source @ Source::Locked(_)) => source.unlock(),
            _ => {}
        }
    }
}

impl<M: Abi> Drop for Managed<'_, M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` owns a live managed tensor, and this is the only call of its deleter.
        unsafe {
            if let Some(deleter) = M::read_deleter(self.as_ptr()) {
                deleter(self.as_ptr());
            }
        }
    }
}

impl<M: Abi> fmt::Debug for Managed<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let type_name = if M::IS_VERSIONED { "ManagedTensor" } else { "LegacyManagedTensor" };
        match self.parse_header() {
            Ok((layout, _)) => layout.fmt_debug(type_name, f),
            Err(error) => f.debug_tuple(type_name).field(&error).finish(),
        }
    }
}
