//! A foreign producer that counts its deleter's calls, random layouts, and a naive reference.
#![allow(dead_code)]

#[cfg(feature = "candle")]
pub mod loans;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor};
use dlbridge::{DType, Device, DlTensor, Error};
use fastrand::Rng;

/// Bytes at a 64-byte boundary, which any number of foreign tensors can point into.
pub struct Memory {
    blocks: *mut [Block],
    len: usize,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Block([u8; 64]);

unsafe impl Send for Memory {}
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new<T: Copy>(values: &[T]) -> Arc<Self> {
        let len = size_of_val(values);
        let blocks = Box::into_raw(vec![Block([0; 64]); len / 64 + 1].into_boxed_slice());
        unsafe { blocks.cast::<u8>().copy_from(values.as_ptr().cast(), len) };
        Arc::new(Self { blocks, len })
    }

    pub fn random(rng: &mut Rng, len: usize) -> Arc<Self> {
        let mut bytes = vec![0u8; len];
        rng.fill(&mut bytes);
        Self::new(&bytes)
    }

    pub fn ptr(&self) -> *mut u8 {
        self.blocks.cast()
    }

    pub fn bytes(&self) -> &[u8] {
        unsafe { std::slice::from_raw_parts(self.ptr(), self.len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        drop(unsafe { Box::from_raw(self.blocks) });
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    /// A value that counts its own drop.
    pub fn guard(&self) -> impl Send + Sync + use<> {
        struct Guard(Counter);
        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.0.fetch_add(1, Ordering::SeqCst);
            }
        }
        Guard(self.clone())
    }
}

/// The fields of a header, free to be wrong.
#[derive(Clone)]
pub struct Producer {
    pub memory: Arc<dyn Send + Sync>,
    pub data: *mut u8,
    pub byte_offset: u64,
    pub dtype: DType,
    pub device: Device,
    pub ndim: i32,
    pub shape: Option<Vec<i64>>,
    pub strides: Option<Vec<i64>>,
    pub flags: u64,
    pub version: (u32, u32),
    pub deleted: Counter,
}

unsafe impl Send for Producer {}
unsafe impl Sync for Producer {}

/// The producer's own fields follow the managed struct, as they do in real frameworks.
#[repr(C)]
struct Extended<M> {
    managed: M,
    producer: Producer,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    let mut extended = unsafe { Box::from_raw(managed.cast::<Extended<M>>()) };
    extended.producer.shape.iter_mut().flatten().for_each(|extent| *extent = -1);
    drop(extended.producer.deleted.guard());
}

impl Producer {
    pub fn at(memory: Arc<dyn Send + Sync>, data: *mut u8, dtype: DType, shape: &[i64]) -> Self {
        let (ndim, shape, deleted) = (shape.len() as i32, Some(shape.to_vec()), Counter::default());
        let (byte_offset, device, strides, flags, version) = (0, Device::CPU, None, 0, (1, 3));
        Self { memory, data, byte_offset, dtype, device, ndim, shape, strides, flags, version, deleted }
    }

    pub fn over(memory: &Arc<Memory>, dtype: DType, shape: &[i64]) -> Self {
        Self::at(memory.clone(), memory.ptr(), dtype, shape)
    }

    pub fn of<T: dlbridge::Element>(values: &[T], shape: &[i64]) -> Self {
        Self::over(&Memory::new(values), T::DTYPE, shape)
    }

    pub fn strided(self, strides: &[i64], offset: usize) -> Self {
        let byte_offset = (offset * size(self.dtype)) as u64;
        Self { strides: Some(strides.to_vec()), byte_offset, ..self }
    }

    pub fn laid_out(self, case: &Case) -> Self {
        let shape = case.shape.iter().map(|&extent| extent as i64).collect();
        let strides: Vec<_> = case.strides.iter().map(|&stride| stride as i64).collect();
        Self { ndim: strides.len() as i32, shape: Some(shape), ..self }.strided(&strides, case.offset)
    }

    fn extend<M>(&self, managed: impl FnOnce(DLTensor) -> M) -> *mut M {
        let mut producer = self.clone();
        let pointer = |values: &mut Option<Vec<i64>>| values.as_mut().map_or(std::ptr::null_mut(), |v| v.as_mut_ptr());
        let managed = managed(DLTensor {
            data: self.data.cast(),
            device: self.device.into(),
            ndim: self.ndim,
            dtype: self.dtype.into(),
            shape: pointer(&mut producer.shape),
            strides: pointer(&mut producer.strides),
            byte_offset: self.byte_offset,
        });
        Box::into_raw(Box::new(Extended { managed, producer })).cast()
    }

    pub fn raw(&self) -> *mut DLManagedTensorVersioned {
        let (version, flags) = (DLPackVersion { major: self.version.0, minor: self.version.1 }, self.flags);
        let manager_ctx = std::ptr::null_mut();
        self.extend(|dl_tensor| DLManagedTensorVersioned {
            version,
            manager_ctx,
            deleter: Some(delete),
            flags,
            dl_tensor,
        })
    }

    pub fn raw_legacy(&self) -> *mut DLManagedTensor {
        self.extend(|dl_tensor| DLManagedTensor { dl_tensor, manager_ctx: std::ptr::null_mut(), deleter: Some(delete) })
    }

