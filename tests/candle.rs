//! Candle on the CPU.

mod common;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType as CandleDType, Device::Cpu, Storage, Tensor, Var};
use common::{Case, Counter, Memory, Producer, assert_error, bytes_of, size};
use dlbridge::error::ZeroCopyError;
use dlbridge::prelude::*;
use dlbridge::{DType, Error};
use fastrand::Rng;
use ndarray::prelude::*;

fn get_address(tensor: &Tensor) -> *const std::ffi::c_void {
    DlTensor::try_from(tensor).unwrap().data_ptr()
}

fn create_matrix() -> Tensor {
    Tensor::arange(0f32, 6., &Cpu).unwrap().reshape((2, 3)).unwrap()
}

fn create_array() -> Array2<f32> {
    array![[1., 2.], [3., 4.], [5., 6.]]
}

const DTYPES: [(DType, CandleDType); 11] = [
    (DType::U8, CandleDType::U8),
    (DType::U32, CandleDType::U32),
    (DType::I16, CandleDType::I16),
    (DType::I32, CandleDType::I32),
    (DType::I64, CandleDType::I64),
    (DType::BF16, CandleDType::BF16),
    (DType::F16, CandleDType::F16),
    (DType::F32, CandleDType::F32),
    (DType::F64, CandleDType::F64),
    (DType::new(10, 8, 1), CandleDType::F8E4M3),
    (DType::new(14, 8, 1), CandleDType::F8E8M0),
];

#[test]
fn every_dtype_and_layout_round_trips() {
    let mut rng = Rng::with_seed(7);
    for (dtype, candle_dtype) in DTYPES.into_iter().cycle().take(660) {
        let case = Case::random(&mut rng, 500);
        let memory = Memory::random(&mut rng, case.len * size(dtype));
        let producer = Producer::over(&memory, dtype, &[]).laid_out(&case);
        let tensor = Tensor::try_from(producer.import()).unwrap();
        assert_eq!((dtype.try_into(), candle_dtype.try_into()), (Ok(candle_dtype), Ok(dtype)));
        assert_eq!((tensor.dtype(), tensor.dims(), producer.deleted.get()), (candle_dtype, &case.shape[..], 1));
        let back = DlTensor::try_from(tensor).unwrap();
        assert_eq!((back.dtype(), bytes_of(&back)), (dtype, &case.gather_bytes(memory.bytes(), size(dtype))[..]));
    }
}

#[test]
fn f8e4m3_is_e4m3fn() {
    let tensor = Tensor::new(&[448f32], &Cpu).unwrap().to_dtype(CandleDType::F8E4M3).unwrap();
    let exported = DlTensor::try_from(tensor).unwrap();
    assert_eq!((exported.dtype().code(), bytes_of(&exported)), (10, &[0x7e][..]));
}

#[test]
fn missing_dtype_is_rejected() {
    assert_error(Tensor::try_from(DlTensor::from(vec![true])), "Candle has no bool; `cast`");
    assert_error(Tensor::try_from(Producer::of(&[1i8], &[1]).import()), "Candle has no int8; `cast`");
    assert_error(Tensor::try_from(DlTensor::from(vec![1u8]).reinterpret(DType::F8_E4M3).unwrap()), "no float8_e4m3;");
}

#[test]
fn sub_byte_dtype_is_rejected() {
    for storage in [CpuStorage::F4, CpuStorage::F6E2M3, CpuStorage::F6E3M2] {
        assert_error(
            DlTensor::try_from(Tensor::from_storage(Storage::Cpu(storage(vec![0])), 1, BackpropOp::none(), false)),
            "packed",
        );
    }
}

#[test]
fn cast_result_moves_in() {
    let mask = DlTensor::from(vec![true, false]).cast::<u8>().unwrap().into_candle_no_copy().unwrap();
    assert_eq!(mask.to_vec1::<u8>().unwrap(), [1, 0]);
}

#[test]
fn unsupported_device_is_rejected() {
    assert_error(
        Tensor::try_from(Producer { device: dlbridge::Device::METAL, ..Producer::of(&[1u8], &[1]) }.import()),
        "metal:0",
    );
}

fn list_views(base: &Tensor) -> candle_core::Result<[(Tensor, usize); 5]> {
    Ok([
        (base.t()?, 0),
        (base.narrow(1, 1, 2)?, 1),
        (base.get(1)?.broadcast_as((4, 3))?, 3),
        (base.get(1)?.get(2)?, 5),
        (base.narrow(0, 2, 0)?, 6),
    ])
}

