//! Stream order between cudarc and raw producers and consumers.

use std::sync::Arc;

use cudarc::driver::{CudaContext, DevicePtr, LaunchConfig, PushKernelArg, result};
use dlbridge::cuda::flush;
use dlbridge::{Device, DlTensor, Error};

use crate::common::{Consumer, Producer, assert_error};
use crate::device::VALUES;
use crate::rig::Rig;
use crate::simulator::driver_calls;

#[test]
fn a_consumer_waits_for_an_exported_slice_and_the_host_does_not() {
    let rig = Rig::new();
    let (ours, theirs) = (rig.stream(), rig.stream());
    let slice = rig.pending_slice(&ours);
    let address = slice.device_ptr(&ours).0;
    let ((export, exported), calls) = driver_calls(|| {
        let tensor = rig.elsewhere(|| DlTensor::try_from(slice)).unwrap().with_shape(&[2, 2]).unwrap();
        rig.export(tensor, &theirs)
    });
    assert!(calls.is_none_or(|calls| calls == [0, 0, 0, 1, 1]), "{calls:?}");
    assert!(rig.is_busy(&ours));
    assert_eq!((exported, export.header().flags, export.header().dl_tensor.device), (address, 0, Device::CUDA.into()));
    assert_eq!(rig.read(exported, &theirs), VALUES);
}

#[test]
fn a_consumer_that_names_no_stream_gets_the_legacy_one() {
    let rig = Rig::new();
    let tensor = DlTensor::try_from(rig.pending_slice(&rig.stream())).unwrap();
    let export = rig.elsewhere(|| Consumer::of(tensor));
    assert_eq!(rig.read(export.header().dl_tensor.data as u64, &rig.context.default_stream()), VALUES);

    let (producer, values) = (rig.foreign([0.; 4]), rig.upload(&VALUES));
    rig.copy_slowly(producer.data as u64, values, &rig.context.default_stream());
    let theirs = rig.stream();
    let (_export, address) = rig.export(producer.import(), &theirs);
    assert_eq!(rig.read(address, &theirs), VALUES);
}

#[test]
fn work_that_cudarc_tracked_on_another_stream_counts() {
    let rig = Rig::new();
    let context = CudaContext::new(0).unwrap();
    let (home, away, theirs) = (context.new_stream().unwrap(), context.new_stream().unwrap(), rig.stream());
    for shared in [false, true] {
        let (values, mut slice) = (home.clone_htod(&VALUES).unwrap(), home.alloc_zeros::<f32>(4).unwrap());
        rig.stall(&away);
        away.memcpy_dtod(&values, &mut slice).unwrap();
        let slice = Arc::new(slice);
        let kept = shared.then(|| slice.clone());
        let tensor = rig.elsewhere(|| DlTensor::try_from(slice)).unwrap();
        assert_eq!(tensor.is_writable(), kept.is_none());
        let (_export, address) = rig.export(tensor, &theirs);
        assert_eq!(rig.read(address, &theirs), VALUES);
    }
}

#[test]
fn an_export_is_freed_after_its_consumers_work_though_the_stream_is_gone() {
    let rig = Rig::new();
    let (ours, theirs, out) = (rig.stream(), rig.stream(), rig.upload(&[0f32; 4]));
    let (export, address) = rig.export_to_stranger(ours.clone_htod(&VALUES).unwrap().try_into().unwrap(), &theirs);
    rig.copy_slowly(out, address, &theirs);
    rig.destroy(theirs);
    rig.on_another_thread(|| drop(export));
    rig.pause();
    let _reuse = ours.alloc_zeros::<f32>(4).unwrap();
    ours.synchronize().unwrap();
    flush().unwrap();
    rig.context.synchronize().unwrap();
    assert_eq!(rig.read(out, &ours), VALUES);
}

#[test]
fn a_view_waits_for_the_producer_and_the_deleter_for_the_view() {
    let rig = Rig::new();
    let (theirs, ours) = (rig.stream(), rig.stream());
    let mut out = ours.alloc_zeros::<f32>(4).unwrap();
    let (tensor, deleted) = rig.pending_import(&theirs);
    let view = rig.elsewhere(|| tensor.cuda_view::<f32>(&ours)).unwrap();
    assert_eq!((view.device_ptr(&ours).0, view.shape()), (tensor.data_ptr() as u64, &[4][..]));
    ours.memcpy_dtod(&view, &mut out).unwrap();
    // Even a view that is never dropped must not let the memory go early.
    std::mem::forget(view);
    rig.on_another_thread(|| drop(tensor));
    rig.pause();
    assert!(rig.is_busy(&theirs) && deleted.get() == 0);
    assert_eq!(ours.clone_dtoh(&out).unwrap(), VALUES);
    flush().unwrap();
    assert_eq!(deleted.get(), 1);
}

