//! The rules for whether a conversion to an owned value shares, moves or copies.

use std::rc::Rc;

use dlbridge::DType;

use super::failure::{Expected, Failure, require};
use super::handle::{HandleModel, Owner};
use super::memory::BorrowKind;
use super::storage::TensorModel;
use crate::common::size;

#[derive(Clone, Copy, PartialEq)]
pub enum TargetKind {
    Vec(DType),
    Array(DType),
    Candle,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// From a reference, or from a value that does not own Rust memory.
    AlwaysCopy,
    /// `TryFrom` of an owned value, which moves at least half of a buffer.
    PreferMove,
    /// The `_no_copy` methods.
    RequireMove,
}

pub enum Outcome {
    /// Candle gets its storage back.
    Original(TensorModel),
    Move,
    Copy,
    /// It depends on the alignment padding, or on whether ndarray can represent the offset.
    MoveOrCopy,
}

impl HandleModel {
    pub fn predict_conversion(&self, target: TargetKind, policy: Policy) -> Expected<Outcome> {
        if let TargetKind::Vec(dtype) | TargetKind::Array(dtype) = target {
            self.region.check_dtype(dtype)?;
            if self.region.is_empty() && policy != Policy::AlwaysCopy {
                return Ok(Outcome::Copy);
            }
        } else {
            if policy != Policy::AlwaysCopy {
                self.end_views();
            }
            match self.return_to_candle() {
                Some(Ok(tensor)) => return Ok(Outcome::Original(tensor)),
                Some(Err(_)) => return self.predict_copy(policy),
                None => require(self.region.dtype != DType::BOOL, Failure::UnsupportedDType)?,
            }
            if self.region.is_empty() {
                return self.predict_copy(Policy::AlwaysCopy);
            }
        }
        let outcome = if policy == Policy::AlwaysCopy { None } else { self.predict_move(target, policy) };
        outcome.map_or_else(|| self.predict_copy(policy), Ok)
    }

    /// `None` unless the handle has the layout that Candle gave it.
    pub fn return_to_candle(&self) -> Option<Expected<TensorModel>> {
        let Owner::Candle { tensor, return_borrow } = &mut *self.owner.borrow_mut() else { return None };
        if self.is_derived {
            return None;
        }
        self.end_mutable_view();
        if tensor.is_unique() {
            let memory = &self.region.memory;
            if memory.find_borrows(&self.region.list_span_offsets()).iter().any(|&kind| kind != BorrowKind::Export) {
                return Some(Err(Failure::NeedsCopy));
            }
            let storage = Rc::downgrade(&tensor.storage);
            *return_borrow =
                Some(memory.add_borrow(BorrowKind::Reserved, &self.region.list_byte_offsets(), Some(storage)));
        }
        Some(Ok(tensor.clone().detach()))
    }

    fn predict_copy(&self, policy: Policy) -> Expected<Outcome> {
        require(policy != Policy::RequireMove, Failure::NeedsCopy)?;
        self.begin_read().map(|_| Outcome::Copy)
    }

    /// `None` if the buffer must not move.
    fn predict_move(&self, target: TargetKind, policy: Policy) -> Option<Outcome> {
        let (region, memory) = (&self.region, &self.region.memory);
        let (is_array, is_required) = (matches!(target, TargetKind::Array(_)), policy == Policy::RequireMove);
        if (if is_array { region.may_overlap() } else { !region.is_contiguous() }) || !self.take_buffer() {
            return None;
        }
        let span = region.list_span_offsets();
        let accepts_offset = is_array || (target == TargetKind::Candle && is_required);
        let buffer_size = memory.buffer_size.get();
        let is_allowed = memory.element_size == size(region.dtype)
            && region.is_aligned()
            && (accepts_offset || span[0] == 0)
            && (is_required || 2 * region.count_bytes() >= buffer_size)
            && (region.dtype != DType::BOOL || memory.bytes.borrow()[..buffer_size].iter().all(|&byte| byte <= 1));
        let is_dense = span.len() == region.count_bytes();
        let is_certain =
            if memory.is_padded.get() { is_required && accepts_offset && is_dense } else { is_dense || span[0] == 0 };
        is_allowed.then_some(if is_certain { Outcome::Move } else { Outcome::MoveOrCopy })
    }

    /// Whether nothing else holds the buffer. An owner that gives it up is replaced, even if the move then fails.
    fn take_buffer(&self) -> bool {
        self.end_views();
        let mut owner = self.owner.borrow_mut();
        let is_available = Rc::strong_count(&self.owner) == 1
            && match &*owner {
                Owner::Buffer => true,
                Owner::SharedArray(token) => Rc::strong_count(token) == 1,
                Owner::Candle { tensor, .. } => tensor.is_unique() && self.check_memory().is_ok(),
                Owner::Opaque { .. } | Owner::Lifetime => false,
            };
        if is_available {
            *owner = Owner::Buffer;
        }
        is_available
    }
}
