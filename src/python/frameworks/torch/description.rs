//! torch as a framework, and creating its tensors.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::library::Torch;
use super::modes::run_without_modes;
use super::owner::TorchOwner;
#[cfg(feature = "cuda")]
use crate::cuda::parts::{Gpu, StreamOrder};
use crate::device::Device;
use crate::dtype::DType;
use crate::python::frameworks::description::{
    Framework, create_dtype_error, create_source, find_mutable_obstacle, has_same_elements,
};
use crate::python::protocols::devices::{StreamResolver, can_use_table};
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::modules::is_instance;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(in crate::python) static SOURCE: SourceFramework = create_source(&(&TorchFramework as &dyn Framework));

pub(in crate::python) struct TorchFramework;

impl Framework for TorchFramework {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "torch", "Tensor")
    }

    fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        Torch::get(object.py())?.import(object)
    }

    fn create_view<'py>(&self, py: Python<'py>, tensor: &DlTensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(owner) = tensor.get_owner::<TorchOwner>().filter(|owner| !owner.is_abandoned()) else {
            return Ok(None);
        };
        if find_mutable_obstacle(tensor).is_some() {
            return Ok(None);
        }
        let torch = Torch::get(py)?;
        // The argument may have been given another storage since, or torch may lack the dtype.
        let view = run_without_modes(torch.module.bind(py), || {
            let view = torch.create_strided_view(owner.detach(torch, py)?, tensor).ok();
            Ok(view.filter(|view| tensor.is_empty() || has_same_elements(self, view, tensor)))
        })?;
        #[cfg(feature = "cuda")]
        if view.is_some() && tensor.device().is(Device::CUDA) {
            StreamOrder::of(tensor)?.lead_to(tensor, &torch.get_stream(py, Gpu::get(tensor.device().id())?)?, false)?;
        }
        Ok(view)
    }

    #[inline]
    fn find_obstacle(&self, _: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        Ok(find_mutable_obstacle(tensor))
    }

    #[inline]
    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        let torch = Torch::get(py)?;
        // When the table refuses a tensor it leaks it, so it only gets dtypes that torch has.
        let Some(table) = torch.table.filter(|_| can_use_table(tensor.device()) && tensor.dtype().has_element()) else {
            return torch.call_from_dlpack(py, tensor, streams);
        };
        if !tensor.device().is(Device::CPU) {
            #[cfg(feature = "cuda")]
            StreamOrder::hand_to(
                &tensor,
                crate::python::protocols::devices::create_consumer(
                    torch.get_stream(py, Gpu::get(tensor.device().id())?)?,
                ),
            )?;
        } else if tensor.order().is_some() {
            streams.order_export(py, &tensor, None)?;
        }
        table.export(py, tensor)
    }
}

impl Torch {
    fn get_dtype_object<'py>(&self, py: Python<'py>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        self.module.bind(py).getattr_opt(dtype.to_string())?.ok_or_else(|| create_dtype_error(dtype, "torch"))
    }

    #[inline(never)]
    fn call_from_dlpack<'py>(
        &self,
        py: Python<'py>,
        tensor: DlTensor,
        streams: StreamResolver,
    ) -> PyResult<Bound<'py, PyAny>> {
        if !tensor.dtype().has_element() && tensor.dtype().element_bits() == 8 {
            // torch has had its one-byte floats for longer than its DLPack import has.
            let dtype = self.get_dtype_object(py, tensor.dtype())?;
            return TorchFramework
                .wrap(py, tensor.reinterpret(DType::U8)?, streams)?
                .call_method1(intern!(py, "view"), (dtype,));
        }
        self.module.bind(py).call_method1(intern!(py, "from_dlpack"), (Exporter::new(tensor, streams),))
    }

    /// A view of the storage of `base` with the layout of `tensor`. It has the version counter of `base`.
    fn create_strided_view<'py>(&self, mut base: Bound<'py, PyAny>, tensor: &DlTensor) -> PyResult<Bound<'py, PyAny>> {
        let (py, size) = (base.py(), tensor.dtype().size());
        let current = self.import(&base)?;
        if current.layout().has_same_elements(tensor.layout()) {
            return Ok(base);
        }
        let (memory, as_strided) = (self.get_address_range(&self.get_storage(&base)?)?, intern!(py, "as_strided"));
        if current.dtype() != tensor.dtype() {
            // This many bytes are a whole number of elements of both dtypes.
            let byte_count = memory.len() - memory.len() % size.max(current.dtype().size());
            let flat = base.call_method1(as_strided, ((byte_count / current.dtype().size(),), (1,), 0))?;
            base = flat.call_method1(intern!(py, "view"), (self.get_dtype_object(py, tensor.dtype())?,))?;
        }
        let offset = if tensor.is_empty() { 0 } else { tensor.data_ptr().addr().wrapping_sub(memory.start) / size };
        base.call_method1(as_strided, (PyTuple::new(py, tensor.shape())?, PyTuple::new(py, tensor.strides())?, offset))
    }
}
