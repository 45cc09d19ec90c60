//! The operations on managed tensors of both ABIs, and on the foreign headers that re-export them.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;
use dlbridge::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_READ_ONLY as READ_ONLY, DLTensor};
use dlbridge::prelude::*;
use dlbridge::{Abi, Access, Managed};
use ndarray::{ArrayD, ArrayViewD, ArrayViewMutD};

use super::convert::{check_conversion, check_copy};
use super::guards::{push_guard, push_guard_mut};
use super::handle::Handle;
use super::views;
use crate::common::Producer;
use crate::model::{Borrow, BorrowKind, Expected, Failure, HandleModel, Owner, Policy, Region, require, verify};
use crate::pool::{Pool, Value};

define_operations! { Operation = [Use, Consume, IntoHandle, IntoGuard, RawRoundTrip, Reexport] }
define_operations! {
    UseOperation = [
        Debug, RunSteps, WithView, ArrayView, ArrayViewMut, DlView, Copy, ToVec, ToArray, ToTensor,
    ]
}
define_operations! { ConsumeTarget = [Vec, Array, Tensor] }
define_operations! { ExportOperation = [IntoManaged, RawRoundTrip, LegacyRawRoundTrip] }
define_operations! { ForeignOperation = [Import, ImportReadOnly, ImportLegacy] }

/// Reads a managed struct as a C consumer does.
pub trait ManagedStruct: Abi {
    /// The header, and the read-only flag if the ABI has one.
    fn read_fields(&self) -> (DLTensor, Option<bool>);
}

impl ManagedStruct for DLManagedTensorVersioned {
    fn read_fields(&self) -> (DLTensor, Option<bool>) {
        (self.dl_tensor, Some(self.flags & READ_ONLY != 0))
    }
}

impl ManagedStruct for DLManagedTensor {
    fn read_fields(&self) -> (DLTensor, Option<bool>) {
        (self.dl_tensor, None)
    }
}

fn read_fields<M: ManagedStruct>(managed: &Managed<'_, M>) -> (DLTensor, Option<bool>) {
    // SAFETY: the struct is valid until `managed` is dropped.
    unsafe { &*managed.as_ptr() }.read_fields()
}

#[derive(Clone, Copy, PartialEq)]
pub enum SourceKind {
    Handle,
    Buffer,
    /// A view, or a foreign producer.
    Unowned,
}

struct ManagedModel {
    handle: HandleModel,
    source: SourceKind,
    /// The access when it was created, which decides the read-only flag.
    access: Access,
    export_borrow: Option<Rc<Borrow>>,
}

impl ManagedModel {
    fn new(handle: HandleModel, source: SourceKind) -> Self {
        handle.end_views();
        let access = handle.get_access();
        let is_shared = source == SourceKind::Handle && access == Access::Shared;
        let export_borrow = is_shared.then(|| handle.region.add_borrow(BorrowKind::Export));
        Self { handle, source, access, export_borrow }
    }

    fn into_handle(self) -> HandleModel {
        self.handle.end_views();
        drop(self.export_borrow);
        self.handle
    }

    fn take_view_mut(&self, dtype: dlbridge::DType) -> Expected {
        if self.source != SourceKind::Handle {
            self.handle.check_writable()?;
            self.handle.region.check_dtype(dtype)?;
            require(!self.handle.region.may_overlap(), Failure::Overlapping)?;
        }
        self.handle.take_view_mut(dtype)
    }
}

struct OwningManaged<M: Abi> {
    managed: Managed<'static, M>,
    model: ManagedModel,
}

pub fn push_managed<M: ManagedStruct>(
    pool: &mut Pool,
    managed: Managed<'static, M>,
    model: HandleModel,
    source: SourceKind,
) {
    pool.push(OwningManaged { managed, model: ManagedModel::new(model, source) });
}

/// Checks `managed`, the export of the handle that `model` describes.
pub fn push_export<M: ManagedStruct>(pool: &mut Pool, managed: Managed<'static, M>, model: HandleModel) {
    if model.check_memory().is_ok() {
        return push_managed(pool, managed, model, SourceKind::Handle);
    }
    let header = read_fields(&managed).0;
    assert!(header.data.is_null() && header.dtype.bits == 0, "expected an invalid header for a replaced buffer");
    assert!(managed.copy().is_err() && DlTensor::try_from(managed).is_err());
}

