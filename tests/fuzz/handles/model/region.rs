//! The elements that a value addresses, computed index by index.

use std::fmt;
use std::rc::Rc;

use dlbridge::DType;
use dlbridge::ffi::DLTensor;

use super::failure::{Expected, Failure, require};
use super::memory::{Borrow, BorrowKind, Memory};
use crate::common::size;

#[derive(Clone)]
pub struct Region {
    pub memory: Rc<Memory>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<isize>,
    /// The byte offset of the element at index zero. It has no meaning if there are no elements.
    pub offset: isize,
}

impl Region {
    /// Row-major, from the start of `memory`.
    pub fn new(memory: Rc<Memory>, dtype: DType, shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect();
        Self { memory, dtype, shape: shape.into(), strides, offset: 0 }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn count_bytes(&self) -> usize {
        self.len() * size(self.dtype)
    }

    pub fn get_address(&self) -> usize {
        self.memory.address.wrapping_add_signed(self.offset)
    }

    /// The byte offset of each element, in row-major order.
    pub fn list_element_offsets(&self) -> Vec<isize> {
        let element_size = size(self.dtype) as isize;
        let compute_offset = |mut index: usize| {
            let mut offset = self.offset;
            for (extent, stride) in self.shape.iter().zip(&self.strides).rev() {
                offset += (index % extent) as isize * stride * element_size;
                index /= extent;
            }
            offset
        };
        (0..self.len()).map(compute_offset).collect()
    }

    /// The offset of each byte of each element, in row-major order.
    pub fn list_byte_offsets(&self) -> Vec<usize> {
        let (element_size, mut offsets) = (size(self.dtype), Vec::with_capacity(self.count_bytes()));
        for offset in self.list_element_offsets() {
            offsets.extend(offset as usize..offset as usize + element_size);
        }
        offsets
    }

    /// The offset of each byte from the lowest element to the highest, including any gaps.
    pub fn list_span_offsets(&self) -> Vec<usize> {
        let offsets = self.list_byte_offsets();
        offsets.iter().min().zip(offsets.iter().max()).map_or(Vec::new(), |(&low, &high)| (low..=high).collect())
    }

    pub fn is_contiguous(&self) -> bool {
        let is_row_major =
            |axis: usize| self.strides[axis] == self.shape[axis + 1..].iter().product::<usize>() as isize;
        self.is_empty() || (0..self.shape.len()).all(|axis| self.shape[axis] == 1 || is_row_major(axis))
    }

    pub fn is_aligned(&self) -> bool {
        self.is_empty() || self.get_address().is_multiple_of(size(self.dtype))
    }

    pub fn has_negative_stride(&self) -> bool {
        self.list_element_offsets().iter().any(|&offset| offset < self.offset)
    }

    /// ndarray's criterion: some stride is no larger than the distance that the smaller ones cover.
    pub fn may_overlap(&self) -> bool {
        let axes = self.strides.iter().map(|stride| stride.unsigned_abs()).zip(self.shape.iter().copied());
        let mut axes = Vec::from_iter(axes.filter(|&(_, extent)| extent > 1));
        axes.sort_unstable();
        let compute_distance = |count| axes[..count].iter().map(|(stride, extent)| stride * (extent - 1)).sum();
        !self.is_empty() && (0..axes.len()).any(|index| axes[index].0 <= compute_distance(index))
    }

    pub fn read(&self) -> Vec<u8> {
        let bytes = self.memory.bytes.borrow();
        self.list_byte_offsets().into_iter().map(|offset| bytes[offset]).collect()
    }

    /// The bytes of a copy, in which each `bool` is 0 or 1.
    pub fn read_normalized(&self) -> Vec<u8> {
        let max_byte = if self.dtype == DType::BOOL { 1 } else { u8::MAX };
        self.read().into_iter().map(|byte| byte.min(max_byte)).collect()
    }

    pub fn write(&self, values: &[u8]) {
        assert_eq!(values.len(), self.count_bytes());
        let mut bytes = self.memory.bytes.borrow_mut();
        self.list_byte_offsets().into_iter().zip(values).for_each(|(offset, &value)| bytes[offset] = value);
    }

    pub fn add_borrow(&self, kind: BorrowKind) -> Rc<Borrow> {
        self.memory.add_borrow(kind, &self.list_byte_offsets(), None)
    }

    pub fn find_borrows(&self) -> Vec<BorrowKind> {
        self.memory.find_borrows(&self.list_byte_offsets())
    }

    pub fn is_borrowed_exclusively(&self) -> bool {
        self.memory.has_exclusive_borrow() && self.find_borrows().contains(&BorrowKind::Exclusive)
    }

    pub fn check_dtype(&self, dtype: DType) -> Expected {
        require(self.dtype == dtype, Failure::DType)
    }

    pub fn check_contiguous(&self) -> Expected {
        require(self.is_contiguous(), Failure::NeedsCopy)
    }

    /// The conditions for a typed view that do not depend on the values.
    pub fn check_view(&self, dtype: DType) -> Expected {
        self.check_dtype(dtype)?;
        require(self.is_aligned(), Failure::Misaligned)
    }

    pub fn check_bools(&self) -> Expected {
        require(self.dtype != DType::BOOL || self.read().iter().all(|&byte| byte <= 1), Failure::InvalidBool)
    }

    /// Row-major from the same first element.
    pub fn reshape(&self, dtype: DType, shape: &[usize]) -> Self {
        Self { offset: self.offset, ..Self::new(self.memory.clone(), dtype, shape) }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let (shape, strides) = order.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, ..self.clone() }
    }

