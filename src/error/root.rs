//! The error type that every fallible operation returns, and its messages.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;

use super::causes::{BackendError, CheckpointError, CudaError, DTypeError, ImageError, OutOfRangeError, ZeroCopyError};
use super::layout::LayoutError;
use crate::device::Device;
use crate::dtype::{DType, ParseDTypeError};

/// The result of the crate's fallible operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a tensor could not be imported, viewed or converted.
///
/// It converts into `PyErr` and `candle_core::Error`, so `?` works in functions that return either.
///
/// # Examples
///
/// ```
/// use dlbridge::{DType, DlTensor, Error};
///
/// let error = DlTensor::from(vec![1f64]).to_vec::<f32>().unwrap_err();
/// assert_eq!(error, Error::DType { expected: DType::F32, actual: DType::F64 });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum Error {
    /// A header or a requested layout describes no valid tensor.
    Layout(LayoutError),
    /// The dtype is `actual`, and the operation needs `expected`.
    DType { expected: DType, actual: DType },
    /// The operation cannot handle the dtype.
    UnsupportedDType(DTypeError),
    /// The rank is `actual`, and the operation needs `expected`.
    Rank { expected: usize, actual: usize },
    /// The tensor called `name` has the shape `actual`. In `expected`, `None` stands for any extent.
    Shape { name: Box<str>, expected: Box<[Option<usize>]>, actual: Box<[usize]> },
    /// The device is `actual`, and the operation needs `expected`.
    Device { expected: Device, actual: Device },
    /// The `address` of the first element is not a multiple of `alignment` bytes.
    Misaligned { address: usize, alignment: usize },
    /// A `bool` tensor holds this byte, which is neither 0 nor 1.
    InvalidBool(u8),
    /// A mutable view was requested of data that is read-only, or shared with other Rust values.
    ReadOnly,
    /// A mutable view was requested of a legacy import, which has no read-only flag.
    MaybeReadOnly,
    /// Two indices may address one element, which a mutable view or an owned array does not allow.
    Overlapping,
    /// Another view borrows some of the same bytes, and one of the two views is mutable.
    Borrowed,
    /// A slice or `ArrayView` was requested of storage that other Candle tensors hold, with this `dtype`.
    SharedStorage { dtype: DType },
    /// A slice or `ArrayView` was requested of a Candle `Var`, with this `dtype`.
    Variable { dtype: DType },
    /// An in-place Candle op replaced the buffer after the tensor was converted.
    BufferReplaced,
    /// `framework` moved or freed the memory after the tensor was imported.
    MemoryMoved { framework: &'static str },
    /// The operation shares or moves memory, and this tensor needs a copy.
    NeedsCopy(ZeroCopyError),
    /// A cast met a value that the target dtype cannot represent.
    OutOfRange(OutOfRangeError),
    /// The memory for `len` elements of `dtype` could not be allocated.
    Allocation { len: usize, dtype: DType },
    /// `operation` needs this crate's Cargo `feature`.
    FeatureDisabled { feature: &'static str, operation: &'static str },
    /// A CUDA operation was refused.
    Cuda(CudaError),
    /// A tensor and an image cannot be converted into each other.
    Image(ImageError),
    /// A checkpoint cannot be read.
    Checkpoint(CheckpointError),
    /// Reading the file at `path` failed with `error`.
    File { path: PathBuf, error: Box<Error> },
    /// Another library failed, such as Candle or the CUDA driver. Its error is this one's `source()`.
    Backend(BackendError),
    /// Some of a set of named tensors failed: each name, with its error.
    Named(Box<[(String, Error)]>),
}

macro_rules! impl_from_cause {
    ($($cause:ident => $variant:ident,)*) => {$(
        impl From<$cause> for Error {
            #[inline]
            fn from(cause: $cause) -> Self {
                Self::$variant(cause)
            }
        }
    )*};
}

impl_from_cause! {
    LayoutError => Layout,
    DTypeError => UnsupportedDType,
    ZeroCopyError => NeedsCopy,
    OutOfRangeError => OutOfRange,
    CudaError => Cuda,
    ImageError => Image,
    CheckpointError => Checkpoint,
}

impl From<ParseDTypeError> for Error {
    fn from(error: ParseDTypeError) -> Self {
        DTypeError::Name(error).into()
    }
}