pub fn export_handle(pool: &mut Pool, Handle { tensor, model }: Handle) {
    let actual = match pool.input.choose(ExportOperation::ALL) {
        ExportOperation::IntoManaged => return with_abi!(pool.input, M => push_export::<M>(pool, tensor.into(), model)),
        // SAFETY: the pointer is an export that nothing else owns.
        ExportOperation::RawRoundTrip => unsafe { DlTensor::from_raw(tensor.into_raw()) },
        // SAFETY: the pointer is an export that nothing else owns.
        ExportOperation::LegacyRawRoundTrip => unsafe { DlTensor::from_raw_legacy(tensor.into_raw_legacy()) },
    };
    model.end_views();
    if let Some((tensor, ())) = verify(actual, model.check_memory()) {
        pool.push(Handle { tensor, model });
    }
}

/// Applies operations to a managed tensor that borrows `region`.
pub fn use_borrowing<M: ManagedStruct>(pool: &mut Pool, mut managed: Managed<'_, M>, region: &Region, access: Access) {
    let model = ManagedModel::new(views::create_view_model(region, access), SourceKind::Unowned);
    use_managed(pool, &mut managed, &model);
    check_managed(&managed, &model);
    if pool.input.choose_bool() {
        consume_managed(pool, managed, model);
    }
}

fn check_managed<M: ManagedStruct>(managed: &Managed<'_, M>, model: &ManagedModel) {
    let (header, is_read_only) = read_fields(managed);
    model.handle.region.assert_header(&header);
    assert!(
        is_read_only.is_none_or(|is_read_only| is_read_only != (model.access == Access::Writable)),
        "read-only flag"
    );
    if model.handle.is_readable() {
        model.handle.region.assert_bytes(header.data.cast::<u8>().wrapping_add(header.byte_offset as usize));
    }
}

fn use_managed<M: ManagedStruct>(pool: &mut Pool, managed: &mut Managed<'_, M>, model: &ManagedModel) {
    let (handle, region, policy) = (&model.handle, &model.handle.region, Policy::AlwaysCopy);
    let dtype = pool.input.choose_dtype(region.dtype);
    match pool.input.choose(UseOperation::ALL) {
        UseOperation::Debug => assert!(format!("{managed:?}").contains(&format!("{:?}", region.shape))),
        UseOperation::RunSteps => pool.run_nested_steps(),
        UseOperation::WithView => with_type!(dtype, T => {
            let guard = handle.begin_typed_read(dtype);
            let actual = managed.with_view::<T, _>(|view| {
                guard.is_ok().then(|| views::use_strided_view(pool, view, region))
            });
            verify(actual, guard);
        }),
        UseOperation::ArrayView => with_type!(dtype, T => {
            if let Some((view, ())) = verify(ArrayViewD::<T>::try_from(&*managed), handle.take_view(dtype)) {
                views::use_array_view(pool, view, region);
            }
        }),
        UseOperation::ArrayViewMut if !handle.is_write_predictable() => {}
        UseOperation::ArrayViewMut => with_type!(dtype, T => {
            if let Some((view, ())) = verify(ArrayViewMutD::<T>::try_from(managed), model.take_view_mut(dtype)) {
                views::use_array_view_mut(pool, view, region);
            }
        }),
        UseOperation::DlView => {
            if let Some((view, ())) = verify(DlView::try_from(&*managed), handle.take_untyped_view()) {
                views::use_dl_view(pool, view, region);
            }
        }
        UseOperation::Copy => check_copy(pool, region, managed.copy(), handle.begin_read()),
        UseOperation::ToVec => {
            with_type!(dtype, T => check_conversion(pool, handle, policy, Vec::<T>::try_from(&*managed)))
        }
        UseOperation::ToArray => {
            with_type!(dtype, T => check_conversion(pool, handle, policy, ArrayD::<T>::try_from(&*managed)));
        }
        UseOperation::ToTensor => check_conversion(pool, handle, policy, Tensor::try_from(&*managed)),
    }
}

fn consume_managed<M: ManagedStruct>(pool: &mut Pool, managed: Managed<'_, M>, model: ManagedModel) {
    let policy = if model.source == SourceKind::Unowned { Policy::AlwaysCopy } else { Policy::PreferMove };
    let handle = &model.into_handle();
    let dtype = pool.input.choose_dtype(handle.region.dtype);
    match pool.input.choose(ConsumeTarget::ALL) {
        ConsumeTarget::Vec => {
            with_type!(dtype, T => check_conversion(pool, handle, policy, Vec::<T>::try_from(managed)))
        }
        ConsumeTarget::Array => {
            with_type!(dtype, T => check_conversion(pool, handle, policy, ArrayD::<T>::try_from(managed)));
        }
        ConsumeTarget::Tensor => check_conversion(pool, handle, policy, Tensor::try_from(managed)),
    }
}

