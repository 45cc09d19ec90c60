//! Handles to and from raw pointers to managed tensors, in both ABIs.

use super::handle::DlTensor;
use crate::error::Result;
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::managed::{LegacyManagedTensor, ManagedTensor};

impl DlTensor {
    /// Exports this handle, as `ManagedTensor::from(self).into_raw()` does. Never copies.
    ///
    /// The consumer must call the deleter once, and may do so on any thread. The read-only flag is
    /// set unless the tensor [is writable](Self::is_writable). CUDA data is ordered on the legacy
    /// default stream; `into_raw_for` takes another. If the owner has moved or freed the memory, the
    /// export has no data and a dtype of no bits, which every consumer rejects.
    ///
    /// # Examples
    ///
    /// ```
    /// # use dlbridge::DlTensor;
    /// let raw = DlTensor::from(vec![1i64, 2]).into_raw();
    /// // SAFETY: `raw` is a live managed tensor, and this takes ownership of it.
    /// let imported = unsafe { DlTensor::from_raw(raw) }?;
    /// assert_eq!(imported.as_slice::<i64>()?, [1, 2]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[must_use = "the tensor leaks unless its deleter is called"]
    #[inline]
    pub fn into_raw(self) -> *mut DLManagedTensorVersioned {
        ManagedTensor::from(self).into_raw()
    }

    /// As [`into_raw`](Self::into_raw), in the ABI from before DLPack 1.0. See [`LegacyManagedTensor`] for its limits.
    #[must_use = "the tensor leaks unless its deleter is called"]
    #[inline]
    pub fn into_raw_legacy(self) -> *mut DLManagedTensor {
        LegacyManagedTensor::from(self).into_raw()
    }

    /// Takes ownership of a managed tensor, and validates it. Never copies.
    ///
    /// The deleter runs exactly once: when the last handle is dropped, or before an error is
    /// returned. An export of a `DlTensor` gives that tensor back.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if `raw` is null or its header is malformed.
    ///
    /// # Safety
    ///
    /// 1. `raw` is null, or a live managed tensor that the caller owns and does not use again.
    /// 2. If its header is well-formed, it describes initialized memory that stays in place until
    ///    the deleter runs, and that is writable unless flagged read-only.
    /// 3. Foreign code does not write to the memory while Rust has a view of it, nor read it while
    ///    Rust has a mutable view. Candle counts as foreign if its memory returns under another header.
    /// 4. The deleter may run on any thread.
    /// 5. Device work on CUDA memory is finished, or ordered on the legacy default stream.
    ///    Without the `cuda` feature, work on pinned and managed memory is finished.
    #[inline]
    pub unsafe fn from_raw(raw: *mut DLManagedTensorVersioned) -> Result<Self> {
        // SAFETY: the managed tensor becomes a handle at once, and the five conditions are those of a handle.
        unsafe { ManagedTensor::from_nullable(raw) }?.try_into()
    }

    /// As [`from_raw`](Self::from_raw), in the ABI from before DLPack 1.0. A foreign tensor is
    /// read-only until [`assume_writable`](Self::assume_writable) is called.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`](crate::Error::Layout) if `raw` is null or its header is malformed.
    ///
    /// # Safety
    ///
    /// The five conditions of [`from_raw`](Self::from_raw) hold, except that the memory need not be writable.
    #[inline]
    pub unsafe fn from_raw_legacy(raw: *mut DLManagedTensor) -> Result<Self> {
        // SAFETY: the managed tensor becomes a handle at once, which does not treat a legacy import as writable.
        unsafe { LegacyManagedTensor::from_nullable(raw) }?.try_into()
    }
}
