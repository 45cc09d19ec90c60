//! A forked child, such as a data loader's worker, can use the crate whatever its parent was doing.
#![cfg(unix)]

mod common;

use std::sync::atomic::{AtomicBool, Ordering};

use common::Producer;
use dlbridge::DlTensor;

fn transposes_correctly(side: usize) -> bool {
    let values: Vec<u32> = (0..(side * side) as u32).collect();
    let mut copy = DlTensor::from(values).with_strides(&[side, side], &[1, side as isize], 0).unwrap().copy().unwrap();
    copy.as_slice_mut::<u32>().unwrap()[side + 2] == 2 * side as u32 + 1
}

/// Whether `test` holds in a child that is forked now.
fn holds_in_child(test: impl FnOnce() -> bool) -> bool {
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(60);
            let program = if test() { c"true" } else { c"false" };
            // Leaves without a leak check of what the parent's other threads held.
            libc::execlp(program.as_ptr(), program.as_ptr(), std::ptr::null::<u8>());
            libc::_exit(1);
        }
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}

/// Runs `work` while another thread holds what `view` returns.
fn run_beside<V, R>(view: impl FnOnce() -> V + Send, work: impl FnOnce() -> R) -> R {
    let barrier = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| drop((view(), barrier.wait(), barrier.wait())));
        (barrier.wait(), work(), barrier.wait()).1
    })
}

#[test]
fn child_borrows_while_parent_holds_registry() {
    assert!(transposes_correctly(1100));
    let stop = AtomicBool::new(false);
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut tensor = DlTensor::from(vec![0u8]);
            while !stop.load(Ordering::Relaxed) {
                tensor.as_slice_mut::<u8>().unwrap();
                tensor.end_views();
            }
        });
        let outcomes =
            (0..20).map(|round| holds_in_child(|| transposes_correctly(if round == 0 { 1100 } else { 8 }))).collect();
        stop.store(true, Ordering::Relaxed);
        outcomes
    });
    assert_eq!(outcomes, [true; 20]);
}

#[test]
fn child_keeps_only_its_own_borrows() {
    let (theirs, ours) = (Producer::of(&[0u8; 4], &[4]), Producer::of(&[0u8; 4], &[4]));
    let can_write = |producer: &Producer| producer.import().as_slice_mut::<u8>().is_ok();
    let viewed = |producer: &Producer| Some(producer.import()).filter(|tensor| tensor.as_slice::<u8>().is_ok());
    let _ours = viewed(&ours);
    let outcome = run_beside(
        || viewed(&theirs),
        || (can_write(&theirs), holds_in_child(|| can_write(&theirs) && !can_write(&ours))),
    );
    assert_eq!(outcome, (false, true));
}

#[test]
fn child_registers_view_of_handle_that_another_thread_viewed() {
    let tensor = DlTensor::from(vec![0u8; 4]);
    let blocks_writers = || tensor.as_slice::<u8>().is_ok() && tensor.clone().as_slice_mut::<u8>().is_err();
    assert!(run_beside(|| tensor.as_slice::<u8>().is_ok(), || holds_in_child(blocks_writers)));
}

#[cfg(feature = "candle")]
#[test]
fn child_sets_var_and_releases_loans() {
    use candle_core::{Device::Cpu, Var};
    let (var, producer) = (Var::new(&[1f32], &Cpu).unwrap(), Producer::of(&[0f32], &[1]));
    let lend = || unsafe { dlbridge::candle::Loan::new(producer.import()) }.unwrap().clone();
    let _keeps_the_parents_thread_running = lend();
    let view = || dlbridge::DlArray::<f32>::try_from(DlTensor::try_from(var.as_tensor()).unwrap()).unwrap();
    let in_child = || var.set(&(lend() + 1.).unwrap()).is_ok() && common::wait_until(|| producer.deleted.get() == 1);
    assert!(run_beside(view, || holds_in_child(in_child)));
}
