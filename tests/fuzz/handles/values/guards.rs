//! The operations on `DlArray` and `DlArrayMut`.

use std::rc::Rc;

use dlbridge::Error;
use dlbridge::prelude::*;

use super::convert::Target;
use super::handle::{Handle, check_handle, read_handle};
use super::managed::push_export;
use super::views::{check_array, use_array_view, use_array_view_mut};
use crate::model::{Borrow, Failure, HandleModel, ReadGuard, Region, verify};
use crate::pool::{Pool, Value};

define_operations! { Operation = [View, ReadHandle, IntoHandle, IntoManaged, Clone, ToOwned] }
define_operations! { MutOperation = [View, ReadHandle, IntoHandle, IntoManaged] }

struct Guard<T: Element> {
    array: DlArray<T>,
    model: HandleModel,
    /// The handle's elements, or their snapshot.
    region: Region,
    /// `None` for a snapshot, which neither borrows nor locks its source.
    read_guard: Option<ReadGuard>,
}

struct GuardMut<T: Element> {
    array: DlArrayMut<T>,
    model: HandleModel,
    _borrow: Option<Rc<Borrow>>,
}

/// Checks `actual`, the result of converting the handle that `model` describes.
#[track_caller]
pub fn push_guard<T: Element>(pool: &mut Pool, actual: Result<DlArray<T>, Error>, model: HandleModel) {
    model.end_views();
    let is_snapshot = model.check_unshared() == Err(Failure::Variable);
    if let Some((array, read_guard)) = verify(actual, model.begin_typed_read(T::DTYPE)) {
        let region =
            if is_snapshot { pool.track_copy(array.as_ptr().addr(), &model.region) } else { model.region.clone() };
        pool.push(Guard { array, model, region, read_guard: (!is_snapshot).then_some(read_guard) });
    }
}

#[track_caller]
pub fn push_guard_mut<T: Element>(pool: &mut Pool, actual: Result<DlArrayMut<T>, Error>, model: HandleModel) {
    if !model.is_write_predictable() {
        return;
    }
    if let Some((array, _borrow)) = verify(actual, model.begin_typed_write(T::DTYPE)) {
        pool.push(GuardMut { array, model, _borrow });
    }
}

impl<T: Element> Value for Guard<T> {
    fn get_region(&self) -> Region {
        self.region.clone()
    }

    fn check(&self) {
        assert!(!self.region.is_borrowed_exclusively(), "a mutable view aliases a `DlArray`");
        check_array(&self.array, &self.region);
        check_handle(self.array.tensor(), &self.model);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        match pool.input.choose(Operation::ALL) {
            Operation::View => use_array_view(pool, self.array.view(), &self.region),
            Operation::ReadHandle => read_handle(pool, self.array.as_ref(), &self.model),
            Operation::IntoHandle => {
                self.model.end_views();
                return pool.push(Handle { tensor: self.array.into(), model: self.model });
            }
            Operation::IntoManaged => {
                let Self { array, model, read_guard, .. } = *self;
                drop(read_guard);
                return with_abi!(pool.input, M => push_export::<M>(pool, array.into(), model));
            }
            Operation::Clone => pool.push(Self {
                array: self.array.clone(),
                model: self.model.clone_handle(),
                region: self.region.clone(),
                read_guard: self.read_guard.clone(),
            }),
            Operation::ToOwned => {
                // ndarray chooses the order of the copy.
                let copy = self.array.to_owned();
                let copy = if copy.is_standard_layout() { copy } else { copy.as_standard_layout().into_owned() };
                let region = pool.track_copy(copy.get_address(), &self.region);
                copy.push(pool, region);
            }
        }
        pool.push(*self);
    }
}

impl<T: Element> Value for GuardMut<T> {
    fn get_region(&self) -> Region {
        self.model.region.clone()
    }

    fn check(&self) {
        check_array(&self.array, &self.model.region);
    }

    fn step(mut self: Box<Self>, pool: &mut Pool) {
        match pool.input.choose(MutOperation::ALL) {
            MutOperation::View => use_array_view_mut(pool, self.array.view_mut(), &self.model.region),
            MutOperation::ReadHandle => read_handle(pool, self.array.as_ref(), &self.model),
            MutOperation::IntoHandle => {
                self.model.end_views();
                return pool.push(Handle { tensor: self.array.into(), model: self.model });
            }
            MutOperation::IntoManaged => {
                return with_abi!(pool.input, M => push_export::<M>(pool, self.array.into(), self.model));
            }
        }
        pool.push(*self);
    }
}
