//! ndarray in and out, for every layout.

mod common;

use std::sync::Arc;

use common::{Case, Consumer, Producer, assert_error};
use dlbridge::{DType, DlArray, DlArrayMut, DlTensor, DlView, DlViewMut, Element, Error};
use fastrand::Rng;
use ndarray::prelude::*;

fn round_trip_raw(tensor: DlTensor) -> DlTensor {
    unsafe { DlTensor::from_raw(tensor.into_raw()) }.unwrap()
}

fn check_layout<T: Element + PartialEq>(case: &Case, create: impl Fn(usize) -> T) {
    let values: Vec<T> = (0..case.len).map(create).collect();
    let expected = ArrayD::from_shape_vec(case.shape.clone(), case.gather(&values)).unwrap();
    let mut tensor = Producer::of(&values, &[]).laid_out(case).import();

    let view = ArrayViewD::<T>::try_from(&tensor).unwrap();
    assert_eq!(view, expected, "{case:?}");
    assert!(view.is_empty() || view.as_ptr() == tensor.data_ptr().cast());
    assert_eq!(ArrayViewD::<T>::try_from(DlView::from(view.view())).unwrap(), expected);
    if let Ok(fixed) = ArrayView3::<T>::try_from(&tensor) {
        assert_eq!(fixed.into_dyn(), expected);
    }
    let broadcast = !view.is_empty() && case.shape.iter().zip(&case.strides).any(|(&n, &s)| n > 1 && s == 0);
    match ArrayViewMutD::<T>::try_from(&mut tensor) {
        Ok(view) => assert!(!broadcast && ArrayViewMutD::<T>::try_from(DlViewMut::from(view)).unwrap() == expected),
        Err(error) => assert!(broadcast && error == Error::Overlapping, "{case:?}"),
    }
    assert_eq!(ArrayD::<T>::try_from(tensor).unwrap(), expected);

    let ours = DlTensor::from(values).with_strides(&case.shape, &case.strides, case.offset).unwrap();
    let array = ArrayD::<T>::try_from(ours).unwrap();
    assert_eq!(array, expected, "{case:?}");
    let address = array.as_ptr();
    let back = ArrayD::<T>::try_from(round_trip_raw(array.into())).unwrap();
    assert!(back == expected && (back.is_empty() || back.as_ptr() == address));
}

#[test]
fn random_layouts_match_reference() {
    let mut rng = Rng::with_seed(6);
    for round in 0..1500 {
        let case = Case::random(&mut rng, 300);
        match round % 6 {
            0 => check_layout(&case, |i| i as u8),
            1 => check_layout(&case, |i| half::bf16::from_f32(i as f32)),
            2 => check_layout(&case, |i| i as f32),
            3 => check_layout(&case, |i| i as i64),
            4 => check_layout(&case, |i| i % 3 == 0),
            _ => check_layout(&case, |i| num_complex::Complex::new(i as f64, 1.)),
        }
    }
}

#[test]
fn owned_array_of_any_layout_round_trips() {
    let create = || Array::from_shape_fn((4, 6).f(), |(i, j)| (i * 6 + j) as i32);
    for array in
        [create(), create().reversed_axes(), create().slice_move(s![1.., 1..;2]), create().slice_move(s![..;-1, 2..])]
    {
        let (expected, address) = (array.clone(), array.as_ptr());
        let back: Array2<i32> = round_trip_raw(array.into()).into_array_no_copy().unwrap();
        assert_eq!((back.as_ptr(), back), (address, expected));
    }
}

#[test]
fn extreme_ranks_round_trip() {
    assert_eq!(Array0::<f64>::try_from(DlTensor::from(arr0(2.5))).unwrap(), arr0(2.5));
    let deep = ArrayD::<u8>::ones(vec![1; 70]);
    assert_eq!(ArrayD::<u8>::try_from(round_trip_raw(deep.clone().into())).unwrap(), deep);
}

#[test]
fn shared_array_moves_only_if_unique() {
    let (shared, arc) = (array![1u16, 2].into_shared(), Arc::new(array![1u16, 2]));
    let tensors = [(DlTensor::from(shared.clone()), shared.as_ptr()), (arc.clone().into(), arc.as_ptr())];
    for (tensor, address) in &tensors {
        assert!(!tensor.is_writable() && tensor.data_ptr() == address.cast());
        assert_ne!(Array1::<u16>::try_from(tensor.clone()).unwrap().as_ptr(), *address);
    }
    assert_error(DlTensor::from(shared.clone()).into_array_no_copy::<u16, Ix1>(), "cannot move");
    drop((shared, arc));
    for (tensor, address) in tensors {
        assert_eq!(Array1::<u16>::try_from(tensor).unwrap().as_ptr(), address);
    }
}

#[test]
fn unique_shared_array_is_writable() {
    assert!(DlTensor::from(array![1u8].into_shared()).is_writable());
    assert!(DlTensor::from(Arc::new(array![1u8])).is_writable());
}

