//! Candle on CUDA. Candle's own kernels do not run on the simulator, so these use only its copies.

use candle_core::{CudaStorage, Device as Theirs, InplaceOp1, Tensor};
use dlbridge::candle::{Loan, sweep};
use dlbridge::cuda::flush;
use dlbridge::prelude::*;
use dlbridge::{Device, Error};
use fastrand::Rng;
use ndarray::prelude::*;

use crate::common::loans::DTYPES;
use crate::common::{self, Case, Memory, Producer, assert_error, bytes_of, size};
use crate::device::{VALUES, on_a_thread_that_ends};
use crate::rig::{Rig, in_candle, stream_of};
use crate::simulator::driver_calls;

/// One on the per-thread stream, and one on a non-blocking stream of its own.
fn devices() -> [Theirs; 2] {
    [Theirs::new_cuda(0).unwrap(), Theirs::new_cuda_with_stream(0).unwrap()]
}

fn pending_tensor(rig: &Rig, device: &Theirs) -> Tensor {
    in_candle(rig.pending_slice(&stream_of(device)), device)
}

fn address(tensor: &Tensor) -> u64 {
    DlTensor::try_from(tensor).unwrap().data_ptr() as u64
}

#[test]
fn random_layouts_of_every_dtype_are_copied_in_lent_and_shared_out() {
    let rig = Rig::new();
    let (mut rng, [device, _]) = (Rng::with_seed(10), devices());
    for dtype in DTYPES.into_iter().cycle().take(200) {
        let case = Case::random(&mut rng, 500);
        let memory = Memory::random(&mut rng, case.len * size(dtype));
        let expected = case.gather_bytes(memory.bytes(), size(dtype));
        let source = rig.foreign_bytes(memory.bytes(), dtype).laid_out(&case).import();

        let (copy, calls) = driver_calls(|| rig.elsewhere(|| source.clone().into_candle(&device)).unwrap());
        let copies = i64::from(!source.is_empty());
        assert!(calls.is_none_or(|calls| calls[..3] == [1, copies, 0]), "{calls:?}");
        assert!(copy.device().same_device(&device) && copy.dims() == case.shape);
        let read_by_candle = DlTensor::try_from(copy.to_device(&Theirs::Cpu).unwrap()).unwrap();
        assert_eq!((read_by_candle.dtype(), bytes_of(&read_by_candle)), (dtype, &expected[..]), "{case:?}");

        if !case.has_negative_stride() && !source.is_empty() {
            let loan = rig.elsewhere(|| unsafe { Loan::new(source.clone()) }).unwrap();
            let back = rig.elsewhere(|| DlTensor::try_from(&*loan)).unwrap();
            assert_eq!((back.data_ptr(), back.strides()), (source.data_ptr(), source.strides()));
            assert_eq!(bytes_of(&back.to_host().unwrap()), expected);
        }
    }
}

#[test]
fn a_consumer_waits_for_candle_whichever_thread_computed_and_converted() {
    let rig = Rig::new();
    let theirs = rig.stream();
    for device in &devices() {
        let tensor = rig.on_another_thread(|| pending_tensor(&rig, device));
        let ((export, address), calls) =
            driver_calls(|| rig.export(rig.elsewhere(|| tensor.try_into()).unwrap(), &theirs));
        assert!(calls.is_none_or(|calls| calls[..4] == [0, 0, 0, 1]), "{calls:?}");
        assert!(rig.is_busy(&theirs) && export.header().flags == 0);
        assert_eq!(rig.read(address, &theirs), VALUES);
        rig.on_another_thread(|| drop(export));
    }
}

#[test]
fn the_threads_that_compute_convert_and_drop_may_end_at_once() {
    let rig = Rig::new();
    let theirs = rig.stream();
    for device in devices() {
        let tensor = on_a_thread_that_ends(|| DlTensor::try_from(pending_tensor(&rig, &device)).unwrap());
        let (export, address) = on_a_thread_that_ends(|| rig.export(tensor, &theirs));
        assert_eq!(rig.read(address, &theirs), VALUES);
        on_a_thread_that_ends(|| drop(export));

        let (source, _) = rig.pending_import(&theirs);
        let tensor = on_a_thread_that_ends(|| source.into_candle(&device)).unwrap();
        assert_eq!(tensor.to_vec1::<f32>().unwrap(), VALUES);
    }
}

