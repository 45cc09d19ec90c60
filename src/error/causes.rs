//! The causes that [`Error`](crate::Error)'s variants hold, other than errors in a layout.

use std::fmt;
use std::sync::Arc;

use super::layout::LayoutError;
use crate::dtype::{DType, ParseDTypeError};

/// Why an operation cannot handle a dtype.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum DTypeError {
    /// The dtype is `actual`, and the operation takes only those in `expected`.
    NotAmong { expected: Vec<DType>, actual: DType },
    /// `library` has no equivalent of `dtype`.
    MissingInLibrary { dtype: DType, library: &'static str },
    /// The bits of `actual` cannot be reinterpreted as `expected`, whose elements have another width.
    Width { expected: DType, actual: DType },
    /// Elements of this dtype share bytes, so only a whole row-major tensor of them can be handled.
    Packed(DType),
    /// Candle does not define how its 4- and 6-bit floats are packed.
    UndefinedPacking,
    /// There is no cast from or to this dtype.
    Cast(DType),
    /// The bytes of a `bool` tensor cannot be validated on a device.
    DeviceBool,
    /// A string names no dtype.
    Name(ParseDTypeError),
}

impl fmt::Display for DTypeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAmong { expected, actual } => {
                f.write_str("expected a tensor of ")?;
                for (index, dtype) in expected.iter().enumerate() {
                    let separator = if index + 1 == expected.len() { " or " } else { ", " };
                    write!(f, "{}{dtype}", if index == 0 { "" } else { separator })?;
                }
                write!(f, ", found {actual}")
            }
            Self::MissingInLibrary { dtype, library } => write!(f, "{library} has no {dtype}"),
            Self::Width { expected, actual } => {
                let (actual_bits, expected_bits) = (actual.element_bits(), expected.element_bits());
                write!(f, "cannot reinterpret {actual} ({actual_bits} bits) as {expected} ({expected_bits} bits)")
            }
            Self::Packed(dtype) => write!(f, "the elements of packed {dtype} cannot be addressed individually"),
            Self::UndefinedPacking => f.write_str("Candle does not define how its 4- and 6-bit floats are packed"),
            Self::Cast(dtype) => write!(f, "cannot cast from or to {dtype}"),
            Self::DeviceBool => f.write_str("bool bytes on a device cannot be validated"),
            Self::Name(error) => error.fmt(f),
        }
    }
}

/// Why memory cannot be shared or moved without a copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum ZeroCopyError {
    /// `shape` and `strides` are not row-major order without gaps.
    NotContiguous { shape: Box<[usize]>, strides: Box<[isize]> },
    /// Another handle, export or Rust value also holds the buffer.
    SharedBuffer,
    /// The owner of the memory has no Rust allocation to give up, as with any import.
    ForeignBuffer,
    /// The buffer was allocated for an element type with another size or alignment.
    BufferType,
    /// The elements start `byte_offset` bytes into the buffer, where the target type cannot start.
    BufferOffset { byte_offset: usize },
    /// A view or a copy is reading or writing the storage without Candle's lock.
    UnlockedBorrow,
    /// The target needs aligned data.
    Misaligned,
    /// The target has no negative strides.
    NegativeStride,
    /// The target cannot represent strides this large.
    StrideOverflow,
}

impl fmt::Display for ZeroCopyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotContiguous { shape, strides } => {
                write!(f, "shape {shape:?} with strides {strides:?} is not contiguous")
            }
            Self::SharedBuffer => f.write_str("cannot move a buffer that another handle, export or value holds"),
            Self::ForeignBuffer => f.write_str("cannot move a buffer that its owner does not give up"),
            Self::BufferType => f.write_str("cannot move a buffer that was allocated for another element type"),
            Self::BufferOffset { byte_offset } => {
                write!(f, "cannot move a buffer whose elements start at the byte offset {byte_offset}")
            }
            Self::UnlockedBorrow => f.write_str("cannot return storage to Candle while it is borrowed without a lock"),
            Self::Misaligned => f.write_str("cannot lend a tensor that is not aligned"),
            Self::NegativeStride => f.write_str("cannot lend a tensor that has a negative stride"),
            Self::StrideOverflow => f.write_str("cannot lend a tensor whose strides are this large"),
        }
    }
}

/// A value that the target dtype of a cast cannot represent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfRangeError {
    /// The value, formatted. If several do not fit, it is any one of them.
    pub value: String,
    /// The target dtype.
    pub dtype: DType,
}

impl fmt::Display for OutOfRangeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} does not fit in {}", self.value, self.dtype)
    }
}

