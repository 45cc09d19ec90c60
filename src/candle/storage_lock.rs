//! Everything that depends on Candle's private details. `Cargo.toml` pins its version for this file.
//!
//! 1. A storage is inside a parking_lot `RwLock`. `storage_and_layout` returns a guard of it, but
//!    queues behind a waiting writer, which deadlocks a thread that has a guard already. A custom op
//!    runs under the recursive lock and receives the storage, at a fixed offset from the lock.
//! 2. A `Tensor` is an `Arc` of what it dereferences to, and it holds the lock in an `Arc`. Neither
//!    has weak references, so the two counts tell whether anything else can access a buffer.
//!
//! The offset is measured, and the counts are checked, once at run time. If that check fails, no
//! storage counts as unique, and loans copy.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering, fence};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Device, Layout, Shape, Storage, StorageMutRef, StorageRef, Tensor,
};
use parking_lot::RwLock;

use crate::deferred_drop;
use crate::tensor::framework::LockCounter;

type Lock = RwLock<Storage>;

/// A tensor, and the address of its storage's lock.
#[derive(Clone)]
pub(super) struct StorageHandle {
    tensor: Tensor,
    /// Declared after `tensor`, so that it is dropped after it.
    lock_address: LockAddress,
}

/// Identifies a storage. Dropping it polls a loan of that storage, whose last view may just have ended.
#[derive(Clone)]
struct LockAddress(usize);

impl Drop for LockAddress {
    #[inline]
    fn drop(&mut self) {
        deferred_drop::poll_entry(self.0);
    }
}

impl StorageHandle {
    /// Waits only for a write that is in progress.
    #[inline]
    pub(super) fn new(tensor: Tensor) -> Self {
        Self { lock_address: LockAddress(locate_lock(&tensor)), tensor }
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Drops the tensor's autograd graph, and keeps its storage.
    pub(super) fn detach(&mut self) {
        self.tensor = self.tensor.detach();
    }

    /// An address that is unique to the storage.
    pub(super) fn id(&self) -> usize {
        self.lock_address.0
    }

    #[inline]
    fn lock(&self) -> &Lock {
        // SAFETY: this is the address of the lock of `tensor`'s storage, which `tensor` keeps alive.
        unsafe { &*std::ptr::with_exposed_provenance(self.lock_address.0) }
    }

    /// Does not queue behind a writer that waits for another reader.
    #[inline]
    pub(super) fn read(&self) -> StorageRef<'_> {
        self.lock().read_recursive()
    }

    /// Waits for every reader, so it is only for a storage that [is unique](Self::is_unique).
    pub(super) fn write(&self) -> StorageMutRef<'_> {
        self.lock().write()
    }

    /// Whether a tensor other than this one and its clones holds the storage.
    pub(super) fn has_other_tensors(&self) -> bool {
        // SAFETY: `can_count_references` has checked that the lock is inside an `Arc`.
        !can_count_references() || unsafe { !is_only_reference(self.lock()) }
    }

    /// Whether nothing but this value can access the storage.
    #[inline]
    pub(super) fn is_unique(&self) -> bool {
        // The tensor is checked first: once it has no clone, no new view of it can appear.
        // SAFETY: `can_count_references` has checked that the tensor and the lock are each inside an `Arc`.
        can_count_references() && unsafe { is_only_reference(&*self.tensor) && is_only_reference(self.lock()) }
    }
}

/// Holds the read lock of a storage, and may be dropped on any thread.
pub(super) struct StorageGuard {
    handle: StorageHandle,
    _counter: LockCounter,
}

impl StorageGuard {
    #[inline]
    pub(super) fn new(handle: StorageHandle) -> Self {
        std::mem::forget(handle.read());
        Self { handle, _counter: LockCounter::increment() }
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.handle.tensor
    }

    #[inline]
    pub(super) fn storage(&self) -> &Storage {
        // SAFETY: `self` holds the read lock.
        unsafe { &*self.handle.lock().data_ptr() }
    }
}

