//! Errors in a DLPack header, or in the arguments that describe a new layout.

use std::fmt;

use crate::dtype::DType;
use crate::ffi::DLPackVersion;

/// Why a header or a requested layout describes no valid tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment names its fields")]
pub enum LayoutError {
    /// The pointer to the managed tensor is null.
    NullTensor,
    /// The header's version is `actual`, and only the major version `expected` can be read.
    Version { expected: u32, actual: DLPackVersion },
    /// The rank is `actual`, which is negative or above `max`.
    RankOutOfRange { max: usize, actual: i64 },
    /// The shape pointer is null, although `rank` is not zero.
    NullShape { rank: usize },
    /// The data pointer is null, although `shape` has elements.
    NullData { shape: Box<[usize]> },
    /// `dtype` has no bits or no lanes.
    ZeroWidth { dtype: DType },
    /// The `extent` of `axis` is negative, or does not fit in an `isize`.
    ExtentOutOfRange { axis: usize, extent: i64 },
    /// The product of `shape` does not fit in an `isize`.
    ElementCountOverflow { shape: Box<[usize]> },
    /// The distance between the lowest and the highest element does not fit in an `isize`.
    ByteSpanOverflow { shape: Box<[usize]>, strides: Box<[isize]> },
    /// Starting from `address`, the elements leave the address space.
    AddressOverflow { address: usize },
    /// Adding `byte_offset` overflows the address.
    ByteOffsetOverflow { byte_offset: i128 },
    /// There are `actual` strides for `expected` axes.
    StrideCount { expected: usize, actual: usize },
    /// Starting at `offset`, the layout addresses elements outside a buffer of `buffer_len` elements.
    OutOfBounds { shape: Box<[usize]>, strides: Box<[isize]>, offset: usize, buffer_len: usize },
    /// The new `shape` has `actual` elements, and the tensor has `expected`.
    ElementCount { shape: Box<[usize]>, expected: usize, actual: usize },
    /// A tensor of `dtype` and `shape` takes `expected` bytes, and `actual` were given.
    ByteCount { dtype: DType, shape: Box<[usize]>, expected: usize, actual: usize },
    /// The iterator has `actual` values, and `shape` has `expected` elements.
    TooFewValues { shape: Box<[usize]>, expected: usize, actual: usize },
    /// The iterator has more values than the `expected` elements of `shape`.
    TooManyValues { shape: Box<[usize]>, expected: usize },
    /// `axis` is not below `rank`.
    AxisOutOfRange { axis: usize, rank: usize },
    /// `order` is not a permutation of `0..rank`.
    Permutation { order: Box<[usize]>, rank: usize },
    /// `start..end` is not a range within `0..extent`, or `step` is zero.
    Slice { start: usize, end: usize, step: isize, extent: usize },
    /// The lengths of a split sum to `actual`, and the axis has the extent `expected`.
    SplitLengths { expected: usize, actual: u128 },
}

impl fmt::Display for LayoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MALFORMED: &str = "malformed tensor:";
        match self {
            Self::NullTensor => write!(f, "{MALFORMED} the pointer to the managed tensor is null"),
            Self::Version { expected, actual: DLPackVersion { major, minor } } => {
                write!(f, "{MALFORMED} the DLPack version is {major}.{minor}, expected {expected}.x")
            }
            Self::RankOutOfRange { max, actual } => write!(f, "{MALFORMED} the rank is {actual}, expected 0 to {max}"),
            Self::NullShape { rank } => write!(f, "{MALFORMED} the shape pointer is null at rank {rank}"),
            Self::NullData { shape } => write!(f, "{MALFORMED} the data pointer is null for shape {shape:?}"),
            Self::ZeroWidth { dtype } => write!(f, "{MALFORMED} {dtype} has no bits or no lanes"),
            Self::ExtentOutOfRange { axis, extent } => {
                write!(f, "{MALFORMED} axis {axis} has the extent {extent}, which is negative or does not fit `isize`")
            }
            Self::ElementCountOverflow { shape } => {
                write!(f, "{MALFORMED} the element count of shape {shape:?} overflows")
            }
            Self::ByteSpanOverflow { shape, strides } => {
                write!(f, "{MALFORMED} the byte span of shape {shape:?} with strides {strides:?} overflows")
            }
            Self::AddressOverflow { address } => write!(f, "{MALFORMED} the address range from {address:#x} overflows"),
            Self::ByteOffsetOverflow { byte_offset } => {
                write!(f, "{MALFORMED} the byte offset {byte_offset} overflows the address")
            }
            Self::StrideCount { expected, actual } => {
                write!(f, "`strides` has {actual} elements, expected {expected}, one for each axis of `shape`")
            }
            Self::OutOfBounds { shape, strides, offset, buffer_len } => write!(
                f,
                "shape {shape:?} with strides {strides:?} at offset {offset} is out of bounds for a buffer of \
                 {buffer_len} elements"
            ),
            Self::ElementCount { shape, expected, actual } => {
                write!(f, "shape {shape:?} has {actual} elements, expected the tensor's {expected} elements")
            }
            Self::ByteCount { dtype, shape, expected, actual } => {
                write!(f, "the tensor has {actual} bytes, expected {expected} for {dtype} of shape {shape:?}")
            }
            Self::TooFewValues { shape, expected, actual } => {
                write!(f, "`values` has {actual} elements, expected {expected} for shape {shape:?}")
            }
            Self::TooManyValues { shape, expected } => {
                write!(f, "`values` has too many elements, expected {expected} for shape {shape:?}")
            }
            Self::AxisOutOfRange { axis, rank } => write!(f, "`axis` is {axis}, expected less than the rank {rank}"),
            Self::Permutation { order, rank } => write!(f, "`order` is {order:?}, expected a permutation of 0..{rank}"),
            Self::Slice { start, end, step, extent } => write!(
                f,
                "the slice is {start}..{end} with step {step}, expected a range within 0..{extent} and a nonzero step"
            ),
            Self::SplitLengths { expected, actual } => {
                write!(f, "`lengths` sums to {actual}, expected the extent {expected} of the axis")
            }
        }
    }
}

impl std::error::Error for LayoutError {}
