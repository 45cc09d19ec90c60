//! Views of storage that Candle can write in place: which share, which copy, and which block a write.

mod common;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use candle_core::{CpuStorage, Device::Cpu, InplaceOp1, Result, Tensor, Var};
use common::{Consumer, assert_error};
use dlbridge::error::ZeroCopyError;
use dlbridge::prelude::*;
use dlbridge::{DType, Error};
use ndarray::{ArrayView1, ArrayViewD, Ix1};

const SHARED_STORAGE: Error = Error::SharedStorage { dtype: DType::F32 };

fn create_tensor(value: f32) -> Tensor {
    Tensor::new(&[value; 2], &Cpu).unwrap()
}

fn overwrite(tensor: &Tensor, value: f32) {
    tensor.slice_set(&create_tensor(value), 0, 0).unwrap();
}

fn get_address(tensor: &Tensor) -> *const f32 {
    DlTensor::try_from(tensor).unwrap().data_ptr().cast()
}

/// Fails, and does not hang, if `test` deadlocks. The timeout allows for Valgrind.
fn run_with_timeout(test: impl FnOnce() -> Result<()> + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::spawn(move || sender.send(test()));
    receiver.recv_timeout(Duration::from_secs(120)).expect("the test deadlocked or panicked").unwrap();
    thread.join().unwrap().unwrap();
}

/// Checks that a write to `tensor` waits exactly until `guard` is dropped. `while_blocked` runs meanwhile.
fn assert_blocks_write<G>(tensor: &Tensor, guard: G, while_blocked: impl FnOnce(&G)) {
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| overwrite(tensor, 9.));
        std::thread::sleep(Duration::from_millis(50));
        while_blocked(&guard);
        assert!(!writer.is_finished());
        drop(guard);
    });
    assert_eq!(tensor.to_vec1::<f32>().unwrap(), [9.; 2]);
}

#[test]
fn unique_storage_gives_bare_view() -> Result<()> {
    let tensor = create_tensor(1.);
    let address = get_address(&tensor);
    assert_eq!(ArrayView1::<f32>::try_from(&DlTensor::try_from(tensor)?)?.as_ptr(), address);
    Ok(())
}

#[test]
fn shared_storage_rejects_bare_view() {
    run_with_timeout(|| {
        let cache = Tensor::zeros(4, candle_core::DType::F32, &Cpu)?;
        let handle = DlTensor::try_from(cache.narrow(0, 0, 2)?)?;
        assert_eq!(ArrayView1::<f32>::try_from(&handle).err(), Some(SHARED_STORAGE));
        assert_eq!(handle.as_slice::<f32>().err(), Some(SHARED_STORAGE));
        assert_eq!(handle.clone().with_shape(&[1, 2])?.view::<f32>().err(), Some(SHARED_STORAGE));
        assert_eq!(ArrayView1::<f32>::try_from(&ManagedTensor::from(&handle)).err(), Some(SHARED_STORAGE));
        cache.slice_set(&create_tensor(1.), 0, 2)
    });
}

#[test]
fn detached_var_rejects_bare_view() {
    run_with_timeout(|| {
        let var = Var::from_tensor(&create_tensor(1.))?;
        let handle = DlTensor::try_from(var.detach())?;
        assert_eq!(ArrayView1::<f32>::try_from(&handle).err(), Some(SHARED_STORAGE));
        var.set(&create_tensor(2.))
    });
}

#[test]
fn storage_becomes_unique_when_last_tensor_drops() -> Result<()> {
    let tensor = create_tensor(1.);
    let handle = DlTensor::try_from(&tensor)?;
    drop(tensor);
    assert_eq!(handle.as_slice::<f32>()?, [1.; 2]);
    Ok(())
}

