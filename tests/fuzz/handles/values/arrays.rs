//! The operations on vectors and on owned or reference-counted arrays.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::Device;
use dlbridge::prelude::*;
use dlbridge::{Access, Managed};
use ndarray::{ArcArray, Array1, ArrayD, ArrayViewD, Axis, IxDyn, Slice};

use super::convert::check_conversion;
use super::handle::Handle;
use super::managed::{ManagedStruct, SourceKind, push_export, push_managed};
use super::views::{check_array, use_array_view, use_array_view_mut, use_slice, use_slice_mut};
use crate::model::{HandleModel, Owner, Policy, Region};
use crate::pool::{Pool, Value};

define_operations! { VecOperation = [IntoHandle, IntoManaged, BoxIntoHandle, BoxIntoManaged, IntoArray, View, ViewMut] }
define_operations! {
    ArrayOperation = [
        IntoHandle, IntoManaged, IntoCandle, IntoArcArray, IntoArc, Transpose, Slice, View, ViewMut,
    ]
}
define_operations! { SharedOperation = [IntoHandle, IntoManaged, Clone, View] }

pub struct OwnedVec<T> {
    pub values: Vec<T>,
    pub region: Region,
}

impl<T: Element> Value for OwnedVec<T> {
    fn get_region(&self) -> Region {
        self.region.clone()
    }

    fn check(&self) {
        assert!(self.region.memory.find_all_borrows().is_empty(), "a borrow outlives the move of its buffer");
        self.region.assert_layout(T::DTYPE, self.values.as_ptr().addr(), &[self.values.len()], &[1]);
        self.region.assert_bytes(self.values.as_ptr().cast());
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        let Self { mut values, region } = *self;
        let (model, source) = (HandleModel::from_buffer(region.clone()), SourceKind::Buffer);
        // With spare capacity, `into_boxed_slice` would reallocate.
        let can_box = values.len() == values.capacity();
        match pool.input.choose(VecOperation::ALL) {
            VecOperation::BoxIntoHandle if can_box => {
                pool.push(Handle { tensor: values.into_boxed_slice().into(), model })
            }
            VecOperation::BoxIntoManaged if can_box => {
                with_abi!(pool.input, M => push_managed::<M>(pool, values.into_boxed_slice().into(), model, source));
            }
            VecOperation::IntoHandle | VecOperation::BoxIntoHandle => {
                pool.push(Handle { tensor: values.into(), model })
            }
            VecOperation::IntoManaged | VecOperation::BoxIntoManaged => {
                with_abi!(pool.input, M => push_managed::<M>(pool, values.into(), model, source));
            }
            VecOperation::IntoArray => pool.push(OwnedArray { array: Array1::from(values).into_dyn(), region }),
            VecOperation::View => {
                use_slice(pool, &values, &region);
                pool.push(Self { values, region });
            }
            VecOperation::ViewMut => {
                use_slice_mut(pool, &mut values, &region);
                pool.push(Self { values, region });
            }
        }
    }
}

pub struct OwnedArray<T> {
    pub array: ArrayD<T>,
    pub region: Region,
}

impl<T: Element> Value for OwnedArray<T> {
    fn get_region(&self) -> Region {
        self.region.clone()
    }

