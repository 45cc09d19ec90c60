//! The image crate's buffers, both ways.

mod common;

use common::{Producer, assert_error};
use dlbridge::{DType, DlTensor};
use image::{ColorType, DynamicImage, GrayImage, ImageBuffer, Luma, Rgb, RgbImage};

#[test]
fn every_color_type_round_trips_in_place() {
    use ColorType::*;
    for color in [L8, La8, Rgb8, Rgba8, L16, La16, Rgb16, Rgba16, Rgb32F, Rgba32F] {
        let image = DynamicImage::new(5, 3, color);
        let address = image.as_bytes().as_ptr();
        let tensor = DlTensor::try_from(image).unwrap();
        let shape = [3, 5, color.channel_count().into()];
        assert_eq!(tensor.shape(), if shape[2] == 1 { &shape[..2] } else { &shape });
        assert_eq!(tensor.dtype().size() * shape[2], usize::from(color.bytes_per_pixel()));
        let back = DynamicImage::try_from(tensor).unwrap();
        assert_eq!((back.color(), back.width(), back.height(), back.as_bytes().as_ptr()), (color, 5, 3, address));
    }
}

#[test]
fn pixels_match_tensor_indices() {
    let tensor = DlTensor::from(RgbImage::from_fn(4, 2, |x, y| Rgb([x as u8, y as u8, 9])));
    assert_eq!([0, 1, 2].map(|channel| tensor.view::<u8>().unwrap()[[1, 3, channel]]), [3, 1, 9]);
    let transposed = RgbImage::try_from(tensor.permute(&[1, 0, 2]).unwrap()).unwrap();
    assert_eq!((transposed.dimensions(), transposed[(1, 3)]), ((2, 4), Rgb([3, 1, 9])));
}

#[test]
fn spare_capacity_is_excluded() {
    let tensor = DlTensor::from(GrayImage::from_raw(2, 1, vec![1, 2, 3]).unwrap());
    assert_eq!(tensor.to_vec::<u8>().unwrap(), [1, 2]);
}

#[test]
fn empty_image_round_trips() {
    assert_eq!(RgbImage::try_from(DlTensor::from(RgbImage::new(7, 0))).unwrap().dimensions(), (7, 0));
}

#[test]
fn foreign_memory_is_borrowed_in_place() {
    let producer = Producer::of(&[0u16; 6], &[2, 3, 1]);
    let mut tensor = producer.import();
    ImageBuffer::<Luma<u16>, &mut [u16]>::try_from(&mut tensor).unwrap().put_pixel(2, 1, Luma([7]));
    let image = ImageBuffer::<Luma<u16>, &[u16]>::try_from(&tensor).unwrap();
    assert_eq!((image.as_ptr(), &image.as_raw()[..]), (producer.data.cast_const().cast(), &[0, 0, 0, 0, 0, 7][..]));
}

#[test]
fn invalid_image_returns_error() {
    let zeros = |shape: &[usize], dtype| DlTensor::zeros(shape, dtype).unwrap();
    assert_error(RgbImage::try_from(zeros(&[3, 8, 8], DType::U8)), "shape [_, _, 3], found [3, 8, 8]");
    assert_error(RgbImage::try_from(zeros(&[8, 8, 3], DType::F32)), "uint8, found float32");
    assert_error(DynamicImage::try_from(zeros(&[3, 8, 8], DType::U8)), "channels last");
    assert_error(DynamicImage::try_from(zeros(&[8], DType::U8)), "shape [_, _], found [8]");
    #[cfg(target_pointer_width = "64")]
    assert_error(GrayImage::try_from(zeros(&[1 << 32, 0], DType::U8)), "too large");
}