#[test]
fn export_keeps_owner_alive() {
    let owner = Arc::new(array![[1f32, 2.], [3., 4.]]);
    let export = Consumer::of(DlTensor::from_owner(owner.clone(), |array| array.column(1).into()));
    assert_eq!(Arc::strong_count(&owner), 2);
    assert_eq!(export.reexport().import().to_vec::<f32>().unwrap(), [2., 4.]);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn reversed_import_is_written_in_place() {
    let producer = Producer::of(&[0f32, 1., 2., 3.], &[4]).strided(&[-1], 3);
    assert_eq!(DlArray::<f32, Ix1>::try_from(producer.import()).unwrap().view(), array![3., 2., 1., 0.]);
    DlArrayMut::<f32, Ix1>::try_from(producer.import()).unwrap()[0] = 9.;
    assert_eq!(producer.strided(&[1], 0).import().to_vec::<f32>().unwrap(), [0., 1., 2., 9.]);
}

#[test]
fn empty_tensors_give_empty_views() {
    for shape in [[0, 3], [3, 0], [0, 1 << 62]] {
        let producer = Producer { byte_offset: 1, ..Producer::of(&[0f64], &shape).strided(&[0, 0], 0) };
        assert_eq!(DlArrayMut::<f64, Ix2>::try_from(producer.import()).unwrap().shape(), shape.map(|n| n as usize));
        assert!(Array2::<f64>::try_from(producer.import()).unwrap().is_empty());
    }
}

#[test]
fn element_count_above_i32_max() {
    // Only the pages that are touched become real.
    let (rows, columns) = (3, (1 << 30) + 7);
    let map = memmap2::MmapMut::map_anon(rows * columns).unwrap();
    let mut tensor = DlTensor::from_owner_mut(map, |map| (&mut map[..]).into()).with_shape(&[rows, columns]).unwrap();
    ArrayViewMut2::<u8>::try_from(&mut tensor).unwrap()[[2, columns - 1]] = 7;
    let array = DlArray::<u8, Ix2>::try_from(Consumer::of(tensor).reexport().import()).unwrap();
    assert_eq!((array.len(), array[[2, columns - 1]]), (rows * columns, 7));
    assert_eq!(DlView::from(array.column(columns - 1)).copy().unwrap().as_slice::<u8>().unwrap(), [0, 0, 7]);
}

#[test]
fn bool_view_checks_each_own_byte_once() {
    let bools = |shape: &[i64], strides: &[i64]| {
        let producer = Producer { dtype: DType::BOOL, ..Producer::of(&[1u8, 7, 0, 7, 1], shape) };
        DlArray::<bool>::try_from(producer.strided(strides, 0).import()).map(|array| array.len())
    };
    assert_eq!(bools(&[3], &[2]), Ok(3));
    assert_eq!(bools(&[1 << 60, 3], &[0, 2]), Ok(3 << 60));
    assert_eq!(bools(&[2, 2], &[2, 1]), Err(Error::InvalidBool(7)));
}

#[test]
fn invalid_bool_is_copied_not_moved() {
    // C wrote an invalid byte into our own array, so it must be copied rather than moved back.
    for skip in [0, 1] {
        let raw = DlTensor::from(array![true, true]).into_raw();
        unsafe { (*raw).dl_tensor.data.cast::<u8>().write(2) };
        let part = unsafe { DlTensor::from_raw(raw) }.unwrap().with_strides(&[2 - skip], &[1], skip).unwrap();
        let buffer = Array1::<bool>::try_from(part).unwrap().into_raw_vec_and_offset().0;
        assert_eq!(unsafe { buffer.as_ptr().cast::<u8>().read() }, 1);
    }
}

#[test]
fn export_with_changed_axes_is_revalidated() {
    for (dims, expected) in
        [([3, 2, 2, 1], ndarray::array![[1, 2], [3, 4], [5, 6]]), ([2, 2, 3, 2], ndarray::array![[1, 3], [4, 6]])]
    {
        let raw = DlTensor::from(ndarray::array![[1u8, 2, 3], [4, 5, 6]]).into_raw();
        let back = unsafe {
            (*raw).dl_tensor.shape.copy_from(dims.as_ptr(), 2);
            (*raw).dl_tensor.strides.copy_from(dims[2..].as_ptr(), 2);
            DlTensor::from_raw(raw).unwrap()
        };
        assert_eq!(ndarray::Array2::<u8>::try_from(back).unwrap(), expected);
    }
}

#[test]
fn rank_and_dtype_are_checked() {
    let tensor = DlTensor::from(array![[1f32]]);
    assert_eq!(ArrayView1::<f32>::try_from(&tensor), Err(Error::Rank { expected: 1, actual: 2 }));
    assert_error(Array2::<f64>::try_from(tensor), "expected a tensor of float64, found float32");
}

#[test]
fn borrowed_arrays_become_views() {
    let array = array![1u8, 2];
    let cow = CowArray::from(&array);
    for view in [DlView::from(&array), DlView::from(&cow)] {
        assert_eq!(ArrayView1::<u8>::try_from(&view).unwrap().as_ptr(), array.as_ptr());
    }
}

#[test]
fn borrowed_handle_is_copied_to_array() {
    let tensor = DlTensor::from(array![[1u8, 2]]);
    let array = Array2::<u8>::try_from(&tensor).unwrap();
    assert!(array == array![[1, 2]] && array.as_ptr() != tensor.data_ptr().cast());
}

#[test]
fn guard_to_owned_gives_array() {
    let mut tensor = DlTensor::from(array![1u8, 2]);
    let array: Array1<u8> = DlArray::<u8, Ix1>::try_from(&tensor).unwrap().to_owned();
    tensor.as_slice_mut::<u8>().unwrap().fill(0);
    assert_eq!(array, array![1, 2]);
}
