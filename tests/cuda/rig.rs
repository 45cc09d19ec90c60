//! A bench with tensors on it: producers that reuse freed memory at once, and consumers.

use std::sync::{Arc, OnceLock};

use candle_core::{CudaStorage, Storage, Tensor};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, result};
use dlbridge::{DType, Device, DlTensor};

use crate::common::{Consumer, Counter, Producer, wait_until};
use crate::device::{Bench, VALUES};

/// Also checks, when the test ends, that every tensor has been released.
pub struct Rig {
    reuse: OnceLock<Arc<CudaStream>>,
    bench: Bench,
}

impl std::ops::Deref for Rig {
    type Target = Bench;

    fn deref(&self) -> &Bench {
        &self.bench
    }
}

impl Rig {
    pub fn new() -> Self {
        let mut bench = Bench::new();
        // As it ends, the last test's may wait for its per-thread stream, and so run work that should be late.
        assert!(wait_until(|| !release_thread_is_running()));
        // The crate keeps an event and a kernel for each device. Loading the kernel can wait for
        // the whole device, which would hide a missing wait later.
        bench.keeping_for_good(|bench| {
            for context in bench.other.iter().chain([&bench.context]) {
                let warm = DlTensor::try_from(context.default_stream().alloc_zeros::<u8>(4).unwrap()).unwrap();
                drop(Tensor::try_from(warm.slice_axis(0, .., -1).unwrap()).unwrap());
                context.synchronize().unwrap();
            }
            dlbridge::cuda::flush().unwrap();
        });
        Self { reuse: OnceLock::new(), bench }
    }

    /// A foreign tensor whose memory is overwritten the moment that it is released.
    pub fn foreign_bytes(&self, bytes: &[u8], dtype: DType) -> Producer {
        struct Reused(CUdeviceptr, usize, Arc<CudaStream>);
        impl Drop for Reused {
            fn drop(&mut self) {
                let before = result::ctx::get_current().unwrap();
                self.2.context().bind_to_thread().unwrap();
                unsafe { result::memset_d8_async(self.0, 0xee, self.1, self.2.cu_stream()) }.unwrap();
                self.2.synchronize().unwrap();
                unsafe { result::ctx::set_current(before.unwrap_or(std::ptr::null_mut())) }.unwrap();
            }
        }
        let address = self.upload(bytes);
        let memory = Arc::new(Reused(address, bytes.len(), self.reuse.get_or_init(|| self.stream()).clone()));
        let len = bytes.len() / dtype.size();
        Producer { device: Device::CUDA, ..Producer::at(memory, address as *mut u8, dtype, &[len as i64]) }
    }

    pub fn foreign(&self, values: [f32; 4]) -> Producer {
        self.foreign_bytes(values.map(f32::to_ne_bytes).as_flattened(), DType::F32)
    }

    /// An import whose home is `stream`.
    pub fn import(&self, producer: &Producer, stream: &CudaStream) -> DlTensor {
        self.elsewhere(|| unsafe { DlTensor::from_raw_on_stream(producer.raw(), stream.cu_stream()) }).unwrap()
    }

    /// An import that will hold `VALUES` once slow work on `stream` is done.
    pub fn pending_import(&self, stream: &CudaStream) -> (DlTensor, Counter) {
        let (producer, values) = (self.foreign([0.; 4]), self.upload(&VALUES));
        self.copy_slowly(producer.data as CUdeviceptr, values, stream);
        (self.import(&producer, stream), producer.deleted)
    }

    /// `VALUES` under each kind of owner, at home on `device`'s stream: cudarc's, Candle's and a foreign one.
    pub fn one_of_each(&self, device: &candle_core::Device) -> [DlTensor; 3] {
        let home = stream_of(device);
        let slice = || home.clone_htod(&VALUES).unwrap();
        let tensors = [slice().try_into(), in_candle(slice(), device).try_into()].map(Result::unwrap);
        home.synchronize().unwrap();
        let [slice, candle] = tensors;
        [slice, candle, self.import(&self.foreign(VALUES), &home)]
    }

    pub fn export(&self, tensor: DlTensor, stream: &Arc<CudaStream>) -> (Consumer, CUdeviceptr) {
        with_address(Consumer(self.elsewhere(|| tensor.into_raw_for(stream)).unwrap()))
    }

    /// As `export`, to a consumer that only gives its stream's handle.
    pub fn export_to_stranger(&self, tensor: DlTensor, stream: &CudaStream) -> (Consumer, CUdeviceptr) {
        with_address(Consumer(self.elsewhere(|| unsafe { tensor.into_raw_on_stream(stream.cu_stream()) }).unwrap()))
    }
}

pub fn release_thread_is_running() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    std::fs::read_dir("/proc/self/task").unwrap().flatten().any(|task| name(task).starts_with("dlbridge-rel"))
}

fn with_address(consumer: Consumer) -> (Consumer, CUdeviceptr) {
    let address = consumer.header().dl_tensor.data as CUdeviceptr;
    (consumer, address)
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.elsewhere(dlbridge::cuda::flush).unwrap();
        }
    }
}

pub fn in_candle(slice: CudaSlice<f32>, device: &candle_core::Device) -> Tensor {
    let (len, device) = (slice.len(), device.as_cuda_device().unwrap().clone());
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, device));
    Tensor::from_storage(storage, len, candle_core::op::BackpropOp::none(), false)
}

pub fn stream_of(device: &candle_core::Device) -> Arc<CudaStream> {
    device.as_cuda_device().unwrap().cuda_stream()
}

/// A Candle device on a stream of its own, on which cudarc adds no events to ours.
pub fn untracked_device() -> candle_core::Device {
    let device = candle_core::Device::new_cuda_with_stream(0).unwrap();
    unsafe { device.as_cuda_device().unwrap().disable_event_tracking() };
    device
}
