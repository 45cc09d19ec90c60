//! The C structs of DLPack 1.4, under their C names.
//!
//! C enums are plain integers here, because an unknown value in a Rust enum is undefined
//! behaviour. [`DType`](crate::DType) and [`Device`](crate::Device) give the values names.

use std::ffi::{c_char, c_int, c_void};

/// The ABI version that this crate reads and writes.
pub const DLPACK_MAJOR_VERSION: u32 = 1;
/// The newest minor version whose codes this crate knows by name.
pub const DLPACK_MINOR_VERSION: u32 = 4;
/// The consumer must not write to the tensor.
pub const DLPACK_FLAG_BITMASK_READ_ONLY: u64 = 1;
/// The producer made a copy for this consumer.
pub const DLPACK_FLAG_BITMASK_IS_COPIED: u64 = 1 << 1;
/// Each element of a sub-byte type starts on a byte boundary.
pub const DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED: u64 = 1 << 2;

/// A DLPack version.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLPackVersion {
    /// Changes with the struct layout.
    pub major: u32,
    /// Changes when codes are added.
    pub minor: u32,
}

impl DLPackVersion {
    pub(crate) const CURRENT: Self = Self { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION };
}

/// Where a tensor's memory is.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDevice {
    /// A `DLDeviceType` value.
    pub device_type: i32,
    /// The device's ordinal; 0 for host, pinned and managed memory.
    pub device_id: i32,
}

/// An element type.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDataType {
    /// A `DLDataTypeCode` value.
    pub code: u8,
    /// The bits in one lane.
    pub bits: u8,
    /// The lanes in one element; 1 except for vector types.
    pub lanes: u16,
}

/// A description of a tensor that owns nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLTensor {
    /// An address, or an opaque handle on some devices.
    pub data: *mut c_void,
    /// Where `data` points.
    pub device: DLDevice,
    /// The number of axes.
    pub ndim: i32,
    /// The element type.
    pub dtype: DLDataType,
    /// `ndim` extents.
    pub shape: *mut i64,
    /// `ndim` strides, in elements. Older producers leave it null for row-major data.
    pub strides: *mut i64,
    /// The distance from `data` to the first element.
    pub byte_offset: u64,
}

/// A tensor and the means to release it, in the ABI from before DLPack 1.0.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    /// The tensor.
    pub dl_tensor: DLTensor,
    /// The producer's own state.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A tensor and the means to release it, in the current ABI.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// The producer's version. Under another major version, only `deleter` may be used.
    pub version: DLPackVersion,
    /// The producer's own state.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// `DLPACK_FLAG_BITMASK_*` bits.
    pub flags: u64,
    /// The tensor.
    pub dl_tensor: DLTensor,
}

/// The part of [`DLPackExchangeAPI`] that is the same in every version.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPIHeader {
    /// The version of the table that this header starts.
    pub version: DLPackVersion,
    /// A table of an older version, or null.
    pub prev_api: *mut Self,
}

/// Allocates a tensor like a prototype, and reports failure through the callback.
pub type DLPackManagedTensorAllocator = unsafe extern "C" fn(
    *mut DLTensor,
    *mut *mut DLManagedTensorVersioned,
    *mut c_void,
    Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>,
) -> c_int;

/// The table behind a Python type's `__dlpack_c_exchange_api__`. Each function returns 0 on
/// success, and none orders streams.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPI {
    /// The table's version.
    pub header: DLPackExchangeAPIHeader,
    /// Allocates a tensor.
    pub managed_tensor_allocator: Option<DLPackManagedTensorAllocator>,
    /// Exports a Python object.
    pub managed_tensor_from_py_object_no_sync:
        Option<unsafe extern "C" fn(*mut c_void, *mut *mut DLManagedTensorVersioned) -> c_int>,
    /// Makes a Python object, taking ownership of the tensor.
    pub managed_tensor_to_py_object_no_sync:
        Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned, *mut *mut c_void) -> c_int>,
    /// Describes a Python object until control returns to Python. Optional.
    pub dltensor_from_py_object_no_sync: Option<unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> c_int>,
    /// Gives the stream that the framework is now using on a device type and ordinal.
    pub current_work_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}
