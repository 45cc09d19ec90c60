//! The operations on values that have a lifetime. The caller's model holds their borrow.

use candle_core::{Device, Tensor};
use dlbridge::ffi::DLTensor;
use dlbridge::prelude::*;
use dlbridge::{Access, StridedView, StridedViewMut};
use ndarray::{ArrayD, ArrayRef, ArrayViewD, ArrayViewMutD, CowArray, IxDyn};

use super::convert::{check_conversion, check_copy};
use super::managed::use_borrowing;
use crate::model::{Expected, HandleModel, Owner, Policy, Region, verify};
use crate::pool::Pool;
use crate::scalar::{as_bytes, decode_values};

define_operations! { ViewOperation = [Return, RunSteps, IntoDlView, IntoManaged] }
define_operations! {
    ArrayViewOperation = [
        Return, RunSteps, IntoDlView, RefIntoDlView, ArrayRefIntoDlView, IntoManaged, CowIntoManaged,
        ArrayRefIntoManaged, ToCandle, ArrayRefToCandle, IntoCandle,
    ]
}
define_operations! {
    DlViewOperation = [
        Return, RunSteps, Header, Copy, ToArray, ToTensor, IntoTensor, AsArrayView, IntoArrayView, IntoManaged,
    ]
}
define_operations! { DlViewMutOperation = [Header, Deref, IntoArrayViewMut, IntoManaged] }

/// The model of a view, whose conversions are always copies.
pub fn create_view_model(region: &Region, access: Access) -> HandleModel {
    HandleModel::new(region.clone(), access, Owner::Lifetime)
}

#[track_caller]
pub fn check_array<T: Element>(array: &ArrayRef<T, IxDyn>, region: &Region) {
    region.assert_layout(T::DTYPE, array.as_ptr().addr(), array.shape(), array.strides());
    region.assert_bytes(array.as_ptr().cast());
}

/// Generates a value for each element of `region`, and writes them to the model.
fn generate_write<T: Element>(pool: &mut Pool, region: &Region) -> Vec<T> {
    let bytes = pool.input.generate_bytes(T::DTYPE, region.len());
    region.write(&bytes);
    decode_values(&bytes)
}

/// The index of the element that has `position` in row-major order.
fn unravel_index(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (coordinate, extent) in index.iter_mut().zip(shape).rev() {
        (*coordinate, position) = (position % extent, position / extent);
    }
    index
}

pub fn use_slice<T: Element>(pool: &mut Pool, slice: &[T], region: &Region) {
    let region = &region.reshape(T::DTYPE, &[region.len()]);
    match pool.input.choose(ViewOperation::ALL) {
        ViewOperation::Return => {}
        ViewOperation::RunSteps => pool.run_nested_steps(),
        ViewOperation::IntoDlView => use_dl_view(pool, slice.into(), region),
        ViewOperation::IntoManaged => {
            with_abi!(pool.input, M => use_borrowing::<M>(pool, slice.into(), region, Access::Shared))
        }
    }
    assert_eq!(slice.len(), region.len());
    region.assert_bytes(slice.as_ptr().cast());
}

pub fn use_slice_mut<T: Element>(pool: &mut Pool, slice: &mut [T], region: &Region) {
    let region = &region.reshape(T::DTYPE, &[region.len()]);
    match pool.input.choose(ViewOperation::ALL) {
        ViewOperation::Return => {}
        ViewOperation::RunSteps => pool.run_nested_steps(),
        ViewOperation::IntoDlView => use_dl_view_mut(pool, (&mut *slice).into(), region),
        ViewOperation::IntoManaged => {
            with_abi!(pool.input, M => use_borrowing::<M>(pool, (&mut *slice).into(), region, Access::Writable));
        }
    }
    region.assert_bytes(slice.as_ptr().cast());
    slice.copy_from_slice(&generate_write(pool, region));
}

