//! CuPy.

use pyo3::intern;
use pyo3::prelude::*;

use super::description::{Framework, create_source};
#[cfg(feature = "cuda")]
use crate::cuda::parts::{Gpu, Reuse, Stream, StreamOrder};
use crate::python::protocols::devices::{self, StreamResolver};
use crate::python::protocols::dlpack_import;
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::modules::is_instance;
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(in crate::python) static SOURCE: SourceFramework = create_source(&(&CuPy as &dyn Framework));

struct CuPy;

impl Framework for CuPy {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "cupy", "ndarray")
    }

    /// The array's owner stream is CuPy's current one, so CuPy has nothing to order.
    fn import(&self, array: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        #[cfg(feature = "cuda")]
        if let Some(device) = Some(dlpack_import::query_device(array)?).filter(|device| device.has_cuda_streams()) {
            let tensor = dlpack_import::call_dlpack(array, device, devices::NO_STREAM)?;
            let gpu = Gpu::of_memory(tensor.device(), tensor.data_ptr().addr())?;
            let stream = find_current_stream(array.py(), gpu)?.unwrap_or_else(|| Stream::legacy(gpu));
            StreamOrder::adopt(&tensor, stream, Reuse::Pooled);
            return Ok(tensor);
        }
        dlpack_import::import_by_dlpack(array, devices::LEGACY_STREAM)
    }

    fn find_obstacle(&self, _: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        Ok((!tensor.is_writable()).then_some("the tensor is read-only, which CuPy would ignore"))
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        // CuPy names the stream of whichever device is current.
        #[cfg(feature = "cuda")]
        let _current = StreamOrder::of(&tensor)?.home()?.gpu.bind()?;
        py.import(intern!(py, "cupy"))?.call_method1(intern!(py, "from_dlpack"), (Exporter::new(tensor, streams),))
    }
}

/// `size` uninitialized bytes from CuPy's pool.
#[cfg(feature = "cuda")]
pub(in crate::python) fn allocate_bytes(py: Python<'_>, gpu: &'static Gpu, size: usize) -> PyResult<DlTensor> {
    let _current = gpu.bind()?;
    CuPy.import(&py.import(intern!(py, "cupy"))?.call_method1(intern!(py, "empty"), (size, intern!(py, "u1")))?)
}

/// CuPy's current stream on `gpu`, if the program uses CuPy.
#[cfg(feature = "cuda")]
pub(super) fn find_current_stream(py: Python<'_>, gpu: &'static Gpu) -> PyResult<Option<Stream>> {
    use crate::python::runtime::modules::find_module;
    use crate::python::runtime::release::DropAttached;

    let Some(cuda) = find_module(intern!(py, "cupy.cuda")) else { return Ok(None) };
    let stream = cuda.call_method1(intern!(py, "get_current_stream"), (gpu.device().id(),))?;
    let handle = devices::convert_to_handle(stream.getattr(intern!(py, "ptr"))?.extract()?);
    if let Some(known) = Stream::known(gpu, handle) {
        return Ok(Some(known));
    }
    // SAFETY: a `Stream` keeps its handle alive. Whoever makes an `ExternalStream` must keep it
    // alive for as long as the arrays that are used on it.
    Ok(Some(unsafe {
        if stream.is_instance(&cuda.getattr(intern!(py, "Stream"))?)? {
            Stream::remember(gpu, handle, Some(Box::new(DropAttached::new(stream.unbind()))))
        } else {
            Stream::from_handle(gpu, handle)
        }
    }))
}
