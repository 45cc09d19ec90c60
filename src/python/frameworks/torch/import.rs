//! From torch: one path over its private layout, and one over its public interface.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use triomphe::Arc;

use super::library::Torch;
use super::modes::{run_without_hooks, run_without_modes};
use super::owner::TorchOwner;
use super::storage::StorageRef;
use crate::device::Device;
use crate::layout::Layout;
use crate::python::protocols::capsule::consume_capsule;
use crate::python::protocols::devices::{LEGACY_STREAM, NO_STREAM, can_use_table};
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::list_bases;
use crate::tensor::builder::TensorBuilder;
use crate::tensor::context::{Backing, Context};
use crate::tensor::handle::DlTensor;
use crate::tensor::owner::Access;

impl Torch {
    /// Imports the usual tensor on the CPU without running Python. Whatever is unusual or wrong gives
    /// `None`, and is left to [`import`](Self::import).
    #[inline(never)]
    pub(in crate::python) fn import_natively(object: &Bound<'_, PyAny>) -> Option<Arc<Context>> {
        let torch = Self::get_if_plain(object)?;
        let (shim, tensor_layout, storage_layout) =
            (torch.shim?, torch.tensor_layout.as_ref()?, torch.storage_layout.as_ref()?);
        let handle = tensor_layout.get_handle(object);
        // SAFETY: `object` is a tensor, and keeps the handle live. Python does not run between reading
        // the header and the storage and using them. The layout is valid, and lies in the storage,
        // whose memory the owner keeps alive.
        let tensor = unsafe {
            if tensor_layout.read_tensor(handle)?.1 {
                torch.check_autograd(object).ok()?;
            }
            let ((header, storage_size), (storage, _)) =
                (shim.read_header(handle)?, tensor_layout.read_tensor(handle)?);
            let (start, allocation) = (storage_layout.read_data_address(storage), storage_layout.acquire(storage)?);
            let mut builder = TensorBuilder::with_placeholder();
            builder
                .read_header(&header)
                .ok()
                .filter(|()| lies_within(&builder, &(start..start.saturating_add(storage_size))))?;
            builder.finish(
                Access::Writable,
                Backing::from_owner(TorchOwner::new(object, StorageRef::Allocation(allocation), None)),
            )
        };
        #[cfg(feature = "cuda")]
        torch.adopt_on_current_stream(object.py(), &tensor).ok()?;
        Some(tensor.into_context())
    }

