//! Telling whose CUDA stream a handle is, and so how long it lives.

use crate::python::protocols::devices::StreamResolver;

pub(in crate::python) const STREAMS: StreamResolver = StreamResolver {
    #[cfg(feature = "cuda")]
    get_current: cuda::get_current_stream,
    #[cfg(feature = "cuda")]
    identify_consumer: cuda::identify_consumer,
};

#[cfg(feature = "cuda")]
mod cuda {
    use pyo3::prelude::*;

    use crate::cuda::parts::{Consumer, Gpu, Stream};
    use crate::python::frameworks::{cupy, jax, torch};
    use crate::python::protocols::devices::create_consumer;

    /// torch's current stream, or else CuPy's, or else the legacy one.
    pub(super) fn get_current_stream(py: Python<'_>, gpu: &'static Gpu) -> PyResult<Stream> {
        let legacy = Stream::legacy(gpu);
        match torch::find_current_stream(py, gpu)? {
            Some(stream) if stream != legacy => Ok(stream),
            _ => Ok(cupy::find_current_stream(py, gpu)?.unwrap_or(legacy)),
        }
    }

    pub(super) fn identify_consumer(py: Python<'_>, stream: Stream) -> PyResult<Consumer> {
        if jax::has_stream(py, stream.gpu, stream.handle().addr()) {
            return Ok(Consumer::Patient(stream));
        }
        // Asking for the frameworks' current streams makes them known.
        torch::find_current_stream(py, stream.gpu).and_then(|_| cupy::find_current_stream(py, stream.gpu))?;
        Ok(create_consumer(stream))
    }
}