#[test]
fn a_copy_waits_for_the_producer_whose_next_work_waits_for_the_copy() {
    let rig = Rig::new();
    let theirs = rig.stream();
    for device in devices() {
        let (source, deleted) = rig.pending_import(&theirs);
        let address = source.data_ptr() as u64;
        let tensor = rig.on_another_thread(|| source.into_candle(&device)).unwrap();
        assert!(rig.is_busy(&theirs) && deleted.get() == 0);
        assert_eq!(tensor.to_vec1::<f32>().unwrap(), VALUES);
        assert_ne!(self::address(&tensor), address);

        let source = rig.import(&rig.foreign(VALUES), &theirs);
        rig.stall(&stream_of(&device));
        let tensor = source.clone().into_candle(&device).unwrap();
        rig.overwrite(source.data_ptr() as u64, &theirs);
        assert_eq!(tensor.to_vec1::<f32>().unwrap(), VALUES);
    }
}

#[test]
fn a_sole_slice_moves_in_after_everyone_has_finished_with_it() {
    let rig = Rig::new();
    let (ours, theirs, out) = (rig.stream(), rig.stream(), rig.upload(&[0f32; 4]));
    for device in devices() {
        let source = DlTensor::try_from(rig.pending_slice(&ours)).unwrap().with_strides(&[1, 3], &[3, 1], 1).unwrap();
        let at = source.data_ptr() as u64;
        let (tensor, calls) = driver_calls(|| rig.elsewhere(|| source.into_candle_no_copy()).unwrap());
        assert!(calls.is_none_or(|calls| calls[..3] == [0; 3]), "{calls:?}");
        assert_eq!((tensor.to_vec2::<f32>().unwrap(), address(&tensor)), (vec![vec![2., 3., 4.]], at));

        // Its other holder wrote to it after the handle was made, and then let go.
        let slice = std::sync::Arc::new(ours.alloc_zeros::<f32>(4).unwrap());
        let source = DlTensor::try_from(slice.clone()).unwrap();
        rig.copy_slowly(source.data_ptr() as u64, rig.upload(&VALUES), &ours);
        drop(slice);
        assert_eq!(source.into_candle(&device).unwrap().to_vec1::<f32>().unwrap(), VALUES);

        // A reader had it while it was shared, and that reader's work is still pending.
        let slice = std::sync::Arc::new(ours.clone_htod(&VALUES).unwrap());
        let source = DlTensor::try_from(slice.clone()).unwrap();
        let (export, at) = rig.export(source.clone(), &theirs);
        rig.copy_slowly(out, at, &theirs);
        drop((export, slice));
        let _tensor = source.into_candle(&device).unwrap();
        rig.overwrite(at, &stream_of(&device));
        assert_eq!(rig.read(out, &theirs), VALUES);
    }
}

#[test]
fn the_original_comes_back_after_what_a_consumer_wrote() {
    let rig = Rig::new();
    let (theirs, values) = (rig.stream(), rig.upload(&VALUES));
    for (device, by_value) in devices().iter().flat_map(|device| [(device, true), (device, false)]) {
        let tensor = Tensor::new(&[0f32; 4], device).unwrap();
        let id = tensor.id();
        let (export, address) = rig.export(tensor.try_into().unwrap(), &theirs);
        rig.copy_slowly(address, values, &theirs);
        let handle = unsafe { DlTensor::from_raw(std::mem::ManuallyDrop::new(export).0) }.unwrap();
        let _kept = (!by_value).then(|| handle.clone());
        let back = rig.elsewhere(|| Tensor::try_from(handle)).unwrap();
        assert_eq!((back.id(), rig.on_another_thread(|| back.to_vec1::<f32>()).unwrap()), (id, VALUES.into()));
        assert!(!by_value || DlTensor::try_from(back).unwrap().is_writable());
    }
}