#[test]
fn any_layout_is_shared() -> candle_core::Result<()> {
    let base = create_matrix();
    for (view, offset) in list_views(&base)? {
        let (guard, managed) = (DlArray::<f32>::try_from(&view)?, LegacyManagedTensor::try_from(&view)?);
        assert_eq!(guard.tensor().data_ptr(), get_address(&base).wrapping_byte_add(4 * offset));
        assert_eq!(
            (guard.shape(), guard.iter().copied().collect()),
            (view.dims(), view.flatten_all()?.to_vec1::<f32>()?)
        );
        let array = ArrayViewD::<f32>::try_from(&managed)?;
        assert_eq!((array.as_ptr(), array), (guard.as_ptr(), guard.view()));
    }
    Ok(())
}

#[test]
fn owning_export_returns_original() -> candle_core::Result<()> {
    for (view, _) in list_views(&create_matrix())? {
        let managed = unsafe { ManagedTensor::from_raw(ManagedTensor::try_from(view.clone())?.into_raw()) };
        assert_eq!([Tensor::try_from(&managed)?.id(), Tensor::try_from(managed)?.id()], [view.id(); 2]);
    }
    Ok(())
}

#[test]
fn borrowing_export_returns_copy() -> candle_core::Result<()> {
    let tensor = create_matrix();
    let copy = Tensor::try_from(ManagedTensor::try_from(&tensor)?)?;
    assert!(get_address(&copy) != get_address(&tensor) && copy.to_vec2::<f32>()? == tensor.to_vec2::<f32>()?);
    Ok(())
}

#[test]
fn tracked_tensor_returns_detached() -> candle_core::Result<()> {
    let tracked = (Var::new(&[1f32], &Cpu)?.as_tensor() * 2.)?;
    let returned = Tensor::try_from(DlTensor::try_from(&tracked)?)?;
    assert_eq!((get_address(&returned), returned.track_op()), (get_address(&tracked), false));
    Ok(())
}

#[test]
fn row_major_buffer_moves_in() -> candle_core::Result<()> {
    for array in [create_array(), create_array().slice_move(s![..2, ..])] {
        let (address, first_row) = (array.as_ptr(), array.row(0).to_vec());
        let tensor = Tensor::try_from(ManagedTensor::from(array))?;
        assert_eq!((get_address(&tensor), tensor.to_vec2::<f32>()?.remove(0)), (address.cast(), first_row));
    }
    Ok(())
}

#[test]
fn shared_buffer_is_copied_in() {
    let handle = DlTensor::from(create_array());
    assert_ne!(get_address(&Tensor::try_from(handle.clone()).unwrap()), handle.data_ptr());
    let not_moved = handle.clone().into_candle_no_copy().unwrap_err();
    assert_eq!((not_moved.error, not_moved.tensor.data_ptr()), (ZeroCopyError::SharedBuffer.into(), handle.data_ptr()));
}

#[test]
fn small_part_is_copied_in() {
    let create_row = || DlTensor::from(create_array()).slice_axis(0, ..1, 1).unwrap();
    let (copied, moved) = (create_row(), create_row());
    let addresses = [copied.data_ptr(), moved.data_ptr()];
    assert_ne!(get_address(&Tensor::try_from(copied).unwrap()), addresses[0]);
    assert_eq!(get_address(&moved.into_candle_no_copy().unwrap()), addresses[1]);
}

#[test]
fn own_allocations_move_in() -> candle_core::Result<()> {
    for len in 1..40 {
        let ones = DlTensor::from(vec![1f32; len]).copy()?;
        for (handle, value) in [(DlTensor::zeros(&[len], DType::F32)?, 0.), (ones, 1f32)] {
            let address = handle.data_ptr();
            let tensor = handle.into_candle_no_copy()?;
            assert_eq!((get_address(&tensor), tensor.to_vec1::<f32>()?), (address, vec![value; len]));
        }
    }
    Ok(())
}

#[test]
fn element_between_two_others_is_copied_in() -> candle_core::Result<()> {
    let create = || {
        DlTensor::from(vec![0x1111_1111u32, 0x2222_2222])
            .into_bytes()?
            .slice_axis(0, 1..5, 1)?
            .bytes_as(DType::U32, &[1])
    };
    assert_eq!(
        create()?.into_candle_no_copy().unwrap_err().error,
        ZeroCopyError::BufferOffset { byte_offset: 1 }.into()
    );
    assert_eq!(Tensor::try_from(create()?)?.to_vec1::<u32>()?, [u32::from_ne_bytes([0x11, 0x11, 0x11, 0x22])]);
    Ok(())
}

#[test]
fn view_is_copied_in() -> candle_core::Result<()> {
    let tensor = Tensor::try_from(DlView::from(create_array().t()))?;
    assert!(tensor.is_contiguous() && tensor.to_vec2::<f32>()? == [[1., 3., 5.], [2., 4., 6.]]);
    Ok(())
}