/// Why a CUDA operation was refused. The driver's own errors are [`BackendError`]s.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum CudaError {
    /// The driver, `library`, is not installed or has no device.
    NoDriver { library: &'static str },
    /// `ordinal` is not below `device_count`.
    NoDevice { ordinal: i32, device_count: usize },
    /// The stream does not belong to its device's primary context.
    NotPrimaryContext,
    /// `operation` is not possible while the tensor's stream is being captured into a graph.
    Capturing { operation: &'static str },
    /// The tensor was used on an untracked stream, and synchronizing the device would invalidate a graph capture.
    UntrackedStream,
}

impl fmt::Display for CudaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDriver { library } => write!(f, "no CUDA driver with a device was found ({library})"),
            Self::NoDevice { ordinal, device_count } => {
                write!(f, "there is no cuda:{ordinal}; the driver has {device_count} devices")
            }
            Self::NotPrimaryContext => {
                f.write_str("only a device's primary context can share tensors; create it with `CudaContext::new`")
            }
            Self::Capturing { operation } => {
                write!(f, "a tensor cannot {operation} while its stream is captured into a CUDA graph")
            }
            Self::UntrackedStream => f.write_str(
                "a tensor that was on an unknown stream needs a device synchronization, which would break the CUDA \
                 graph capture; copy the tensor before the capture",
            ),
        }
    }
}

/// Why a tensor and an image cannot be converted into each other.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum ImageError {
    /// This crate does not know the color type, which is newer than it.
    UnknownColorType(String),
    /// `height` or `width` does not fit in a `u32`.
    TooLarge { height: usize, width: usize },
    /// No `DynamicImage` has this `dtype` and the channel count in `shape`.
    UnsupportedFormat { dtype: DType, shape: Box<[usize]> },
}

impl fmt::Display for ImageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownColorType(name) => write!(f, "the color type {name} is unknown; convert the image to RGBA"),
            Self::TooLarge { height, width } => write!(f, "{height} by {width} pixels is too large for an image"),
            Self::UnsupportedFormat { dtype, shape } => write!(
                f,
                "expected an image with its channels last: 1 to 4 of uint8 or uint16, or 3 or 4 of float32; \
                 found {dtype} of shape {shape:?}"
            ),
        }
    }
}

/// Why a safetensors checkpoint cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The path is a directory.
    IsDirectory,
    /// The safetensors crate rejected the header.
    InvalidHeader(BackendError),
    /// The header gives the tensor called `name` an invalid layout.
    #[allow(missing_docs, reason = "the variant's comment names its fields")]
    InvalidTensor { name: String, cause: Box<LayoutError> },
    /// The format is little-endian, and the target is not.
    BigEndianTarget,
    /// This crate does not know the DLPack equivalent of the named dtype.
    UnknownDType(String),
}

impl fmt::Display for CheckpointError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::IsDirectory => f.write_str("the path is a directory; pass the path of a .safetensors file in it"),
            Self::InvalidHeader(error) => {
                write!(f, "not a valid safetensors file: {}", error.to_string().replace(['\n', '\r'], " "))
            }
            Self::InvalidTensor { name, cause } => write!(f, "not a valid safetensors file: tensor {name:?}: {cause}"),
            Self::BigEndianTarget => f.write_str("safetensors are little-endian, and this machine is big-endian"),
            Self::UnknownDType(name) => write!(f, "the safetensors dtype {name} has no known DLPack equivalent"),
        }
    }
}

impl std::error::Error for DTypeError {}
impl std::error::Error for ZeroCopyError {}
impl std::error::Error for OutOfRangeError {}
impl std::error::Error for CudaError {}
impl std::error::Error for ImageError {}
impl std::error::Error for CheckpointError {}

/// An error of another library. Two are equal if their messages are.
///
/// # Examples
///
/// ```
/// use dlbridge::error::BackendError;
///
/// let error = BackendError::from(std::fmt::Error);
/// assert!(error.get_ref().is::<std::fmt::Error>());
/// ```
#[derive(Clone, Debug)]
pub struct BackendError(Arc<dyn std::error::Error + Send + Sync>);

impl BackendError {
    /// The other library's error, which can be downcast.
    pub fn get_ref(&self) -> &(dyn std::error::Error + Send + Sync + 'static) {
        &*self.0
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for BackendError {
    fn from(error: E) -> Self {
        Self(error.into().into())
    }
}

impl fmt::Display for BackendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PartialEq for BackendError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Eq for BackendError {}
