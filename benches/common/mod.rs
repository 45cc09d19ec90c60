//! What the benchmarks share. A group is named `table|case`, and each function in it is one
//! contender; `benches/report.py` reads them by those names.
#![allow(dead_code)]

use std::hint::black_box;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use dlbridge::ffi::{DLManagedTensorVersioned, DLPackVersion};
use dlbridge::{DlTensor, DlView, ManagedTensor};
use dlpark::TryFromDlpack;
use dlpark::allocation::dynamic::Initialized;
use ndarray::ArrayViewD;

pub fn criterion() -> Criterion {
    let quick =
        Criterion::default().warm_up_time(Duration::from_millis(60)).measurement_time(Duration::from_millis(300));
    quick.sample_size(10).nresamples(1001).configure_from_args()
}

pub struct Contest<'a>(BenchmarkGroup<'a, WallTime>);

impl<'a> Contest<'a> {
    pub fn new(criterion: &'a mut Criterion, table: &str, case: &str) -> Self {
        let mut group = criterion.benchmark_group(format!("{table}|{case}"));
        group.sampling_mode(SamplingMode::Flat);
        Self(group)
    }

    /// Times `work`, and the drop of its result.
    pub fn time<R>(&mut self, contender: &str, mut work: impl FnMut() -> R) -> &mut Self {
        self.0.bench_function(contender, |bencher| bencher.iter(&mut work));
        self
    }
}

#[inline(always)]
pub fn delete(raw: *mut DLManagedTensorVersioned) {
    let raw = black_box(raw);
    // SAFETY: every caller passes a fresh export.
    unsafe { (*raw).deleter.unwrap()(raw) }
}

#[inline(always)]
pub fn export_by_dlpark<S>(source: S) -> *mut DLManagedTensorVersioned
where
    Initialized<dlpark::ffi::DLManagedTensorVersioned>: TryFrom<Box<S>, Error: std::fmt::Debug>,
{
    // SAFETY: the descriptor is as dlpark made it.
    unsafe { Initialized::try_from(Box::new(source)).unwrap().finish() }.into_raw().cast()
}

#[inline(always)]
pub fn export_by_dlpk(
    source: impl TryInto<dlpk::DLPackTensor, Error: std::fmt::Debug>,
) -> *mut DLManagedTensorVersioned {
    source.try_into().unwrap().into_raw().as_ptr().cast()
}

#[inline(always)]
pub fn view_by_dlpark(tensor: &dlpark::versioned::Dlpack) -> ArrayViewD<'_, f32> {
    // SAFETY: nothing writes to the data.
    unsafe { ArrayViewD::try_from_dlpack(tensor, ()) }.unwrap()
}

/// A foreign managed tensor that can be imported again and again, since its deleter does nothing.
pub struct Foreign<'a> {
    managed: *mut DLManagedTensorVersioned,
    _source: ManagedTensor<'a>,
}

// SAFETY: nothing writes to the header.
unsafe impl Sync for Foreign<'_> {}

impl<'a> Foreign<'a> {
    pub fn new(view: impl Into<DlView<'a>>) -> Self {
        extern "C" fn keep(_: *mut DLManagedTensorVersioned) {}
        let source = ManagedTensor::from(view.into());
        // SAFETY: `source` owns the struct.
        let dl_tensor = unsafe { (*source.as_ptr()).dl_tensor };
        let (version, manager_ctx) = (DLPackVersion { major: 1, minor: 3 }, std::ptr::null_mut());
        let managed = DLManagedTensorVersioned { version, manager_ctx, deleter: Some(keep), flags: 0, dl_tensor };
        Self { managed: Box::into_raw(Box::new(managed)), _source: source }
    }

    #[inline(always)]
    pub fn raw<M>(&self) -> *mut M {
        black_box(self.managed).cast()
    }

    #[inline(always)]
    pub fn ours(&self) -> DlTensor {
        // SAFETY: the header is true, and the benchmarks drop their imports before `self`.
        unsafe { DlTensor::from_raw(self.raw()) }.unwrap()
    }

    #[inline(always)]
    pub fn dlpark(&self) -> dlpark::versioned::Dlpack {
        // SAFETY: as above.
        unsafe { dlpark::Managed::from_raw(self.raw()) }.unwrap()
    }

    #[inline(always)]
    pub fn dlpk(&self) -> dlpk::DLPackTensor {
        // SAFETY: as above.
        unsafe { dlpk::DLPackTensor::from_ptr(self.raw()) }
    }

    pub fn dlpark_to_candle(&self) -> candle_core::Tensor {
        // SAFETY: as above.
        unsafe { TryFromDlpack::try_from_dlpack(&self.dlpark(), ()) }.unwrap()
    }
}

impl Drop for Foreign<'_> {
    fn drop(&mut self) {
        // SAFETY: it is the box from `new`.
        drop(unsafe { Box::from_raw(self.managed) });
    }
}