#[test]
fn unique_tensor_is_writable_and_moves_out() -> candle_core::Result<()> {
    let tensor = create_matrix().t()?;
    let address = get_address(&tensor);
    let mut guard = DlArrayMut::<f32, Ix2>::try_from(tensor)?;
    guard[[0, 1]] = 9.;
    let array = Array2::<f32>::try_from(DlTensor::from(guard))?;
    assert_eq!((array.as_ptr(), array), (address.cast(), array![[0., 9.], [1., 4.], [2., 5.]]));
    Ok(())
}

#[test]
fn shared_tensor_is_read_only_and_copied_out() -> candle_core::Result<()> {
    let tensor = create_matrix();
    for shared in [tensor.clone(), tensor.t()?] {
        let handle = DlTensor::try_from(shared)?;
        assert!(!handle.is_writable());
        assert_ne!(Array2::<f32>::try_from(handle)?.as_ptr(), get_address(&tensor).cast());
    }
    assert_eq!(tensor.sum_all()?.to_scalar::<f32>()?, 15.);
    Ok(())
}

#[test]
fn to_candle_takes_any_array() -> candle_core::Result<()> {
    let array = create_array();
    let tensors = [
        array.to_candle(&Cpu)?,
        array.t().t().to_candle(&Cpu)?,
        array.view().into_candle(&Cpu)?,
        array.to_shared().into_candle(&Cpu)?,
        CowArray::from(&array).into_candle(&Cpu)?,
        DlArrayMut::<f32>::try_from(DlTensor::from(array.clone()))?.to_candle(&Cpu)?,
    ];
    for tensor in tensors {
        assert_eq!(tensor.to_array::<f32, Ix2>()?, array);
    }
    Ok(())
}

#[test]
fn prelude_round_trip_moves_buffer() -> candle_core::Result<()> {
    let array = create_array().mapv(half::bf16::from_f32);
    let address = array.as_ptr();
    assert_eq!(array.into_candle(&Cpu)?.into_array::<half::bf16, Ix2>()?.as_ptr(), address);
    Ok(())
}

#[test]
fn to_array_checks_dtype_and_rank() {
    assert_eq!(create_matrix().to_array::<f64, Ix2>(), Err(Error::DType { expected: DType::F64, actual: DType::F32 }));
    assert_eq!(create_matrix().to_array::<f32, Ix1>(), Err(Error::Rank { expected: 1, actual: 2 }));
}

#[test]
fn custom_op_arguments_become_view() -> candle_core::Result<()> {
    let tensor = create_matrix().narrow(1, 1, 2)?.t()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!() };
    assert_eq!(ArrayView2::<f32>::try_from(DlView::try_from((storage, layout))?)?, array![[1., 4.], [2., 5.]]);
    assert_error(DlView::try_from((storage, &candle_core::Layout::contiguous(7))), "out of bounds for a buffer of 6");
    Ok(())
}

#[test]
fn only_no_copy_gives_start_offset() -> candle_core::Result<()> {
    use candle_core::quantized::{GgmlDType, QTensor};
    let rows = || DlTensor::from(Array2::from_shape_fn((4, 32), |(row, _)| row as f32).slice_move(s![2.., ..]));
    for tensor in [Tensor::try_from(rows())?, rows().into_candle(&Cpu)?] {
        let restored = QTensor::quantize(&tensor, GgmlDType::F32)?.dequantize(&Cpu)?;
        assert_eq!(restored.to_vec2::<f32>()?, [[2.; 32], [3.; 32]]);
    }
    let source = rows();
    let address = source.data_ptr();
    assert_eq!(get_address(&source.into_candle_no_copy()?), address);
    Ok(())
}

#[test]
fn short_buffer_is_rejected() {
    let short = Tensor::from_storage(Storage::Cpu(CpuStorage::F32(vec![0.; 3])), (2, 2), BackpropOp::none(), false);
    assert_error(ManagedTensor::try_from(&short), "out of bounds for a buffer of 3");
    assert_error(DlTensor::try_from(short), "out of bounds for a buffer of 3");
}

#[test]
fn export_drops_autograd_graph() {
    struct Marker(#[expect(dead_code)] Box<dyn Send + Sync>);
    impl candle_core::CustomOp1 for Marker {
        fn name(&self) -> &'static str {
            "marker"
        }

        fn cpu_fwd(
            &self,
            _: &CpuStorage,
            _: &candle_core::Layout,
        ) -> candle_core::Result<(CpuStorage, candle_core::Shape)> {
            Ok((CpuStorage::F32(vec![1.]), 1.into()))
        }
    }
    let dropped = Counter::default();
    let result = Var::new(&[1f32], &Cpu).unwrap().apply_op1(Marker(Box::new(dropped.guard()))).unwrap();
    assert_eq!(dropped.get(), 0);
    let handle = DlTensor::try_from(result).unwrap();
    assert!(dropped.get() == 1 && handle.is_writable());
}
