//! The operations on Candle's tensors and variables, and on loans.

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, StorageRef, Tensor, Var};
use dlbridge::candle::Loan;
use dlbridge::prelude::*;
use dlbridge::{Access, DType};
use ndarray::IxDyn;

use super::convert::check_conversion;
use super::guards::{push_guard, push_guard_mut};
use super::handle::Handle;
use super::managed::{push_export, use_borrowing};
use super::views::use_dl_view;
use crate::model::{
    BorrowKind, Expected, Failure, HandleModel, LentSource, Memory, Policy, Region, TensorModel, require, verify,
};
use crate::pool::{Pool, Value};
use crate::scalar::decode_values;

define_operations! { Operation = [Use, IntoHandle, IntoManaged, IntoGuard, IntoGuardMut, IntoArray] }
define_operations! {
    UseOperation = [
        Clone, Detach, Narrow, Transpose, Broadcast, ToHandle, ToGuard, ToArray, BorrowManaged, UnlockManaged,
        ViewStorage, SliceSet, ReplaceBuffer,
    ]
}
define_operations! { VarOperation = [Set, Use, ToHandle, ToGuard, BorrowManaged, IntoTensor] }

fn get_buffer_pointer(storage: &CpuStorage) -> *const u8 {
    match storage {
        CpuStorage::U8(values) => values.as_ptr(),
        CpuStorage::BF16(values) => values.as_ptr().cast(),
        CpuStorage::F32(values) => values.as_ptr().cast(),
        _ => unreachable!("expected a storage of u8, bf16 or f32"),
    }
}

fn as_cpu_storage(storage: &Storage) -> &CpuStorage {
    let Storage::Cpu(storage) = storage else { unreachable!("expected a storage on the CPU") };
    storage
}

pub fn get_data_pointer(tensor: &Tensor) -> *const u8 {
    let (storage, layout) = tensor.storage_and_layout();
    get_buffer_pointer(as_cpu_storage(&storage)).wrapping_add(layout.start_offset() * tensor.dtype().size_in_bytes())
}

pub fn create_tensor(dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
    let storage = match dtype {
        DType::F32 => CpuStorage::F32(decode_values(bytes)),
        DType::BF16 => CpuStorage::BF16(decode_values(bytes)),
        _ => CpuStorage::U8(decode_values(bytes)),
    };
    Tensor::from_storage(Storage::Cpu(storage), shape, candle_core::op::BackpropOp::none(), false)
}

fn check_tensor(tensor: &Tensor, model: &TensorModel) {
    let (region, data) = (model.get_region(), get_data_pointer(tensor));
    assert!(!region.is_borrowed_exclusively(), "a mutable view aliases a Candle tensor");
    let strides = Vec::from_iter(tensor.stride().iter().map(|&stride| stride as isize));
    region.assert_layout(tensor.dtype().try_into().unwrap(), data.addr(), tensor.dims(), &strides);
    region.assert_bytes(data);
    assert_eq!(tensor.track_op(), model.is_variable, "whether the tensor is in an autograd graph");
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    assert_eq!(lock.is_locked(), model.is_locked(), "whether Candle's lock is held");
}

/// Whether to run an in-place op. If the lock permits one, no view may be live.
fn begin_write(model: &TensorModel) -> bool {
    let region = model.get_region();
    if !model.allows_write() || region.is_empty() {
        return false;
    }
    let has_view =
        region.memory.find_all_borrows().iter().any(|&kind| matches!(kind, BorrowKind::Shared | BorrowKind::Exclusive));
    assert!(!has_view, "Candle can write during a view");
    true
}

/// Writes new values to the model of `region`, and returns them as a tensor.
fn generate_write(pool: &mut Pool, region: &Region) -> Tensor {
    let bytes = pool.input.generate_bytes(region.dtype, region.len());
    region.write(&bytes);
    create_tensor(region.dtype, &region.shape, &bytes)
}

/// A safe op that moves the values to a new buffer, and frees the old one.
struct ReplaceBuffer;

impl InplaceOp1 for ReplaceBuffer {
    fn name(&self) -> &'static str {
        "replace-buffer"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        *storage = storage.clone();
        Ok(())
    }
}