impl<M: ManagedStruct> Value for OwningManaged<M> {
    fn get_region(&self) -> Region {
        self.model.handle.region.clone()
    }

    fn check(&self) {
        check_managed(&self.managed, &self.model);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        let Self { mut managed, model } = *self;
        match pool.input.choose(Operation::ALL) {
            Operation::Use => use_managed(pool, &mut managed, &model),
            Operation::Consume => return consume_managed(pool, managed, model),
            Operation::IntoHandle => {
                return pool.push(Handle { tensor: managed.try_into().unwrap(), model: model.into_handle() });
            }
            Operation::IntoGuard => {
                let handle = model.into_handle();
                return with_type!(handle.region.dtype, T => match pool.input.choose(&["shared", "mutable"]) {
                    "shared" => push_guard::<T>(pool, managed.try_into(), handle),
                    _ => push_guard_mut::<T>(pool, managed.try_into(), handle),
                });
            }
            Operation::RawRoundTrip => {
                model.handle.end_views();
                // SAFETY: the pointer is a managed tensor that nothing else owns.
                managed = unsafe { Managed::from_raw(managed.into_raw()) };
            }
            // A foreign header on a freed buffer would break the contract of `from_raw`.
            Operation::Reexport if model.handle.check_memory().is_err() => {}
            Operation::Reexport => return reexport_managed(pool, managed, model),
        }
        pool.push(Self { managed, model });
    }
}

/// Passes the export to a foreign producer, which ignores its read-only flag.
fn reexport_managed<M: ManagedStruct>(pool: &mut Pool, managed: Managed<'static, M>, model: ManagedModel) {
    // SAFETY: the pointer is a managed tensor that nothing else owns.
    let managed = unsafe { Managed::<'static, M>::from_raw(managed.into_raw()) };
    model.handle.end_views();
    let (header, region) = (read_fields(&managed).0, model.handle.region.clone());
    let producer = create_producer(Arc::new(managed), header.data.cast(), &region);
    let keep_alive = Rc::new((region.memory.alias_token.clone(), model));
    pool.push(Foreign { producer: Producer { byte_offset: header.byte_offset, ..producer }, region, keep_alive });
}

/// A producer of `region`, whose element at index zero is at `data`.
pub fn create_producer(memory: Arc<dyn Send + Sync>, data: *mut u8, region: &Region) -> Producer {
    let shape = Vec::from_iter(region.shape.iter().map(|&extent| extent as i64));
    let strides = Vec::from_iter(region.strides.iter().map(|&stride| stride as i64));
    Producer::at(memory, data, region.dtype, &shape).strided(&strides, 0)
}

/// Foreign memory that can be imported any number of times.
pub struct Foreign {
    pub producer: Producer,
    pub region: Region,
    pub keep_alive: Rc<dyn std::any::Any>,
}

impl Foreign {
    /// A producer for one import, and the model of that import.
    pub fn prepare_import(&self, pool: &mut Pool, access: Access) -> (Producer, HandleModel) {
        let (deleted, token) = pool.track_owner();
        let flags = if access == Access::ReadOnly { READ_ONLY } else { 0 };
        let model = HandleModel::new(self.region.clone(), access, Owner::opaque((token, self.keep_alive.clone())));
        (Producer { deleted, flags, ..self.producer.clone() }, model)
    }
}

impl Value for Foreign {
    fn get_region(&self) -> Region {
        self.region.clone()
    }

    fn check(&self) {
        if !self.region.is_borrowed_exclusively() {
            self.region.assert_bytes(self.producer.data.wrapping_add(self.producer.byte_offset as usize));
        }
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        let access = match pool.input.choose(ForeignOperation::ALL) {
            ForeignOperation::Import => Access::Writable,
            ForeignOperation::ImportReadOnly => Access::ReadOnly,
            ForeignOperation::ImportLegacy => Access::Unknown,
        };
        let (producer, model) = self.prepare_import(pool, access);
        let tensor = if access == Access::Unknown { producer.import_legacy().unwrap() } else { producer.import() };
        pool.push(*self);
        pool.push(Handle { tensor, model });
    }
}
