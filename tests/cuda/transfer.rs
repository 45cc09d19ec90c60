//! Copies between the host and a device, and memory that both can reach.

use std::sync::Arc;

use cudarc::driver::{result, sys};
use dlbridge::{DType, Device, DlTensor, Error};
use fastrand::Rng;

use crate::common::{Case, Memory, Producer, bytes_of, size};
use crate::device::VALUES;
use crate::rig::Rig;
use crate::simulator::with_late_downloads;

#[test]
fn random_layouts_go_to_the_device_and_back() {
    let rig = Rig::new();
    let (mut rng, stream) = (Rng::with_seed(9), rig.stream());
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::I64, DType::COMPLEX128, DType::new(1, 8, 3)]
        .into_iter()
        .cycle()
        .take(180)
    {
        let (case, shift) = (Case::random(&mut rng, 700), rng.usize(..2));
        let memory = Memory::random(&mut rng, case.len * size(dtype) + shift);
        let expected = case.gather_bytes(&memory.bytes()[shift..], size(dtype));
        let shifted = |producer: Producer| {
            Producer { data: producer.data.wrapping_add(shift), ..producer }.laid_out(&case).import()
        };

        let on_device = shifted(rig.foreign_bytes(memory.bytes(), dtype));
        assert_eq!(bytes_of(&rig.elsewhere(|| on_device.to_host()).unwrap()), expected, "{dtype} {case:?}");
        let contiguous = rig.elsewhere(|| on_device.into_contiguous()).unwrap();
        assert!(contiguous.is_contiguous() && contiguous.device() == Device::CUDA);
        assert_eq!(bytes_of(&contiguous.to_host().unwrap()), expected);
        let uploaded = rig.elsewhere(|| shifted(Producer::over(&memory, dtype, &[])).to_cuda(&stream)).unwrap();
        assert_eq!((uploaded.device(), uploaded.shape()), (Device::CUDA, &case.shape[..]));
        assert_eq!(bytes_of(&uploaded.to_host().unwrap()), expected);
    }
}

#[test]
fn transposed_tensors_of_every_width_are_copied_in_tiles() {
    let rig = Rig::new();
    let mut rng = Rng::with_seed(11);
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::I64, DType::COMPLEX128] {
        for (shape, order) in [(&[70, 130][..], &[1, 0][..]), (&[3, 65, 2, 33], &[0, 3, 2, 1]), (&[128, 64], &[1, 0])] {
            let case = Case::row_major(shape).permuted(order);
            let memory = Memory::random(&mut rng, case.len * dtype.size());
            let copy = rig.foreign_bytes(memory.bytes(), dtype).laid_out(&case).import().to_host().unwrap();
            assert!(bytes_of(&copy) == case.gather_bytes(memory.bytes(), dtype.size()), "{dtype} {case:?}");
        }
    }
}

#[test]
fn a_transfer_waits_for_pending_work() {
    let rig = Rig::new();
    let (theirs, ours) = (rig.stream(), rig.stream());
    let (tensor, _) = rig.pending_import(&theirs);
    let host = with_late_downloads(|| rig.elsewhere(|| tensor.to_host())).unwrap();
    assert_eq!(host.as_slice::<f32>().unwrap(), VALUES);

    let (tensor, _) = rig.pending_import(&theirs);
    let copy = rig.elsewhere(|| tensor.to_cuda(&ours)).unwrap();
    assert!(rig.is_busy(&theirs));
    assert_eq!(rig.read(copy.data_ptr() as u64, &ours), VALUES);
    if let Some(other) = &rig.other {
        let moved = copy.to_cuda(&other.default_stream()).unwrap();
        assert_eq!((moved.device().id(), moved.to_host().unwrap().to_vec::<f32>().unwrap()), (1, VALUES.into()));
    }
}

#[test]
fn odd_bools_are_normalised_and_a_huge_copy_is_an_error() {
    let rig = Rig::new();
    assert_eq!(
        rig.foreign_bytes(&[2, 0], DType::BOOL).import().to_host().unwrap().as_slice::<bool>().unwrap(),
        [true, false]
    );
    let huge = Producer { shape: Some(vec![1 << 62]), ..rig.foreign(VALUES) }.strided(&[0], 0).import();
    assert!(matches!(huge.to_cuda(&rig.stream()), Err(Error::Allocation { .. })));
    assert!(candle_core::Tensor::try_from(huge).is_err());
}

#[test]
fn pinned_and_managed_memory_give_a_host_view_after_pending_work() {
    let rig = Rig::new();
    let (theirs, ours, third, values) = (rig.stream(), rig.stream(), rig.stream(), rig.upload(&VALUES));
    let pinned = unsafe { result::malloc_host(16, 0) }.unwrap();
    let managed = unsafe { result::malloc_managed(16, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) }.unwrap();
    let import = |device, address| {
        rig.import(&Producer { device, ..Producer::at(Arc::new(()), address as *mut u8, DType::F32, &[4]) }, &theirs)
    };
    for (device, address) in [(Device::CUDA_HOST, pinned as u64), (Device::CUDA_MANAGED, managed)] {
        let write_slowly = || {
            unsafe { (address as *mut [f32; 4]).write([0.; 4]) };
            rig.copy_slowly(address, values, &theirs);
            import(device, address)
        };
        let tensor = write_slowly();
        assert_eq!(rig.elsewhere(|| tensor.as_slice::<f32>()).unwrap(), VALUES);
        let (export, _) = rig.export(tensor.clone(), &ours);
        rig.copy_slowly(address, rig.upload(&[5f32; 4]), &ours);
        assert_eq!(tensor.to_vec::<f32>().unwrap(), [5.; 4], "a consumer's work counts too");
        let (stranger, _) = rig.export_to_stranger(tensor.clone(), &third);
        rig.copy_slowly(address, rig.upload(&[6f32; 4]), &third);
        assert_eq!(tensor.to_vec::<f32>().unwrap(), [6.; 4], "whatever its stream");
        drop((tensor, export, stranger));

        let uploaded: DlTensor = write_slowly().to_cuda(&ours).unwrap();
        unsafe { (address as *mut [f32; 4]).write([9.; 4]) };
        assert_eq!(uploaded.to_host().unwrap().as_slice::<f32>().unwrap(), VALUES);
    }
    assert_eq!(
        ours.clone_dtoh(&import(Device::CUDA_MANAGED, managed).cuda_view::<f32>(&ours).unwrap()).unwrap(),
        [9.; 4]
    );
    dlbridge::cuda::flush().unwrap();
    unsafe { result::free_host(pinned).and(result::free_sync(managed)) }.unwrap();
}
