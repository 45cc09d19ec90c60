//! Managed tensors in and out: validation, deleters, and what passes through.

mod common;

use common::{Consumer, Counter, Producer, assert_error};
use dlbridge::ffi::*;
use dlbridge::{DType, Device, DlTensor, DlView, Error, MemoryKind};

fn create_producer() -> Producer {
    Producer::of(&[0f32, 1., 2., 3., 4., 5.], &[2, 3])
}

fn create_with_shape(shape: &[i64]) -> Producer {
    Producer { ndim: shape.len() as i32, shape: Some(shape.to_vec()), ..create_producer() }
}

#[test]
fn malformed_header_is_rejected_and_deleted() {
    let cases = [
        (Producer { ndim: -1, ..create_producer() }, "rank is -1"),
        (create_with_shape(&[1; 65]), "rank is 65"),
        (Producer { ndim: i32::MAX, ..create_producer() }, "rank"),
        (Producer { shape: None, ..create_producer() }, "shape pointer is null"),
        (Producer { data: std::ptr::null_mut(), ..create_producer() }, "data pointer is null"),
        (Producer { data: std::ptr::null_mut(), byte_offset: 64, ..create_producer() }, "data pointer is null"),
        (create_with_shape(&[2, -3]), "axis 1 has the extent -3"),
        (create_with_shape(&[0, -3]), "axis 1 has the extent -3"),
        (create_with_shape(&[1 << 32, 1 << 32, 16]), "element count of shape"),
        (create_with_shape(&[0, 1 << 32, 1 << 32]), "element count of shape"),
        (create_with_shape(&[1 << 62]), "byte span of shape"),
        (create_producer().strided(&[(1 << 62) - 1, 1], 0), "byte span of shape"),
        (create_producer().strided(&[i64::MIN, 1], 0), "byte span of shape"),
        (create_producer().strided(&[-(1 << 60), 1], 0), "address range from"),
        (
            Producer { data: std::ptr::without_provenance_mut(usize::MAX - 7), ..create_producer() },
            "address range from",
        ),
        (Producer { byte_offset: u64::MAX, ..create_producer() }, "overflows the address"),
        (Producer { dtype: DType::new(2, 0, 1), ..create_producer() }, "no bits"),
        (Producer { dtype: DType::new(2, 32, 0), ..create_producer() }, "no lanes"),
    ];
    for (producer, message) in cases {
        assert_error(producer.try_import(), message);
        assert_eq!(producer.deleted.get(), 1, "{message}");
        assert_error(producer.import_legacy(), message);
        assert_eq!(producer.deleted.get(), 2, "{message}");
    }
}

#[test]
fn null_pointer_is_rejected() {
    assert_error(unsafe { DlTensor::from_raw(std::ptr::null_mut()) }, "null");
    assert_error(unsafe { DlTensor::from_raw_legacy(std::ptr::null_mut()) }, "null");
}

#[test]
fn only_major_version_is_checked() {
    for (version, accepted) in [((0, 8), false), ((2, 0), false), ((1, 0), true), ((1, 99), true)] {
        let producer = Producer { version, ..create_producer() };
        assert_eq!(producer.try_import().is_ok(), accepted);
        assert_eq!(producer.deleted.get(), 1);
    }
    assert_error(Producer { version: (2, 1), ..create_producer() }.try_import(), "version is 2.1");
}

#[test]
fn unusual_valid_headers_are_accepted() {
    assert_eq!(create_producer().import().strides(), [3, 1]);
    assert_eq!(create_with_shape(&[1; 64]).import().ndim(), 64);
    assert_eq!(
        Producer { ndim: 0, shape: None, byte_offset: 8, ..create_producer() }.import().as_slice::<f32>().unwrap(),
        [2.]
    );
    for strides in [[1, 1], [-3, 1], [i64::MIN, 1]] {
        assert_eq!(
            create_with_shape(&[1, 4]).strided(&strides, 0).import().as_slice::<f32>().unwrap(),
            [0., 1., 2., 3.]
        );
    }
}

