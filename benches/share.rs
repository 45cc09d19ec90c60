//! The conversions that share memory, beside dlpark and dlpk.

mod common;

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{Device::Cpu, Tensor};
use common::{Contest, Foreign, delete, export_by_dlpark, export_by_dlpk, view_by_dlpark};
use criterion::Criterion;
use dlbridge::candle::Loan;
use dlbridge::{DlArray, DlArrayMut, DlTensor, DlView};
use dlpark::TryFromDlpack;
use ndarray::prelude::*;

#[inline(always)]
fn small() -> Array2<f32> {
    Array2::from_elem(black_box((4, 4)), 1.)
}

fn exports(c: &mut Criterion) {
    // Zeroed pages that are never touched take no memory.
    for (size, side) in [("16 elements", 4), ("1 GiB", 1 << 14)] {
        let shared = ArcArray::<f32, _>::zeros((side, side));
        Contest::new(c, "share", &format!("`ArcArray`, {size}: export and delete"))
            .time("dlbridge", || delete(DlTensor::from(shared.clone()).into_raw()))
            .time("dlpk", || delete(export_by_dlpk(shared.clone())));
        let tensor = Tensor::from_vec(vec![0f32; side * side], (side, side), &Cpu).unwrap();
        Contest::new(c, "share", &format!("Candle, {size}: export and delete"))
            .time("dlbridge", || delete(DlTensor::try_from(&tensor).unwrap().into_raw()))
            .time("dlpark", || delete(export_by_dlpark(tensor.clone())));
    }
    for rank in [0, 5, 8] {
        let shared = ArrayD::<f32>::zeros(vec![2; rank]).into_shared();
        Contest::new(c, "share", &format!("`ArcArray`, dynamic rank {rank}: export and delete"))
            .time("dlbridge", || delete(DlTensor::from(shared.clone()).into_raw()))
            .time("dlpk", || delete(export_by_dlpk(shared.clone())));
    }
    let array = small();
    Contest::new(c, "share", "`ArrayView` to a `DLTensor`")
        .time("dlbridge", || _ = black_box(&*DlView::from(black_box(&array)).as_dltensor()))
        .time("dlpk", || _ = black_box(dlpk::DLPackTensorRef::try_from(black_box(&array)).unwrap()));
}

fn views(c: &mut Criterion) {
    let array = small();
    let foreign = Foreign::new(array.view());
    let (ours, dlpark, dlpk) = (foreign.ours(), foreign.dlpark(), foreign.dlpk());
    Contest::new(c, "share", "View of a held tensor, fixed rank")
        .time("dlbridge", || ArrayView2::<f32>::try_from(black_box(&ours)).unwrap())
        .time("dlpk", || ArrayView2::<f32>::try_from(black_box(&dlpk).as_ref()).unwrap());
    Contest::new(c, "share", "View of a held tensor, dynamic rank")
        .time("dlbridge", || ArrayViewD::<f32>::try_from(black_box(&ours)).unwrap())
        .time("dlpark", || view_by_dlpark(black_box(&dlpark)))
        .time("dlpk", || ArrayViewD::<f32>::try_from(black_box(&dlpk).as_ref()).unwrap());
    drop(ours);

    // SAFETY: each import is of a fresh export.
    unsafe {
        Contest::new(c, "share", "Array, raw, import, view, drop")
            .time("dlbridge", || {
                let tensor = DlTensor::from_raw(black_box(DlTensor::from(small()).into_raw())).unwrap();
                black_box(ArrayView2::<f32>::try_from(&tensor).unwrap());
            })
            .time("dlpark", || {
                _ = black_box(view_by_dlpark(
                    &dlpark::Managed::from_raw(black_box(export_by_dlpark(small())).cast()).unwrap(),
                ))
            })
            .time("dlpk", || {
                let tensor = dlpk::DLPackTensor::from_ptr(black_box(export_by_dlpk(small())).cast());
                black_box(ArrayView2::<f32>::try_from(tensor.as_ref()).unwrap());
            });
    }

    let read = || _ = black_box(&DlArray::<f32, Ix2>::try_from(foreign.ours()).unwrap());
    let write = || _ = black_box(&DlArrayMut::<f32, Ix2>::try_from(foreign.ours()).unwrap());
    Contest::new(c, "share", "Foreign tensor: import, view, drop")
        .time("dlbridge", read)
        .time("dlpark", || _ = black_box(view_by_dlpark(&foreign.dlpark())))
        .time("dlpk", || _ = black_box(ArrayView2::<f32>::try_from(foreign.dlpk().as_ref()).unwrap()));
    Contest::new(c, "share", "Foreign tensor: import, mutable view, drop")
        .time("dlbridge", write)
        .time("dlpk", || _ = black_box(ArrayViewMut2::<f32>::try_from(foreign.dlpk().as_mut()).unwrap()));

    fn crowd<A: TryFrom<DlTensor, Error = dlbridge::Error>>() -> Vec<A> {
        (0..100_000).map(|i| DlTensor::from(vec![0f32; 4 + i % 64]).try_into().unwrap()).collect()
    }
    for (name, view) in [("a view", &read as &dyn Fn()), ("a mutable view", &write)] {
        let mut contest = Contest::new(c, "scale", &format!("Import and {name}, with 100,000 others alive"));
        contest.time("alone", view);
        let others = crowd::<DlArray<f32>>();
        contest.time("among shared views", view);
        drop(others);
        let _others = crowd::<DlArrayMut<f32>>();
        contest.time("among mutable views", view);
    }
}

