//! What conversions allocate.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::Producer;
use dlbridge::{DlTensor, ManagedTensor};
use ndarray::{Array2, ArrayView2};

struct Counting;

thread_local!(static ALLOCATED: Cell<(usize, usize)> = const { Cell::new((0, 0)) });

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (count, bytes) = ALLOCATED.get();
        ALLOCATED.set((count + 1, bytes + layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations that `work` makes on this thread, and their bytes.
fn count_allocations<R>(work: impl FnOnce() -> R) -> (usize, usize) {
    ALLOCATED.set((0, 0));
    drop(std::hint::black_box(work()));
    ALLOCATED.get()
}

#[test]
fn view_does_not_allocate() {
    let import = || Producer::of(&[0f32; 16], &[4, 4]).import();
    import().as_slice::<f32>().unwrap(); // The first borrow allocates the registry's list.
    let tensor = import();
    assert_eq!(count_allocations(|| ArrayView2::<f32>::try_from(&tensor).unwrap()).0, 0);
}

#[test]
fn export_allocates_once() {
    let array = Array2::<f32>::zeros((4, 4));
    assert_eq!(count_allocations(|| ManagedTensor::from(array.view())).0, 1);
    assert_eq!(count_allocations(|| ManagedTensor::from(array)).0, 1);
}

#[test]
fn import_allocates_once() {
    let raw = Producer::of(&[0f32; 16], &[4, 4]).raw();
    assert_eq!(count_allocations(|| unsafe { DlTensor::from_raw(raw) }.unwrap()).0, 1);
}

/// A walk of the autograd graph would allocate for each of its nodes.
#[cfg(feature = "candle")]
#[test]
fn tracked_export_cost_is_independent_of_graph() -> candle_core::Result<()> {
    let mut steps =
        vec![candle_core::Var::zeros((2, 2), candle_core::DType::F32, &candle_core::Device::Cpu)?.into_inner()];
    let mut costs = Vec::new();
    for step in 0..2000 {
        steps.push((&steps[step] + 1.)?);
        let row = steps[step + 1].get(0)?;
        costs.push(count_allocations(|| DlTensor::try_from(&row).unwrap()));
    }
    assert_eq!(costs[1], costs[1999]);
    // Candle drops a graph recursively, so the newest tensor goes first.
    steps.into_iter().rev().for_each(drop);
    Ok(())
}

#[cfg(feature = "candle")]
#[test]
fn copy_into_candle_allocates_data_once() {
    for strides in [[1024, 1], [1, 1024]] {
        let tensor = Producer::of(&vec![0f32; 1 << 20], &[1024, 1024]).strided(&strides, 0).import();
        let (_, bytes) = count_allocations(|| candle_core::Tensor::try_from(tensor).unwrap());
        assert!((4 << 20..(4 << 20) * 101 / 100).contains(&bytes), "{bytes}");
    }
}
