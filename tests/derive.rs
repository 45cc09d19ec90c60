//! New handles on a tensor's memory, and the strided views that read them.

mod common;

use common::{Case, Consumer, Producer, assert_error};
use dlbridge::error::{DTypeError, LayoutError};
use dlbridge::{DType, DlTensor, Error};
use fastrand::Rng;

/// A tensor of a random layout, whose elements are their positions in its buffer.
fn create_random_tensor(rng: &mut Rng) -> (Case, DlTensor) {
    let case = Case::random(rng, 300);
    let positions = Vec::from_iter(0..case.len as u32);
    (case.clone(), Producer::of(&positions, &[]).laid_out(&case).import())
}

fn read_positions(tensor: &DlTensor) -> Vec<usize> {
    tensor.view::<u32>().unwrap().iter().map(|&position| position as usize).collect()
}

fn create_vector() -> DlTensor {
    DlTensor::from(vec![0u8, 1, 2, 3, 4, 5])
}

fn create_matrix() -> DlTensor {
    create_vector().with_shape(&[2, 3]).unwrap()
}

#[track_caller]
fn assert_layout_error<T>(result: Result<T, Error>, expected: LayoutError) {
    assert_eq!(result.err(), Some(Error::Layout(expected)));
}

#[test]
fn view_iterates_any_layout() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let (case, tensor) = create_random_tensor(&mut rng);
        assert_eq!(read_positions(&tensor), case.positions(), "{case:?}");
    }
}

#[test]
fn view_indexes_any_layout() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let (case, tensor) = create_random_tensor(&mut rng);
        let (view, last) =
            (tensor.view::<u32>().unwrap(), Vec::from_iter(case.shape.iter().map(|n| n.wrapping_sub(1))));
        assert_eq!(view.get(&last).map(|&position| position as usize), case.positions().pop());
        assert!(case.shape.is_empty() || view.get(&case.shape).is_none());
    }
}

#[test]
fn permute_matches_reference() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let (case, tensor) = create_random_tensor(&mut rng);
        let mut order = Vec::from_iter(0..tensor.ndim());
        rng.shuffle(&mut order);
        assert_eq!(read_positions(&tensor.permute(&order).unwrap()), case.permuted(&order).positions());
    }
}

#[test]
fn slice_axis_matches_reference() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..1000 {
        let (case, tensor) = create_random_tensor(&mut rng);
        let Some(&extent) = case.shape.first() else { continue };
        let (end, step) = (rng.usize(..=extent), rng.choice([-3isize, -1, 1, 2, isize::MAX, isize::MIN]).unwrap());
        let (start, positions) = (rng.usize(..=end), case.positions());
        let mut rows = Vec::from_iter(start..end);
        if step < 0 {
            rows.reverse();
        }
        let get_row = |index: usize| positions[index * positions.len() / extent..][..positions.len() / extent].to_vec();
        let expected = Vec::from_iter(rows.into_iter().step_by(step.unsigned_abs()).flat_map(get_row));
        assert_eq!(read_positions(&tensor.slice_axis(0, start..end, step).unwrap()), expected, "{case:?}");
    }
}

#[test]
fn repeated_axis_is_not_permutation() {
    assert_layout_error(create_matrix().permute(&[0, 0]), LayoutError::Permutation { order: [0, 0].into(), rank: 2 });
}

#[test]
fn slice_out_of_bounds() {
    assert_layout_error(create_matrix().slice_axis(2, .., 1), LayoutError::AxisOutOfRange { axis: 2, rank: 2 });
    assert_layout_error(
        create_matrix().slice_axis(1, ..=3, 1),
        LayoutError::Slice { start: 0, end: 4, step: 1, extent: 3 },
    );
}

#[test]
fn slice_with_zero_step() {
    assert_layout_error(
        create_matrix().slice_axis(1, .., 0),
        LayoutError::Slice { start: 0, end: 3, step: 0, extent: 3 },
    );
}