fn threads(c: &mut Criterion) {
    fn view_mutably(tensor: &mut DlTensor) {
        black_box(black_box(&mut *tensor).as_slice_mut::<f32>().unwrap());
        tensor.end_views();
    }
    let (new, stop) = (|| DlTensor::from(vec![0f32; 64]), AtomicBool::new(false));
    let (mut tensor, mut contest) = (new(), Contest::new(c, "scale", "A mutable view, among threads"));
    contest.time("alone", || view_mutably(&mut tensor));
    let barrier = std::sync::Barrier::new(2000);
    std::thread::scope(|scope| (0..2000).for_each(|_| _ = scope.spawn(|| (view_mutably(&mut new()), barrier.wait()))));
    contest.time("after 2,000 others", || view_mutably(&mut tensor));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut theirs = new();
            while !stop.load(Relaxed) {
                view_mutably(&mut theirs);
            }
        });
        contest.time("beside one that views another tensor", || view_mutably(&mut tensor));
        stop.store(true, Relaxed);
    });
    drop(contest);

    Contest::new(c, "share", "64,000 mutable columns of one array, held at once").time("dlbridge", || {
        let columns = DlTensor::zeros(&[4, 64_000], dlbridge::DType::F32).unwrap().split(1, &vec![1; 64_000]).unwrap();
        Vec::from_iter(columns.into_iter().map(|column| DlArrayMut::<f32, Ix2>::try_from(column).unwrap()))
    });
}

fn candle(c: &mut Criterion) {
    // SAFETY: nothing writes to the data.
    let lend = |foreign: &Foreign<'_>| unsafe { Loan::new(foreign.ours()) }.unwrap();
    let (array, large) = (small(), Array2::<f32>::ones((4096, 4096)));
    for (case, view) in [
        ("4x4", array.view()),
        ("64 MiB", large.view()),
        ("64 MiB transposed", large.t()),
        ("32 MiB sliced", large.slice(s![.., ..2048])),
    ] {
        let foreign = Foreign::new(view);
        Contest::new(c, "share", &format!("Loan to Candle and release, {case}"))
            .time("dlbridge", || lend(&foreign))
            .time("dlpark (copies)", || foreign.dlpark_to_candle());
    }
    Contest::new(c, "share", "Array moved into Candle")
        .time("dlbridge", || Tensor::try_from(DlTensor::from(small())).unwrap())
        .time("dlpark (copies)", || {
            // SAFETY: it is a fresh export.
            unsafe {
                Tensor::try_from_dlpack(
                    &dlpark::versioned::Dlpack::from_raw(export_by_dlpark(small()).cast()).unwrap(),
                    (),
                )
            }
            .unwrap()
        });

    let foreign = Foreign::new(array.view());
    let mut contest = Contest::new(c, "scale", "Loan and release, with 10,000 loans that wait for release");
    contest.time("alone", || lend(&foreign));
    let escaped: Vec<Tensor> = (0..10_000).map(|_| lend(&foreign).clone()).collect();
    contest.time("among them", || lend(&foreign));
    drop(escaped);
    dlbridge::candle::sweep();
}

fn main() {
    let mut criterion = common::criterion();
    exports(&mut criterion);
    views(&mut criterion);
    threads(&mut criterion);
    candle(&mut criterion);
}