pub fn use_strided_view<T: Element>(pool: &mut Pool, view: StridedView<'_, T>, region: &Region) {
    use_array_view(pool, view.try_into().unwrap(), region);
    region.assert_layout(T::DTYPE, view.as_ptr().addr(), view.shape(), view.strides());
    let elements = Vec::from_iter(view.iter());
    assert_eq!(as_bytes(&Vec::from_iter(elements.iter().map(|&&element| element))), region.read());
    for (position, &element) in elements.iter().enumerate() {
        let index = unravel_index(position, &region.shape);
        assert!(std::ptr::eq(view.get(&index).unwrap(), element));
        if let [row, column] = index[..] {
            assert!(std::ptr::eq(&view[[row, column]], element));
        }
    }
    assert_eq!(view.get(&region.shape).is_some(), region.shape.is_empty());
    assert!(view.get(&vec![0; region.shape.len() + 1]).is_none());
    if let Some((slice, ())) = verify(view.as_slice(), region.check_contiguous()) {
        assert_eq!(as_bytes(slice), region.read());
    }
}

pub fn use_strided_view_mut<T: Element>(pool: &mut Pool, mut view: StridedViewMut<'_, T>, region: &Region) {
    use_strided_view(pool, view.view(), region);
    let values = generate_write::<T>(pool, region);
    if pool.input.choose_bool() {
        view.iter_mut().zip(values).for_each(|(element, value)| *element = value);
    } else {
        for (position, value) in values.into_iter().enumerate() {
            match unravel_index(position, &region.shape)[..] {
                [row, column] => {
                    view[[row, column]] = value;
                    assert_eq!(as_bytes(&[view[[row, column]]]), as_bytes(&[value]));
                }
                ref index => *view.get_mut(index).unwrap() = value,
            }
        }
    }
    assert_eq!(view.get_mut(&region.shape).is_some(), region.shape.is_empty());
    region.assert_bytes(view.as_mut_ptr().cast());
}

pub fn use_array_view<T: Element>(pool: &mut Pool, view: ArrayViewD<'_, T>, region: &Region) {
    let (model, access, policy) = (&create_view_model(region, Access::Shared), Access::Shared, Policy::AlwaysCopy);
    match pool.input.choose(ArrayViewOperation::ALL) {
        ArrayViewOperation::Return => {}
        ArrayViewOperation::RunSteps => pool.run_nested_steps(),
        ArrayViewOperation::IntoDlView => use_dl_view(pool, view.clone().into(), region),
        ArrayViewOperation::RefIntoDlView => use_dl_view(pool, (&view).into(), region),
        ArrayViewOperation::ArrayRefIntoDlView => use_dl_view(pool, (&*view).into(), region),
        ArrayViewOperation::IntoManaged => {
            with_abi!(pool.input, M => use_borrowing::<M>(pool, view.clone().into(), region, access));
        }
        ArrayViewOperation::CowIntoManaged => {
            use_borrowing(pool, ManagedTensor::from(&CowArray::from(view.clone())), region, access);
        }
        ArrayViewOperation::ArrayRefIntoManaged => use_borrowing(pool, ManagedTensor::from(&*view), region, access),
        ArrayViewOperation::ToCandle => check_conversion(pool, model, policy, view.to_candle(&Device::Cpu)),
        ArrayViewOperation::ArrayRefToCandle => check_conversion(pool, model, policy, (*view).to_candle(&Device::Cpu)),
        ArrayViewOperation::IntoCandle => check_conversion(pool, model, policy, view.clone().into_candle(&Device::Cpu)),
    }
    check_array(&view, region);
}

pub fn use_array_view_mut<T: Element>(pool: &mut Pool, mut view: ArrayViewMutD<'_, T>, region: &Region) {
    let (operation, is_by_value) = (pool.input.choose(ViewOperation::ALL), pool.input.choose_bool());
    match operation {
        ViewOperation::Return => {}
        ViewOperation::RunSteps => pool.run_nested_steps(),
        ViewOperation::IntoDlView => {
            use_dl_view_mut(pool, if is_by_value { view.view_mut().into() } else { (&mut view).into() }, region);
        }
        ViewOperation::IntoManaged => with_abi!(pool.input, M => {
            let managed = if is_by_value { view.view_mut().into() } else { (&mut view).into() };
            use_borrowing::<M>(pool, managed, region, Access::Writable);
        }),
    }
    check_array(&view, region);
    for (element, value) in view.iter_mut().zip(generate_write(pool, region)) {
        *element = value;
    }
}

fn get_header_data(header: &DLTensor) -> *mut u8 {
    header.data.cast::<u8>().wrapping_add(header.byte_offset as usize)
}

