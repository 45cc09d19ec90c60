//! The operations on a `DlTensor`.

use candle_core::Tensor;
use dlbridge::prelude::*;
use dlbridge::{DType, Device};
use ndarray::{ArrayD, ArrayView2, ArrayViewD, ArrayViewMutD, Ix2, IxDyn};

use super::convert::{check_conversion, check_copy, check_move};
use super::{candle, derive, guards, managed, views};
use crate::common::size;
use crate::model::{Failure, HandleModel, Policy, Region, require, verify};
use crate::pool::{Pool, Value};
use crate::scalar::{DTYPES, decode_number, decode_values, encode_number};

pub struct Handle {
    pub tensor: DlTensor,
    pub model: HandleModel,
}

define_operations! { Operation = [Clone, Read, Write, EndViews, Derive, DeriveClone, Consume, Export, ExportClone] }
define_operations! {
    ReadOperation = [
        Getters, Clone, AsSlice, TryIntoSlice, View, ArrayView, FixedRank, WithView, WithDlTensor, Guard, Copy, Cast,
        ToVec, TryIntoVec, ToArray, ToCandle,
    ]
}
define_operations! {
    WriteOperation = [
        AsSliceMut, TryIntoSliceMut, ViewMut, ArrayViewMut, WithDlTensorMut, Guard, CopyFrom,
    ]
}
define_operations! {
    ConsumeOperation = [
        Guard, GuardMut, IntoContiguous, IntoVec, IntoArray, IntoTensor, IntoCandle, IntoVecNoCopy, IntoArrayNoCopy,
        IntoCandleNoCopy, Lend,
    ]
}

pub fn check_handle(tensor: &DlTensor, model: &HandleModel) {
    model.region.assert_layout(tensor.dtype(), tensor.data_ptr().addr(), tensor.shape(), tensor.strides());
    if model.is_readable() {
        model.region.assert_bytes(tensor.data_ptr().cast());
    }
}

impl Handle {
    fn clone_handle(&self) -> Self {
        Self { tensor: self.tensor.clone(), model: self.model.clone_handle() }
    }
}

impl Value for Handle {
    fn get_region(&self) -> Region {
        self.model.region.clone()
    }

    fn check(&self) {
        check_handle(&self.tensor, &self.model);
    }

    fn as_handle(&self) -> Option<&Handle> {
        Some(self)
    }

    fn step(mut self: Box<Self>, pool: &mut Pool) {
        let dtype = self.model.region.dtype;
        match pool.input.choose(Operation::ALL) {
            Operation::Clone => pool.push(self.clone_handle()),
            Operation::Read => read_handle(pool, &self.tensor, &self.model),
            Operation::Write if !self.model.is_write_predictable() => {}
            Operation::Write => {
                let dtype = pool.input.choose_dtype(dtype);
                with_type!(dtype, T => write_as::<T>(pool, &mut self.tensor, &self.model));
            }
            Operation::EndViews => {
                self.tensor.end_views();
                self.model.end_views();
            }
            Operation::Derive => return derive::derive_handle(pool, *self),
            Operation::DeriveClone => derive::derive_handle(pool, self.clone_handle()),
            Operation::Consume => {
                let dtype = pool.input.choose_dtype(dtype);
                return with_type!(dtype, T => consume_as::<T>(pool, *self));
            }
            Operation::Export => return managed::export_handle(pool, *self),
            Operation::ExportClone => {
                let model = self.model.clone_handle();
                with_abi!(pool.input, M => managed::push_export::<M>(pool, (&self.tensor).into(), model));
            }
        }
        pool.push(*self);
    }
}

/// Applies one of the methods that take `&self`.
pub fn read_handle(pool: &mut Pool, tensor: &DlTensor, model: &HandleModel) {
    let dtype = pool.input.choose_dtype(model.region.dtype);
    with_type!(dtype, T => read_as::<T>(pool, tensor, model));
}