#[test]
fn a_tensor_made_on_a_side_stream_is_ordered_and_freed_by_that_stream() {
    let (rig, device) = (Rig::new(), crate::rig::untracked_device());
    let (side, theirs, out) =
        (stream_of(&device).context().new_stream().unwrap(), rig.stream(), rig.upload(&[0f32; 4]));
    let (export, address) = rig.export(in_candle(rig.pending_slice(&side), &device).try_into().unwrap(), &theirs);
    assert_eq!(rig.read(address, &theirs), VALUES);
    rig.copy_slowly(out, address, &theirs);
    drop(export);
    let _reuse = side.alloc_zeros::<f32>(4).unwrap();
    side.synchronize().unwrap();
    assert_eq!(rig.read(out, &theirs), VALUES);
}

#[test]
fn home_waits_for_candles_work_when_a_loan_ends_before_its_views() {
    let (rig, device) = (Rig::new(), crate::rig::untracked_device());
    let (theirs, out, producer) = (rig.stream(), rig.upload(&[0f32; 4]), rig.foreign(VALUES));
    let loan = unsafe { Loan::new_on(rig.import(&producer, &theirs), &device) }.unwrap();
    let _view = loan.clone();
    rig.copy_slowly(out, producer.data as u64, &stream_of(&device));
    drop(loan);
    rig.overwrite(producer.data as u64, &theirs);
    assert_eq!(rig.read(out, &stream_of(&device)), VALUES);
}

#[test]
fn devices_are_never_changed_silently() {
    let rig = Rig::new();
    let ([device, other], source) = (devices(), rig.foreign(VALUES));
    let defaults = [(); 2].map(|()| rig.elsewhere(|| Tensor::try_from(source.import())).unwrap());
    assert!(defaults[0].device().same_device(defaults[1].device()));
    let from_candle = DlTensor::try_from(Tensor::new(&VALUES, &device).unwrap()).unwrap();
    assert!(from_candle.into_candle(&other).unwrap().device().same_device(&other));

    assert_error(source.import().into_candle(&Theirs::Cpu), "`to_host`");
    assert_error(DlTensor::from(vec![1f32]).into_candle(&device), "`to_cuda`");
    let expected = Error::Device { actual: Device::CUDA.with_id(1), expected: Device::CUDA };
    assert_eq!(
        Producer { device: Device::CUDA.with_id(1), ..source.clone() }.import().into_candle(&device).err(),
        Some(expected)
    );
    assert_error(
        Tensor::try_from(Producer { device: Device::CUDA.with_id(99), ..source }.import()),
        "there is no cuda:99",
    );
}

/// cudarc frees without making a context current, and reports a failure in some later call.
#[test]
fn a_new_thread_can_drop_what_it_converted() {
    let rig = Rig::new();
    let device = Theirs::new_cuda(rig.other.as_ref().map_or(0, |other| other.ordinal())).unwrap();
    for shared in [false, true] {
        let slice = DlTensor::try_from(stream_of(&device).clone_htod(&VALUES).unwrap()).unwrap();
        for source in [slice, Tensor::new(&VALUES, &device).unwrap().try_into().unwrap()] {
            let kept = shared.then(|| source.clone());
            rig.on_another_thread(|| {
                let tensor = source.into_candle(&device).unwrap();
                drop(kept);
                flush().unwrap();
                drop(tensor);
            });
            device.synchronize().unwrap();
        }
    }
}