#[test]
fn shared_storage_remedies_compile() -> Result<()> {
    let tensor = create_tensor(1.);
    let remedies = "use `x.with_view::<f32, _>(|view| ..)?`, `x.copy()?`, or `DlArray::<f32>::try_from(x)?`, which \
        blocks in-place writes until dropped";
    macro_rules! apply_remedies {
        ($x:expr) => {
            let x = $x;
            assert_error(ArrayViewD::<f32>::try_from(&x), remedies);
            assert_eq!(x.with_view::<f32, _>(|view| view[[0]])?, 1.);
            assert_eq!(x.copy()?.as_slice::<f32>()?, [1.; 2]);
            assert_eq!(DlArray::<f32>::try_from(x)?.sum(), 2.);
        };
    }
    apply_remedies!(DlTensor::try_from(&tensor)?);
    apply_remedies!(ManagedTensor::try_from(tensor.clone())?);
    Ok(())
}

#[test]
fn into_contiguous_copies_shared_storage() -> Result<()> {
    let tensor = create_tensor(1.);
    assert_eq!(DlTensor::try_from(&tensor)?.into_contiguous()?.as_slice::<f32>()?, [1.; 2]);
    Ok(())
}

#[test]
fn guard_blocks_write_until_dropped() -> Result<()> {
    let tensor = create_tensor(1.);
    let guard = DlArray::<f32, Ix1>::try_from(&tensor)?;
    assert_eq!(guard.as_ptr(), get_address(&tensor));
    assert_blocks_write(&tensor, guard.clone(), move |clone| {
        drop(guard);
        assert_eq!(clone.sum(), 2.);
    });
    Ok(())
}

#[test]
fn borrowing_managed_tensor_blocks_write_until_dropped() -> Result<()> {
    let var = Var::from_tensor(&create_tensor(1.))?;
    let managed = ManagedTensor::try_from(&var)?;
    assert_eq!(ArrayView1::<f32>::try_from(&managed)?.as_ptr(), get_address(&var));
    assert_blocks_write(&var, managed, |managed| assert_eq!(ArrayView1::<f32>::try_from(managed).unwrap().sum(), 2.));
    Ok(())
}

#[test]
fn second_guard_does_not_queue_behind_writer() {
    run_with_timeout(|| {
        let tensor = create_tensor(1.);
        assert_blocks_write(&tensor, DlArray::<f32>::try_from(&tensor)?, |_| {
            assert_eq!(DlArray::<f32>::try_from(&tensor).unwrap().sum(), 2.);
            assert_eq!(ManagedTensor::try_from(&tensor).unwrap().copy().unwrap().len(), 2);
        });
        Ok(())
    });
}

#[test]
fn row_guards_finish_beside_writer() {
    run_with_timeout(|| {
        let (tensor, is_done) = (Tensor::zeros((2, 2), candle_core::DType::F32, &Cpu)?, AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for value in (0u16..).cycle().map(f32::from).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    tensor.slice_set(&Tensor::new(&[[value; 2]; 2], &Cpu).unwrap(), 0, 0).unwrap();
                    std::thread::yield_now();
                }
            });
            let read_rows = || [0, 1].map(|row| DlArray::<f32>::try_from(&tensor.get(row).unwrap()).unwrap());
            let are_consistent = (0..3000).map(|_| read_rows()).all(|[first, second]| first.sum() == second.sum());
            is_done.store(true, Ordering::Relaxed);
            assert!(are_consistent);
        });
        Ok(())
    });
}

#[test]
fn handles_and_exports_hold_no_lock() {
    run_with_timeout(|| {
        let tensor = create_tensor(1.);
        let handle = DlTensor::from(DlArray::<f32>::try_from(&tensor)?);
        handle.with_view::<f32, _>(|_| ())?;
        let export = Consumer::of(handle.clone());
        overwrite(&tensor, 3.);
        assert_eq!([handle.to_vec::<f32>()?, export.reexport().import().to_vec()?], [[3.; 2]; 2]);
        Ok(())
    });
}