impl Drop for StorageGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` forgot one read guard. parking_lot does not record which thread holds a lock.
        unsafe { self.handle.lock().force_unlock_read() };
    }
}

/// A custom op that records the address of the storage that it receives, and computes nothing.
struct AddressRecorder(Cell<Option<usize>>);

impl AddressRecorder {
    #[inline]
    fn record_address(tensor: &Tensor) -> Option<usize> {
        let recorder = Self(Cell::new(None));
        drop(tensor.apply_op1_no_bwd(&recorder));
        recorder.0.get()
    }

    /// The error stops Candle from allocating a result.
    fn record<S>(&self, storage: &S) -> candle_core::Result<(S, Shape)> {
        self.0.set(Some(std::ptr::from_ref(storage).expose_provenance()));
        Err(candle_core::Error::Msg(String::new()))
    }
}

impl CustomOp1 for AddressRecorder {
    fn name(&self) -> &'static str {
        "dlbridge-address"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.record(storage)
    }

    fn cuda_fwd(&self, storage: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        self.record(storage)
    }
}

/// Finds the lock through the public guard, which queues behind a waiting writer.
fn locate_lock_by_guard(tensor: &Tensor) -> usize {
    std::ptr::from_ref(StorageRef::rwlock(&tensor.storage_and_layout().0)).expose_provenance()
}

#[inline]
fn locate_lock(tensor: &Tensor) -> usize {
    let offset = match tensor.device() {
        Device::Cpu => Some(get_offset(&CPU_STORAGE_OFFSET)),
        // A variant that is as large as its enum starts where the enum does.
        Device::Cuda(_) if size_of::<CudaStorage>() == size_of::<Storage>() => Some(get_offset(&STORAGE_OFFSET)),
        _ => None,
    };
    let address = offset.and_then(|offset| Some(AddressRecorder::record_address(tensor)? - offset));
    address.unwrap_or_else(|| locate_lock_by_guard(tensor))
}

// Atomics, because the child of a `fork` could inherit a `OnceLock` in its running state.
const UNMEASURED: usize = usize::MAX;
/// The distance from a lock to its `Storage`, and to the `CpuStorage` in that.
static STORAGE_OFFSET: AtomicUsize = AtomicUsize::new(UNMEASURED);
static CPU_STORAGE_OFFSET: AtomicUsize = AtomicUsize::new(UNMEASURED);

#[inline]
fn get_offset(offset: &AtomicUsize) -> usize {
    if offset.load(Ordering::Relaxed) == UNMEASURED {
        measure_offsets();
    }
    offset.load(Ordering::Relaxed)
}

#[cold]
fn measure_offsets() {
    let tensor = create_probe_tensor();
    let lock_address = locate_lock_by_guard(&tensor);
    let storage_address = std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr();
    let cpu_storage_address = AddressRecorder::record_address(&tensor).expect("Candle calls `cpu_fwd` on the CPU");
    let offsets = [storage_address, cpu_storage_address].map(|address| address.wrapping_sub(lock_address));
    assert!(offsets.iter().all(|&offset| offset < size_of::<Lock>()), "Candle's storage is not inside its lock");
    STORAGE_OFFSET.store(offsets[0], Ordering::Relaxed);
    CPU_STORAGE_OFFSET.store(offsets[1], Ordering::Relaxed);
}

fn create_probe_tensor() -> Tensor {
    Tensor::from_storage(Storage::Cpu(CpuStorage::U8(vec![0; 2])), 2, candle_core::op::BackpropOp::none(), false)
}

/// # Safety
///
/// `value` is inside an `Arc`.
#[inline]
unsafe fn count_references<T>(value: &T) -> usize {
    // The counts are before the value, outside the bytes that the reference itself may access.
    let pointer = std::ptr::with_exposed_provenance::<T>(std::ptr::from_ref(value).expose_provenance());
    // SAFETY: the value is inside an `Arc`, and this one is never dropped.
    Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(pointer) }))
}

/// # Safety
///
/// `value` is inside an `Arc`.
#[inline]
unsafe fn is_only_reference<T>(value: &T) -> bool {
    // SAFETY: the caller guarantees that the value is inside an `Arc`.
    let count = unsafe { count_references(value) };
    // Pairs with the release in the drop of the last other reference.
    fence(Ordering::Acquire);
    count == 1
}

/// Whether the reference counts of the Candle that was linked behave as this file assumes.
#[inline]
pub(super) fn can_count_references() -> bool {
    const UNCHECKED: u8 = 2;
    static RESULT: AtomicU8 = AtomicU8::new(UNCHECKED);
    #[cfg(test)]
    if tests::SIMULATE_FAILED_CHECK.get() {
        return false;
    }
    if RESULT.load(Ordering::Relaxed) == UNCHECKED {
        RESULT.store(check_reference_counts().unwrap_or(false).into(), Ordering::Relaxed);
    }
    RESULT.load(Ordering::Relaxed) == 1
}

#[cold]
fn check_reference_counts() -> candle_core::Result<bool> {
    // It can run under the deferred-drop queue's lock, so it creates no `StorageHandle`, which polls that queue.
    let tensor = create_probe_tensor();
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    // SAFETY: both are inside an `Arc` in the pinned version of Candle. If a patched one differs, the
    // words that are read lie just before these heap values.
    let read_counts = || unsafe { (count_references(&*tensor), count_references(lock)) };
    let unique = read_counts();
    let clone = tensor.clone();
    let cloned = read_counts();
    let views = [clone.narrow(0, 1, 1)?, clone.unsqueeze(0)?];
    let viewed = read_counts();
    drop((clone, views));
    Ok([unique, cloned, viewed, read_counts()] == [(1, 1), (2, 1), (2, 3), (1, 1)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DlTensor;
    use crate::candle::Loan;

    thread_local!(pub(super) static SIMULATE_FAILED_CHECK: Cell<bool> = const { Cell::new(false) });

    #[test]
    fn reference_counts_match_assumption() {
        assert!(check_reference_counts().unwrap(), "Candle changed how it shares tensors; revise storage_lock.rs");
    }

    #[test]
    fn located_lock_matches_guard() {
        for tensor in [Tensor::new(&[1f32, 2.], &Device::Cpu).unwrap(), Tensor::new(3i64, &Device::Cpu).unwrap()] {
            assert_eq!(locate_lock(&tensor), locate_lock_by_guard(&tensor));
        }
    }

    #[test]
    fn failed_check_makes_loans_copy() {
        SIMULATE_FAILED_CHECK.set(true);
        let source = DlTensor::from(vec![1f32, 2., 3.]);
        // SAFETY: nothing writes to the tensor.
        let loan = unsafe { Loan::new(source.clone()) }.unwrap();
        assert_eq!(loan.to_vec1::<f32>().unwrap(), [1., 2., 3.]);
        assert_ne!(DlTensor::try_from(&*loan).unwrap().data_ptr(), source.data_ptr());
        assert!(source.is_unique());
    }

    #[test]
    fn failed_check_makes_handles_read_only() {
        SIMULATE_FAILED_CHECK.set(true);
        assert!(!DlTensor::try_from(create_probe_tensor()).unwrap().is_writable());
    }
}
