//! JAX.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, intern};

use super::description::{Framework, create_source, leak_source};
use crate::device::Device;
use crate::dtype::{DType, DTypeKind};
use crate::ffi::DLManagedTensor;
use crate::python::protocols::buffer::import_by_buffer;
use crate::python::protocols::capsule::create_capsule;
use crate::python::protocols::devices::{LEGACY_STREAM, StreamResolver};
use crate::python::protocols::dlpack_export::find_legacy_obstacle;
use crate::python::protocols::dlpack_import::import_by_dlpack;
use crate::python::protocols::exporter::Exporter;
use crate::python::runtime::cache::OnceCache;
use crate::python::runtime::errors::{create_buffer_error, wrap_in_buffer_error};
use crate::python::runtime::modules::{is_instance, parse_version};
use crate::tensor::framework::SourceFramework;
use crate::tensor::handle::DlTensor;

pub(super) static SOURCE: SourceFramework = create_source(&(&DEFAULT as &dyn Framework));
pub(in crate::python) static DEFAULT: Jax = Jax { placement: None };

pub(in crate::python) struct Jax {
    /// An argument's device, and whether it was committed to that.
    placement: Option<(Py<PyAny>, bool)>,
}

fn is_narrowed(py: Python<'_>, dtype: DType) -> PyResult<bool> {
    let is_wide = dtype.size() == if dtype.kind() == DTypeKind::Complex { 16 } else { 8 };
    Ok(is_wide && !py.import("jax")?.getattr("config")?.getattr("jax_enable_x64")?.is_truthy()?)
}

impl Framework for Jax {
    fn recognizes(&self, object: &Bound<'_, PyAny>) -> bool {
        is_instance!(object, "jax._src.array", "ArrayImpl") || is_instance!(object, "jax.core", "Tracer")
    }

    /// The buffer protocol is several times quicker, but serves only the CPU and NumPy's own dtypes.
    ///
    /// JAX releases the GIL in both. Its bare pointer would not, but a donation could then free the memory.
    fn import(&self, array: &Bound<'_, PyAny>) -> PyResult<DlTensor> {
        import_by_buffer(array, None).or_else(|_| {
            if is_instance!(array, "jax.core", "Tracer") {
                return Err(PyTypeError::new_err(
                    "a traced JAX value has no memory; call this through `jax.pure_callback`",
                ));
            }
            if array.call_method0(intern!(array.py(), "is_deleted"))?.is_truthy()? {
                return Err(create_buffer_error("the JAX array has been deleted or donated"));
            }
            // Older versions use the legacy ABI, which cannot say that their arrays never change.
            let tensor =
                import_by_dlpack(array, LEGACY_STREAM).map_err(|error| wrap_in_buffer_error(array.py(), error))?;
            Ok(tensor.into_read_only())
        })
    }