fn read_as<T: Element>(pool: &mut Pool, tensor: &DlTensor, model: &HandleModel) {
    let region = &model.region;
    match pool.input.choose(ReadOperation::ALL) {
        ReadOperation::Getters => check_getters(pool, tensor, model),
        ReadOperation::Clone => pool.push(Handle { tensor: tensor.as_ref().clone(), model: model.clone_handle() }),
        operation @ (ReadOperation::AsSlice | ReadOperation::TryIntoSlice) => {
            let actual = if operation == ReadOperation::AsSlice { tensor.as_slice::<T>() } else { tensor.try_into() };
            if let Some((slice, ())) =
                verify(actual, region.check_contiguous().and_then(|()| model.take_view(T::DTYPE)))
            {
                views::use_slice(pool, slice, region);
            }
        }
        ReadOperation::View => {
            if let Some((view, ())) = verify(tensor.view::<T>(), model.take_view(T::DTYPE)) {
                views::use_strided_view(pool, view, region);
            }
        }
        ReadOperation::ArrayView => {
            if let Some((view, ())) = verify(ArrayViewD::<T>::try_from(tensor), model.take_view(T::DTYPE)) {
                views::use_array_view(pool, view, region);
            }
        }
        ReadOperation::FixedRank => {
            let expected = region.check_dtype(T::DTYPE).and(require(region.shape.len() == 2, Failure::Rank));
            let actual = ArrayView2::<T>::try_from(tensor);
            if let Some((view, ())) = verify(actual, expected.and_then(|()| model.take_view(T::DTYPE))) {
                views::check_array(&view.into_dyn(), region);
            }
            let clone = model.clone_handle();
            verify(DlArray::<T, Ix2>::try_from(tensor), expected.and_then(|()| clone.begin_typed_read(T::DTYPE)));
        }
        ReadOperation::WithView => {
            let guard = model.begin_typed_read(T::DTYPE);
            let actual =
                tensor.with_view::<T, _>(|view| guard.is_ok().then(|| views::use_strided_view(pool, view, region)));
            verify(actual, guard);
        }
        ReadOperation::WithDlTensor => {
            let guard = model.begin_read();
            let actual = tensor.with_dltensor(|header| guard.is_ok().then(|| views::use_header(pool, header, region)));
            verify(actual, guard);
        }
        ReadOperation::Guard => guards::push_guard::<T>(pool, tensor.try_into(), model.clone_handle()),
        ReadOperation::Copy => check_copy(pool, region, tensor.copy(), model.begin_read()),
        ReadOperation::Cast => check_cast(pool, tensor, model),
        ReadOperation::ToVec => check_conversion(pool, model, Policy::AlwaysCopy, tensor.to_vec::<T>()),
        ReadOperation::TryIntoVec => check_conversion(pool, model, Policy::AlwaysCopy, Vec::<T>::try_from(tensor)),
        ReadOperation::ToArray => check_conversion(pool, model, Policy::AlwaysCopy, ArrayD::<T>::try_from(tensor)),
        ReadOperation::ToCandle => check_conversion(pool, model, Policy::AlwaysCopy, Tensor::try_from(tensor)),
    }
}

fn check_getters(pool: &mut Pool, tensor: &DlTensor, model: &HandleModel) {
    let region = &model.region;
    assert_eq!((tensor.device(), tensor.byte_offset()), (Device::CPU, 0));
    assert_eq!((tensor.ndim(), tensor.len(), tensor.is_empty()), (region.shape.len(), region.len(), region.is_empty()));
    assert_eq!(tensor.is_contiguous(), region.is_contiguous());
    assert_eq!(tensor.is_writable(), model.check_writable().is_ok());
    assert!(format!("{tensor:?}").contains(&format!("{:?}", region.shape)));

    let column_count = pool.input.choose_index(7);
    let is_match = matches!(region.shape[..], [_, extent] if extent == column_count);
    if let Some((shape, ())) =
        verify(tensor.check_shape("x", [None, Some(column_count)]), require(is_match, Failure::Shape))
    {
        assert_eq!(shape[..], region.shape);
    }
}

fn check_cast(pool: &mut Pool, tensor: &DlTensor, model: &HandleModel) {
    let (region, dtype) = (&model.region, pool.input.choose(&DTYPES));
    let bytes = region.read_normalized();
    let numbers = Vec::from_iter(bytes.chunks(size(region.dtype)).map(|bytes| decode_number(region.dtype, bytes)));
    if size(dtype) > 1 && numbers.iter().any(|number| number.is_nan()) {
        // The payload of the resulting NaN is not specified.
        return;
    }
    let elements: Option<Vec<_>> = numbers.iter().map(|&number| encode_number(dtype, number)).collect();
    let actual =
        if pool.input.choose_bool() { tensor.cast_to(dtype) } else { with_type!(dtype, T => tensor.cast::<T>()) };
    if let Some((tensor, elements)) = verify(actual, model.begin_read().and(elements.ok_or(Failure::OutOfRange))) {
        let region = pool.track_region(tensor.data_ptr().addr(), dtype, &region.shape, elements.concat());
        pool.push(Handle { tensor, model: HandleModel::from_buffer(region) });
    }
}

