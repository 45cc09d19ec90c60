//! Creates the values that own a new allocation.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::Var;
use dlbridge::prelude::*;
use dlbridge::{Access, DType};
use ndarray::ArrayD;

use super::arrays::{Reference, push_shared};
use super::candle::{Variable, create_tensor, get_data_pointer};
use super::convert::{Target, push_aligned};
use super::handle::Handle;
use super::managed::{Foreign, SourceKind, create_producer, push_managed};
use crate::common;
use crate::model::{Failure, HandleModel, Owner, TensorModel, require, verify};
use crate::pool::Pool;
use crate::scalar::{DTYPES, decode_values};

define_operations! {
    Source = [
        Handle, Vec, Array, ArcSlice, Zeros, FromShapeIter, FromOwner, FromOwnerMut, Foreign, ForeignManaged, Tensor,
        Var,
    ]
}

pub fn create_source(pool: &mut Pool) {
    // Candle's sources have the most states, so they are listed several times.
    let sources = [Source::ALL, &[Source::Tensor, Source::Tensor, Source::Tensor, Source::Var]].concat();
    let (source, dtype) = (pool.input.choose(&sources), pool.input.choose(&DTYPES));
    let is_candle = matches!(source, Source::Tensor | Source::Var);
    with_type!(if is_candle && dtype == DType::BOOL { DType::U8 } else { dtype }, T => create_typed::<T>(pool, source));
}

fn create_typed<T: Element>(pool: &mut Pool, source: Source) {
    let (dtype, shape) = (T::DTYPE, &pool.input.choose_shape()[..]);
    let len = shape.iter().product();
    let bytes = pool.input.generate_bytes(dtype, len);
    let values = decode_values::<T>(&bytes);
    let address = values.as_ptr().addr();
    match source {
        Source::Handle => {
            let model = HandleModel::from_buffer(pool.track_region(address, dtype, shape, bytes));
            pool.push(Handle { tensor: ArrayD::from_shape_vec(shape, values).unwrap().into(), model });
        }
        Source::Vec => {
            let region = pool.track_region(address, dtype, shape, bytes);
            Target::push(values, pool, region);
        }
        Source::Array => {
            let region = pool.track_region(address, dtype, shape, bytes);
            Target::push(ArrayD::from_shape_vec(shape, values).unwrap(), pool, region);
        }
        Source::ArcSlice => {
            let values = Arc::<[T]>::from(values);
            let region = pool.track_region(values.as_ptr().addr(), dtype, &[len], bytes);
            push_shared(pool, Reference::Slice(values), region);
        }
        Source::Zeros => {
            let tensor = DlTensor::zeros(shape, dtype).unwrap();
            let region = pool.track_region(tensor.data_ptr().addr(), dtype, shape, vec![0; bytes.len()]);
            push_aligned(pool, tensor, region);
        }
        Source::FromShapeIter => {
            let shape = pool.input.choose_shape_of_len(len);
            let actual = match pool.input.choose(&["exact size hint", "inexact size hint"]) {
                "exact size hint" => DlTensor::from_shape_iter(&shape, values),
                _ => DlTensor::from_shape_iter(&shape, values.into_iter().filter(|_| true)),
            };
            if let Some((tensor, ())) = verify(actual, require(shape.iter().product::<usize>() == len, Failure::Layout))
            {
                let region = pool.track_region(tensor.data_ptr().addr(), dtype, &shape, bytes);
                push_aligned(pool, tensor, region);
            }
        }
        Source::FromOwner | Source::FromOwnerMut => {
            let (drop_count, token) = pool.track_owner();
            let owner = (ArrayD::from_shape_vec(shape, values).unwrap(), drop_count.guard());
            let (tensor, access) = match source {
                Source::FromOwner => (DlTensor::from_owner(owner, |owner| (&owner.0).into()), Access::Shared),
                _ => (DlTensor::from_owner_mut(owner, |owner| (&mut owner.0).into()), Access::Writable),
            };
            let region = pool.track_region(address, dtype, shape, bytes);
            pool.push(Handle { tensor, model: HandleModel::new(region, access, Owner::opaque(token)) });
        }
        Source::Foreign | Source::ForeignManaged => create_foreign(pool, dtype, shape, bytes, source),
        Source::Tensor => {
            let tensor = create_tensor(dtype, shape, &bytes);
            let region = pool.track_region(tensor.get_address(), dtype, shape, bytes);
            tensor.push(pool, region);
        }
        Source::Var => {
            let var = Var::from_tensor(&create_tensor(dtype, shape, &bytes)).unwrap();
            let mut model =
                TensorModel::new(pool.track_region(get_data_pointer(&var).addr(), dtype, shape, bytes), None);
            model.is_variable = true;
            pool.push(Variable { var, model });
        }
    }
}

/// Foreign memory, whose elements may be misaligned or invalid `bool`s.
fn create_foreign(pool: &mut Pool, dtype: DType, shape: &[usize], mut bytes: Vec<u8>, source: Source) {
    let byte_offset = pool.input.choose(&[0, 0, 4, 1]);
    bytes.splice(..0, vec![0; byte_offset]);
    if pool.input.choose_index(8) == 7 {
        bytes.last_mut().into_iter().for_each(|byte| *byte = 2);
    }
    let memory = common::Memory::new(&bytes);
    let data = memory.ptr();
    let mut region = pool.track_region(data.addr(), dtype, shape, bytes);
    region.offset = byte_offset as isize;
    let mut producer = create_producer(memory, data, &region);
    producer.byte_offset = byte_offset as u64;
    let foreign = Foreign { producer, region, keep_alive: Rc::new(()) };
    if source == Source::Foreign {
        return pool.push(foreign);
    }
    // The views of a foreign managed tensor are not tracked, so its memory has no other import.
    let access = pool.input.choose(&[Access::Writable, Access::ReadOnly, Access::Unknown]);
    let (producer, model) = foreign.prepare_import(pool, access);
    if access == Access::Unknown {
        // SAFETY: the pointer is a new managed tensor, and nothing else accesses its memory.
        push_managed(pool, unsafe { LegacyManagedTensor::from_raw(producer.raw_legacy()) }, model, SourceKind::Unowned);
    } else {
        // SAFETY: the pointer is a new managed tensor, and nothing else accesses its memory.
        push_managed(pool, unsafe { ManagedTensor::from_raw(producer.raw()) }, model, SourceKind::Unowned);
    }
}