    pub fn try_import(&self) -> Result<DlTensor, Error> {
        unsafe { DlTensor::from_raw(self.raw()) }
    }

    pub fn import(&self) -> DlTensor {
        self.try_import().unwrap()
    }

    pub fn import_legacy(&self) -> Result<DlTensor, Error> {
        unsafe { DlTensor::from_raw_legacy(self.raw_legacy()) }
    }
}

/// An export, held as a C consumer would hold it.
pub struct Consumer(pub *mut DLManagedTensorVersioned);

unsafe impl Send for Consumer {}
unsafe impl Sync for Consumer {}

impl Consumer {
    pub fn of(tensor: DlTensor) -> Self {
        Self(tensor.into_raw())
    }

    pub fn header(&self) -> &DLManagedTensorVersioned {
        unsafe { &*self.0 }
    }

    /// Hands the memory back under a header of its own with no flags, as torch does.
    pub fn reexport(self) -> Producer {
        let tensor = self.header().dl_tensor;
        let dims = |at: *mut i64| unsafe { std::slice::from_raw_parts(at, tensor.ndim as usize) }.to_vec();
        let (shape, strides) = (dims(tensor.shape), dims(tensor.strides));
        let producer = Producer::at(Arc::new(self), tensor.data.cast(), tensor.dtype.into(), &shape);
        Producer { device: tensor.device.into(), ..producer }.strided(&strides, 0)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        unsafe { self.header().deleter.unwrap()(self.0) };
    }
}

/// Whether `condition` comes to hold with no call into the crate. The limit allows for Valgrind.
pub fn wait_until(condition: impl Fn() -> bool) -> bool {
    (0..10_000).any(|_| condition() || (std::thread::sleep(std::time::Duration::from_millis(2)), false).1)
}

pub fn size(dtype: DType) -> usize {
    (usize::from(dtype.bits()) * usize::from(dtype.lanes())).div_ceil(8)
}

/// A layout inside a buffer of `len` elements.
#[derive(Clone, Debug)]
pub struct Case {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
    pub len: usize,
}

impl Case {
    pub fn row_major(shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect();
        Self { shape: shape.to_vec(), strides, offset: 0, len: shape.iter().product() }
    }

    pub fn permuted(self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        Self { shape, strides: order.iter().map(|&axis| self.strides[axis]).collect(), ..self }
    }

    /// An array of up to about `budget` elements, then sliced, stepped, reversed, broadcast and permuted.
    pub fn random(rng: &mut Rng, budget: usize) -> Self {
        let mut room = budget;
        let mut shape = Vec::new();
        for _ in 0..[0, 1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 8][rng.usize(..12)] {
            let most = [4, 9, 70, 600][rng.usize(..4)].min(room);
            shape.push(if rng.u8(..60) == 0 { 0 } else { rng.usize(1..=most) });
            room /= shape[shape.len() - 1].max(1);
        }
        rng.shuffle(&mut shape);
        let mut case = Self::row_major(&shape);
        let plain = rng.bool();
        for (extent, stride) in
            case.shape.iter_mut().zip(&mut case.strides).filter(|(extent, _)| **extent > 0 && !plain)
        {
            if rng.u8(..4) == 0 {
                let (start, step) = (rng.usize(..=*extent / 3).min(*extent - 1), rng.usize(1..6));
                case.offset += start * *stride as usize;
                (*extent, *stride) = ((*extent - start).div_ceil(step), *stride * step as isize);
            }
            match rng.u8(..12) {
                0 | 1 => (case.offset, *stride) = (case.offset + (*extent - 1) * *stride as usize, -*stride),
                2 => *stride = 0,
                _ => {}
            }
        }
        let mut order: Vec<_> = (0..shape.len()).collect();
        if rng.u8(..4) != 0 {
            rng.shuffle(&mut order);
        }
        case.permuted(&order)
    }

    /// The buffer position of each element, in row-major order, worked out index by index.
    pub fn positions(&self) -> Vec<usize> {
        let position = |mut index: usize| {
            let mut position = self.offset as isize;
            for (extent, stride) in self.shape.iter().zip(&self.strides).rev() {
                position += (index % extent) as isize * stride;
                index /= extent;
            }
            position as usize
        };
        (0..self.shape.iter().product()).map(position).collect()
    }

    pub fn gather<T: Copy>(&self, values: &[T]) -> Vec<T> {
        self.positions().into_iter().map(|position| values[position]).collect()
    }

    pub fn gather_bytes(&self, bytes: &[u8], size: usize) -> Vec<u8> {
        self.positions().into_iter().flat_map(|position| &bytes[position * size..][..size]).copied().collect()
    }

    pub fn has_negative_stride(&self) -> bool {
        !self.shape.contains(&0)
            && self.shape.iter().zip(&self.strides).any(|(&extent, &stride)| extent > 1 && stride < 0)
    }
}

/// The bytes of a contiguous host tensor.
pub fn bytes_of(tensor: &DlTensor) -> &[u8] {
    assert!(tensor.is_contiguous());
    if tensor.is_empty() {
        return &[];
    }
    unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), tensor.len() * size(tensor.dtype())) }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T, impl std::fmt::Display>, words: &str) {
    match result {
        Ok(_) => panic!("expected an error with {words:?}"),
        Err(error) => assert!(error.to_string().contains(words), "{words:?} is not in {:?}", error.to_string()),
    }
}