impl From<std::convert::Infallible> for Error {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

/// Gives the remedy for an error in one programming language.
pub(crate) type GetRemedy = fn(&Error) -> Option<Cow<'static, str>>;

impl Error {
    /// The cause, followed by the remedy if `get_remedy` has one.
    pub(crate) fn format_message(&self, get_remedy: GetRemedy) -> String {
        let cause = match self {
            Self::Layout(cause) => cause.to_string(),
            Self::DType { expected, actual } => format!("expected a tensor of {expected}, found {actual}"),
            Self::UnsupportedDType(cause) => cause.to_string(),
            Self::Rank { expected, actual } => format!("expected a tensor of rank {expected}, found rank {actual}"),
            Self::Shape { name, expected, actual } => {
                let extents = expected.iter().map(|extent| extent.map_or("_".into(), |extent| extent.to_string()));
                format!("expected `{name}` to have shape [{}], found {actual:?}", Vec::from_iter(extents).join(", "))
            }
            Self::Device { expected, actual } => format!("expected a tensor on {expected}, found one on {actual}"),
            Self::Misaligned { address, alignment } => {
                format!("the data at {address:#x} is not aligned to {alignment} bytes")
            }
            Self::InvalidBool(byte) => format!("a bool tensor holds the byte {byte}, expected 0 or 1"),
            Self::ReadOnly => "the tensor is read-only".into(),
            Self::MaybeReadOnly => "the legacy ABI has no read-only flag, so the tensor is treated as read-only".into(),
            Self::Overlapping => "the tensor's elements may overlap, as in a broadcast".into(),
            Self::Borrowed => "this memory is already borrowed, and a mutable borrow must be exclusive".into(),
            Self::SharedStorage { .. } => {
                "another Candle tensor holds this storage, and could write to it during a slice or `ArrayView`".into()
            }
            Self::Variable { .. } => {
                "the tensor is a Candle `Var`, which could be set during a slice or `ArrayView`".into()
            }
            Self::BufferReplaced => "a Candle op replaced this tensor's buffer; convert the Candle tensor again".into(),
            Self::MemoryMoved { framework } => {
                format!("{framework} has moved or freed this tensor's memory; pass the tensor again")
            }
            Self::NeedsCopy(cause) => cause.to_string(),
            Self::OutOfRange(cause) => cause.to_string(),
            Self::Allocation { len, dtype } => format!("cannot allocate {len} elements of {dtype}"),
            Self::FeatureDisabled { feature, operation } => format!("{operation} needs dlbridge's `{feature}` feature"),
            Self::Cuda(cause) => cause.to_string(),
            Self::Image(cause) => cause.to_string(),
            Self::Checkpoint(cause) => cause.to_string(),
            Self::File { path, error } => format!("{}: {}", path.display(), error.format_message(get_remedy)),
            Self::Backend(cause) => cause.to_string(),
            Self::Named(entries) => {
                let lines =
                    entries.iter().map(|(name, error)| format!("\n`{name}`: {}", error.format_message(get_remedy)));
                format!("cannot share these tensors:{}", lines.collect::<String>())
            }
        };
        match get_remedy(self) {
            Some(remedy) => format!("{cause}; {remedy}"),
            None => cause,
        }
    }
}

fn get_rust_remedy(error: &Error) -> Option<Cow<'static, str>> {
    let remedy = match error {
        Error::DType { .. } | Error::UnsupportedDType(DTypeError::NotAmong { .. }) => "`cast` it first",
        Error::UnsupportedDType(DTypeError::MissingInLibrary { .. }) => {
            "`cast` the tensor to a dtype that it has, or `reinterpret` it"
        }
        Error::UnsupportedDType(DTypeError::Width { .. }) => "`into_bytes`, then `bytes_as`, regroups the bits",
        Error::UnsupportedDType(DTypeError::Packed(_) | DTypeError::Cast(_)) => "`into_bytes` gives its bits",
        Error::UnsupportedDType(DTypeError::UndefinedPacking) => "share the bytes as U8",
        Error::UnsupportedDType(DTypeError::DeviceBool) => "`reinterpret` the tensor as uint8",
        Error::Device { expected, .. } if expected.is(Device::CPU) => {
            "transfer it first, in its own framework or with `to_host`"
        }
        Error::Device { .. } => "transfer it first, in its own framework or with `to_cuda`",
        Error::Misaligned { .. } | Error::NeedsCopy(ZeroCopyError::NotContiguous { .. }) => "`copy` it first",
        Error::InvalidBool(_) => "`copy` it to turn every byte into 0 or 1",
        Error::ReadOnly | Error::Overlapping => "use a `copy` of it",
        Error::MaybeReadOnly => "write to a `copy`, or call `assume_writable` if the producer allows writes",
        Error::Borrowed => {
            "drop the other `DlArray`, `DlArrayMut` or export, or call `end_views()` on the handle that gave the \
             other slice or view"
        }
        Error::SharedStorage { dtype } | Error::Variable { dtype } => {
            let element = dtype.element_name().unwrap_or("T");
            let is_variable = matches!(error, Error::Variable { .. });
            let effect = if is_variable { "takes a snapshot" } else { "blocks in-place writes until dropped" };
            return Some(Cow::Owned(format!(
                "use `x.with_view::<{element}, _>(|view| ..)?`, `x.copy()?`, or \
                 `DlArray::<{element}>::try_from(x)?`, which {effect}"
            )));
        }
        Error::NeedsCopy(ZeroCopyError::Misaligned | ZeroCopyError::NegativeStride | ZeroCopyError::StrideOverflow) => {
            "`Tensor::try_from` copies it"
        }
        Error::NeedsCopy(ZeroCopyError::UnlockedBorrow) => {
            "drop the guard or call `end_views()` first, or use `try_from`, which copies"
        }
        Error::NeedsCopy(_) => "`try_from` copies it",
        Error::OutOfRange(_) => "clamp the tensor, or cast to a wider type",
        _ => return None,
    };
    Some(remedy.into())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_message(get_rust_remedy))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Backend(cause) | Self::Checkpoint(CheckpointError::InvalidHeader(cause)) => Some(cause.get_ref()),
            Self::File { error, .. } => error.source(),
            Self::Named(entries) => entries.first().map(|(_, error)| error as _),
            _ => None,
        }
    }
}