#[test]
fn memory_is_released_with_no_further_call() {
    let rig = Rig::new();
    let theirs = rig.stream();
    let (tensor, deleted) = rig.pending_import(&theirs);
    drop(tensor.cuda_view::<f32>(&theirs).unwrap());
    drop(tensor);
    assert_eq!(deleted.get(), 0);
    theirs.synchronize().unwrap();
    assert!((0..400).any(|_| (rig.pause(), deleted.get() == 1).1));
}

#[test]
fn the_producers_next_work_waits_for_ours() {
    let rig = Rig::new();
    let (theirs, ours, producer) = (rig.stream(), rig.stream(), rig.foreign(VALUES));
    let mut tensor = rig.import(&producer, &theirs);

    let mut view = tensor.cuda_view_mut::<f32>(&ours).unwrap();
    rig.stall(&ours);
    let four = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (4, 1, 1), shared_mem_bytes: 0 };
    unsafe { ours.launch_builder(&rig.increment).arg(&mut view).launch(four) }.unwrap();
    rig.elsewhere(|| drop(view));
    assert_eq!(rig.read(producer.data as u64, &theirs), [2., 3., 4., 5.]);

    let mut out = ours.alloc_zeros::<f32>(4).unwrap();
    let view = tensor.cuda_view::<f32>(&ours).unwrap();
    rig.stall(&ours);
    ours.memcpy_dtod(&view, &mut out).unwrap();
    drop(view);
    rig.overwrite(producer.data as u64, &theirs);
    assert_eq!(ours.clone_dtoh(&out).unwrap(), [2., 3., 4., 5.]);
}

#[test]
fn a_view_used_on_another_stream_is_still_in_order_and_does_not_block_the_host() {
    let rig = Rig::new();
    let (theirs, ours, third) = (rig.stream(), rig.stream(), rig.stream());
    let mut out = third.alloc_zeros::<f32>(4).unwrap();
    let (tensor, _) = rig.pending_import(&theirs);
    third.memcpy_dtod(&tensor.cuda_view::<f32>(&ours).unwrap(), &mut out).unwrap();
    assert!(rig.is_busy(&third));
    assert_eq!(third.clone_dtoh(&out).unwrap(), VALUES);

    rig.stall(&third);
    third.memcpy_dtod(&tensor.cuda_view::<f32>(&ours).unwrap(), &mut out).unwrap();
    rig.overwrite(tensor.data_ptr() as u64, &theirs);
    assert_eq!(third.clone_dtoh(&out).unwrap(), VALUES);
}

#[test]
fn what_one_consumer_wrote_reaches_the_next() {
    let rig = Rig::new();
    let (home, first, second, values) = (rig.stream(), rig.stream(), rig.stream(), rig.upload(&VALUES));
    for is_stranger in [false, true] {
        let tensor = DlTensor::try_from(home.alloc_zeros::<f32>(4).unwrap()).unwrap();
        let (_writer, address) = if is_stranger {
            rig.export_to_stranger(tensor.clone(), &first)
        } else {
            rig.export(tensor.clone(), &first)
        };
        rig.copy_slowly(address, values, &first);
        let _reader = rig.export(tensor, &second);
        assert_eq!(rig.read(address, &second), VALUES);
    }
}

#[test]
fn a_mutable_view_waits_for_earlier_readers() {
    let rig = Rig::new();
    let (home, reader, writer, out) = (rig.stream(), rig.stream(), rig.stream(), rig.upload(&[0f32; 4]));
    let mut tensor = DlTensor::try_from(home.clone_htod(&VALUES).unwrap()).unwrap();
    let (export, address) = rig.export(tensor.clone().into_read_only(), &reader);
    rig.copy_slowly(out, address, &reader);
    drop(export);
    let _view = tensor.cuda_view_mut::<f32>(&writer).unwrap();
    rig.overwrite(address, &writer);
    assert_eq!(rig.read(out, &reader), VALUES);
}

#[test]
fn a_slice_waits_for_the_readers_that_cudarc_tracked_before_it_is_written() {
    let rig = Rig::new();
    let device = candle_core::Device::new_cuda_with_stream(0).unwrap();
    let home = crate::rig::stream_of(&device);
    let away = home.context().new_stream().unwrap();
    for through_candle in [false, true] {
        let (slice, mut out) = (home.clone_htod(&VALUES).unwrap(), away.alloc_zeros::<f32>(4).unwrap());
        rig.stall(&away);
        away.memcpy_dtod(&slice, &mut out).unwrap();
        let tensor: DlTensor =
            if through_candle { crate::rig::in_candle(slice, &device).try_into() } else { slice.try_into() }.unwrap();
        rig.overwrite(tensor.data_ptr() as u64, &tensor.cuda_stream().unwrap());
        assert_eq!(away.clone_dtoh(&out).unwrap(), VALUES);
    }
}