    /// JAX does not combine arrays that are committed to different devices, so a result is placed as its argument is.
    fn specialize(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<&'static SourceFramework>> {
        static HAS_ONE_DEVICE: OnceCache<bool> = OnceCache::new();
        static SOURCES: Mutex<Vec<((usize, bool), &'static SourceFramework)>> = Mutex::new(Vec::new());
        let py = array.py();
        let count_devices = || {
            let jax = py.import("jax")?;
            Ok(jax.call_method0("local_device_count")?.eq(1)? && jax.call_method0("default_backend")?.eq("cpu")?)
        };
        if *HAS_ONE_DEVICE.get_or_try_init(count_devices)? {
            return Ok(None);
        }
        let (device, is_committed) =
            (array.getattr(intern!(py, "device"))?, array.getattr(intern!(py, "committed"))?.is_truthy()?);
        let (key, mut sources) =
            ((device.as_ptr().addr(), is_committed), SOURCES.lock().unwrap_or_else(PoisonError::into_inner));
        if sources.iter().all(|entry| entry.0 != key) {
            sources.push((key, leak_source(Self { placement: Some((device.unbind(), is_committed)) })));
        }
        Ok(sources.iter().find(|entry| entry.0 == key).map(|entry| entry.1))
    }

    /// Without 64-bit types, JAX's own ops return indices as 32-bit integers. The cast fails if one does not fit.
    fn adapt_result(&self, py: Python<'_>, result: DlTensor) -> PyResult<DlTensor> {
        let narrow_dtype = match result.dtype() {
            DType::I64 => DType::I32,
            DType::U64 => DType::U32,
            _ => return Ok(result),
        };
        let can_cast = result.device().is_host_accessible() && is_narrowed(py, result.dtype())?;
        Ok(if can_cast { result.cast_to(narrow_dtype)? } else { result })
    }

    fn find_obstacle(&self, py: Python<'_>, tensor: &DlTensor) -> PyResult<Option<&'static str>> {
        if is_narrowed(py, tensor.dtype())? {
            return Err(PyTypeError::new_err(format!(
                "JAX would silently narrow {}; convert the tensor, or set `jax_enable_x64`",
                tensor.dtype()
            )));
        }
        let alignment = if tensor.device().is(Device::CUDA) { 16 } else { 64 };
        Ok(match find_legacy_obstacle(tensor) {
            None if tensor.layout().check_aligned(alignment).is_err() => {
                Some("JAX needs the data at a wider alignment")
            }
            None if !tensor.is_contiguous()
                && parse_version(&*py.import("jax")?).is_none_or(|version| version < (0, 8)) =>
            {
                Some("JAX before 0.8 needs row-major data")
            }
            obstacle => obstacle,
        })
    }

    fn is_immutable(&self) -> bool {
        true
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'py, PyAny>> {
        static DIRECT: OnceCache<Option<DirectImport>> = OnceCache::new();
        let is_on_cpu = tensor.device().is(Device::CPU);
        let mut array = if tensor.device() == Device::CPU
            && tensor.is_contiguous()
            && tensor.order().is_none()
            && let Some(direct) = DIRECT.get_or_try_init(|| Ok(DirectImport::probe(py, streams).ok().flatten()))?
        {
            direct.wrap(py, tensor)?
        } else {
            call_from_dlpack(py, tensor, streams)?
        };
        let Some((device, is_committed)) = &self.placement else { return Ok(array) };
        if is_on_cpu
            && !array.getattr(intern!(py, "device"))?.is(device)
            && device.bind(py).getattr("platform")?.eq("cpu")?
        {
            array = py.import("jax")?.call_method1("device_put", (array, device))?;
        }
        Ok(if *is_committed { array } else { create_uncommitted(&array).unwrap_or(array) })
    }
}

/// The same buffer as an array that JAX may move. Only the private constructor can do that.
fn create_uncommitted<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = array.py();
    let (aval, sharding) = (array.getattr(intern!(py, "aval"))?, array.getattr(intern!(py, "sharding"))?);
    array.get_type().call1((aval, sharding, [array], false, true))
}

fn call_from_dlpack(py: Python<'_>, tensor: DlTensor, streams: StreamResolver) -> PyResult<Bound<'_, PyAny>> {
    static FROM_DLPACK: OnceCache<Py<PyAny>> = OnceCache::new();
    let function = FROM_DLPACK.get_or_try_init(|| Ok(py.import("jax.dlpack")?.getattr("from_dlpack")?.unbind()))?;
    function.bind(py).call1((Exporter::new(tensor, streams),))
}

/// jaxlib's own import, which is private. The public function takes several times as long to reach it.
struct DirectImport {
    function: Py<PyAny>,
    cpu: Py<PyAny>,
}

impl DirectImport {
    /// `None` unless it gives the array that the public function does.
    fn probe(py: Python<'_>, streams: StreamResolver) -> PyResult<Option<Self>> {
        let create_example = || DlTensor::from_shape_iter(&[2, 3], 0..6i32);
        let expected = call_from_dlpack(py, create_example()?, streams)?;
        let jaxlib = py.import("jax._src.lib")?.getattr("xla_client")?.getattr("_xla")?;
        let (function, cpu) = (jaxlib.getattr("dlpack_managed_tensor_to_buffer")?, expected.getattr("device")?);
        let direct = Self { function: function.unbind(), cpu: cpu.unbind() };
        let describe = |array: Bound<'_, PyAny>| {
            let [class, aval, sharding, committed] =
                ["__class__", "aval", "sharding", "committed"].map(|name| array.getattr(name));
            (class?, aval?, sharding?, committed?, array.call_method0("tolist")?).into_py_any(py)
        };
        Ok(describe(direct.wrap(py, create_example()?)?)?.bind(py).eq(describe(expected)?)?.then_some(direct))
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: DlTensor) -> PyResult<Bound<'py, PyAny>> {
        self.function.bind(py).call1((create_capsule::<DLManagedTensor>(py, tensor, 0)?, &self.cpu, py.None()))
    }
}

/// Whether `handle` is one of the few streams that JAX gives to producers. It cycles through
/// them, and never destroys them.
#[cfg(feature = "cuda")]
pub(super) fn has_stream(py: Python<'_>, gpu: &crate::cuda::parts::Gpu, handle: usize) -> bool {
    static STREAMS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let is_known = || STREAMS.lock().unwrap_or_else(PoisonError::into_inner).contains(&handle);
    let list_streams = |bridge: Bound<'_, PyAny>| {
        // Starting JAX here would make it take most of the device's memory.
        if bridge.call_method0("backends_are_initialized")?.is_truthy()? {
            let device = bridge.call_method1("get_backend", ("cuda",))?;
            let device = device.call_method1("device_from_local_hardware_id", (gpu.device().id(),))?;
            let mut found = Vec::<usize>::new();
            while found.len() < 64 {
                match device.call_method0("get_stream_for_external_ready_events")?.extract()? {
                    stream if found.contains(&stream) => break,
                    stream => found.push(stream),
                }
            }
            let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
            found.retain(|stream| !streams.contains(stream));
            streams.extend(found);
        }
        PyResult::Ok(())
    };
    // If JAX has changed, its streams count as unknown, which is only slower.
    is_known()
        || (crate::python::runtime::modules::find_module(intern!(py, "jax._src.xla_bridge"))
            .is_some_and(|bridge| list_streams(bridge).is_ok())
            && is_known())
}
