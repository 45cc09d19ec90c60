//! An adapter for nalgebra, written on the public interface alone, that copies in neither direction.

mod common;

use common::{Consumer, Counter, Producer, assert_error};
use dlbridge::{Access, Buffer, DType, Device, DlTensor, Element, Error, Owner, Parts};
use nalgebra::{DMatrix, DMatrixView, Dyn, Scalar};

struct Matrix<T>(Option<DMatrix<T>>);

impl<T: Element + Scalar> Owner for Matrix<T> {
    fn take_buffer(&mut self) -> Option<Buffer> {
        self.0.take().map(|matrix| Vec::from(matrix.data).into())
    }
}

fn export<T: Element + Scalar>(mut matrix: DMatrix<T>) -> Result<DlTensor, Error> {
    let (rows, columns) = matrix.shape();
    let parts = Parts {
        data: matrix.as_mut_ptr().cast(),
        byte_offset: 0,
        device: Device::CPU,
        dtype: T::DTYPE,
        shape: &[rows, columns],
        strides: Some(&[1, rows as isize]),
        access: Access::Writable,
    };
    // SAFETY: these are the matrix's elements, in its column-major order, and it is ours alone.
    unsafe { DlTensor::from_parts(parts, Matrix(Some(matrix))) }
}

fn view<T: Element + Scalar>(tensor: &DlTensor) -> Result<DMatrixView<'_, T, Dyn, Dyn>, Error> {
    let ([rows, columns], view) = (tensor.check_shape("matrix", [None, None])?, tensor.view::<T>()?);
    let stride =
        |axis: usize| usize::try_from(view.strides()[axis]).map(Dyn).map_err(|error| Error::Backend(error.into()));
    let (shape, strides) = ((Dyn(rows), Dyn(columns)), (stride(0)?, stride(1)?));
    // SAFETY: this is the view's layout, and the result borrows the tensor as the view does.
    Ok(DMatrixView::from_data(unsafe { nalgebra::ViewStorage::from_raw_parts(view.as_ptr(), shape, strides) }))
}

fn import<T: Element + Scalar>(tensor: DlTensor) -> Result<DMatrix<T>, Error> {
    let [rows, columns] = tensor.check_shape("matrix", [None, None])?;
    Ok(DMatrix::from_vec(rows, columns, tensor.permute(&[1, 0])?.into_vec_no_copy()?))
}

#[test]
fn matrix_round_trip_keeps_buffer() -> Result<(), Error> {
    let matrix = DMatrix::from_row_slice(2, 3, &[1f32, 2., 3., 4., 5., 6.]);
    let address = matrix.as_ptr();
    let mut tensor = unsafe { DlTensor::from_raw(export(matrix)?.into_raw()) }?;
    assert_eq!((tensor.data_ptr(), tensor.to_vec::<f32>()?), (address.cast(), vec![1., 2., 3., 4., 5., 6.]));
    tensor.view_mut::<f32>()?[[1, 0]] = 9.;
    let back = import::<f32>(tensor)?;
    assert_eq!((back.as_ptr(), back[(1, 0)], back[(0, 2)]), (address, 9., 3.));
    Ok(())
}

#[test]
fn foreign_tensor_is_viewed_in_place() -> Result<(), Error> {
    let producer = Producer::of(&[1f64, 2., 3., 4., 5., 6.], &[2, 2]).strided(&[3, 2], 0);
    let tensor = producer.import();
    let matrix = view::<f64>(&tensor)?;
    assert_eq!((matrix.as_ptr(), matrix[(0, 1)], matrix.trace()), (producer.data.cast_const().cast(), 3., 7.));
    assert_error(view::<f32>(&tensor), "found float64");
    assert_error(import::<f64>(producer.import()), "`copy` it first");
    Ok(())
}

#[test]
fn parts_are_validated() {
    struct Guard(#[expect(dead_code)] Box<dyn Send + Sync>);
    impl Owner for Guard {}
    let dropped = Counter::default();
    let create = |parts| unsafe { DlTensor::from_parts(parts, Guard(Box::new(dropped.guard()))) };
    let (data, device, dtype, access) = (std::ptr::dangling_mut(), Device::VULKAN, DType::F32, Access::ReadOnly);
    let valid = Parts { data, byte_offset: 16, device, dtype, shape: &[4], strides: None, access };
    assert_error(create(Parts { strides: Some(&[1, 1]), ..valid }), "`strides` has 2 elements, expected 1");
    assert_error(create(Parts { shape: &[1; 65], ..valid }), "rank is 65");
    assert_error(create(Parts { shape: &[usize::MAX / 2], ..valid }), "overflows");
    assert_error(create(Parts { data: std::ptr::null_mut(), ..valid }), "null");
    assert_eq!(dropped.get(), 4);

    let tail = create(valid).unwrap().slice_axis(0, 1.., 1).unwrap();
    assert_eq!((tail.data_ptr(), tail.byte_offset()), (data.cast_const(), 20), "an opaque handle is never added to");
    assert_eq!(Consumer::of(tail).header().dl_tensor.byte_offset, 20);
    assert_eq!(dropped.get(), 5);
}

#[test]
fn owner_may_have_any_alignment() {
    #[repr(align(256))]
    struct Wide(#[expect(dead_code)] Box<dyn Send + Sync>);
    impl Drop for Wide {
        fn drop(&mut self) {
            assert!(std::hint::black_box(std::ptr::from_mut(self)).is_aligned());
        }
    }
    impl Owner for Wide {}
    let (data, device, dtype, access) = (std::ptr::null_mut(), Device::CPU, DType::U8, Access::Writable);
    let (parts, dropped) =
        (Parts { data, byte_offset: 0, device, dtype, shape: &[0], strides: None, access }, Counter::default());
    let tensor = unsafe { DlTensor::from_parts(parts, Wide(Box::new(dropped.guard()))) }.unwrap();
    assert_eq!(dropped.get(), 0);
    drop(tensor);
    assert_eq!(dropped.get(), 1);
}
