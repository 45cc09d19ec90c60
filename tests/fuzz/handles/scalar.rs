//! The element types, and their conversions to and from the model's bytes.

use dlbridge::half::bf16;
use dlbridge::{DType, Element};

pub const DTYPES: [DType; 4] = [DType::U8, DType::F32, DType::BF16, DType::BOOL];

pub fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: no `Element` has padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// A vector with no spare capacity.
pub fn decode_values<T: Element>(bytes: &[u8]) -> Vec<T> {
    assert!(T::DTYPE != DType::BOOL || bytes.iter().all(|&byte| byte <= 1));
    let mut values = Vec::with_capacity(bytes.len() / size_of::<T>());
    // SAFETY: each chunk has the size of `T`, and any bits are valid unless `T` is `bool`.
    values
        .extend(bytes.chunks_exact(size_of::<T>()).map(|chunk| unsafe { chunk.as_ptr().cast::<T>().read_unaligned() }));
    values
}

pub fn decode_number(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()),
        DType::BF16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
        _ => bytes[0].into(),
    }
}

/// Casts by the rules of `DlTensor::cast`. Returns `None` if `number` is out of range for `dtype`.
pub fn encode_number(dtype: DType, number: f32) -> Option<Vec<u8>> {
    match dtype {
        DType::F32 => Some(number.to_ne_bytes().into()),
        DType::BF16 => Some(bf16::from_f32(number).to_ne_bytes().into()),
        DType::BOOL => Some(vec![u8::from(number != 0.)]),
        _ => (number > -1. && number < 256.).then(|| vec![number as u8]),
    }
}