#[test]
fn a_loan_waits_for_the_producer_and_is_released_after_candles_work() {
    let rig = Rig::new();
    let (theirs, out) = (rig.stream(), rig.upload(&[0f32; 4]));
    for device in devices() {
        let (source, _) = rig.pending_import(&theirs);
        let loan = rig.elsewhere(|| unsafe { Loan::new_on(source, &device) }).unwrap();
        assert_eq!(rig.on_another_thread(|| loan.to_vec1::<f32>()).unwrap(), VALUES);
        rig.elsewhere(|| drop(loan));

        let (producer, stream) = (rig.foreign(VALUES), stream_of(&device));
        let loan = unsafe { Loan::new_on(rig.import(&producer, &theirs), &device) }.unwrap();
        rig.copy_slowly(out, producer.data as u64, &stream);
        drop(loan);
        rig.pause();
        assert_eq!(producer.deleted.get(), 0);
        rig.overwrite(producer.data as u64, &theirs);
        assert_eq!(rig.read(out, &stream), VALUES);
        flush().unwrap();
        assert_eq!(producer.deleted.get(), 1);

        let escaped = unsafe { Loan::new_on(producer.import(), &device) }.unwrap().unsqueeze(0).unwrap();
        assert_eq!((sweep(), flush(), producer.deleted.get()), (0, Ok(()), 1));
        drop(DlTensor::try_from(escaped).unwrap());
        assert_eq!((flush(), producer.deleted.get()), (Ok(()), 2));
    }
}

#[test]
fn random_sequences_of_loans_across_threads_release_each_source_once() {
    struct Fill(f32);
    impl InplaceOp1 for Fill {
        fn name(&self) -> &'static str {
            "fill"
        }

        fn cpu_fwd(&self, _: &mut candle_core::CpuStorage, _: &candle_core::Layout) -> candle_core::Result<()> {
            unreachable!()
        }

        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &candle_core::Layout) -> candle_core::Result<()> {
            let device = storage.device.clone();
            device.memcpy_htod(&[self.0; 4], storage.as_cuda_slice_mut::<f32>()?)
        }
    }
    let rig = Rig::new();
    let [device, _] = devices();
    let make = |value| Producer { ndim: 2, shape: Some(vec![2, 2]), ..rig.foreign([value; 4]) };
    let write = |tensor: &Tensor, value| tensor.inplace_op1(&Fill(value)).and(device.synchronize()).unwrap();
    for seed in 0..4 {
        common::loans::exercise(seed, &device, make, write, || flush().unwrap());
    }
}

#[test]
fn array_of_any_layout_round_trips_through_device() {
    let _rig = Rig::new();
    let array = Array3::from_shape_fn((3, 4, 5), |(i, j, k)| (100 * i + 10 * j + k) as f32);
    for device in &devices() {
        for view in [array.view(), array.t(), array.slice(s![..;-1, 1.., ..;2]), array.slice(s![.., ..0, ..])] {
            let tensor = view.to_candle(device).unwrap();
            assert!(tensor.device().same_device(device));
            assert_eq!(tensor.to_array::<f32, Ix3>().unwrap(), view);
            assert_eq!(tensor.t().unwrap().to_array::<f32, Ix3>().unwrap(), view.permuted_axes([0, 2, 1]));
        }
    }
}

#[test]
fn downloaded_array_starts_at_its_buffer() {
    let rig = Rig::new();
    let array = pending_tensor(&rig, &devices()[1]).into_array::<f32, Ix1>().unwrap();
    assert_eq!(array.into_raw_vec_and_offset(), (VALUES.to_vec(), Some(0)));
}

#[test]
fn managed_tensor_returns_same_storage() {
    let rig = Rig::new();
    let tensor = pending_tensor(&rig, &devices()[1]);
    let managed = ManagedTensor::try_from(&tensor).unwrap();
    assert_eq!(DlView::try_from(&managed).unwrap().device(), Device::CUDA);
    let returned = Tensor::try_from(managed).unwrap();
    assert_eq!((address(&returned), returned.to_vec1::<f32>().unwrap()), (address(&tensor), VALUES.to_vec()));
}

#[test]
fn host_view_of_managed_device_tensor_returns_error() {
    let rig = Rig::new();
    let managed = ManagedTensor::try_from(pending_tensor(&rig, &devices()[1])).unwrap();
    let expected = Error::Device { expected: Device::CPU, actual: Device::CUDA };
    assert_eq!(ArrayView1::<f32>::try_from(&managed).err(), Some(expected));
}
