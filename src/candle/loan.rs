//! Foreign memory as a Candle tensor, without a copy.

use std::fmt;
use std::ops::Deref;

use candle_core::{CpuStorage, Storage, Tensor};

use super::dtype::{create_missing_dtype_error, create_tensor, for_each_dtype};
use super::import::{copy_tensor, find_original};
use super::storage_lock::{StorageHandle, can_count_references};
use super::view_plan::ViewPlan;
use crate::borrow::SharedBorrow;
use crate::deferred_drop::{self, Pending};
use crate::dtype::DType;
use crate::error::{Error, Result, ZeroCopyError};
use crate::layout::Layout;
use crate::tensor::handle::DlTensor;

/// Another owner's memory as a Candle [`Tensor`], in constant time.
///
/// It dereferences to the tensor. Clones and views of that tensor may outlive the loan: the source is
/// released within a second of the last of them.
///
/// ```text
///  Loan ───────────┐
///  its clones ─────┼──> Candle's storage ──> a Vec that Candle must never free
///  its views ──────┘          ^                        │
///                             │ counts the references  v
///  the loan, then the deferred-drop queue ──> source ──> the elements
/// ```
///
/// # Examples
///
/// ```
/// use dlbridge::{DlTensor, candle::Loan};
///
/// let weights = DlTensor::from(vec![1f32, 2., 3., 4.]).with_shape(&[2, 2])?;
/// // SAFETY: nothing writes to the tensor in place.
/// let loan = unsafe { Loan::new(weights.clone()) }?;
/// assert_eq!(loan.matmul(&loan)?.to_vec2::<f32>()?, [[7., 10.], [15., 22.]]);
/// assert_eq!(DlTensor::try_from(&*loan)?.data_ptr(), weights.data_ptr());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Loan {
    /// Declared first and so dropped first, which leaves only the user's clones and views.
    tensor: Tensor,
    _release: ReleaseOnDrop,
}

/// Storage that Candle must never free, and the source that it points into. It is dropped only once
/// the storage is unique.
struct LentStorage {
    storage: StorageHandle,
    _borrow: SharedBorrow,
    source: DlTensor,
}

impl Drop for LentStorage {
    fn drop(&mut self) {
        let empty = Storage::Cpu(CpuStorage::U8(Vec::new()));
        match std::mem::replace(&mut *self.storage.write(), empty) {
            #[cfg(feature = "candle-cuda")]
            Storage::Cuda(storage) => super::cuda::forget_storage(storage, &self.source),
            storage => std::mem::forget(storage),
        }
    }
}

/// Candle does not report that a view was dropped, so the queue polls.
impl Pending for LentStorage {
    fn is_ready(&mut self) -> bool {
        #[cfg(feature = "candle-cuda")]
        if self.storage.is_unique() && super::cuda::is_capturing(self.storage.tensor().device()) {
            return false;
        }
        self.storage.is_unique()
    }
}

/// Releases the source when the loan ends, or queues it if views remain. `None` if Candle owns the memory.
struct ReleaseOnDrop(Option<LentStorage>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        if let Some(lent) = self.0.take_if(|lent| !lent.is_ready()) {
            #[cfg(feature = "candle-cuda")]
            super::cuda::join_owner_stream(&lent.source, lent.storage.tensor().device());
            let (key, size) = (lent.storage.id(), lent.source.layout().address_range().len());
            deferred_drop::defer_until_ready(key, size, Box::new(lent));
        }
    }
}

/// Releases now what would be released within a second, such as the source of every ended [`Loan`]
/// that has no views left. Returns how many values there were.
///
/// A program needs this only to measure memory.
///
/// # Examples
///
/// ```
/// assert_eq!(dlbridge::candle::sweep(), 0);
/// ```
pub fn sweep() -> usize {
    deferred_drop::sweep()
}