    pub fn slice(&self, axis: usize, start: usize, end: usize, step: isize) -> Self {
        let mut indices = Vec::from_iter(start..end);
        if step < 0 {
            indices.reverse();
        }
        let mut region = self.clone();
        region.offset += indices.first().map_or(0, |&index| (index * size(self.dtype)) as isize * self.strides[axis]);
        region.shape[axis] = indices.iter().step_by(step.unsigned_abs()).count();
        region.strides[axis] *= if region.shape[axis] > 1 { step } else { 0 };
        region
    }

    /// Asserts that a real layout addresses the same elements, and reads none of them.
    #[track_caller]
    pub fn assert_layout(&self, dtype: DType, address: usize, shape: &[usize], strides: &[isize]) {
        assert_eq!((dtype, shape, strides.len()), (self.dtype, &self.shape[..], shape.len()), "dtype and shape");
        if !self.is_empty() {
            assert_eq!(address, self.get_address(), "address of the first element");
            let is_equal = (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == self.strides[axis]);
            assert!(is_equal, "expected {self:?}, found strides {strides:?}");
        }
    }

    /// Asserts that the real memory, whose element at index zero is at `data`, has the expected bytes.
    #[track_caller]
    pub fn assert_bytes(&self, data: *const u8) {
        if self.is_empty() {
            return;
        }
        assert_eq!(data.addr(), self.get_address(), "address of the first element");
        let bytes = self.memory.bytes.borrow();
        let assert_range = |offset: isize, len: usize| {
            // SAFETY: the model has these bytes allocated. If the crate freed them, the sanitizer reports the read.
            let actual = unsafe { std::slice::from_raw_parts(data.wrapping_offset(offset - self.offset), len) };
            assert_eq!(actual, &bytes[offset as usize..][..len], "bytes at offset {offset} of {self:?}");
        };
        if self.is_contiguous() {
            assert_range(self.offset, self.count_bytes());
        } else {
            self.list_element_offsets().into_iter().for_each(|offset| assert_range(offset, size(self.dtype)));
        }
    }

    #[track_caller]
    pub fn assert_header(&self, header: &DLTensor) {
        let rank = usize::try_from(header.ndim).unwrap();
        // SAFETY: a header has `ndim` extents and strides.
        let read_dims = |dims: *mut i64| (0..rank).map(move |axis| unsafe { dims.add(axis).read() });
        let shape = Vec::from_iter(read_dims(header.shape).map(|extent| extent as usize));
        let strides = Vec::from_iter(read_dims(header.strides).map(|stride| stride as isize));
        self.assert_layout(header.dtype.into(), header.data.addr() + header.byte_offset as usize, &shape, &strides);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory, dtype, shape, strides, offset } = self;
        write!(f, "{dtype} {shape:?} strides {strides:?} at {:#x} + {offset}", memory.address)
    }
}