pub fn use_header(pool: &mut Pool, header: &DLTensor, region: &Region) {
    region.assert_header(header);
    // SAFETY: the caller's borrow keeps the elements unchanged during this call.
    use_dl_view(pool, unsafe { DlView::from_raw(header) }.unwrap(), region);
    region.assert_bytes(get_header_data(header));
}

/// Writes through the header, as C would.
pub fn use_header_mut(pool: &mut Pool, header: &DLTensor, region: &Region) {
    region.assert_header(header);
    if pool.input.choose_bool() {
        // SAFETY: the caller's borrow is exclusive during this call.
        use_dl_view_mut(pool, unsafe { DlViewMut::from_raw(header) }.unwrap(), region);
    }
    let bytes = pool.input.generate_bytes(region.dtype, region.len());
    region.write(&bytes);
    for (offset, byte) in region.list_byte_offsets().into_iter().zip(bytes) {
        // SAFETY: `assert_header` has checked that this byte belongs to an element.
        unsafe { get_header_data(header).offset(offset as isize - region.offset).write(byte) };
    }
}

pub fn use_dl_view(pool: &mut Pool, view: DlView<'_>, region: &Region) {
    let model = &create_view_model(region, Access::Shared);
    let dtype = pool.input.choose_dtype(region.dtype);
    match pool.input.choose(DlViewOperation::ALL) {
        DlViewOperation::IntoTensor => check_conversion(pool, model, Policy::AlwaysCopy, Tensor::try_from(view)),
        DlViewOperation::IntoArrayView => with_type!(dtype, T => {
            if let Some((view, ())) = verify(ArrayViewD::<T>::try_from(view), model.take_view(dtype)) {
                use_array_view(pool, view, region);
            }
        }),
        DlViewOperation::IntoManaged => {
            with_abi!(pool.input, M => use_borrowing::<M>(pool, view.into(), region, Access::Shared));
        }
        operation => read_dl_view(pool, &view, model, operation),
    }
}

/// Applies `operation` if it takes a reference.
fn read_dl_view(pool: &mut Pool, view: &DlView<'_>, model: &HandleModel, operation: DlViewOperation) {
    let (region, policy) = (&model.region, Policy::AlwaysCopy);
    let dtype = pool.input.choose_dtype(region.dtype);
    match operation {
        DlViewOperation::RunSteps => pool.run_nested_steps(),
        DlViewOperation::Header => use_header(pool, &view.as_dltensor(), region),
        DlViewOperation::Copy => check_copy(pool, region, view.copy(), Expected::Ok(())),
        DlViewOperation::ToArray => {
            with_type!(dtype, T => check_conversion(pool, model, policy, ArrayD::<T>::try_from(view)))
        }
        DlViewOperation::ToTensor => check_conversion(pool, model, policy, Tensor::try_from(view)),
        DlViewOperation::AsArrayView => with_type!(dtype, T => {
            if let Some((view, ())) = verify(ArrayViewD::<T>::try_from(view), model.take_view(dtype)) {
                check_array(&view, region);
            }
        }),
        _ => {}
    }
    let header = view.as_dltensor();
    assert_eq!((view.device(), header.as_ptr()), (dlbridge::Device::CPU, &raw const *header));
    region.assert_layout(view.dtype(), get_header_data(&header).addr(), view.shape(), view.strides());
    region.assert_bytes(get_header_data(&header));
}

pub fn use_dl_view_mut(pool: &mut Pool, mut view: DlViewMut<'_>, region: &Region) {
    let model = &create_view_model(region, Access::Writable);
    match pool.input.choose(DlViewMutOperation::ALL) {
        DlViewMutOperation::Header => use_header_mut(pool, &view.as_dltensor_mut(), region),
        DlViewMutOperation::Deref => {
            let operation = pool.input.choose(DlViewOperation::ALL);
            read_dl_view(pool, &view, model, operation);
        }
        DlViewMutOperation::IntoArrayViewMut => with_type!(pool.input.choose_dtype(region.dtype), T => {
            if let Some((view, ())) = verify(ArrayViewMutD::<T>::try_from(view), model.take_view_mut(T::DTYPE)) {
                use_array_view_mut(pool, view, region);
            }
        }),
        DlViewMutOperation::IntoManaged => {
            with_abi!(pool.input, M => use_borrowing::<M>(pool, view.into(), region, Access::Writable));
        }
    }
}
