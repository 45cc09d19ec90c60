//! What differs between the two managed structs.

use std::ffi::c_void;

use crate::dtype::DType;
use crate::error::{LayoutError, Result};
use crate::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED as PADDED,
    DLPACK_MAJOR_VERSION, DLPackVersion, DLTensor,
};

/// How legacy producers described a one-byte bool before it had a type code.
const LEGACY_BOOL: DType = DType::new(DType::U8.code(), 1, 1);

pub type Deleter<M> = unsafe extern "C" fn(*mut M);

/// One of DLPack's two managed structs: [`DLManagedTensorVersioned`] or [`DLManagedTensor`]. The trait is sealed.
pub trait Abi: AbiFields {}

impl Abi for DLManagedTensorVersioned {}
impl Abi for DLManagedTensor {}

/// The methods read single fields, because the struct of another version may be shorter or longer.
pub trait AbiFields: Sized + 'static {
    const IS_VERSIONED: bool;

    fn new(header: DLTensor, flags: u64, manager_ctx: *mut c_void, deleter: Deleter<Self>) -> Self;

    /// The same struct with another deleter.
    fn with_deleter(self, deleter: Deleter<Self>) -> Self;

    /// # Safety
    ///
    /// `this` is live.
    unsafe fn read_deleter(this: *mut Self) -> Option<Deleter<Self>>;

    /// The header, and the flags if this ABI has any.
    ///
    /// # Safety
    ///
    /// `this` is live.
    unsafe fn read_header(this: *mut Self) -> Result<(DLTensor, Option<u64>)>;
}

impl AbiFields for DLManagedTensorVersioned {
    const IS_VERSIONED: bool = true;

    #[inline]
    fn new(dl_tensor: DLTensor, flags: u64, manager_ctx: *mut c_void, deleter: Deleter<Self>) -> Self {
        Self { version: DLPackVersion::CURRENT, manager_ctx, deleter: Some(deleter), flags, dl_tensor }
    }

    fn with_deleter(self, deleter: Deleter<Self>) -> Self {
        Self { deleter: Some(deleter), ..self }
    }

    #[inline]
    unsafe fn read_deleter(this: *mut Self) -> Option<Deleter<Self>> {
        // SAFETY: every version has this field at this offset.
        unsafe { (*this).deleter }
    }

    #[inline]
    unsafe fn read_header(this: *mut Self) -> Result<(DLTensor, Option<u64>)> {
        // SAFETY: every version starts with `version`, and every 1.x has the other two fields.
        unsafe {
            match (*this).version {
                DLPackVersion { major: DLPACK_MAJOR_VERSION, .. } => Ok(((*this).dl_tensor, Some((*this).flags))),
                actual => Err(LayoutError::Version { expected: DLPACK_MAJOR_VERSION, actual }.into()),
            }
        }
    }
}

impl AbiFields for DLManagedTensor {
    const IS_VERSIONED: bool = false;

    #[inline]
    fn new(mut dl_tensor: DLTensor, flags: u64, manager_ctx: *mut c_void, deleter: Deleter<Self>) -> Self {
        if flags & PADDED != 0 || DType::from(dl_tensor.dtype) == LEGACY_BOOL {
            // This ABI would give these elements another width. With a width of zero, consumers reject them.
            dl_tensor.dtype.bits = 0;
        }
        Self { dl_tensor, manager_ctx, deleter: Some(deleter) }
    }

    fn with_deleter(self, deleter: Deleter<Self>) -> Self {
        Self { deleter: Some(deleter), ..self }
    }

    #[inline]
    unsafe fn read_deleter(this: *mut Self) -> Option<Deleter<Self>> {
        // SAFETY: the struct is live.
        unsafe { (*this).deleter }
    }

    #[inline]
    unsafe fn read_header(this: *mut Self) -> Result<(DLTensor, Option<u64>)> {
        // SAFETY: the struct is live.
        let mut header = unsafe { (*this).dl_tensor };
        if DType::from(header.dtype) == LEGACY_BOOL {
            header.dtype = DType::BOOL.into();
        }
        Ok((header, None))
    }
}