fn replace_buffer(pool: &mut Pool, tensor: &Tensor, model: &TensorModel) {
    if tensor.inplace_op1(&ReplaceBuffer).is_err() {
        assert!(tensor.stride().contains(&0), "Candle is expected to refuse an in-place op only on a broadcast");
        return;
    }
    let region = model.get_region();
    let (old, address) = (&region.memory, get_data_pointer(tensor).addr() - region.offset as usize);
    let new = Memory::new(address, old.element_size, old.bytes.borrow()[..old.buffer_size.get()].into());
    new.is_padded.set(old.is_padded.get());
    old.is_replaced.set(true);
    model.storage.memory.replace(pool.track_memory(new));
}

/// Applies one operation that takes a `&Tensor`.
fn use_tensor(pool: &mut Pool, tensor: &Tensor, model: &TensorModel) {
    let (region, rank) = (model.get_region(), tensor.rank());
    let push_view = |pool: &mut Pool, view: candle_core::Result<Tensor>, region| {
        pool.push(CandleTensor { tensor: view.unwrap(), model: model.create_view(region) });
    };
    let create_handle_model = || HandleModel::from_tensor(model.clone());
    match pool.input.choose(UseOperation::ALL) {
        UseOperation::Narrow | UseOperation::Transpose | UseOperation::SliceSet if rank == 0 => {}
        UseOperation::Clone => push_view(pool, Ok(tensor.clone()), region),
        UseOperation::Detach => pool.push(CandleTensor { tensor: tensor.detach(), model: model.clone().detach() }),
        UseOperation::Narrow => {
            let axis = pool.input.choose_index(rank);
            let start = pool.input.choose_index(region.shape[axis]);
            let len = region.shape[axis] - start - pool.input.choose_index(region.shape[axis] - start + 1);
            push_view(pool, tensor.narrow(axis, start, len), region.slice(axis, start, start + len, 1));
        }
        UseOperation::Transpose => {
            let mut order = Vec::from_iter(0..rank);
            order.swap(0, rank - 1);
            push_view(pool, tensor.transpose(0, rank - 1), region.permute(&order));
        }
        UseOperation::Broadcast => {
            let mut region = region;
            region.shape.insert(0, 2);
            region.strides.insert(0, 0);
            push_view(pool, tensor.broadcast_left(2), region);
        }
        UseOperation::ToHandle => {
            pool.push(Handle { tensor: tensor.try_into().unwrap(), model: create_handle_model() })
        }
        UseOperation::ToGuard => with_type!(pool.input.choose_dtype(region.dtype), T => {
            push_guard::<T>(pool, tensor.try_into(), create_handle_model());
        }),
        UseOperation::ToArray => with_type!(pool.input.choose_dtype(region.dtype), T => {
            check_conversion(pool, &create_handle_model(), Policy::PreferMove, tensor.to_array::<T, IxDyn>());
        }),
        UseOperation::BorrowManaged => {
            let _lock = model.lock();
            with_abi!(pool.input, M => use_borrowing::<M>(pool, tensor.try_into().unwrap(), &region, Access::Shared));
        }
        UseOperation::UnlockManaged => {
            // SAFETY: the reference is not used after the conversion, which replaces the lock with a handle.
            let managed = ManagedTensor::<'static>::try_from(unsafe { &*std::ptr::from_ref(tensor) }).unwrap();
            pool.push(Handle { tensor: managed.try_into().unwrap(), model: create_handle_model() });
        }
        UseOperation::ViewStorage => {
            let (_lock, (storage, layout)) = (model.lock(), tensor.storage_and_layout());
            use_dl_view(pool, (as_cpu_storage(&storage), layout).try_into().unwrap(), &region);
        }
        UseOperation::SliceSet => {
            if region.is_contiguous() && begin_write(model) {
                let start = pool.input.choose_index(region.shape[0]);
                let values = generate_write(pool, &region.slice(0, start, region.shape[0], 1));
                tensor.slice_set(&values, 0, start).unwrap();
            }
        }
        UseOperation::ReplaceBuffer => {
            if model.storage.loan.is_none() && begin_write(model) {
                replace_buffer(pool, tensor, model);
            }
        }
    }
}

pub struct CandleTensor {
    pub tensor: Tensor,
    pub model: TensorModel,
}

impl Value for CandleTensor {
    fn get_region(&self) -> Region {
        self.model.get_region()
    }