impl Loan {
    /// Lends `source` to Candle. Never copies.
    ///
    /// While the loan or any view of it lives, nothing between its first and last element can be
    /// viewed mutably through this crate.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsCopy`] if the data is misaligned or has a negative stride, [`Error::Borrowed`] during
    /// a mutable view of it, and [`Error::UnsupportedDType`] or [`Error::Device`] if Candle lacks either.
    ///
    /// # Safety
    ///
    /// For as long as the tensor, or any clone or view of it, lives:
    ///
    /// 1. No custom op replaces, resizes or takes its buffer.
    /// 2. It is written in place (`slice_set`, `inplace_op1` and the like) only if `source` is
    ///    writable, and while nothing else reads that memory.
    /// 3. The memory's other owners do not write to it while Candle reads it.
    pub unsafe fn new(source: DlTensor) -> Result<Self> {
        // SAFETY: `lend` has the same three conditions.
        unsafe { Self::lend(source, None) }
    }

    /// As [`new`](Self::new), onto `device`, where the memory must be already.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the memory is on another device, and those of [`new`](Self::new).
    ///
    /// # Safety
    ///
    /// The three conditions of [`new`](Self::new) hold.
    pub unsafe fn new_on(source: DlTensor, device: &candle_core::Device) -> Result<Self> {
        // SAFETY: `lend` has the same three conditions.
        unsafe { Self::lend(source, Some(device)) }
    }

    /// # Safety
    ///
    /// The three conditions of [`new`](Self::new) hold.
    unsafe fn lend(mut source: DlTensor, device: Option<&candle_core::Device>) -> Result<Self> {
        let owned_by_candle = |tensor| Self { tensor, _release: ReleaseOnDrop(None) };
        source.end_views();
        match find_original(&source, device) {
            Err(Error::NeedsCopy(_)) => {}
            original => return original.map(owned_by_candle),
        }
        let layout = source.layout();
        candle_core::DType::try_from(layout.dtype)?;
        if layout.is_misaligned() {
            return Err(ZeroCopyError::Misaligned.into());
        }
        if layout.has_negative_stride() {
            return Err(ZeroCopyError::NegativeStride.into());
        }
        if layout.is_empty() || !can_count_references() {
            return copy_tensor(&source, device).map(owned_by_candle);
        }

        let plan = ViewPlan::new(layout)?;
        // Candle's buffer includes any gaps, and some of its ops read them.
        let buffer_layout = Layout::contiguous(layout.data, layout.dtype, layout.device, &[layout.element_span().1]);
        let _borrow = SharedBorrow::acquire_for_library(&buffer_layout)?;
        source.check_memory()?;
        // SAFETY: the source is aligned and has `len` elements from its first. The storage goes straight
        // into `LentStorage`, which takes it back before Candle can free it or the source is released.
        let storage = unsafe { create_borrowed_storage(&source, buffer_layout.len(), device) }?;
        let storage = StorageHandle::new(create_tensor(storage, plan.get_base_shape(layout)));
        let mut _release = ReleaseOnDrop(None);
        let lent = _release.0.insert(LentStorage { storage, _borrow, source });
        Ok(Self { tensor: plan.create_view(lent.storage.tensor(), lent.source.layout())?, _release })
    }
}

/// # Safety
///
/// `source` has `len` aligned elements from its first. The storage is never dropped or resized, and
/// is not used after the source is released.
#[cfg_attr(not(feature = "candle-cuda"), expect(unused_variables))]
unsafe fn create_borrowed_storage(
    source: &DlTensor,
    len: usize,
    device: Option<&candle_core::Device>,
) -> Result<Storage> {
    let layout = source.layout();
    #[cfg(feature = "candle-cuda")]
    if layout.device.is(crate::device::Device::CUDA) {
        // SAFETY: the elements are there, and `LentStorage` passes the storage to `forget_storage` before it releases them.
        return unsafe { super::cuda::create_borrowed_storage(source, len, device) };
    }
    source.wait_for_host()?;
    macro_rules! wrap {
        ($($variant:ident $type:ty => $dtype:ident,)*) => {
            match layout.dtype {
                // SAFETY: the vector never reaches the allocator, so it only acts as a slice.
                $(DType::$dtype => CpuStorage::$variant(unsafe { Vec::from_raw_parts(layout.data.cast(), len, len) }),)*
                other => return Err(create_missing_dtype_error(other)),
            }
        };
    }
    Ok(Storage::Cpu(for_each_dtype!(wrap)))
}

impl Deref for Loan {
    type Target = Tensor;

    #[inline]
    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.tensor).finish()
    }
}
