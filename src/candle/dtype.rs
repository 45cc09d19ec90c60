//! Candle's dtypes, and the buffers that hold them.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Storage, Tensor};

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{DTypeError, Error, Result};
use crate::layout::Layout;

/// Expands `$callback!` with each of Candle's variants, the type in its buffer, and its dtype here.
///
/// Candle's `F8E4M3` has no infinity and a largest value of 448, which makes it `float8_e4m3fn`.
macro_rules! for_each_dtype {
    ($callback:ident) => {
        $callback! {
            U8 u8 => U8,
            U32 u32 => U32,
            I16 i16 => I16,
            I32 i32 => I32,
            I64 i64 => I64,
            BF16 half::bf16 => BF16,
            F16 half::f16 => F16,
            F32 f32 => F32,
            F64 f64 => F64,
            F8E4M3 float8::F8E4M3 => F8_E4M3FN,
            F8E8M0 u8 => F8_E8M0FNU,
        }
    };
}
pub(super) use for_each_dtype;

/// The address, the element count and the dtype of one of Candle's buffers.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct BufferInfo {
    pub(super) data: *mut u8,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

// SAFETY: it never dereferences `data`.
unsafe impl Send for BufferInfo {}
// SAFETY: it never dereferences `data`, and has no interior mutability.
unsafe impl Sync for BufferInfo {}

impl BufferInfo {
    #[inline]
    pub(super) fn from_cpu(storage: &CpuStorage) -> Result<Self> {
        macro_rules! describe {
            ($($variant:ident $type:ty => $dtype:ident,)*) => {
                match storage {
                    $(CpuStorage::$variant(values) => {
                        Ok(Self { data: values.as_ptr().cast_mut().cast(), len: values.len(), dtype: DType::$dtype })
                    })*
                    _ => Err(DTypeError::UndefinedPacking.into()),
                }
            };
        }
        for_each_dtype!(describe)
    }

    /// Applies Candle's layout to this buffer. It is validated, because `Tensor::from_storage` is
    /// safe and takes any shape for any buffer.
    #[inline]
    pub(super) fn write_layout(self, candle_layout: &candle_core::Layout, layout: &mut Layout) -> Result<()> {
        let (shape, strides, offset) = (candle_layout.dims(), candle_layout.stride(), candle_layout.start_offset());
        (layout.data, layout.dtype) = (self.data.wrapping_add(offset.wrapping_mul(self.dtype.size())), self.dtype);
        layout.set_axes(shape.len(), |axis| shape[axis], |axis| Some(strides[axis].try_into().unwrap_or(isize::MIN)));
        layout.validate_within(offset, self.len)
    }

    /// As [`write_layout`](Self::write_layout), for a buffer on the CPU.
    #[inline]
    pub(super) fn create_layout(self, candle_layout: &candle_core::Layout) -> Result<Layout> {
        let mut layout = Layout::scalar(self.data, self.dtype, Device::CPU);
        self.write_layout(candle_layout, &mut layout).map(|()| layout)
    }
}

/// The row-major tensor of `shape` at the start of `storage`.
#[inline]
pub(super) fn create_tensor(storage: Storage, shape: &[usize]) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// The row-major tensor of `shape` that starts `offset` elements into `storage`.
pub(super) fn create_tensor_at(storage: Storage, offset: usize, shape: &[usize]) -> Result<Tensor> {
    if offset == 0 {
        return Ok(create_tensor(storage, shape));
    }
    let len = shape.iter().product();
    Ok(create_tensor(storage, &[offset + len]).narrow(0, offset, len)?.reshape(shape)?)
}

pub(super) fn create_missing_dtype_error(dtype: DType) -> Error {
    DTypeError::MissingInLibrary { dtype, library: "Candle" }.into()
}

/// Fails for a dtype that Candle lacks.
impl TryFrom<DType> for candle_core::DType {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<Self> {
        macro_rules! convert {
            ($($variant:ident $type:ty => $dtype:ident,)*) => {
                match dtype {
                    $(DType::$dtype => Ok(Self::$variant),)*
                    other => Err(create_missing_dtype_error(other)),
                }
            };
        }
        for_each_dtype!(convert)
    }
}

/// Fails for the 4- and 6-bit floats, whose packing Candle does not define.
impl TryFrom<candle_core::DType> for DType {
    type Error = Error;

    fn try_from(dtype: candle_core::DType) -> Result<Self> {
        macro_rules! convert {
            ($($variant:ident $type:ty => $dtype:ident,)*) => {
                match dtype {
                    $(candle_core::DType::$variant => Ok(Self::$dtype),)*
                    _ => Err(DTypeError::UndefinedPacking.into()),
                }
            };
        }
        for_each_dtype!(convert)
    }
}