#[test]
fn static_managed_tensor_gives_up_lock() {
    static TENSOR: std::sync::LazyLock<Tensor> = std::sync::LazyLock::new(|| create_tensor(1.));
    run_with_timeout(|| {
        let export = Consumer(ManagedTensor::try_from(&*TENSOR)?.into_raw());
        let handle = DlTensor::try_from(ManagedTensor::try_from(&*TENSOR)?)?;
        overwrite(&TENSOR, 3.);
        assert_eq!([handle.to_vec::<f32>()?, export.reexport().import().to_vec()?], [[3.; 2]; 2]);
        Ok(())
    });
}

fn list_var_views(var: &Var) -> Result<[Tensor; 4]> {
    Ok([var.as_tensor().clone(), var.unsqueeze(0)?.t()?, var.reshape((1, 2))?, var.narrow(0, 0, 2)?])
}

#[test]
fn var_rejects_bare_view() -> Result<()> {
    let var = Var::from_tensor(&create_tensor(1.))?;
    for view in list_var_views(&var)? {
        assert_eq!(DlTensor::try_from(view)?.view::<f32>().err(), Some(Error::Variable { dtype: DType::F32 }));
    }
    Ok(())
}

#[test]
fn var_is_shared_with_closure() -> Result<()> {
    let var = Var::from_tensor(&create_tensor(1.))?;
    assert_eq!(DlTensor::try_from(&var)?.with_view::<f32, _>(|view| view.as_ptr())?, get_address(&var));
    Ok(())
}

#[test]
fn guard_on_var_is_snapshot() {
    run_with_timeout(|| {
        let var = Var::from_tensor(&create_tensor(1.))?;
        let guards = list_var_views(&var)?.map(|view| DlArray::<f32>::try_from(view).unwrap().clone());
        var.set(&create_tensor(2.))?;
        assert_eq!(guards.map(|guard| guard.sum()), [2.; 4]);
        Ok(())
    });
}

#[test]
fn result_of_var_is_not_var() -> Result<()> {
    let var = Var::from_tensor(&create_tensor(1.))?;
    let doubled = (var.as_tensor() * 2.)?.unsqueeze(0)?;
    assert_eq!(DlTensor::try_from(doubled)?.as_slice::<f32>()?, [2.; 2]);
    Ok(())
}

#[test]
fn borrowed_storage_returns_to_candle_as_copy() -> Result<()> {
    let handle = DlTensor::try_from(create_tensor(1.))?;
    let (part, managed) = (handle.clone().slice_axis(0, 1.., 1)?, ManagedTensor::from(&handle));
    let values = part.as_slice::<f32>()?;
    overwrite(&Tensor::try_from(&handle)?, 2.);
    assert_eq!(values, [1.]);
    drop(part);
    let view = ArrayView1::<f32>::try_from(&managed)?;
    overwrite(&Tensor::try_from(handle)?, 2.);
    assert_eq!(view.sum(), 2.);
    Ok(())
}

#[test]
fn borrowed_storage_rejects_no_copy() -> Result<()> {
    let handle = DlTensor::try_from(create_tensor(1.))?;
    let _guard = DlArray::<f32>::try_from(&handle)?;
    assert_eq!(handle.into_candle_no_copy().unwrap_err().error, ZeroCopyError::UnlockedBorrow.into());
    Ok(())
}

#[test]
fn export_allows_return_to_candle() -> Result<()> {
    let tensor = create_tensor(1.);
    let (address, handle) = (get_address(&tensor), DlTensor::try_from(&tensor)?);
    let _export = ManagedTensor::from(&handle);
    drop(tensor);
    assert_eq!(get_address(&handle.into_candle_no_copy()?), address);
    Ok(())
}

#[test]
fn cloned_snapshot_does_not_borrow_storage() -> Result<()> {
    let var = Var::new(&[1f32], &Cpu)?;
    let handle = DlTensor::try_from(&var)?;
    let snapshot = DlArray::<f32>::try_from(&handle)?.clone();
    drop(var);
    assert_eq!(handle.into_candle_no_copy()?.to_vec1::<f32>()?, snapshot.as_slice().unwrap());
    Ok(())
}

