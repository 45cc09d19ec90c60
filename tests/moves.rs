//! Moving buffers out of handles.

mod common;

use common::{Producer, bytes_of};
use dlbridge::error::ZeroCopyError;
use dlbridge::{DType, DlTensor, Element, Error, NotMoved, dispatch};
use fastrand::Rng;
use ndarray::Slice;
use ndarray::prelude::*;

#[track_caller]
fn assert_not_moved<T>(result: Result<T, NotMoved>, expected: ZeroCopyError) -> DlTensor {
    let not_moved = result.err().expect("the buffer moved");
    assert_eq!(not_moved.error, Error::NeedsCopy(expected));
    not_moved.tensor
}

#[test]
fn vec_moves_from_start_of_buffer() {
    let tensor = DlTensor::from(vec![1u8, 2, 3, 4]);
    let address = tensor.data_ptr();
    let head = tensor.slice_axis(0, ..1, 1).unwrap().into_vec_no_copy::<u8>().unwrap();
    assert_eq!((head.as_ptr().cast(), head), (address, vec![1]));
}

#[test]
fn failed_move_returns_tensor() {
    let tail = DlTensor::from(vec![1u8, 2, 3, 4]).slice_axis(0, 1.., 1).unwrap();
    let address = tail.data_ptr();
    let tail = assert_not_moved(tail.into_vec_no_copy::<u8>(), ZeroCopyError::BufferOffset { byte_offset: 1 });
    assert_eq!((tail.data_ptr(), Vec::<u8>::try_from(tail).unwrap()), (address, vec![2, 3, 4]));
}

#[test]
fn shared_buffer_does_not_move() {
    let tensor = DlTensor::from(vec![1u8]);
    assert_not_moved(tensor.clone().into_vec_no_copy::<u8>(), ZeroCopyError::SharedBuffer);
    assert_not_moved(tensor.clone().with_shape(&[1, 1]).unwrap().into_vec_no_copy::<u8>(), ZeroCopyError::SharedBuffer);
}

#[test]
fn foreign_buffer_does_not_move() {
    assert_not_moved(Producer::of(&[1u8], &[1]).import().into_vec_no_copy::<u8>(), ZeroCopyError::ForeignBuffer);
}

#[test]
fn buffer_of_other_alignment_does_not_move() {
    let floats = DlTensor::from(vec![0u8; 4]).bytes_as(DType::F32, &[1]).unwrap();
    assert_not_moved(floats.into_vec_no_copy::<f32>(), ZeroCopyError::BufferType);
}

#[test]
fn reinterpreted_buffer_moves() {
    let tensor = DlTensor::from(vec![0x3f80u16]).reinterpret(DType::BF16).unwrap();
    let address = tensor.data_ptr();
    let values = tensor.into_vec_no_copy::<half::bf16>().unwrap();
    assert_eq!((values.as_ptr().cast(), values[0]), (address, half::bf16::ONE));
}

#[test]
fn element_between_two_others_is_copied() {
    let values = [1.1f32, 2.2];
    let expected = f32::from_ne_bytes(values.map(f32::to_ne_bytes).concat()[1..5].try_into().unwrap());
    let create = || {
        let bytes = DlTensor::from(values.to_vec()).into_bytes().unwrap();
        bytes.slice_axis(0, 1..5, 1).unwrap().bytes_as(DType::F32, &[1]).unwrap()
    };
    assert_not_moved(create().into_array_no_copy::<f32, Ix1>(), ZeroCopyError::BufferOffset { byte_offset: 1 });
    assert_eq!(Array1::<f32>::try_from(create()).unwrap()[0].to_bits(), expected.to_bits());
}

#[test]
fn column_keeps_its_address() {
    let column = DlTensor::from(array![[1, 2, 3], [4, 5, 6]]).slice_axis(1, 1..2, 1).unwrap();
    let address = column.data_ptr();
    let array = column.into_array_no_copy::<i32, Ix2>().unwrap();
    assert_eq!((array.as_ptr().cast(), array), (address, array![[2], [5]]));
}

