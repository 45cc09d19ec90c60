//! `ManagedTensor` and `LegacyManagedTensor`, to and from ndarray and Rust's own containers.

mod common;

use std::sync::Arc;

use common::{Producer, assert_error};
use dlbridge::error::LayoutError;
use dlbridge::ffi::{DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_READ_ONLY};
use dlbridge::prelude::*;
use dlbridge::{DType, Device, Error};
use half::bf16;
use ndarray::prelude::*;

fn import(producer: &Producer) -> ManagedTensor<'static> {
    unsafe { ManagedTensor::from_raw(producer.raw()) }
}

fn read_header<'a>(managed: &'a ManagedTensor<'_>) -> &'a DLManagedTensorVersioned {
    unsafe { &*managed.as_ptr() }
}

#[test]
fn pointer_has_size_of_raw_pointer() {
    assert_eq!([size_of::<ManagedTensor>(), size_of::<Option<LegacyManagedTensor>>()], [size_of::<*mut u8>(); 2]);
}

#[test]
fn view_round_trip_shares_memory() -> dlbridge::Result<()> {
    let array = Array::from_shape_fn((4, 6), |(i, j)| bf16::from_f32((i * 6 + j) as f32));
    for source in [array.view(), array.t(), array.slice(s![..;-2, 1..])] {
        let (managed, legacy) = (ManagedTensor::from(source), LegacyManagedTensor::from(source));
        for view in [ArrayView2::<bf16>::try_from(&managed)?, ArrayView2::try_from(&legacy)?] {
            assert_eq!((view.as_ptr(), view), (source.as_ptr(), source));
        }
    }
    Ok(())
}

#[test]
fn header_describes_array() {
    let array = array![[1i16, 2, 3], [4, 5, 6]];
    let managed = ManagedTensor::from(array.t());
    let header = read_header(&managed).dl_tensor;
    assert_eq!((header.ndim, header.dtype, header.data), (2, DType::I16.into(), array.as_ptr().cast_mut().cast()));
    assert_eq!(unsafe { [*header.shape.cast::<[i64; 2]>(), *header.strides.cast()] }, [[3, 2], [1, 3]]);
}

#[test]
fn every_borrowing_source_converts() -> dlbridge::Result<()> {
    let array = array![1u8, 2];
    let (cow, shared) = (CowArray::from(array.view()), array.to_shared());
    let sources: [ManagedTensor; 6] = [
        (&array).into(),
        (&cow).into(),
        (&shared).into(),
        (&*array).into(),
        array.as_slice().unwrap().into(),
        DlView::from(&array).into(),
    ];
    for managed in &sources {
        assert_eq!(read_header(managed).flags, DLPACK_FLAG_BITMASK_READ_ONLY);
        assert_eq!(ArrayView1::<u8>::try_from(managed)?, array);
    }
    Ok(())
}

#[test]
fn every_owned_source_converts() -> dlbridge::Result<()> {
    let sources: [ManagedTensor<'static>; 8] = [
        array![1u8, 2].into(),
        array![1u8, 2].into_shared().into(),
        Arc::new(array![1u8, 2]).into(),
        vec![1u8, 2].into(),
        Box::<[u8]>::from([1, 2]).into(),
        Arc::<[u8]>::from([1, 2]).into(),
        DlTensor::from(vec![1u8, 2]).into(),
        DlArray::<u8>::try_from(DlTensor::from(vec![1u8, 2]))?.into(),
    ];
    for managed in sources {
        assert_eq!(read_header(&managed).flags, 0);
        assert_eq!(DlTensor::try_from(managed)?.as_slice::<u8>()?, [1, 2]);
    }
    Ok(())
}

#[test]
fn mismatched_view_is_rejected() {
    let managed = ManagedTensor::from(array![[half::f16::ONE]]);
    let dtype_error = Error::DType { expected: DType::BF16, actual: DType::F16 };
    assert_eq!(ArrayView2::<bf16>::try_from(&managed), Err(dtype_error));
    assert_eq!(ArrayView1::<half::f16>::try_from(&managed), Err(Error::Rank { expected: 1, actual: 2 }));
    let on_device = import(&Producer { device: Device::ROCM, ..Producer::of(&[0f32], &[1]) });
    let device_error = Error::Device { expected: Device::CPU, actual: Device::ROCM };
    assert_eq!(ArrayView1::<f32>::try_from(&on_device), Err(device_error));
}

#[test]
fn each_conversion_validates_header() {
    let producer = Producer { ndim: -1, ..Producer::of(&[0f32], &[1]) };
    let (mut managed, expected) = (import(&producer), Some(LayoutError::RankOutOfRange { max: 64, actual: -1 }.into()));
    assert_eq!(ArrayViewD::<f32>::try_from(&managed).err(), expected);
    assert_eq!(ArrayViewMutD::<f32>::try_from(&mut managed).err(), expected);
    assert_eq!(Vec::<f32>::try_from(&managed).err(), expected);
    assert_eq!(ArrayD::<f32>::try_from(managed).err(), expected);
    assert_eq!(DlTensor::try_from(import(&producer)).err(), expected);
    assert_eq!(producer.deleted.get(), 2);
}

#[test]
fn drop_calls_deleter_once() {
    let producer = Producer::of(&[0f32], &[1]);
    let raw = import(&producer).into_raw();
    assert_eq!(producer.deleted.get(), 0);
    drop(unsafe { ManagedTensor::from_raw(raw) });
    assert_eq!(producer.deleted.get(), 1);
}

