//! Checks the conversions to `Vec`, `Array` and Candle's `Tensor`, and pushes their results.

use candle_core::Tensor;
use dlbridge::{DlTensor, Element, Error, NotMoved};
use ndarray::ArrayD;

use super::arrays::{OwnedArray, OwnedVec};
use super::candle::{CandleTensor, get_data_pointer};
use super::handle::Handle;
use crate::model::{Expected, HandleModel, Outcome, Policy, Region, TargetKind, TensorModel, verify};
use crate::pool::Pool;

pub trait Target: Sized {
    const KIND: TargetKind;

    fn get_address(&self) -> usize;

    fn push(self, pool: &mut Pool, region: Region);

    fn push_original(self, _: &mut Pool, _: TensorModel) {
        unreachable!("only a Candle tensor has an original storage")
    }
}

impl<T: Element> Target for Vec<T> {
    const KIND: TargetKind = TargetKind::Vec(T::DTYPE);

    fn get_address(&self) -> usize {
        self.as_ptr().addr()
    }

    fn push(self, pool: &mut Pool, region: Region) {
        // A vector starts at the start of its allocation.
        region.memory.is_padded.set(false);
        pool.push(OwnedVec { values: self, region: region.reshape(region.dtype, &[region.len()]) });
    }
}

impl<T: Element> Target for ArrayD<T> {
    const KIND: TargetKind = TargetKind::Array(T::DTYPE);

    fn get_address(&self) -> usize {
        self.as_ptr().addr()
    }

    fn push(self, pool: &mut Pool, region: Region) {
        pool.push(OwnedArray { array: self, region });
    }
}

impl Target for Tensor {
    const KIND: TargetKind = TargetKind::Candle;

    fn get_address(&self) -> usize {
        get_data_pointer(self).addr()
    }

    fn push(self, pool: &mut Pool, region: Region) {
        self.push_original(pool, TensorModel::new(region, None));
    }

    fn push_original(self, pool: &mut Pool, model: TensorModel) {
        pool.push(CandleTensor { tensor: self, model });
    }
}

/// Checks `actual`, the result of converting the value that `model` describes.
#[track_caller]
pub fn check_conversion<C: Target>(pool: &mut Pool, model: &HandleModel, policy: Policy, actual: Result<C, Error>) {
    if let Some((target, outcome)) = verify(actual, model.predict_conversion(C::KIND, policy)) {
        push_target(pool, &model.region, target, outcome);
    }
}

/// As [`check_conversion`], for a `_no_copy` method. After an error, the handle returns to the pool.
#[track_caller]
pub fn check_move<C: Target>(pool: &mut Pool, model: HandleModel, actual: Result<C, NotMoved>) {
    match (actual, model.predict_conversion(C::KIND, Policy::RequireMove)) {
        (Ok(target), Ok(Outcome::MoveOrCopy)) => push_target(pool, &model.region, target, Outcome::Move),
        (Ok(target), Ok(outcome)) => push_target(pool, &model.region, target, outcome),
        (Err(error), Ok(Outcome::MoveOrCopy) | Err(_)) => pool.push(Handle { tensor: error.tensor, model }),
        (Ok(_), Err(failure)) => panic!("expected the error {failure:?}, but the buffer moved"),
        (Err(error), Ok(_)) => panic!("expected a move, found {error:?}"),
    }
}

fn push_target<C: Target>(pool: &mut Pool, source: &Region, target: C, outcome: Outcome) {
    let is_moved = match outcome {
        Outcome::Original(model) => return target.push_original(pool, model),
        Outcome::Move => true,
        Outcome::Copy => false,
        Outcome::MoveOrCopy => target.get_address() == source.get_address(),
    };
    if is_moved && !matches!(C::KIND, TargetKind::Array(_)) {
        source.memory.buffer_size.set(source.offset as usize + source.count_bytes());
    }
    if is_moved {
        return target.push(pool, source.clone());
    }
    let region = pool.track_copy(target.get_address(), source);
    pool.sample_copy(|pool| target.push(pool, region));
}

/// Checks `actual`, the result of a `copy` method on `source`.
#[track_caller]
pub fn check_copy<E>(pool: &mut Pool, source: &Region, actual: Result<DlTensor, Error>, expected: Expected<E>) {
    if let Some((copy, _)) = verify(actual, expected) {
        let region = pool.track_copy(copy.data_ptr().addr(), source);
        pool.sample_copy(|pool| push_aligned(pool, copy, region));
    }
}

/// Pushes a new tensor that must be aligned to 64 bytes.
pub fn push_aligned(pool: &mut Pool, tensor: DlTensor, region: Region) {
    assert!(tensor.data_ptr().addr().is_multiple_of(64), "expected an address that is aligned to 64 bytes");
    region.memory.is_padded.set(true);
    pool.push(Handle { tensor, model: HandleModel::from_buffer(region) });
}