#[test]
fn a_kept_handle_sees_what_its_producer_wrote_since() {
    let rig = Rig::new();
    let (theirs, ours, producer, values) = (rig.stream(), rig.stream(), rig.foreign([0.; 4]), rig.upload(&VALUES));
    let tensor = rig.import(&producer, &theirs);
    let read = || ours.clone_dtoh(&tensor.cuda_view::<f32>(&ours).unwrap()).unwrap();
    assert_eq!(read(), [0.; 4]);
    rig.copy_slowly(producer.data as u64, values, &theirs);
    assert_eq!(read(), VALUES);
}

#[test]
fn a_view_on_the_per_thread_stream_works_on_any_thread() {
    let rig = Rig::new();
    let (ours, (tensor, _)) = (rig.context.per_thread_stream(), rig.pending_import(&rig.stream()));
    let view = tensor.cuda_view::<f32>(&ours).unwrap();
    assert_eq!(rig.on_another_thread(|| rig.read(view.device_ptr(&ours).0, &ours)), VALUES);
}

#[test]
fn a_shared_slice_is_freed_after_the_consumers_work_and_its_owners() {
    let rig = Rig::new();
    let (ours, theirs) = (rig.context.per_thread_stream(), rig.stream());
    for owner_goes_first in [true, false] {
        let outs = [(); 2].map(|()| rig.upload(&[0f32; 4]));
        let slice = Arc::new(ours.clone_htod(&VALUES).unwrap());
        let (export, address) = rig.export(slice.clone().try_into().unwrap(), &theirs);
        rig.copy_slowly(outs[0], address, &theirs);
        let slice = (!owner_goes_first).then_some(slice);
        rig.on_another_thread(|| rig.elsewhere(|| drop(export)));
        rig.pause();
        if slice.is_some() {
            rig.copy_slowly(outs[1], address, &ours);
            drop(slice);
            theirs.synchronize().unwrap();
            rig.pause();
        }
        rig.context.synchronize().unwrap();
        assert_eq!(outs.map(|out| rig.read(out, &ours)), [VALUES, if owner_goes_first { [0.; 4] } else { VALUES }]);
    }
}

#[test]
fn a_device_view_checks_what_a_host_view_does() {
    let rig = Rig::new();
    let (stream, producer) = (rig.stream(), rig.foreign(VALUES));
    let tensor = producer.import();
    assert_error(tensor.cuda_view::<i32>(&stream), "found float32");
    assert_error(
        tensor.as_slice::<f32>(),
        "found one on cuda:0; transfer it first, in its own framework or with `to_host`",
    );
    assert_error(DlTensor::from(vec![1f32]).cuda_view::<f32>(&stream), "`to_cuda`");
    let odd = Producer { byte_offset: 1, shape: Some(vec![2]), ..producer.clone() };
    assert_error(odd.import().cuda_view::<f32>(&stream), "not aligned");

    let mut reversed = producer.clone().strided(&[-1], 3).import();
    assert_error(reversed.cuda_view::<f32>(&stream), "not contiguous");
    let view = tensor.cuda_view::<f32>(&stream).unwrap();
    assert_eq!(reversed.cuda_view_strided_mut::<f32>(&stream).err(), Some(Error::Borrowed));
    drop(view);
    assert_eq!(reversed.cuda_view_strided::<f32>(&stream).unwrap().strides(), [-1]);

    let slice = DlTensor::try_from(stream.alloc_zeros::<f32>(4).unwrap()).unwrap();
    assert_error(slice.with_strides(&[3], &[2], 0), "out of bounds for a buffer of 4");
    let misplaced = Producer { device: Device::CUDA.with_id(1), ..producer }.import();
    let expected = Error::Device { actual: Device::CUDA.with_id(1), expected: Device::CUDA };
    assert_eq!(misplaced.cuda_view::<f32>(&stream).err(), Some(expected));
}

/// To torch and CuPy, a thread with no context is on device 0.
#[test]
fn a_thread_with_no_context_is_not_moved_to_another_device() {
    let rig = Rig::new();
    let Some(other) = &rig.other else { return };
    let stream = other.default_stream();
    let calls: [&(dyn Fn(DlTensor) + Sync); 6] = [
        &drop,
        &|tensor| drop(Consumer::of(tensor)),
        &|tensor| drop(tensor.cuda_view::<f32>(&stream).unwrap()),
        &|tensor| drop(tensor.to_host().unwrap()),
        &|tensor| drop(tensor.to_cuda(&stream).unwrap()),
        &|tensor| (drop(tensor), flush().unwrap()).1,
    ];
    for (index, call) in calls.iter().enumerate() {
        let tensor = DlTensor::try_from(stream.clone_htod(&VALUES).unwrap()).unwrap();
        let current = rig.on_another_thread(|| (call(tensor), result::ctx::get_current().unwrap().is_some()).1);
        assert!(!current, "call {index}");
    }
}