#[test]
fn empty_tensor_may_have_any_address() {
    for data in [std::ptr::null_mut(), create_producer().data.wrapping_add(1)] {
        let mut empty = Producer { data, ..create_with_shape(&[0, 3]) }.strided(&[i64::MAX, i64::MIN], 0).import();
        assert!(empty.as_slice_mut::<f32>().unwrap().is_empty());
        assert_eq!(empty.copy().unwrap().shape(), [0, 3]);
    }
}

#[test]
fn null_deleter_is_accepted() {
    let producer = create_producer();
    let raw = producer.raw();
    let deleter = unsafe { (*raw).deleter.take() }.unwrap();
    assert_eq!(unsafe { DlTensor::from_raw(raw) }.unwrap().len(), 6);
    assert_eq!(producer.deleted.get(), 0);
    unsafe { deleter(raw) };
}

#[test]
fn handle_owns_metadata() {
    let raw = create_producer().raw();
    let tensor = unsafe { DlTensor::from_raw(raw) }.unwrap();
    unsafe { (*raw).dl_tensor.shape.write(1000) };
    assert_eq!(tensor.shape(), [2, 3]);
}

#[test]
fn deleter_runs_once_on_any_thread() {
    let producer = create_producer();
    let tensor = producer.import();
    let (export, legacy) = (Consumer::of(tensor.clone()), tensor.clone().into_raw_legacy());
    assert_ne!(export.header().dl_tensor.shape, unsafe { (*legacy).dl_tensor.shape });
    std::thread::spawn(move || drop(tensor)).join().unwrap();
    unsafe { (*legacy).deleter.unwrap()(legacy) };
    assert_eq!(producer.deleted.get(), 0);
    std::thread::spawn(move || drop(export)).join().unwrap();
    assert_eq!(producer.deleted.get(), 1);
}

#[test]
fn owner_is_dropped_with_last_export() {
    let dropped = Counter::default();
    let owner = Box::new(([7u8; 24], dropped.guard()));
    let image = DlTensor::from_owner(owner, |owner| owner.0[..].into()).with_shape(&[2, 4, 3]).unwrap();
    let export = Consumer::of(image);
    assert_eq!(export.header().flags, DLPACK_FLAG_BITMASK_READ_ONLY);
    assert_eq!(dropped.get(), 0);
    drop(export);
    assert_eq!(dropped.get(), 1);
}

#[test]
fn memory_map_is_writable_owner() {
    let mut map = memmap2::MmapMut::map_anon(4096).unwrap();
    map[5] = 9;
    let address = map.as_ptr();
    let mut mapped = DlTensor::from_owner_mut(map, |map| (&mut map[..]).into());
    assert_eq!((mapped.data_ptr(), mapped.as_slice_mut::<u8>().unwrap()[5]), (address.cast(), 9));
}

#[test]
fn owner_may_hold_data_inline() {
    // The data is inside the owner itself, which must be in place before it is borrowed.
    assert_eq!(DlTensor::from_owner([1i16, 2], |values| values[..].into()).as_slice::<i16>().unwrap(), [1, 2]);
}