    fn check(&self) {
        assert!(self.region.memory.find_all_borrows().is_empty(), "a borrow outlives the move of its buffer");
        check_array(&self.array, &self.region);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        let Self { mut array, mut region } = *self;
        let (model, rank) = (HandleModel::from_buffer(region.clone()), region.shape.len());
        match pool.input.choose(ArrayOperation::ALL) {
            ArrayOperation::IntoHandle => return pool.push(Handle { tensor: array.into(), model }),
            ArrayOperation::IntoManaged => {
                return with_abi!(pool.input, M => push_managed::<M>(pool, array.into(), model, SourceKind::Buffer));
            }
            ArrayOperation::IntoCandle => {
                return check_conversion(pool, &model, Policy::PreferMove, array.into_candle(&Device::Cpu));
            }
            ArrayOperation::IntoArcArray => return push_shared(pool, Reference::ArcArray(array.into_shared()), region),
            ArrayOperation::IntoArc => return push_shared(pool, Reference::Arc(Arc::new(array)), region),
            ArrayOperation::Transpose => {
                (array, region) = (array.reversed_axes(), region.permute(&Vec::from_iter((0..rank).rev())));
            }
            ArrayOperation::Slice if rank == 0 => {}
            ArrayOperation::Slice => {
                let axis = pool.input.choose_index(rank);
                let (start, step) = (pool.input.choose_index(region.shape[axis]), pool.input.choose(&[1, -1, 2, -2]));
                array.slice_axis_inplace(Axis(axis), Slice::new(start as isize, None, step));
                region = region.slice(axis, start, region.shape[axis], step);
            }
            ArrayOperation::View => use_array_view(pool, array.view(), &region),
            ArrayOperation::ViewMut => use_array_view_mut(pool, array.view_mut(), &region),
        }
        pool.push(Self { array, region });
    }
}

#[derive(Clone)]
pub enum Reference<T> {
    Slice(Arc<[T]>),
    ArcArray(ArcArray<T, IxDyn>),
    Arc(Arc<ArrayD<T>>),
}

impl<T: Element> Reference<T> {
    fn view(&self) -> ArrayViewD<'_, T> {
        match self {
            Self::Slice(values) => ndarray::aview1(values).into_dyn(),
            Self::ArcArray(array) => array.view(),
            Self::Arc(array) => array.view(),
        }
    }

    fn into_handle(self) -> DlTensor {
        match self {
            Self::Slice(values) => values.into(),
            Self::ArcArray(array) => array.into(),
            Self::Arc(array) => array.into(),
        }
    }

    fn into_managed<M: ManagedStruct>(self) -> Managed<'static, M> {
        match self {
            Self::Slice(values) => values.into(),
            Self::ArcArray(array) => array.into(),
            Self::Arc(array) => array.into(),
        }
    }
}

#[derive(Clone)]
struct SharedArray<T> {
    reference: Reference<T>,
    region: Region,
    /// Has the same count as `reference`.
    token: Rc<()>,
}

pub fn push_shared<T: Element>(pool: &mut Pool, reference: Reference<T>, region: Region) {
    pool.push(SharedArray { reference, region, token: Rc::new(()) });
}

impl<T: Element> SharedArray<T> {
    fn into_parts(self) -> (Reference<T>, HandleModel) {
        let access = if Rc::strong_count(&self.token) == 1 { Access::Writable } else { Access::Shared };
        let is_slice = matches!(self.reference, Reference::Slice(_));
        let owner = if is_slice { Owner::opaque(self.token) } else { Owner::SharedArray(self.token) };
        (self.reference, HandleModel::new(self.region, access, owner))
    }
}

impl<T: Element> Value for SharedArray<T> {
    fn get_region(&self) -> Region {
        self.region.clone()
    }

    fn check(&self) {
        assert!(!self.region.is_borrowed_exclusively(), "a mutable view aliases a shared array");
        check_array(&self.reference.view(), &self.region);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        match pool.input.choose(SharedOperation::ALL) {
            SharedOperation::IntoHandle => {
                let (reference, model) = self.into_parts();
                return pool.push(Handle { tensor: reference.into_handle(), model });
            }
            SharedOperation::IntoManaged => {
                let (reference, model) = self.into_parts();
                return with_abi!(pool.input, M => push_export::<M>(pool, reference.into_managed(), model));
            }
            SharedOperation::Clone => pool.push((*self).clone()),
            SharedOperation::View => use_array_view(pool, self.reference.view(), &self.region),
        }
        pool.push(*self);
    }
}