#[test]
fn every_slice_of_array_moves() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let shape = Vec::from_iter((0..rng.usize(1..5)).map(|_| rng.usize(1..7)));
        let mut array =
            ArrayD::from_shape_vec(shape.clone(), (0..shape.iter().product::<usize>() as u32).collect()).unwrap();
        for (axis, extent) in shape.iter().map(|&extent| extent as isize).enumerate() {
            let (start, step) = (rng.isize(0..extent), rng.choice([-3, -1, 1, 1, 2, 3]).unwrap());
            array.slice_axis_inplace(Axis(axis), Slice::new(start, Some(rng.isize(start + 1..=extent)), step));
        }
        let mut order = Vec::from_iter(0..shape.len());
        rng.shuffle(&mut order);
        let array = array.permuted_axes(order);
        let (address, expected) = (array.as_ptr(), array.to_owned());
        let moved = DlTensor::from(array).into_array_no_copy::<u32, IxDyn>().unwrap();
        assert_eq!((moved.as_ptr(), moved), (address, expected));
    }
}

#[test]
fn small_part_does_not_keep_large_buffer() {
    let create = || DlTensor::from(vec![1u8; 1000]).slice_axis(0, ..499, 1).unwrap();
    assert_eq!(Vec::<u8>::try_from(create()).unwrap().capacity(), 499);
    assert_eq!(Array1::<u8>::try_from(create()).unwrap().into_raw_vec_and_offset().0.capacity(), 499);
}

#[test]
fn half_of_buffer_moves() {
    let half = DlTensor::from(vec![1u8; 1000]).slice_axis(0, ..500, 1).unwrap();
    let address = half.data_ptr();
    let values = Vec::<u8>::try_from(half).unwrap();
    assert_eq!(values.as_ptr(), address.cast());
}

#[test]
fn own_allocations_move() {
    for shape in [[1, 1], [3, 5], [2, 100], [4096, 2048]] {
        let zeros = || DlTensor::zeros(&shape, DType::F32).unwrap();
        let ones = DlTensor::from_shape_iter(&shape, std::iter::repeat_n(1f32, shape[0] * shape[1])).unwrap();
        for (tensor, value) in
            [(zeros(), 0.), (zeros().permute(&[1, 0]).unwrap(), 0.), (ones.copy().unwrap(), 1.), (ones, 1.)]
        {
            let (address, expected_shape) = (tensor.data_ptr(), tensor.shape().to_vec());
            let array = tensor.into_array_no_copy::<f32, Ix2>().unwrap();
            assert_eq!(
                (array.as_ptr().cast(), array.shape(), array.last()),
                (address, &expected_shape[..], Some(&value))
            );
        }
    }
}

#[test]
fn invalid_bool_outside_tensor_prevents_move() {
    let tail = DlTensor::from(vec![2u8, 1]).reinterpret(DType::BOOL).unwrap().slice_axis(0, 1.., 1).unwrap();
    assert_eq!(tail.into_array_no_copy::<bool, Ix1>().unwrap_err().error, Error::InvalidBool(2));
}

const DTYPES: [DType; 7] = [DType::U8, DType::I8, DType::I16, DType::BF16, DType::U32, DType::F32, DType::I64];

fn create_random_source(rng: &mut Rng) -> DlTensor {
    let (mut bytes, dtype) = (vec![0; 8 * rng.usize(1..40)], rng.choice(DTYPES).unwrap());
    rng.fill(&mut bytes);
    let len = bytes.len() / dtype.size();
    let tensor = DlTensor::from(bytes).bytes_as(dtype, &[len]).unwrap();
    let through_vec =
        || dispatch!(dtype, [u8, i8, i16, bf16, u32, f32, i64], T => tensor.to_vec::<T>().unwrap().into());
    if rng.bool() { tensor.copy().unwrap() } else { through_vec().unwrap() }
}