#[test]
fn mutable_view_writes_to_source() -> dlbridge::Result<()> {
    let mut array = array![0u8, 0, 0];
    ArrayViewMut1::<u8>::try_from(&mut ManagedTensor::from(array.slice_mut(s![1..])))?[0] = 1;
    ArrayViewMut1::<u8>::try_from(&mut LegacyManagedTensor::from(&mut array))?[2] = 2;
    assert_eq!(array, array![0, 1, 2]);
    Ok(())
}

#[test]
fn shared_source_rejects_mutable_view() {
    let array = array![0u8];
    assert_eq!(ArrayViewMut1::<u8>::try_from(&mut ManagedTensor::from(&array)), Err(Error::ReadOnly));
    assert_eq!(ArrayViewMut1::<u8>::try_from(&mut LegacyManagedTensor::from(&array)), Err(Error::ReadOnly));
}

#[test]
fn foreign_legacy_tensor_rejects_mutable_view() {
    let mut managed = unsafe { LegacyManagedTensor::from_raw(Producer::of(&[0u8], &[1]).raw_legacy()) };
    assert_eq!(ArrayViewMut1::<u8>::try_from(&mut managed), Err(Error::MaybeReadOnly));
}

#[test]
fn broadcast_rejects_mutable_view() {
    let mut managed = import(&Producer::of(&[0u8], &[2]).strided(&[0], 0));
    assert_eq!(ArrayViewMut1::<u8>::try_from(&mut managed), Err(Error::Overlapping));
}

#[test]
fn owned_array_moves_back() -> dlbridge::Result<()> {
    let array = array![[1f32, 2.], [3., 4.]].reversed_axes();
    let (address, expected) = (array.as_ptr(), array.clone());
    let array = Array2::<f32>::try_from(LegacyManagedTensor::from(array))?;
    assert_eq!((array.as_ptr(), array), (address, expected));
    Ok(())
}

#[test]
fn borrowed_array_is_copied_out() -> dlbridge::Result<()> {
    let array = array![1f32, 2.];
    let copy = Array1::<f32>::try_from(ManagedTensor::from(&array))?;
    let values = Vec::<f32>::try_from(ManagedTensor::from(&array))?;
    assert!(copy == array && copy.as_ptr() != array.as_ptr());
    assert!(values == [1., 2.] && values.as_ptr() != array.as_ptr());
    Ok(())
}

#[test]
fn view_of_owning_export_blocks_writer() -> dlbridge::Result<()> {
    let mut tensor = DlTensor::from(vec![1u8]);
    let managed = ManagedTensor::from(&tensor);
    let view = ArrayView1::<u8>::try_from(&managed)?;
    assert_eq!((tensor.as_slice_mut::<u8>().err(), view[0]), (Some(Error::Borrowed), 1));
    drop(managed);
    assert!(tensor.as_slice_mut::<u8>().is_ok());
    Ok(())
}

#[test]
fn writer_blocks_view_of_owning_export() -> dlbridge::Result<()> {
    let mut tensor = DlTensor::from(vec![1u8]);
    let mut managed = ManagedTensor::from(&tensor);
    let _writer = DlArrayMut::<u8>::try_from(&mut tensor)?;
    assert_eq!(ArrayView1::<u8>::try_from(&managed), Err(Error::Borrowed));
    assert_eq!(ArrayViewMut1::<u8>::try_from(&mut managed), Err(Error::Borrowed));
    assert_eq!(DlView::try_from(&managed).err(), Some(Error::Borrowed));
    Ok(())
}

#[test]
fn into_raw_ends_views() -> dlbridge::Result<()> {
    let mut tensor = DlTensor::from(vec![1u8]);
    let managed = ManagedTensor::from(&tensor);
    ArrayView1::<u8>::try_from(&managed)?;
    let _managed = unsafe { ManagedTensor::from_raw(managed.into_raw()) };
    assert!(tensor.as_slice_mut::<u8>().is_ok());
    Ok(())
}

#[test]
fn borrowing_export_stays_out_of_registry() -> dlbridge::Result<()> {
    let mut guard = DlArrayMut::<u8, Ix1>::try_from(DlTensor::from(vec![1u8]))?;
    let managed = ManagedTensor::from(guard.view_mut());
    assert_eq!(ArrayView1::<u8>::try_from(&managed)?[0], 1);
    assert_eq!(managed.copy()?.as_slice::<u8>()?, [1]);
    Ok(())
}

#[test]
fn static_view_becomes_read_only_handle() -> dlbridge::Result<()> {
    static VALUES: [u8; 2] = [1, 2];
    let mut tensor = DlTensor::try_from(LegacyManagedTensor::from(&VALUES[..]))?;
    assert_eq!(tensor.data_ptr(), VALUES.as_ptr().cast());
    assert_eq!(tensor.as_slice_mut::<u8>(), Err(Error::ReadOnly));
    Ok(())
}

#[test]
fn foreign_tensor_becomes_guard() -> dlbridge::Result<()> {
    let producer = Producer::of(&[1u8, 2], &[2]);
    DlArrayMut::<u8>::try_from(import(&producer))?.fill(7);
    assert_eq!((DlArray::<u8>::try_from(import(&producer))?.sum(), producer.deleted.get()), (14, 1));
    Ok(())
}

#[test]
fn invalid_bool_is_rejected() {
    let managed = import(&Producer { dtype: DType::BOOL, ..Producer::of(&[2u8], &[1]) });
    assert_error(ArrayView1::<bool>::try_from(&managed), "holds the byte 2");
    assert_error(managed.with_view::<bool, _>(|_| ()), "holds the byte 2");
}