#[test]
fn owner_panic_does_not_unwind_through_deleter() {
    struct Panics<G>(G);
    impl<G> Drop for Panics<G> {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let dropped = Counter::default();
    drop(Consumer::of(DlTensor::from_owner(Panics(dropped.guard()), |_| [1u8][..].into())));
    assert_eq!(dropped.get(), 1);
}

#[test]
fn export_folds_byte_offset_into_address() {
    let producer = create_producer().strided(&[1, 1], 2);
    let export = Consumer::of(producer.import());
    let header = export.header();
    assert_eq!((header.version, header.flags), (DLPackVersion { major: 1, minor: 4 }, 0));
    assert_eq!((header.dl_tensor.data, header.dl_tensor.byte_offset), (producer.data.wrapping_add(8).cast(), 0));
}

#[test]
fn scalar_export_has_no_null_pointers() {
    let scalar = Consumer::of(create_with_shape(&[]).import());
    assert!(!scalar.header().dl_tensor.strides.is_null() && !scalar.header().dl_tensor.shape.is_null());
}

#[test]
fn export_sets_only_its_own_flags() {
    assert_eq!(Consumer::of(create_producer().import_legacy().unwrap()).header().flags, DLPACK_FLAG_BITMASK_READ_ONLY);
    assert_eq!(
        Consumer::of(Producer { flags: DLPACK_FLAG_BITMASK_IS_COPIED, ..create_producer() }.import()).header().flags,
        0
    );
}

#[test]
fn changed_export_is_imported_as_changed() {
    let create = || DlTensor::from(vec![1u8, 2, 3, 4]);
    assert!(unsafe { DlTensor::from_raw_legacy(create().into_raw_legacy()) }.unwrap().is_writable());
    let import_changed = |change: fn(&mut DLManagedTensorVersioned)| {
        let raw = create().into_raw();
        change(unsafe { &mut *raw });
        unsafe { DlTensor::from_raw(raw) }.unwrap()
    };
    assert!(!import_changed(|raw| raw.flags |= DLPACK_FLAG_BITMASK_READ_ONLY).is_writable());
    assert_eq!(import_changed(|raw| unsafe { *raw.dl_tensor.shape = 2 }).as_slice::<u8>().unwrap(), [1, 2]);
    assert_eq!(import_changed(|raw| raw.dl_tensor.dtype = DType::I8.into()).dtype(), DType::I8);
}

#[test]
fn unknown_dtypes_and_devices_pass_through() {
    let (dtype, device) = (DType::new(200, 24, 3), Device::new(77, 5));
    for (device, name) in [(device, "device(type 77):5"), (Device::OPENCL, "opencl:0"), (Device::METAL, "metal:0")] {
        let producer = Producer { dtype, device, byte_offset: 9, ..create_producer() };
        let tensor = producer.import();
        assert_eq!(tensor.device().to_string(), name);
        assert_error(tensor.copy(), "to_host");
        let export = Consumer::of(tensor);
        let out = export.header().dl_tensor;
        assert_eq!((out.dtype, out.device), (dtype.into(), device.into()));
        assert_eq!((out.data, out.byte_offset), (producer.data.cast(), 9), "an opaque handle must not be offset");
    }
    assert_error(
        Producer { device: Device::ROCM, ..create_producer() }.import().as_slice::<f32>(),
        "found one on rocm:0",
    );
}

#[test]
fn packed_elements_copy_only_if_contiguous() {
    let fp4 = Producer { dtype: DType::F4_E2M1FN, ..Producer::of(&[0x21u8, 0x43, 0x65, 7, 8, 9], &[2, 3]) };
    let copy = fp4.import().copy().unwrap();
    assert_eq!(unsafe { *copy.data_ptr().cast::<[u8; 3]>() }, [0x21, 0x43, 0x65]);
    assert_error(fp4.strided(&[1, 2], 0).import().copy(), "packed");
}

#[test]
fn padded_elements_keep_their_flag() {
    let padded = DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
    let fp4 = Producer { dtype: DType::F4_E2M1FN, ..Producer::of(&[0x21u8, 0x43, 0x65, 7, 8, 9], &[2, 3]) };
    let copy = Producer { flags: padded, ..fp4 }.strided(&[1, 2], 0).import().copy().unwrap();
    assert_eq!(common::bytes_of(&copy), [0x21, 0x65, 8, 0x43, 7, 9]);
    assert_eq!(Consumer::of(copy.clone()).header().flags, padded);
    // The legacy ABI would read the first as packed, and the second as whole bytes.
    for tensor in [copy, Producer { dtype: DType::new(1, 1, 1), ..Producer::of(&[0u8], &[8]) }.import()] {
        assert_error(unsafe { DlTensor::from_raw_legacy(tensor.into_raw_legacy()) }, "no bits");
    }
}

#[test]
fn typed_access_checks_whole_dtype() {
    let halves = Producer::of(&[half::f16::ONE; 4], &[2]);
    let mismatch = Error::DType { actual: DType::F16, expected: DType::BF16 };
    assert_eq!(halves.import().as_slice::<half::bf16>(), Err(mismatch.clone()));
    assert_eq!(halves.import().to_vec::<half::bf16>(), Err(mismatch));
    assert_error(halves.import().as_slice::<f32>(), "expected a tensor of float32, found float16");
    assert_error(
        Producer { dtype: DType::new(2, 16, 2), ..halves.clone() }.import().as_slice::<half::f16>(),
        "float16_x2",
    );
    assert_eq!(halves.import().reinterpret(DType::U16).unwrap().as_slice::<u16>().unwrap(), [0x3c00; 2]);
    assert_error(halves.import().reinterpret(DType::F32), "float32");
}

#[test]
fn misaligned_data_is_copied_but_not_viewed() {
    let bytes: Vec<u8> = [0].into_iter().chain([1.5f32, -2.].into_iter().flat_map(f32::to_ne_bytes)).collect();
    let tensor = Producer { dtype: DType::F32, byte_offset: 1, ..Producer::of(&bytes, &[2]) }.import();
    assert_error(tensor.as_slice::<f32>(), "not aligned");
    assert_eq!(tensor.to_vec::<f32>().unwrap(), [1.5, -2.]);
    assert_eq!(tensor.cast::<f64>().unwrap().as_slice::<f64>().unwrap(), [1.5, -2.]);
}

#[test]
fn invalid_bools_are_copied_but_not_viewed() {
    let bytes = Producer::of(&[2u8, 255, 0], &[3]);
    let mut tensor = Producer { dtype: DType::BOOL, ..bytes.clone() }.import();
    assert_eq!(tensor.as_slice::<bool>(), Err(Error::InvalidBool(255)));
    assert_eq!(tensor.as_slice_mut::<bool>(), Err(Error::InvalidBool(255)));
    assert_eq!(tensor.to_vec::<bool>().unwrap(), [true, true, false]);
    assert_eq!(common::bytes_of(&tensor.copy().unwrap()), [1, 1, 0]);
    assert_eq!(tensor.cast::<u8>().unwrap().as_slice::<u8>().unwrap(), [1, 1, 0]);
    assert_eq!(Producer { dtype: DType::new(1, 1, 1), ..bytes }.import_legacy().unwrap().dtype(), DType::BOOL);
}

#[test]
fn dtype_names() {
    let names = [
        (DType::new(10, 8, 1), "float8_e4m3fn"),
        (DType::new(17, 4, 2), "float4_e2m1fn_x2"),
        (DType::new(0, 4, 1), "int4"),
    ];
    names.iter().for_each(|(dtype, name)| assert_eq!(dtype.to_string(), *name));
}

#[test]
fn device_memory_kinds() {
    let kinds = [Device::CPU, Device::CUDA_HOST, Device::CUDA_MANAGED, Device::CUDA]
        .map(|d| (d.memory_kind(), d.is_host_accessible()));
    assert_eq!(
        kinds,
        [
            (MemoryKind::Host, true),
            (MemoryKind::PinnedHost, true),
            (MemoryKind::Managed, true),
            (MemoryKind::Device, false)
        ]
    );
}

#[test]
fn device_names() {
    assert_eq!([Device::CPU, Device::CUDA].map(|device| device.to_string()), ["cpu", "cuda:0"]);
}

#[test]
fn plain_dltensor_is_validated_and_copied() {
    let export = Consumer::of(create_producer().strided(&[1, 2], 0).import());
    let view = unsafe { DlView::from_raw(&export.header().dl_tensor) }.unwrap();
    assert_eq!(view.copy().unwrap().as_slice::<f32>().unwrap(), [0., 2., 4., 1., 3., 5.]);
    assert_error(unsafe { DlView::from_raw(&DLTensor { ndim: -2, ..*view.as_dltensor() }) }, "rank");
}