#[test]
fn locked_guard_allows_return_to_candle() -> Result<()> {
    let tensor = create_tensor(1.);
    let guard = DlArray::<f32>::try_from(&tensor)?;
    assert_eq!(guard.tensor().clone().into_candle_no_copy()?.id(), tensor.id());
    Ok(())
}

#[test]
fn consuming_conversion_ends_own_borrow() -> Result<()> {
    let handle = DlTensor::try_from(create_tensor(1.))?;
    let address = handle.as_slice::<f32>()?.as_ptr();
    assert_eq!(get_address(&handle.into_candle_no_copy()?), address);
    Ok(())
}

#[test]
fn returned_storage_is_shared_until_dropped() -> Result<()> {
    let mut handle = DlTensor::try_from(create_tensor(1.))?;
    let view = Tensor::try_from(&handle)?.unsqueeze(0)?;
    assert_eq!(handle.as_slice::<f32>().err(), Some(SHARED_STORAGE));
    assert_eq!(handle.as_slice_mut::<f32>().err(), Some(Error::ReadOnly));
    drop(view);
    assert!(handle.as_slice_mut::<f32>().is_ok());
    Ok(())
}

#[test]
fn returned_storage_excludes_writes_through_earlier_export() -> Result<()> {
    let handle = DlTensor::try_from(create_tensor(1.))?;
    let export = Consumer::of(handle.clone()).reexport();
    let writer = DlArrayMut::<f32>::try_from(export.import())?;
    assert_eq!(Tensor::try_from(&handle).err(), Some(Error::Borrowed));
    drop(writer);
    let _tensor = Tensor::try_from(&handle)?;
    assert_eq!(DlArrayMut::<f32>::try_from(export.import()).err(), Some(Error::Borrowed));
    Ok(())
}

#[test]
fn racing_return_never_writes_under_view() {
    run_with_timeout(|| {
        let handle = DlTensor::try_from(create_tensor(0.))?;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..3000u16).for_each(|value| overwrite(&Tensor::try_from(&handle).unwrap(), value.into())));
            for reader in (0..3000).map(|_| handle.clone()) {
                let Ok(values) = reader.as_slice::<f32>() else { continue };
                let before = values[0];
                std::thread::yield_now();
                assert_eq!(std::hint::black_box(values)[1], before);
            }
        });
        Ok(())
    });
}

struct ReplaceBuffer;

impl InplaceOp1 for ReplaceBuffer {
    fn name(&self) -> &'static str {
        "replace-buffer"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &candle_core::Layout) -> Result<()> {
        *storage = CpuStorage::F32(vec![0.; 2]);
        Ok(())
    }
}

#[test]
fn replaced_buffer_is_error() -> Result<()> {
    let tensor = create_tensor(1.);
    let handle = DlTensor::try_from(&tensor)?;
    tensor.inplace_op1(&ReplaceBuffer)?;
    assert_eq!(DlArray::<f32>::try_from(&handle).err(), Some(Error::BufferReplaced));
    assert_eq!(handle.copy().err(), Some(Error::BufferReplaced));
    assert_eq!(DlTensor::try_from(ManagedTensor::from(&handle)).err(), Some(Error::BufferReplaced));
    Ok(())
}

#[test]
fn replaced_buffer_is_error_once_unique() -> Result<()> {
    let mut handle = DlTensor::try_from(create_tensor(1.))?;
    Tensor::try_from(&handle)?.inplace_op1(&ReplaceBuffer)?;
    assert_eq!(handle.as_slice::<f32>().err(), Some(Error::BufferReplaced));
    assert_eq!(handle.as_slice_mut::<f32>().err(), Some(Error::BufferReplaced));
    assert_eq!(Vec::<f32>::try_from(handle).err(), Some(Error::BufferReplaced));
    Ok(())
}
