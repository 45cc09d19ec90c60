//! New tensors, derived handles and the small adapters, beside what a program would do without them.

mod common;

use std::hint::black_box;

use common::Contest;
use criterion::Criterion;
use dlbridge::{DType, DlTensor};
use image::RgbImage;
use ndarray::{ArcArray2, Array2, Array3, Axis, Slice};
use safetensors::tensor::TensorView;

const SIZES: [(&str, usize); 2] = [("5x5", 5), ("50 MB", 3535)];

fn new_tensors(c: &mut Criterion) {
    for (size, side) in SIZES {
        let values = || (0..black_box(side * side) as u32).map(|i| i as f32);
        Contest::new(c, "rust-helper", &format!("`zeros`, then filled, {size}"))
            .time("dlbridge", || {
                let mut tensor = DlTensor::zeros(black_box(&[side, side]), DType::F32).unwrap();
                tensor.as_slice_mut().unwrap().fill(1f32);
                tensor
            })
            .time("ndarray", || {
                let mut array = black_box(Array2::zeros(black_box((side, side))));
                array.fill(1f32);
                array
            });
        Contest::new(c, "rust-helper", &format!("`from_shape_iter`, {size}"))
            .time("dlbridge", || DlTensor::from_shape_iter(&[side, side], values()).unwrap())
            .time("ndarray", || Array2::from_shape_vec((side, side), values().collect()).unwrap());

        let array = Array2::from_shape_vec((side, side), values().collect()).unwrap().reversed_axes().into_shared();
        let (tensor, mut target) = (DlTensor::from(array.clone()), Array2::<f32>::ones((side, side)));
        let mut ours = DlTensor::from(target.clone());
        Contest::new(c, "rust-helper", &format!("`copy_from` a transposed tensor, {size}"))
            .time("dlbridge", || ours.copy_from(black_box(&tensor)).unwrap())
            .time("ndarray", || black_box(&mut target).assign(black_box(&array)));
        Contest::new(c, "rust-helper", &format!("Sum of a transposed `view`, {size}"))
            .time("dlbridge", || black_box(&tensor).view::<f32>().unwrap().iter().sum::<f32>())
            .time("ndarray", || black_box(&array).iter().sum::<f32>());
        Contest::new(c, "rust-helper", &format!("Sum of a row-major `view`, {size}"))
            .time("dlbridge", || black_box(&ours).view::<f32>().unwrap().iter().sum::<f32>())
            .time("ndarray", || black_box(&target).iter().sum::<f32>());
    }
}

/// These touch no element, so their size does not matter.
fn derived_handles(c: &mut Criterion) {
    let array = ArcArray2::<f32>::zeros((100, 7));
    let tensor = DlTensor::from(array.clone());
    Contest::new(c, "rust-helper", "`permute`")
        .time("dlbridge", || tensor.clone().permute(black_box(&[1, 0])).unwrap())
        .time("ndarray", || array.clone().into_dyn().permuted_axes(black_box(&[1, 0][..])));
    Contest::new(c, "rust-helper", "`slice_axis`")
        .time("dlbridge", || tensor.clone().slice_axis(0, black_box(10..90), 2).unwrap())
        .time("ndarray", || {
            array.clone().into_dyn().slice_axis_move(Axis(0), Slice::from(black_box(10..90)).step_by(2))
        });
}

fn images(c: &mut Criterion) {
    for (size, side) in [("5x5", 5), ("3001x3001", 3001)] {
        let mut image = Some(RgbImage::new(side, side));
        let shape = (side as usize, side as usize, 3);
        Contest::new(c, "rust-helper", &format!("An image to a tensor and back, {size}"))
            .time("dlbridge", || image = Some(black_box(DlTensor::from(image.take().unwrap())).try_into().unwrap()));
        let planes = Array3::<u8>::ones((3, shape.0, shape.1)).permuted_axes([1, 2, 0]).into_shared();
        let tensor = DlTensor::from(planes.clone());
        Contest::new(c, "rust-helper", &format!("Colour planes to an image, {size}"))
            .time("dlbridge", || RgbImage::try_from(tensor.clone()).unwrap())
            .time("ndarray", || {
                let pixels = black_box(&planes).as_standard_layout().into_owned();
                RgbImage::from_raw(side, side, pixels.into_raw_vec_and_offset().0).unwrap()
            });
    }
}

fn checkpoints(c: &mut Criterion) {
    for count in [3, 3000] {
        let view = TensorView::new(safetensors::Dtype::F32, vec![4, 4], &[0; 64]).unwrap();
        let bytes = safetensors::serialize((0..count).map(|i| (format!("layers.{i}.weight"), &view)), None).unwrap();
        let file = DlTensor::from(bytes.clone());
        Contest::new(c, "rust-helper", &format!("A checkpoint of {count} tensors"))
            .time("dlbridge", || dlbridge::safetensors::from_bytes(file.clone()).unwrap())
            .time("safetensors (borrows)", || safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors());
    }
}

fn main() {
    let mut criterion = common::criterion();
    new_tensors(&mut criterion);
    derived_handles(&mut criterion);
    images(&mut criterion);
    checkpoints(&mut criterion);
}
