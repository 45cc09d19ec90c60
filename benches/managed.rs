//! ndarray and Candle to a managed tensor and back, beside dlpark and dlpk.

mod common;

use std::hint::black_box;

use candle_core::{Device::Cpu, Tensor};
use common::{Contest, Foreign, delete, export_by_dlpark, export_by_dlpk, view_by_dlpark};
use criterion::Criterion;
use dlbridge::ManagedTensor;
use dlbridge::ffi::DLManagedTensorVersioned;
use dlpark::TryFromDlpack;
use ndarray::prelude::*;

#[inline(always)]
fn import_by_dlpark(raw: *mut DLManagedTensorVersioned) -> dlpark::versioned::Dlpack {
    // SAFETY: every caller passes a fresh export.
    unsafe { dlpark::Managed::from_raw(black_box(raw).cast()) }.unwrap()
}

#[inline(always)]
fn import_by_dlpk(raw: *mut DLManagedTensorVersioned) -> dlpk::DLPackTensor {
    // SAFETY: every caller passes a fresh export.
    unsafe { dlpk::DLPackTensor::from_ptr(black_box(raw).cast()) }
}

#[inline(always)]
fn copy_to_candle_by_dlpark(raw: *mut DLManagedTensorVersioned) -> Tensor {
    // SAFETY: nothing writes to the data.
    unsafe { Tensor::try_from_dlpack(&import_by_dlpark(raw), ()) }.unwrap()
}

fn time_owned_export<D: Dimension + 'static>(c: &mut Criterion, shape: impl ndarray::IntoDimension<Dim = D>) {
    let shape = shape.into_dimension();
    let create = || Array::from_elem(black_box(&shape).clone(), 1f32);
    Contest::new(c, "owned", &format!("Rank {}", shape.ndim()))
        .time("set-up", create)
        .time("dlbridge", || delete(ManagedTensor::from(create()).into_raw()))
        .time("dlpark", || delete(export_by_dlpark(create())))
        .time("dlpk", || delete(export_by_dlpk(create())));
}

fn time_arrays(c: &mut Criterion) {
    let create = || Array2::from_elem(black_box((4, 4)), 1f32);
    Contest::new(c, "managed", "`Array`, exported and deleted")
        .time("set-up", create)
        .time("dlbridge", || delete(ManagedTensor::from(create()).into_raw()))
        .time("dlpark", || delete(export_by_dlpark(create())))
        .time("dlpk", || delete(export_by_dlpk(create())));
    Contest::new(c, "managed", "`Array`, and back to a view")
        .time("set-up", create)
        .time("dlbridge", || {
            _ = black_box(ArrayView2::<f32>::try_from(&black_box(ManagedTensor::from(create()))).unwrap())
        })
        .time("dlpark", || _ = black_box(view_by_dlpark(&import_by_dlpark(export_by_dlpark(create())))))
        .time("dlpk", || {
            black_box(ArrayView2::<f32>::try_from(import_by_dlpk(export_by_dlpk(create())).as_ref()).unwrap());
        });
    Contest::new(c, "managed", "`Array`, and back to an `Array`")
        .time("set-up", create)
        .time("dlbridge", || Array2::<f32>::try_from(black_box(ManagedTensor::from(create()))).unwrap())
        .time("dlpark (copies)", || view_by_dlpark(&import_by_dlpark(export_by_dlpark(create()))).to_owned())
        .time("dlpk (copies)", || Array2::<f32>::try_from(import_by_dlpk(export_by_dlpk(create()))).unwrap());
}

/// Neither peer has a managed tensor that borrows.
fn time_views(c: &mut Criterion) {
    let array = Array2::from_elem((4, 4), 1f32);
    let view = || black_box(array.view());
    Contest::new(c, "managed", "`ArrayView`, exported and deleted")
        .time("dlbridge", || drop(black_box(ManagedTensor::from(view()))))
        .time("dlpark (copies)", || delete(export_by_dlpark(view().to_owned())))
        .time("dlpk (copies)", || delete(export_by_dlpk(view().to_owned())));
    Contest::new(c, "managed", "`ArrayView`, and back to a view")
        .time("dlbridge", || {
            _ = black_box(ArrayView2::<f32>::try_from(&black_box(ManagedTensor::from(view()))).unwrap())
        })
        .time("dlpark (copies)", || {
            _ = black_box(view_by_dlpark(&import_by_dlpark(export_by_dlpark(view().to_owned()))))
        })
        .time("dlpk (copies)", || {
            black_box(ArrayView2::<f32>::try_from(import_by_dlpk(export_by_dlpk(view().to_owned())).as_ref()).unwrap());
        });

    let foreign = Foreign::new(array.view());
    // SAFETY: the header describes `array`, which outlives each import.
    let import = || unsafe { ManagedTensor::from_raw(foreign.raw()) };
    Contest::new(c, "managed", "A foreign tensor to a view")
        .time("dlbridge", || _ = black_box(ArrayView2::<f32>::try_from(&import()).unwrap()))
        .time("dlpark", || _ = black_box(view_by_dlpark(&foreign.dlpark())))
        .time("dlpk", || _ = black_box(ArrayView2::<f32>::try_from(foreign.dlpk().as_ref()).unwrap()));
}

fn time_candle(c: &mut Criterion) {
    let create = || Tensor::from_vec(vec![1f32; 16], black_box((4, 4)), &Cpu).unwrap();
    let tensor = create();
    Contest::new(c, "managed", "Candle `&Tensor`, exported and deleted")
        .time("dlbridge", || drop(black_box(ManagedTensor::try_from(&tensor).unwrap())))
        .time("dlpark", || delete(export_by_dlpark(tensor.clone())));
    Contest::new(c, "managed", "Candle `&Tensor`, and back to a view")
        .time("dlbridge", || {
            black_box(ArrayView2::<f32>::try_from(&black_box(ManagedTensor::try_from(&tensor).unwrap())).unwrap());
        })
        .time("dlpark", || _ = black_box(view_by_dlpark(&import_by_dlpark(export_by_dlpark(tensor.clone())))));
    Contest::new(c, "managed", "Candle `Tensor`, exported and deleted")
        .time("set-up", create)
        .time("dlbridge", || delete(ManagedTensor::try_from(create()).unwrap().into_raw()))
        .time("dlpark", || delete(export_by_dlpark(create())));
    Contest::new(c, "managed", "Candle `Tensor`, and back to a `Tensor`")
        .time("set-up", create)
        .time("dlbridge", || Tensor::try_from(black_box(ManagedTensor::try_from(create()).unwrap())).unwrap())
        .time("dlpark (copies)", || copy_to_candle_by_dlpark(export_by_dlpark(create())));
}

fn main() {
    let mut criterion = common::criterion();
    time_owned_export(&mut criterion, 16);
    time_owned_export(&mut criterion, (4, 4));
    time_owned_export(&mut criterion, (2, 2, 4));
    time_owned_export(&mut criterion, (2, 2, 2, 2));
    time_owned_export(&mut criterion, (2, 2, 1, 2, 2));
    time_arrays(&mut criterion);
    time_views(&mut criterion);
    time_candle(&mut criterion);
}
