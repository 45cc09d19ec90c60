//! Creating handles, copying between them, their dtypes and their errors.

mod common;

use std::error::Error as _;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use common::{Memory, Producer, assert_error};
use dlbridge::error::{DTypeError, LayoutError};
use dlbridge::{DType, DTypeKind, DlTensor, Error, ManagedTensor, dispatch};

fn import_column(memory: &Arc<Memory>, index: usize) -> DlTensor {
    Producer::over(memory, DType::U8, &[3]).strided(&[2], index).import()
}

#[test]
fn handles_are_thread_safe_and_unwind_safe() {
    fn check<T: Send + Sync + UnwindSafe + RefUnwindSafe>(value: T) -> bool {
        std::panic::catch_unwind(|| drop(value)).is_ok()
    }
    assert!(check(DlTensor::from(vec![0u8])) && check(ManagedTensor::from(vec![0u8])));
}

#[test]
fn boxed_slice_is_shared() {
    let values: Box<[u8]> = [1, 2].into();
    let address = values.as_ptr();
    assert_eq!(<&mut [u8]>::try_from(&mut DlTensor::from(values)).unwrap().as_ptr(), address);
}

#[test]
fn arc_slice_is_writable_only_if_unique() {
    let values: Arc<[u8]> = [1, 2].into();
    let shared = DlTensor::from(values.clone());
    assert_eq!((<&[u8]>::try_from(&shared).unwrap().as_ptr(), shared.is_writable()), (values.as_ptr(), false));
    drop(shared);
    assert!(DlTensor::from(values).is_writable());
}

#[test]
fn borrowed_handle_is_copied_to_vec() {
    let tensor = DlTensor::from(vec![1u8, 2]);
    let values = Vec::<u8>::try_from(&tensor).unwrap();
    assert!(values == [1, 2] && values.as_ptr() != tensor.data_ptr().cast());
}

#[test]
fn new_tensors_are_aligned_and_filled() {
    for len in [0, 1, 1000, 5 << 20] {
        let zeros = DlTensor::zeros(&[len], DType::U8).unwrap();
        let ones = DlTensor::from_shape_iter(&[len], std::iter::repeat_n(1u8, len)).unwrap();
        for (tensor, value) in [(zeros, 0), (ones, 1)] {
            assert!(tensor.data_ptr().addr().is_multiple_of(64) && tensor.is_writable());
            assert!(tensor.as_slice::<u8>().unwrap() == vec![value; len]);
        }
    }
}

#[test]
fn zeros_rejects_impossible_size() {
    assert_error(DlTensor::zeros(&[usize::MAX / 4, 8], DType::F32), "overflows");
    assert_error(DlTensor::zeros(&[isize::MAX as usize - 8], DType::U8), "cannot allocate");
}

#[test]
fn from_shape_iter_checks_value_count() {
    let too_many = LayoutError::TooManyValues { shape: [2].into(), expected: 2 };
    assert_eq!(DlTensor::from_shape_iter(&[2], std::iter::repeat(0u8)).err(), Some(too_many.into()));
    assert_error(DlTensor::from_shape_iter(&[2, 2], 0..3), "`values` has 3 elements, expected 4 for shape [2, 2]");
}

#[test]
fn copy_from_skips_gaps() {
    let memory = Memory::new(&[0u8; 6]);
    import_column(&memory, 1).copy_from(&DlTensor::from(vec![1u8, 2, 3]).slice_axis(0, .., -1).unwrap()).unwrap();
    assert_eq!(memory.bytes(), [0, 3, 0, 2, 0, 1]);
}

#[test]
fn copy_from_allows_interleaved_tensors() {
    let memory = Memory::new(&[0u8, 3, 0, 2, 0, 1]);
    import_column(&memory, 0).copy_from(&import_column(&memory, 1)).unwrap();
    assert_eq!(memory.bytes(), [3, 3, 2, 2, 1, 1]);
}

#[test]
fn copy_from_rejects_overlap() {
    let memory = Memory::new(&[0u8; 6]);
    assert_eq!(import_column(&memory, 0).copy_from(&import_column(&memory, 0)), Err(Error::Borrowed));
}

#[test]
fn copy_from_rejects_mismatch() {
    let mut tensor = DlTensor::from(vec![0u8; 3]);
    assert_error(tensor.copy_from(&vec![0u8; 2].into()), "`out` to have shape [2], found [3]");
    assert_eq!(tensor.copy_from(&vec![0i8; 3].into()), Err(Error::DType { expected: DType::I8, actual: DType::U8 }));
}

#[test]
fn copy_from_rejects_read_only() {
    assert_eq!(DlTensor::from(vec![0u8]).into_read_only().copy_from(&vec![0u8].into()), Err(Error::ReadOnly));
}

#[test]
fn into_contiguous_shares_if_possible() {
    let tensor = DlTensor::from(vec![1u8, 2, 3]);
    assert_eq!(tensor.clone().into_contiguous().unwrap().data_ptr(), tensor.data_ptr());
    assert_eq!(tensor.slice_axis(0, .., 2).unwrap().into_contiguous().unwrap().as_slice::<u8>().unwrap(), [1, 3]);
}

#[test]
fn dtype_names_round_trip() {
    for (code, bits) in (0..=18).flat_map(|code| [4, 6, 8, 16, 32, 64, 128].map(|bits| (code, bits))) {
        let dtype = DType::new(code, bits, 1 + u16::from(code % 2));
        assert_eq!(dtype.to_string().parse().ok(), (!dtype.to_string().starts_with("dtype(")).then_some(dtype));
    }
}

#[test]
fn unknown_dtype_name() {
    assert_error("float".parse::<DType>(), "no dtype is called \"float\"");
}

#[test]
fn dtype_kinds() {
    use DTypeKind::*;
    let kinds = [DType::I8, DType::U8, DType::F8_E5M2, DType::COMPLEX64, DType::BOOL, DType::HANDLE].map(DType::kind);
    assert_eq!(kinds, [Int, UInt, Float, Complex, Bool, Other]);
}

#[test]
fn dispatch_selects_element_type() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let tensor = DlTensor::from(vec![4i32]).cast_to(dtype).unwrap();
        let root = dispatch!(dtype, [f16, bf16, f32, f64], T => {
            num_traits::Float::sqrt(tensor.as_slice::<T>().unwrap()[0]).to_string()
        });
        assert_eq!(root.unwrap(), "2");
    }
}

#[test]
fn dispatch_lists_expected_dtypes() {
    let expected = DTypeError::NotAmong { expected: vec![DType::F32], actual: DType::U8 };
    assert_eq!(dispatch!(DType::U8, [f32], T => size_of::<T>()), Err(expected.into()));
}

#[test]
fn cast_to_opaque_dtype() {
    assert_eq!(DlTensor::from(vec![4i32]).cast_to(DType::HANDLE).err(), Some(DTypeError::Cast(DType::HANDLE).into()));
}

#[test]
fn out_of_range_error_has_value() {
    let Err(Error::OutOfRange(error)) = DlTensor::from(vec![300i32]).cast::<u8>() else { panic!() };
    assert_eq!((&error.value[..], error.dtype), ("300", DType::U8));
}

#[test]
fn shape_error_has_both_shapes() {
    let expected = Error::Shape { name: "x".into(), expected: [Some(2)].into(), actual: [1].into() };
    assert_eq!(DlTensor::from(vec![0u8]).check_shape("x", [Some(2)]), Err(expected));
}

#[test]
fn backend_error_is_source() {
    assert!(Error::Backend(std::fmt::Error.into()).source().unwrap().is::<std::fmt::Error>());
}