fn write_as<T: Element>(pool: &mut Pool, tensor: &mut DlTensor, model: &HandleModel) {
    let region = &model.region;
    match pool.input.choose(WriteOperation::ALL) {
        operation @ (WriteOperation::AsSliceMut | WriteOperation::TryIntoSliceMut) => {
            let actual =
                if operation == WriteOperation::AsSliceMut { tensor.as_slice_mut::<T>() } else { tensor.try_into() };
            let expected = region.check_contiguous().and_then(|()| model.take_view_mut(T::DTYPE));
            if let Some((slice, ())) = verify(actual, expected) {
                views::use_slice_mut(pool, slice, region);
            }
        }
        WriteOperation::ViewMut => {
            if let Some((view, ())) = verify(tensor.view_mut::<T>(), model.take_view_mut(T::DTYPE)) {
                views::use_strided_view_mut(pool, view, region);
            }
        }
        WriteOperation::ArrayViewMut => {
            if let Some((view, ())) = verify(ArrayViewMutD::<T>::try_from(tensor), model.take_view_mut(T::DTYPE)) {
                views::use_array_view_mut(pool, view, region);
            }
        }
        WriteOperation::WithDlTensorMut => {
            let borrow = model.begin_write();
            let actual =
                tensor.with_dltensor_mut(|header| borrow.is_ok().then(|| views::use_header_mut(pool, header, region)));
            verify(actual, borrow);
        }
        WriteOperation::Guard => {
            model.end_views();
            guards::push_guard_mut::<T>(pool, tensor.try_into(), model.clone_handle());
        }
        WriteOperation::CopyFrom => check_copy_from(pool, tensor, model, T::DTYPE),
    }
}

/// Copies from a handle in the pool, or from a new tensor of `dtype`.
fn check_copy_from(pool: &mut Pool, tensor: &mut DlTensor, model: &HandleModel, dtype: DType) {
    let (region, index) = (&model.region, pool.input.choose_index(8));
    let bytes = pool.input.generate_bytes(dtype, region.len());
    let new_source =
        with_type!(dtype, T => DlTensor::from_shape_iter(&region.shape, decode_values::<T>(&bytes))).unwrap();
    let new_region = pool.track_region(new_source.data_ptr().addr(), dtype, &region.shape, bytes);
    let new_source = Handle { tensor: new_source, model: HandleModel::from_buffer(new_region) };

    let handles = pool.values.iter().filter_map(|value| value.as_handle());
    let mut candidates = handles.filter(|handle| index == 7 || handle.model.region.shape == region.shape);
    let source = candidates.nth(index % 7).unwrap_or(&new_source);
    let predict = || {
        region.check_dtype(source.model.region.dtype)?;
        require(region.shape == source.model.region.shape, Failure::Shape)?;
        let _borrow = model.begin_write()?;
        source.model.begin_read().map(|_| region.write(&source.model.region.read_normalized()))
    };
    verify(tensor.copy_from(&source.tensor), predict());
}

fn consume_as<T: Element>(pool: &mut Pool, Handle { tensor, model }: Handle) {
    let (policy, cpu) = (Policy::PreferMove, &candle_core::Device::Cpu);
    match pool.input.choose(ConsumeOperation::ALL) {
        ConsumeOperation::Guard => guards::push_guard::<T>(pool, tensor.try_into(), model),
        ConsumeOperation::GuardMut => guards::push_guard_mut::<T>(pool, tensor.try_into(), model),
        ConsumeOperation::IntoContiguous => {
            if model.region.is_contiguous() && model.region.is_aligned() && model.check_unshared().is_ok() {
                pool.push(Handle { tensor: tensor.into_contiguous().unwrap(), model });
            } else {
                check_copy(pool, &model.region, tensor.into_contiguous(), model.begin_read());
            }
        }
        ConsumeOperation::IntoVec => check_conversion(pool, &model, policy, Vec::<T>::try_from(tensor)),
        ConsumeOperation::IntoArray => check_conversion(pool, &model, policy, ArrayD::<T>::try_from(tensor)),
        ConsumeOperation::IntoTensor => check_conversion(pool, &model, policy, Tensor::try_from(tensor)),
        ConsumeOperation::IntoCandle => check_conversion(pool, &model, policy, tensor.into_candle(cpu)),
        ConsumeOperation::IntoVecNoCopy => check_move(pool, model, tensor.into_vec_no_copy::<T>()),
        ConsumeOperation::IntoArrayNoCopy => check_move(pool, model, tensor.into_array_no_copy::<T, IxDyn>()),
        ConsumeOperation::IntoCandleNoCopy => check_move(pool, model, tensor.into_candle_no_copy()),
        ConsumeOperation::Lend => candle::lend_handle(pool, Handle { tensor, model }),
    }
}
