//! What a tensor costs the other streams of a program, and what they cost it.

use candle_core::Tensor;
use cudarc::driver::{DevicePtr, DevicePtrMut};
use dlbridge::DlTensor;
use dlbridge::candle::Loan;

use crate::common::{Consumer, wait_until};
use crate::device::VALUES;
use crate::rig::{Rig, release_thread_is_running, stream_of, untracked_device};
use crate::simulator::{driver_calls, faults_and_live_objects, run_all_that_can, stream_waits};

#[test]
fn an_op_on_the_tensors_own_stream_costs_nothing() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, out) = (stream_of(&device), rig.upload(&[0f32; 4]));
    let [slice, candle, foreign] = rig.one_of_each(&device);
    assert!(wait_until(|| !release_thread_is_running()));
    // A foreign deleter may reuse the memory from anywhere, so its tensor is kept here.
    let mut kept = None;
    for (mut tensor, is_dropped) in [(slice, true), (candle, true), (foreign, false)] {
        let ((), calls) = driver_calls(|| {
            let stream = tensor.cuda_stream().unwrap();
            assert_eq!(stream.cu_stream(), home.cu_stream());
            rig.add_one(tensor.cuda_view_mut::<f32>(&stream).unwrap().device_ptr_mut(&stream).0, &stream);
            rig.copy_slowly(out, tensor.cuda_view::<f32>(&stream).unwrap().device_ptr(&stream).0, &stream);
            kept = (!is_dropped).then_some(tensor);
        });
        assert!(calls.is_none_or(|calls| calls == [0, 1, 0, 0, 0]), "{calls:?}");
        rig.pause();
        assert!(rig.is_busy(&home) && !release_thread_is_running());
        assert_eq!(rig.read(out, &home), [2., 3., 4., 5.]);
    }
}

#[test]
fn a_hand_over_is_one_record_and_one_wait_each_way_and_holds_up_no_third_stream() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, guest, third) = (stream_of(&device), rig.stream(), rig.stream());
    let is_one_edge = |calls: Option<[i64; 5]>| calls.is_none_or(|calls| calls == [0, 0, 0, 1, 1]);
    let [slice, candle, foreign] = rig.one_of_each(&device);
    for tensor in [&slice, &candle, &foreign] {
        let (view, there) = driver_calls(|| tensor.cuda_view::<f32>(&guest).unwrap());
        rig.stall(&guest);
        let ((), back) = driver_calls(|| drop(view));
        assert!(is_one_edge(there) && is_one_edge(back), "{there:?} {back:?}");
        assert_eq!(rig.read(rig.upload(&VALUES), &third), VALUES);
        assert!(rig.is_busy(&home));
    }
    for tensor in [slice, candle] {
        let (export, there) = driver_calls(|| rig.export(tensor, &guest));
        let ((), back) = driver_calls(|| drop(export));
        assert!(is_one_edge(there) && is_one_edge(back), "{there:?} {back:?}");
    }
    assert!(stream_waits(&third).is_none_or(|waits| waits == 0));
}

#[test]
fn beside_a_kernel_that_never_ends_every_conversion_finishes_and_its_memory_comes_back() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (guest, stuck, producer) = (rig.stream(), rig.stream(), rig.foreign(VALUES));
    let read = |tensor: &Tensor| tensor.to_vec1::<f32>().unwrap();
    let reversed = |tensor: DlTensor| tensor.slice_axis(0, .., -1).unwrap();
    let conversions: [&dyn Fn(DlTensor) -> Vec<f32>; 8] = [
        &|tensor| guest.clone_dtoh(&tensor.cuda_view::<f32>(&guest).unwrap()).unwrap(),
        &|tensor| tensor.to_host().unwrap().to_vec().unwrap(),
        &|tensor| tensor.to_host().unwrap().to_cuda(&guest).unwrap().to_host().unwrap().to_vec().unwrap(),
        &|tensor| reversed(reversed(tensor).to_cuda(&guest).unwrap()).to_host().unwrap().to_vec().unwrap(),
        &|tensor| read(&tensor.into_candle(&device).unwrap()),
        &|tensor| read(&unsafe { Loan::new_on(tensor, &device) }.unwrap().clone()),
        &|tensor| Some(rig.export(tensor, &guest)).map(|(_export, at)| rig.read(at, &guest)).unwrap().into(),
        &|tensor| {
            let export = Consumer::of(tensor);
            rig.read(export.header().dl_tensor.data as u64, &rig.context.default_stream()).into()
        },
    ];
    let (home, live) = (stream_of(&device), faults_and_live_objects());
    let _blocked = rig.block(&stuck);
    for convert in conversions {
        let (slice, candle) = (home.clone_htod(&VALUES).unwrap(), Tensor::new(&VALUES, &device).unwrap());
        for tensor in [slice.try_into().unwrap(), candle.try_into().unwrap(), rig.import(&producer, &home)] {
            assert_eq!(convert(tensor), VALUES);
        }
    }
    let all_is_back = || (run_all_that_can(), producer.deleted.get(), faults_and_live_objects()) == ((), 8, live);
    assert!(wait_until(all_is_back) && rig.is_busy(&stuck));
}

#[test]
fn two_ranks_that_wait_for_each_other_can_both_hand_tensors_over() {
    let (rig, devices) = (Rig::new(), [untracked_device(), untracked_device()]);
    let (tensors, guests) = (devices.each_ref().map(|device| rig.one_of_each(device)), [rig.stream(), rig.stream()]);
    for ((rank, tensors), guest) in rig.rendezvous().into_iter().zip(tensors).zip(&guests) {
        let views = tensors.each_ref().map(|tensor| tensor.cuda_view::<f32>(guest).unwrap());
        rank.launch(guest);
        drop(views);
        tensors.into_iter().for_each(|tensor| drop(rig.export(tensor, guest)));
    }
    guests.iter().for_each(|guest| guest.synchronize().unwrap());
    assert!(!rig.take_missed_rendezvous());
}

#[test]
fn a_consumer_may_drop_its_tensor_with_work_pending_on_any_kind_of_stream() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, context) = (stream_of(&device), &rig.context);
    let streams =
        [context.default_stream(), context.per_thread_stream(), rig.blocking_stream(), rig.stream(), home.clone()];
    for (theirs, is_stranger) in streams.iter().flat_map(|stream| [(stream, false), (stream, true)]) {
        for tensor in rig.one_of_each(&device) {
            let out = rig.upload(&[0f32; 4]);
            let (export, at) =
                if is_stranger { rig.export_to_stranger(tensor, theirs) } else { rig.export(tensor, theirs) };
            rig.copy_slowly(out, at, theirs);
            rig.on_another_thread(|| drop(export));
            rig.pause();
            let _reuse = home.alloc_zeros::<f32>(4).unwrap();
            home.synchronize().unwrap();
            assert_eq!(rig.read(out, theirs), VALUES);
        }
    }
}
