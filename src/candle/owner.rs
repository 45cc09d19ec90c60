//! The owner of a handle that came from Candle.
//!
//! Its storage is either *unique*, so that only borrows matter, or *shared* with other Candle tensors,
//! so that readers need the lock. Any holder can make a shared storage unique by dropping its tensor.
//! Only [`CandleOwner::get_original`] makes a unique one shared, and it refuses during any borrow. So a
//! borrow that finds the storage unique, after it was acquired, needs no lock for as long as it lives.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{CpuStorage, Storage, Tensor};

use super::dtype::{BufferInfo, for_each_dtype};
use super::storage_lock::{StorageGuard, StorageHandle};
use crate::borrow::{self, SharedBorrow};
use crate::error::{Error, Result, ZeroCopyError};
use crate::tensor::buffer::Buffer;
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::{KeepAlive, OwnerHooks, Sharing};

pub(super) struct CandleOwner {
    /// Orders [`get_original`](Self::get_original) with each test for uniqueness. While Candle has a
    /// storage back, this holds its borrow, which blocks mutable views of earlier exports.
    candle_borrow: Mutex<Option<SharedBorrow>>,
    pub(super) storage: StorageHandle,
    /// The buffer at the time of the conversion. A custom op can replace it.
    buffer: BufferInfo,
    is_variable: bool,
}

/// Describes the buffer of a storage on a supported device.
#[inline]
pub(super) fn describe_buffer(storage: &Storage) -> Result<BufferInfo> {
    match storage {
        Storage::Cpu(storage) => BufferInfo::from_cpu(storage),
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(storage) => super::cuda::describe_buffer(storage),
        // The tensor's device was supported, so an op has replaced its storage.
        _ => Err(Error::BufferReplaced),
    }
}

impl CandleOwner {
    #[inline]
    pub(super) fn new(storage: StorageHandle, buffer: BufferInfo, is_variable: bool) -> Self {
        Self { candle_borrow: Mutex::new(None), storage, buffer, is_variable }
    }

    /// The owner of `tensor`, if that still has the layout that Candle gave it.
    #[inline]
    pub(super) fn find(tensor: &DlTensor) -> Option<&Self> {
        tensor.get_owner().filter(|_| !tensor.is_derived())
    }

    /// Returns whether the storage is unique, which it then stays for as long as the guard lives.
    #[inline]
    fn lock_sharing(&self) -> (bool, MutexGuard<'_, Option<SharedBorrow>>) {
        let mut candle_borrow = self.candle_borrow.lock().unwrap_or_else(PoisonError::into_inner);
        let is_unique = self.storage.is_unique();
        if is_unique {
            *candle_borrow = None;
        }
        (is_unique, candle_borrow)
    }

    /// The Candle tensor that `handle`, whose owner this is, was created from.
    pub(super) fn get_original(&self, handle: &DlTensor) -> Result<Tensor> {
        handle.end_mutable_view();
        let (is_unique, mut candle_borrow) = self.lock_sharing();
        if is_unique {
            if borrow::is_borrowed(handle.layout().address_range()) {
                return Err(ZeroCopyError::UnlockedBorrow.into());
            }
            *candle_borrow = Some(SharedBorrow::acquire_for_library(handle.layout())?);
        }
        Ok(self.storage.tensor().clone())
    }

    #[inline]
    fn check_buffer(&self, storage: &Storage) -> Result<()> {
        if describe_buffer(storage)? == self.buffer { Ok(()) } else { Err(Error::BufferReplaced) }
    }
}

impl OwnerHooks for CandleOwner {
    fn take_buffer(&mut self) -> Option<Buffer> {
        if !self.lock_sharing().0 {
            return None;
        }
        let mut storage = self.storage.write();
        self.check_buffer(&storage).ok()?;
        macro_rules! take {
            ($($variant:ident $type:ty => $dtype:ident,)*) => {
                match &mut *storage {
                    // SAFETY: each of these types is one integer or float, with no padding.
                    $(Storage::Cpu(CpuStorage::$variant(values)) => Some(unsafe { Buffer::from_plain_vec(std::mem::take(values)) }),)*
                    _ => None,
                }
            };
        }
        for_each_dtype!(take)
    }

    fn needs_checks(&self) -> bool {
        true
    }

    fn check_memory(&self) -> Result<()> {
        self.check_buffer(&self.storage.read())
    }

    fn get_sharing(&self) -> Sharing {
        match self.lock_sharing().0 {
            true => Sharing::Exclusive,
            false if self.is_variable => Sharing::Variable,
            false => Sharing::Shared,
        }
    }

    fn lock_if_shared(&self) -> Result<Option<KeepAlive>> {
        let (is_unique, sharing_guard) = self.lock_sharing();
        // The guard's clone of the tensor keeps the storage shared for as long as it is locked.
        let storage = (!is_unique).then(|| self.storage.clone());
        drop(sharing_guard);
        let Some(guard) = storage.map(StorageGuard::new) else { return self.check_memory().map(|()| None) };
        self.check_buffer(guard.storage())?;
        Ok(Some(Arc::new(guard)))
    }
}