    /// Imports any instance of `torch.Tensor`. It keeps the GIL for one on the CPU that has no hooks.
    pub(super) fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let tensor = self.import_checked(object).map_err(|error| self.explain_failure(object, error))?;
        #[cfg(feature = "cuda")]
        self.adopt_on_current_stream(object.py(), &tensor)?;
        Ok(tensor)
    }

    fn import_checked(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        let (py, class, name) = (object.py(), object.get_type(), intern!(object.py(), "__dlpack__"));
        let is_plain = Self::get_if_plain(object).is_some();
        let has_hooks = !is_plain && self.has_hooks(&class)?;
        let inspect = || {
            let checks = self.check_autograd(object).and_then(|()| self.lazy_flags.check(object));
            // This comes before the export, since it can give the storage new memory.
            let memory = self.get_storage(object).and_then(|storage| Ok((self.get_address_range(&storage)?, storage)));
            Ok((checks, memory))
        };
        let (mut checks, memory) = if is_plain { inspect() } else { run_without_hooks(self.module.bind(py), inspect) }?;
        let overrides_export = has_hooks && !class.getattr(name)?.is(self.class.getattr(py, name)?);
        if !overrides_export {
            std::mem::replace(&mut checks, Ok(()))?;
            memory.as_ref().map_err(|error| error.clone_ref(py))?;
        }
        let described =
            self.table.filter(|table| !has_hooks && table.can_describe()).map(|table| table.describe(object));
        let (layout, export) = match described.transpose()?.filter(|layout| can_use_table(layout.device)) {
            Some(layout) => (layout, None),
            None => match self.export_tensor(object, has_hooks) {
                Ok(export) => (export.layout().clone(), Some(export)),
                Err(error) if overrides_export => return Err(checks.err().unwrap_or(error)),
                Err(error) => return Err(wrap_in_buffer_error(py, error)),
            },
        };
        let (addresses, storage) = match (memory, &export) {
            // A subclass may export some other tensor altogether.
            (memory, Some(export))
                if overrides_export && !memory.as_ref().is_ok_and(|(range, _)| may_view(&layout, range)) =>
            {
                return Ok(export.clone());
            }
            (memory, _) => checks.and(memory)?,
        };
        if layout.device.has_addresses() && !lies_within(&layout, &addresses) {
            return Err(create_buffer_error(
                "the tensor's storage does not hold its elements: it was freed or shrunk, or the tensor only wraps others",
            ));
        }
        if let (Some(shim), Some(tensor_layout), None) = (self.shim, &self.tensor_layout, &export) {
            // SAFETY: `object` is a tensor, and keeps the handle live.
            unsafe { shim.store_dtype(tensor_layout.get_handle(object), layout.dtype) };
        }
        // Versions that only have the legacy ABI cannot say so, but all of torch's tensors are writable.
        let access = export
            .as_ref()
            .map(DlTensor::access)
            .filter(|&access| access != Access::Unknown)
            .unwrap_or(Access::Writable);
        let addresses = if layout.device.has_addresses() { addresses } else { 0..0 };
        let storage = StorageRef::new(self, storage, addresses, layout.device.is(Device::CPU))?;
        // An export holds the tensor itself, with its autograd graph. Only an opaque handle needs that.
        let export = export.filter(|_| !layout.device.has_addresses());
        // SAFETY: the layout is valid and lies in the storage, whose memory the owner keeps alive or checks.
        Ok(unsafe { DlTensor::new(layout, access, TorchOwner::new(object, storage, export)) })
    }

    /// Whether a subclass can change how its instances are exported.
    fn has_hooks(&self, class: &Bound<'_, PyType>) -> PyResult<bool> {
        let py = class.py();
        let hooks = [intern!(py, "__dlpack__"), intern!(py, "__torch_function__"), intern!(py, "__torch_dispatch__")];
        let bases = list_bases(class).into_iter().filter(|base| !base.is(&self.parameter_class));
        for base in bases.take_while(|base| !base.is(&self.class)) {
            let members = base.getattr(intern!(py, "__dict__"))?;
            if hooks.iter().any(|hook| members.contains(hook).unwrap_or(true)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn export_tensor(&self, object: &Bound<'_, PyAny>, has_hooks: bool) -> PyResult<DlTensor> {
        let (py, module) = (object.py(), self.module.bind(object.py()));
        if !has_hooks && object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            // Unlike `__dlpack__`, this keeps the GIL.
            let dlpack = module.getattr(intern!(py, "utils"))?.getattr(intern!(py, "dlpack"))?;
            // Older versions make a view inside, which a mode would see.
            let capsule = run_without_modes(module, || dlpack.call_method1(intern!(py, "to_dlpack"), (object,)))?;
            return consume_capsule(capsule.cast::<PyCapsule>()?, None);
        }
        // `__dlpack__` refuses a tensor that requires grad, whatever the mode.
        let requires_grad = run_without_hooks(module, || object.getattr(intern!(py, "requires_grad"))?.is_truthy())?;
        let detached =
            (requires_grad && !self.is_grad_enabled(py)?).then(|| object.call_method0(intern!(py, "detach")).ok());
        import_by_dlpack(
            detached.flatten().as_ref().unwrap_or(object),
            if cfg!(feature = "cuda") { NO_STREAM } else { LEGACY_STREAM },
        )
    }
}

#[inline]
fn lies_within(layout: &Layout, memory: &Range<usize>) -> bool {
    // A storage with no memory gives a null pointer plus the tensor's offset.
    let addresses = layout.address_range();
    layout.is_empty() || (memory.start != 0 && memory.start <= addresses.start && addresses.end <= memory.end)
}

/// Whether an export starts in a storage, or at an offset into one that has no memory.
fn may_view(layout: &Layout, memory: &Range<usize>) -> bool {
    layout.is_empty() || memory.contains(&layout.data.addr()) || (memory.start == 0 && layout.data.addr() <= memory.end)
}
