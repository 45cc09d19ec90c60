//! Tests for a 32-bit target with no threads. `run.mjs` calls each export, and a panic fails it.

use std::sync::Arc;

use candle_core::{Device::Cpu, Tensor};
use dlbridge::candle::{Loan, sweep};
use dlbridge::ffi::DLManagedTensorVersioned as Managed;
use dlbridge::ndarray::{Array2, ArrayView2, array};
use dlbridge::{DType, DlArrayMut, DlTensor, DlView, Error};

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    safe fn report(text: *const u8, len: usize);
}

#[unsafe(no_mangle)]
extern "C" fn set_up() {
    std::panic::set_hook(Box::new(|panic| {
        let text = panic.to_string();
        report(text.as_ptr(), text.len());
    }));
}

/// For JavaScript to read by the offsets of DLPack's header.
#[unsafe(no_mangle)]
extern "C" fn export_reversed() -> *mut Managed {
    let tensor = DlTensor::from(array![[1f32, 2., 3.], [4., 5., 6.]]).slice_axis(1, .., -1).unwrap();
    tensor.into_read_only().into_raw()
}

/// The sum of a tensor whose header JavaScript may have changed, or -1 if it is refused as malformed.
#[unsafe(no_mangle)]
unsafe extern "C" fn import_and_sum(raw: *mut Managed) -> f32 {
    match unsafe { DlTensor::from_raw(raw) } {
        Err(Error::Layout(_)) => -1.,
        tensor => ArrayView2::<f32>::try_from(&tensor.unwrap()).unwrap().sum(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn test_a_buffer_moves_through_candle_and_back() {
    let source = array![[1f32, 2.], [3., 4.]];
    let address = source.as_ptr();
    let tensor = Tensor::try_from(unsafe { DlTensor::from_raw(DlTensor::from(source).into_raw()) }.unwrap()).unwrap();
    assert_eq!(tensor.sum_all().unwrap().to_scalar::<f32>().unwrap(), 10.);
    assert_eq!(Array2::<f32>::try_from(DlTensor::try_from(tensor).unwrap()).unwrap().as_ptr(), address);
}

#[unsafe(no_mangle)]
extern "C" fn test_a_large_copy_and_cast_run_in_place() {
    dlbridge::set_copy_threads(4);
    let source = Array2::from_shape_fn((1500, 1100), |(row, column)| (row * 1100 + column) as u32).reversed_axes();
    let tensor = DlTensor::from(source.clone());
    assert!(tensor.to_vec::<u32>().unwrap().iter().eq(&source));
    assert!(
        tensor.cast::<f64>().unwrap().to_vec::<f64>().unwrap().into_iter().eq(source.iter().map(|&n| f64::from(n)))
    );
}

#[unsafe(no_mangle)]
extern "C" fn test_views_exclude_each_other_and_c_gets_wide_strides() {
    let [left, right] = DlTensor::zeros(&[2, 2], DType::U8).unwrap().split(1, &[1, 1]).unwrap().try_into().unwrap();
    let views = [left, right].map(|column| DlArrayMut::<u8>::try_from(column).unwrap());
    assert_eq!(AsRef::<DlTensor>::as_ref(&views[0]).copy().err(), Some(Error::Borrowed));
    let view = DlView::from(views[1].slice(dlbridge::ndarray::s![..;-1, 0]));
    assert_eq!(unsafe { (*view.as_dltensor().shape, *view.as_dltensor().strides) }, (2, -2));
}

#[unsafe(no_mangle)]
extern "C" fn test_sizes_that_do_not_fit_are_errors() {
    assert!(matches!(DlTensor::zeros(&[1 << 16, 1 << 16], DType::U8), Err(Error::Layout(_))));
    let broadcast = DlTensor::from(vec![0f32]).with_strides(&[1 << 30], &[0], 0).unwrap();
    assert!(matches!(broadcast.copy(), Err(Error::Allocation { .. })));
    assert!(matches!(broadcast.cast::<f64>(), Err(Error::Allocation { .. })));
}

#[unsafe(no_mangle)]
extern "C" fn test_loans_are_released_by_later_calls() {
    let values: Arc<[f32]> = vec![1.; 1 << 16].into();
    let lend = || unsafe { Loan::new_on(DlTensor::from_owner(values.clone(), |v| v[..].into()), &Cpu) }.unwrap();
    drop(lend());
    assert_eq!(Arc::strong_count(&values), 1);
    for _ in 0..100 {
        let _view = lend().clone();
        assert_eq!(Arc::strong_count(&values), 2);
    }
    assert_eq!((sweep(), Arc::strong_count(&values)), (1, 1));
}
