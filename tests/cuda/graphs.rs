//! Tensors during a CUDA graph capture.

use cudarc::driver::DevicePtrMut;
use dlbridge::DlTensor;
use dlbridge::candle::Loan;

use crate::common::{assert_error, wait_until};
use crate::device::{GLOBAL, RELAXED, VALUES};
use crate::rig::{Rig, stream_of, untracked_device};
use crate::simulator::run_all_that_can;

#[test]
fn an_op_is_captured_and_replayed_on_the_tensors_stream_or_a_fork_of_it() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, side) = (stream_of(&device), rig.stream());
    for mode in [GLOBAL, RELAXED] {
        for mut tensor in rig.one_of_each(&device) {
            let graph = rig.capture(&home, mode, || {
                for stream in [tensor.cuda_stream().unwrap(), side.clone(), home.clone()] {
                    let mut view = tensor.cuda_view_mut::<f32>(&stream).unwrap();
                    rig.add_one(view.device_ptr_mut(&stream).0, &stream);
                }
            });
            let graph = graph.unwrap();
            (0..2).for_each(|_| graph.launch(&home));
            assert_eq!(tensor.to_host().unwrap().as_slice::<f32>().unwrap(), [7., 8., 9., 10.]);
        }
    }
}

#[test]
fn a_strided_copy_is_captured() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, out) = (stream_of(&device), rig.upload(&[0f32; 4]));
    let [tensor, ..] = rig.one_of_each(&device);
    let graph = rig.capture(&home, GLOBAL, || {
        let copy = tensor.clone().slice_axis(0, .., -1).unwrap().to_cuda(&home).unwrap();
        rig.copy_slowly(out, copy.data_ptr() as u64, &home);
    });
    let graph = graph.unwrap();
    graph.launch(&home);
    assert_eq!(rig.read(out, &home), [4., 3., 2., 1.]);
}

#[test]
fn a_drop_on_any_thread_breaks_no_capture_and_its_memory_comes_back() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, guest, other, counter) = (stream_of(&device), rig.stream(), rig.stream(), rig.upload(&[0f32; 4]));
    let uses: [&dyn Fn(DlTensor) -> Box<dyn Send>; 4] = [
        &|tensor| Box::new(tensor),
        &|tensor| Box::new((drop(tensor.cuda_view::<f32>(&guest).unwrap()), tensor)),
        &|tensor| Box::new(rig.export(tensor, &guest)),
        &|tensor| Box::new(unsafe { Loan::new_on(tensor.with_shape(&[2, 2]).unwrap(), &device) }.unwrap()),
    ];
    for (captured, elsewhere) in
        [&home, &guest, &other].into_iter().flat_map(|stream| [(stream, false), (stream, true)])
    {
        let producer = rig.foreign(VALUES);
        let tensors = |_| rig.one_of_each(&device).into_iter().chain([rig.import(&producer, &home)]);
        let held: Vec<_> = uses.iter().flat_map(|hold| tensors(()).map(hold)).collect();
        let graph = rig.capture(captured, GLOBAL, || {
            rig.add_one(counter, captured);
            if elsewhere {
                rig.on_another_thread(|| drop(held))
            } else {
                drop(held)
            }
            rig.pause();
        });
        let graph = graph.unwrap();
        graph.launch(captured);
        captured.synchronize().unwrap();
        assert!(wait_until(|| (run_all_that_can(), producer.deleted.get() == uses.len()).1));
        dlbridge::cuda::flush().unwrap();
    }
    assert_eq!(rig.read(counter, &home), [6.; 4]);
}

#[test]
fn what_no_graph_can_hold_is_an_error_that_leaves_the_capture_whole() {
    let (rig, device) = (Rig::new(), untracked_device());
    let (home, [tensor, ..]) = (stream_of(&device), rig.one_of_each(&device));
    let graph = rig.capture(&home, GLOBAL, || {
        assert_error(tensor.to_host(), "captured into a CUDA graph");
        assert_error(DlTensor::from(vec![1f32]).to_cuda(&home), "captured into a CUDA graph");
        assert_error(tensor.cuda_view::<f32>(&rig.context.default_stream()), "captured into a CUDA graph");
    });
    assert!(graph.is_ok());
}
