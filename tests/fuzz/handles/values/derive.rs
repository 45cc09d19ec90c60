//! The methods that give a handle another shape, part or dtype, with valid and invalid arguments.

use std::ops::Bound;

use dlbridge::{Access, DType};

use super::handle::Handle;
use crate::common::size;
use crate::input::{Input, trace};
use crate::model::{Expected, Failure, HandleModel, Region, require, verify};
use crate::pool::Pool;
use crate::scalar::DTYPES;

define_operations! {
    Operation = [
        WithShape, WithStrides, Permute, SliceAxis, Split, Reinterpret, IntoBytes, BytesAs, IntoReadOnly,
        AssumeWritable,
    ]
}

/// Usually an axis of `region`.
fn choose_axis(input: &mut Input, region: &Region) -> (usize, Option<usize>) {
    let index = input.choose_index(32);
    let axis = if index == 31 { region.shape.len() } else { index % region.shape.len().max(1) };
    (axis, region.shape.get(axis).copied())
}

fn predict_reshape(region: &Region, dtype: DType, shape: &[usize]) -> Expected<Region> {
    region.check_contiguous()?;
    let reshaped = region.reshape(dtype, shape);
    require(reshaped.count_bytes() == region.count_bytes(), Failure::Layout).map(|()| reshaped)
}

fn predict_restride(region: &Region, shape: &[usize], strides: &[isize], offset: usize) -> Expected<Region> {
    region.check_contiguous()?;
    let offset = region.offset + (offset * size(region.dtype)) as isize;
    let part = Region { shape: shape.into(), strides: strides.into(), offset, ..region.clone() };
    let bounds = region.offset..region.offset + region.count_bytes() as isize;
    require(part.list_element_offsets().iter().all(|offset| bounds.contains(offset)), Failure::Layout).map(|()| part)
}

pub fn derive_handle(pool: &mut Pool, Handle { tensor, model }: Handle) {
    let (input, region) = (&mut pool.input, &model.region);
    let (actual, expected) = match input.choose(Operation::ALL) {
        Operation::WithShape => {
            let shape = input.choose_shape_of_len(region.len());
            (tensor.with_shape(&shape), predict_reshape(region, region.dtype, &shape))
        }
        Operation::WithStrides => {
            let rank = input.choose_index(4);
            let choose_axis = |_| (input.choose(&[2, 3, 1, 4, 2, 0]), input.choose(&[1, 2, 3, 4, 6, 0, -1, -2, -4, 5]));
            let (shape, strides): (Vec<usize>, Vec<isize>) = (0..rank).map(choose_axis).unzip();
            let offset = input.choose_index(region.len() + 2);
            (tensor.with_strides(&shape, &strides, offset), predict_restride(region, &shape, &strides, offset))
        }
        Operation::Permute => {
            let rank = region.shape.len();
            let mut order = Vec::from_iter(0..rank);
            (1..rank).for_each(|axis| order.swap(axis, input.choose_index(axis + 1)));
            if input.choose_index(16) == 15 {
                order.push(0);
                order.drain(..usize::from(rank > 1));
            }
            let is_valid = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
            (tensor.permute(&order), require(is_valid, Failure::Layout).map(|()| region.permute(&order)))
        }
        Operation::SliceAxis => {
            let (axis, extent) = choose_axis(input, region);
            let limit = extent.unwrap_or(0) + 1;
            let (start, end) = (input.choose_index(limit), (2 * limit - input.choose_index(limit + 1)) % (limit + 1));
            let step = input.choose(&[1, 2, -1, 1, 3, -2, 1, 0]);
            let bounds = match (input.choose_bool(), start.checked_sub(1), end.checked_sub(1)) {
                (true, Some(before), Some(last)) => (Bound::Excluded(before), Bound::Included(last)),
                (true, None, _) if Some(end) == extent => (Bound::Unbounded, Bound::Unbounded),
                _ => (Bound::Included(start), Bound::Excluded(end)),
            };
            trace((axis, bounds));
            let is_valid = extent.is_some_and(|extent| start <= end && end <= extent) && step != 0;
            let expected = require(is_valid, Failure::Layout).map(|()| region.slice(axis, start, end, step));
            (tensor.slice_axis(axis, bounds, step), expected)
        }
        Operation::Split => {
            let (axis, extent) = choose_axis(input, region);
            let first_len = input.choose_index(extent.unwrap_or(0) + 2);
            let lengths = [first_len, extent.unwrap_or(0).saturating_sub(first_len)];
            let expected = require(extent == Some(lengths[0] + lengths[1]), Failure::Layout);
            if let Some((parts, ())) = verify(tensor.split(axis, &lengths), expected) {
                assert_eq!(parts.len(), lengths.len());
                for ((tensor, start), len) in parts.into_iter().zip([0, first_len]).zip(lengths) {
                    pool.push(Handle { tensor, model: model.derive(region.slice(axis, start, start + len, 1)) });
                }
            }
            return;
        }
        Operation::Reinterpret => {
            let dtype = input.choose(&DTYPES);
            let expected = require(size(dtype) == size(region.dtype), Failure::UnsupportedDType);
            (tensor.reinterpret(dtype), expected.map(|()| Region { dtype, ..region.clone() }))
        }
        Operation::IntoBytes => (tensor.into_bytes(), predict_reshape(region, DType::U8, &[region.count_bytes()])),
        Operation::BytesAs => {
            let dtype = input.choose(&DTYPES);
            let shape = input.choose_shape_of_len(region.len() / size(dtype));
            let expected = region.check_dtype(DType::U8).and_then(|()| predict_reshape(region, dtype, &shape));
            (tensor.bytes_as(dtype, &shape), expected)
        }
        Operation::IntoReadOnly => {
            let model = match model.get_access() {
                Access::ReadOnly => model,
                Access::Shared => derive_with_access(model, Access::Shared),
                _ => derive_with_access(model, Access::ReadOnly),
            };
            return pool.push(Handle { tensor: tensor.into_read_only(), model });
        }
        Operation::AssumeWritable => {
            let model =
                if model.access == Access::Unknown { derive_with_access(model, Access::Writable) } else { model };
            // SAFETY: every legacy producer in this target allows writes.
            return pool.push(Handle { tensor: unsafe { tensor.assume_writable() }, model });
        }
    };
    if let Some((tensor, region)) = verify(actual, expected) {
        pool.push(Handle { tensor, model: model.derive(region) });
    }
}

fn derive_with_access(model: HandleModel, access: Access) -> HandleModel {
    let mut derived = model.derive(model.region.clone());
    derived.access = access;
    derived
}