#[test]
fn split_lengths_do_not_wrap() {
    let expected = LayoutError::SplitLengths { expected: 3, actual: usize::MAX as u128 + 4 };
    assert_layout_error(create_matrix().split(1, &[usize::MAX, 4]), expected);
}

#[test]
fn split_parts_are_written_concurrently() {
    let whole = DlTensor::zeros(&[3, 4], DType::U8).unwrap();
    let mut parts = whole.clone().split(1, &[1, 0, 3]).unwrap();
    let views = Vec::from_iter(parts.iter_mut().map(|part| part.view_mut::<u8>().unwrap()));
    std::thread::scope(|scope| {
        for (value, mut view) in (1..).zip(views) {
            scope.spawn(move || view.iter_mut().for_each(|element| *element = value));
        }
    });
    drop(parts);
    assert_eq!(whole.to_vec::<u8>().unwrap(), [1, 3, 3, 3, 1, 3, 3, 3, 1, 3, 3, 3]);
}

#[test]
fn with_strides_allows_negative_strides() {
    assert_eq!(create_vector().with_strides(&[2, 2], &[-1, 3], 2).unwrap().to_vec::<u8>().unwrap(), [2, 5, 1, 4]);
}

#[test]
fn with_strides_out_of_bounds() {
    assert_error(create_vector().with_strides(&[2, 2], &[-1, 3], 3), "out of bounds for a buffer of 6");
    assert_error(create_vector().with_strides(&[2], &[-1], 0), "out of bounds for a buffer of 6");
    assert_error(create_vector().with_strides(&[1], &[1], usize::MAX), "out of bounds for a buffer of 6");
}

#[test]
fn with_strides_needs_one_stride_per_axis() {
    assert_layout_error(
        create_vector().with_strides(&[2], &[1, 1], 0),
        LayoutError::StrideCount { expected: 1, actual: 2 },
    );
}

#[test]
fn with_shape_keeps_element_count() {
    let expected = LayoutError::ElementCount { shape: [5].into(), expected: 6, actual: 5 };
    assert_layout_error(create_vector().with_shape(&[5]), expected);
    assert_error(create_vector().with_shape(&[usize::MAX, usize::MAX, 6]), "the tensor's 6 elements");
}

#[test]
fn with_shape_needs_contiguous_tensor() {
    assert_error(create_vector().with_strides(&[3], &[2], 0).unwrap().with_shape(&[3]), "not contiguous");
}

#[test]
fn reinterpret_keeps_width() {
    let expected = DTypeError::Width { expected: DType::U16, actual: DType::U8 };
    assert_eq!(create_vector().reinterpret(DType::U16).err(), Some(expected.into()));
}

#[test]
fn reinterpreted_bool_is_read_only() {
    assert!(!DlTensor::from(vec![true]).reinterpret(DType::U8).unwrap().is_writable());
    assert!(!DlTensor::from(vec![true]).into_bytes().unwrap().is_writable());
}

#[test]
fn bytes_as_regroups_bytes() {
    let words = create_matrix().into_bytes().unwrap().bytes_as(DType::U16, &[3]).unwrap();
    assert_eq!(words.to_vec::<u16>().unwrap(), [[0, 1], [2, 3], [4, 5]].map(u16::from_ne_bytes));
}

#[test]
fn bytes_as_needs_exact_size() {
    let expected = LayoutError::ByteCount { dtype: DType::F32, shape: [2].into(), expected: 8, actual: 6 };
    assert_layout_error(create_matrix().bytes_as(DType::F32, &[2]), expected);
}

#[test]
fn read_only_tensor_rejects_writes() {
    assert_eq!(create_vector().into_read_only().as_slice_mut::<u8>(), Err(Error::ReadOnly));
}

#[test]
fn read_only_tensor_sets_flag() {
    assert_eq!(
        Consumer::of(create_vector().into_read_only()).header().flags,
        dlbridge::ffi::DLPACK_FLAG_BITMASK_READ_ONLY
    );
}