    fn check(&self) {
        check_tensor(&self.tensor, &self.model);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        // Half of the steps keep the tensor, so that storage is often shared.
        let operation = if pool.input.choose_bool() { pool.input.choose(Operation::ALL) } else { Operation::Use };
        if operation == Operation::Use {
            use_tensor(pool, &self.tensor, &self.model);
            return pool.push(*self);
        }
        let (tensor, model) = (self.tensor, HandleModel::from_tensor(self.model));
        with_type!(model.region.dtype, T => match operation {
            Operation::IntoManaged => {
                with_abi!(pool.input, M => push_export::<M>(pool, tensor.try_into().unwrap(), model));
            }
            Operation::IntoGuard => push_guard::<T>(pool, tensor.try_into(), model),
            Operation::IntoGuardMut => push_guard_mut::<T>(pool, tensor.try_into(), model),
            Operation::IntoArray => check_conversion(pool, &model, Policy::PreferMove, tensor.into_array::<T, IxDyn>()),
            Operation::Use | Operation::IntoHandle => pool.push(Handle { tensor: tensor.try_into().unwrap(), model }),
        });
    }
}

pub struct Variable {
    pub var: Var,
    pub model: TensorModel,
}

impl Value for Variable {
    fn get_region(&self) -> Region {
        self.model.get_region()
    }

    fn check(&self) {
        check_tensor(&self.var, &self.model);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        let (var, region) = (&self.var, self.model.get_region());
        let create_handle_model = || HandleModel::from_tensor(self.model.clone());
        match pool.input.choose(VarOperation::ALL) {
            VarOperation::Set => {
                if begin_write(&self.model) {
                    var.set(&generate_write(pool, &region)).unwrap();
                }
            }
            VarOperation::Use => use_tensor(pool, var, &self.model),
            VarOperation::ToHandle => {
                pool.push(Handle { tensor: var.try_into().unwrap(), model: create_handle_model() })
            }
            VarOperation::ToGuard => {
                with_type!(region.dtype, T => push_guard::<T>(pool, var.try_into(), create_handle_model()))
            }
            VarOperation::BorrowManaged => {
                let _lock = self.model.lock();
                with_abi!(pool.input, M => use_borrowing::<M>(pool, var.try_into().unwrap(), &region, Access::Shared));
            }
            VarOperation::IntoTensor => {
                return pool.push(CandleTensor { tensor: self.var.into_inner(), model: self.model });
            }
        }
        pool.push(*self);
    }
}

struct LiveLoan {
    loan: Loan,
    model: TensorModel,
}

/// Returns `None` for an empty tensor, which is copied.
fn predict_loan(source: HandleModel) -> Expected<Option<TensorModel>> {
    source.end_views();
    if let Some(Ok(original)) = source.return_to_candle() {
        return Ok(Some(original));
    }
    let region = source.region.clone();
    require(region.dtype != DType::BOOL, Failure::UnsupportedDType)?;
    require(region.is_aligned() && !region.has_negative_stride(), Failure::NeedsCopy)?;
    if region.is_empty() {
        return source.check_memory().map(|()| None);
    }
    let (memory, span) = (&region.memory, region.list_span_offsets());
    require(!memory.find_borrows(&span).contains(&BorrowKind::Exclusive), Failure::Borrowed)?;
    source.check_memory()?;
    let (_borrow, _alias_token) = (memory.add_borrow(BorrowKind::Reserved, &span, None), memory.alias_token.clone());
    Ok(Some(TensorModel::new(region, Some(LentSource { source, _borrow, _alias_token }))))
}

pub fn lend_handle(pool: &mut Pool, Handle { tensor, model }: Handle) {
    let region = model.region.clone();
    // SAFETY: `TensorModel::allows_write` excludes the writes and replacements that the contract forbids.
    let actual =
        unsafe { if pool.input.choose_bool() { Loan::new_on(tensor, &Device::Cpu) } else { Loan::new(tensor) } };
    if let Some((loan, model)) = verify(actual, predict_loan(model)) {
        let model =
            model.unwrap_or_else(|| TensorModel::new(pool.track_copy(get_data_pointer(&loan).addr(), &region), None));
        pool.push(LiveLoan { loan, model });
    }
}

impl Value for LiveLoan {
    fn get_region(&self) -> Region {
        self.model.get_region()
    }

    fn check(&self) {
        check_tensor(&self.loan, &self.model);
    }

    fn step(self: Box<Self>, pool: &mut Pool) {
        use_tensor(pool, &self.loan, &self.model);
        pool.push(*self);
    }
}
