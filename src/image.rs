//! The image crate's buffers, as tensors of shape `[height, width, channels]`.
//!
//! An image with one channel has the shape `[height, width]`, as in Pillow and OpenCV, and is also
//! accepted with a third axis of 1.

use ::image::{DynamicImage, ImageBuffer, Luma, LumaA, Pixel, Rgb, Rgba};

use crate::dtype::DType;
use crate::element::Element;
use crate::error::{Error, ImageError};
use crate::managed::{Abi, Managed, impl_from_via};
use crate::tensor::handle::DlTensor;

/// A writable tensor. Never copies.
impl<P: Pixel<Subpixel: Element>> From<ImageBuffer<P, Vec<P::Subpixel>>> for DlTensor {
    fn from(image: ImageBuffer<P, Vec<P::Subpixel>>) -> Self {
        let shape = [image.height() as usize, image.width() as usize, P::CHANNEL_COUNT.into()];
        let (rank, mut values) = (if P::CHANNEL_COUNT == 1 { 2 } else { 3 }, image.into_raw());
        values.truncate(shape.iter().fold(1, |len, &extent| extent.saturating_mul(len)));
        // Only on a 32-bit target can a side be too long, and only that of an image with no pixels.
        let create_empty = |_| Self::from(Vec::<P::Subpixel>::new()).with_shape(&[0, 0, shape[2]][..rank]);
        Self::from(values).with_shape(&shape[..rank]).or_else(create_empty).expect("that shape has no elements")
    }
}

/// A writable tensor. Never copies, and only fails for a color type that is newer than this crate.
impl TryFrom<DynamicImage> for DlTensor {
    type Error = Error;

    fn try_from(image: DynamicImage) -> Result<Self, Error> {
        Ok(match image {
            DynamicImage::ImageLuma8(image) => image.into(),
            DynamicImage::ImageLumaA8(image) => image.into(),
            DynamicImage::ImageRgb8(image) => image.into(),
            DynamicImage::ImageRgba8(image) => image.into(),
            DynamicImage::ImageLuma16(image) => image.into(),
            DynamicImage::ImageLumaA16(image) => image.into(),
            DynamicImage::ImageRgb16(image) => image.into(),
            DynamicImage::ImageRgba16(image) => image.into(),
            DynamicImage::ImageRgb32F(image) => image.into(),
            DynamicImage::ImageRgba32F(image) => image.into(),
            other => return Err(ImageError::UnknownColorType(format!("{:?}", other.color())).into()),
        })
    }
}

impl_from_via! {
    [P: Pixel<Subpixel: Element>] ImageBuffer<P, Vec<P::Subpixel>> => DlTensor;
}

/// Converts by way of `DlTensor`.
impl<M: Abi> TryFrom<DynamicImage> for Managed<'_, M> {
    type Error = Error;

    fn try_from(image: DynamicImage) -> Result<Self, Error> {
        DlTensor::try_from(image).map(Self::from)
    }
}

/// The image's width and height, if the tensor's shape suits `P`.
fn get_dimensions<P: Pixel>(tensor: &DlTensor) -> Result<(u32, u32), Error> {
    let [height, width] = if P::CHANNEL_COUNT == 1 && tensor.ndim() != 3 {
        tensor.check_shape("image", [None, None])?
    } else {
        let [height, width, _] = tensor.check_shape("image", [None, None, Some(P::CHANNEL_COUNT.into())])?;
        [height, width]
    };
    width.try_into().ok().zip(height.try_into().ok()).ok_or_else(|| ImageError::TooLarge { height, width }.into())
}

fn create_image<P: Pixel, C: std::ops::Deref<Target = [P::Subpixel]>>(
    (width, height): (u32, u32),
    values: C,
) -> ImageBuffer<P, C> {
    ImageBuffer::from_raw(width, height, values).expect("there is a value for each index of the shape")
}

/// Borrows a contiguous tensor, as [`DlTensor::as_slice`] does. Never copies.
impl<'a, P: Pixel<Subpixel: Element>> TryFrom<&'a DlTensor> for ImageBuffer<P, &'a [P::Subpixel]> {
    type Error = Error;

    fn try_from(tensor: &'a DlTensor) -> Result<Self, Error> {
        Ok(create_image(get_dimensions::<P>(tensor)?, tensor.as_slice()?))
    }
}

/// Borrows a contiguous tensor, as [`DlTensor::as_slice_mut`] does. Never copies.
impl<'a, P: Pixel<Subpixel: Element>> TryFrom<&'a mut DlTensor> for ImageBuffer<P, &'a mut [P::Subpixel]> {
    type Error = Error;

    fn try_from(tensor: &'a mut DlTensor) -> Result<Self, Error> {
        Ok(create_image(get_dimensions::<P>(tensor)?, tensor.as_slice_mut()?))
    }
}

/// Moves the buffer if the conversion to a `Vec` would, and otherwise makes one copy.
impl<P: Pixel<Subpixel: Element>> TryFrom<DlTensor> for ImageBuffer<P, Vec<P::Subpixel>> {
    type Error = Error;

    fn try_from(tensor: DlTensor) -> Result<Self, Error> {
        Ok(create_image(get_dimensions::<P>(&tensor)?, tensor.try_into()?))
    }
}

/// As for an `ImageBuffer`, of the variant that matches the dtype and the channel count.
impl TryFrom<DlTensor> for DynamicImage {
    type Error = Error;

    fn try_from(tensor: DlTensor) -> Result<Self, Error> {
        fn convert<P: Pixel<Subpixel: Element>>(tensor: DlTensor) -> Result<ImageBuffer<P, Vec<P::Subpixel>>, Error> {
            tensor.try_into()
        }
        Ok(match (tensor.dtype(), tensor.shape().get(2).unwrap_or(&1)) {
            (DType::U8, 1) => Self::ImageLuma8(convert::<Luma<u8>>(tensor)?),
            (DType::U8, 2) => Self::ImageLumaA8(convert::<LumaA<u8>>(tensor)?),
            (DType::U8, 3) => Self::ImageRgb8(convert::<Rgb<u8>>(tensor)?),
            (DType::U8, 4) => Self::ImageRgba8(convert::<Rgba<u8>>(tensor)?),
            (DType::U16, 1) => Self::ImageLuma16(convert::<Luma<u16>>(tensor)?),
            (DType::U16, 2) => Self::ImageLumaA16(convert::<LumaA<u16>>(tensor)?),
            (DType::U16, 3) => Self::ImageRgb16(convert::<Rgb<u16>>(tensor)?),
            (DType::U16, 4) => Self::ImageRgba16(convert::<Rgba<u16>>(tensor)?),
            (DType::F32, 3) => Self::ImageRgb32F(convert::<Rgb<f32>>(tensor)?),
            (DType::F32, 4) => Self::ImageRgba32F(convert::<Rgba<f32>>(tensor)?),
            (dtype, _) => return Err(ImageError::UnsupportedFormat { dtype, shape: tensor.shape().into() }.into()),
        })
    }
}