/// One random operation, or none if that is not valid for this tensor.
fn derive_randomly(rng: &mut Rng, tensor: DlTensor) -> DlTensor {
    let (source, len, dtype) = (tensor.clone(), tensor.len(), rng.choice(DTYPES).unwrap());
    let derived = match rng.u8(..7) {
        0 | 1 => {
            let axis = rng.usize(..tensor.ndim());
            let (extent, step) = (tensor.shape()[axis], rng.choice([-2, -1, 1, 1, 1, 2]).unwrap());
            source.slice_axis(axis, rng.usize(..=extent / 3)..extent - rng.usize(..=extent / 3), step)
        }
        2 => {
            let rows = (1..=rng.usize(1..7)).rfind(|&rows| len.is_multiple_of(rows)).unwrap();
            source.with_shape(&[rows, len / rows])
        }
        3 => source.permute(&[1, 0]),
        4 => source.reinterpret(dtype),
        5 => source.with_strides(
            &[rng.usize(1..4), rng.usize(1..4)],
            &[rng.isize(-6..7), rng.isize(-2..3)],
            rng.usize(..=len),
        ),
        _ => source.into_bytes().and_then(|bytes| {
            let start = rng.usize(..=bytes.len().min(9));
            let count = (bytes.len() - start) / dtype.size();
            bytes.slice_axis(0, start..start + count * dtype.size(), 1)?.bytes_as(dtype, &[count])
        }),
    };
    derived.unwrap_or(tensor)
}

/// Applies one of the moving conversions. `None` if it must not copy and could not move.
fn move_randomly<T: Element>(rng: &mut Rng, tensor: DlTensor) -> Option<(DlTensor, bool)> {
    let shape = tensor.shape().to_vec();
    let from_vec = |values: Vec<T>| DlTensor::from(values).with_shape(&shape).unwrap();
    match rng.u8(..if cfg!(feature = "candle") { 6 } else { 4 }) {
        0 => Some((from_vec(tensor.try_into().unwrap()), false)),
        1 => Some((from_vec(tensor.into_vec_no_copy().ok()?), true)),
        2 => Some((ArrayD::<T>::try_from(tensor).unwrap().into(), false)),
        #[cfg(feature = "candle")]
        4 => Some((candle_core::Tensor::try_from(tensor).ok()?.try_into().unwrap(), false)),
        #[cfg(feature = "candle")]
        5 => Some((tensor.into_candle_no_copy().ok()?.try_into().unwrap(), true)),
        _ => Some((tensor.into_array_no_copy::<T, IxDyn>().ok()?.into(), true)),
    }
}

#[test]
fn any_move_equals_copy() {
    let (mut rng, mut move_count) = (Rng::with_seed(2), 0);
    for _ in 0..20_000 {
        let source = create_random_source(&mut rng);
        let tensor = (0..rng.u8(..6)).fold(source, |tensor, _| derive_randomly(&mut rng, tensor));
        let (address, expected, description) = (tensor.data_ptr(), tensor.copy().unwrap(), format!("{tensor:?}"));
        let result =
            dispatch!(tensor.dtype(), [u8, i8, i16, bf16, u32, f32, i64], T => move_randomly::<T>(&mut rng, tensor));
        let Some((result, must_move)) = result.unwrap() else { continue };
        assert_eq!(result.shape(), expected.shape());
        assert_eq!(bytes_of(&result.copy().unwrap()), bytes_of(&expected), "{description}");
        assert!(!must_move || result.is_empty() || result.data_ptr() == address, "{description}");
        move_count += usize::from(result.data_ptr() == address);
    }
    assert!(move_count > 4000, "only {move_count} buffers moved");
}

#[test]
fn padded_buffer_never_shows_in_vector() {
    // The tensors stay alive together, so that their allocations have every alignment.
    for tensor in Vec::from_iter((0..32).map(|_| DlTensor::from_shape_iter(&[3], 1..4u8).unwrap())) {
        let tensor = tensor.into_vec_no_copy::<u8>().unwrap_err().tensor;
        assert_eq!(Array1::<u8>::try_from(tensor).unwrap().into_raw_vec_and_offset(), (vec![1, 2, 3], Some(0)));
    }
}
