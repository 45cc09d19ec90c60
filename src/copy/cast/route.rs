//! The selection and execution of a cast: a direct loop, or an exact widening followed by one.

use std::mem::MaybeUninit;

use num_complex::Complex;

use super::float8::get_float8_table;
use super::loops::{CastLoop, cast_avx2, find_direct_loop};
use crate::dtype::{DType, DTypeKind};
use crate::error::{DTypeError, Error, OutOfRangeError, Result};

/// The number of elements that are widened at a time. The buffer for them stays in the L1 cache.
const CHUNK_LEN: usize = 512;

/// A cast of contiguous elements, selected at run time.
#[derive(Clone, Copy)]
pub(crate) struct Cast {
    /// A function pointer, so that a binary that only calls [`Cast::normalize`] links no other cast.
    entry_point: unsafe fn(&Self, *const u8, *mut u8, usize) -> Result<()>,
    /// The loop from `src` to `wide`, unless they are equal or `src` is an 8-bit float.
    widening_loop: Option<CastLoop>,
    /// The loop from `wide` to `dst`, unless they are equal.
    final_loop: Option<CastLoop>,
    src: DType,
    /// `src`, or an intermediate dtype that represents each of its values exactly.
    wide: DType,
    dst: DType,
}

impl Cast {
    /// The cast from `src` to `dst`, or `None` if a plain copy gives the right result.
    ///
    /// # Errors
    ///
    /// The dtypes differ, and `dst` is not an element type, or `src` is neither that nor an 8-bit float.
    pub(crate) fn new(src: DType, dst: DType) -> Result<Option<Self>> {
        if src == dst {
            return Ok(Self::normalize(src));
        }
        if let final_loop @ Some(_) = find_direct_loop(src, dst) {
            return Ok(Some(Self {
                entry_point: Self::run_direct,
                widening_loop: None,
                final_loop,
                src,
                wide: src,
                dst,
            }));
        }
        let wide = match src {
            DType::U32 => DType::I64,
            DType::BOOL | DType::I8 | DType::U8 | DType::I16 | DType::U16
                if !matches!(dst.kind(), DTypeKind::Float | DTypeKind::Complex) =>
            {
                DType::I32
            }
            _ => DType::F32,
        };
        let (widening_loop, final_loop) = (find_direct_loop(src, wide), find_direct_loop(wide, dst));
        if final_loop.is_none() && wide != dst {
            return Err(DTypeError::Cast(dst).into());
        }
        if widening_loop.is_none() && get_float8_table(src).is_none() {
            return Err(DTypeError::Cast(src).into());
        }
        Ok(Some(Self { entry_point: Self::run_widened, widening_loop, final_loop, src, wide, dst }))
    }

    /// The cast that a copy of `dtype` needs to produce valid values: for `bool`, nonzero bytes become 1.
    #[inline]
    pub(crate) fn normalize(dtype: DType) -> Option<Self> {
        (dtype == DType::BOOL).then_some(Self {
            entry_point: Self::normalize_bools,
            widening_loop: None,
            final_loop: None,
            src: dtype,
            wide: dtype,
            dst: dtype,
        })
    }

    /// The size of a destination element in bytes.
    pub(in crate::copy) fn dst_size(&self) -> usize {
        self.dst.size()
    }

    /// Casts `len` contiguous elements. The error names the first value that does not fit.
    ///
    /// # Safety
    ///
    /// `src` has `len` readable elements of the source dtype, at any alignment. `dst` is aligned, has
    /// capacity for `len` elements of the destination dtype, and does not overlap `src`. Each entry
    /// point below has this contract.
    #[inline]
    pub(in crate::copy) unsafe fn run(&self, src: *const u8, dst: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the constructor selected `entry_point` for the dtypes of these buffers.
        unsafe { (self.entry_point)(self, src, dst, len) }
    }

    unsafe fn normalize_bools(&self, src: *const u8, dst: *mut u8, len: usize) -> Result<()> {
        // SAFETY: both buffers have `len` bytes.
        unsafe { cast_avx2::<u8, bool>(src, dst, len) };
        Ok(())
    }

    /// Runs `final_loop`, so `src` has the dtype `wide`.
    unsafe fn run_direct(&self, src: *const u8, dst: *mut u8, len: usize) -> Result<()> {
        let final_loop = self.final_loop.expect("a cast between different dtypes has a loop");
        // SAFETY: `final_loop` casts `wide` to `dst`, and the buffers have `len` elements of those dtypes.
        unsafe {
            if final_loop(src, dst, len) { Ok(()) } else { Err(self.create_range_error(final_loop, src, dst, len)) }
        }
    }

    unsafe fn run_widened(&self, src: *const u8, dst: *mut u8, len: usize) -> Result<()> {
        #[repr(align(64))]
        struct Buffer(MaybeUninit<[u64; CHUNK_LEN]>);

        let mut buffer = Buffer(MaybeUninit::uninit());
        let buffer = buffer.0.as_mut_ptr().cast::<u8>();
        // SAFETY: each chunk is inside `0..len`. `buffer` is aligned, and holds `CHUNK_LEN` elements of
        // `wide`, which has at most 8 bytes. Without a final loop, `wide` is the dtype of `dst`.
        unsafe {
            if self.final_loop.is_none() {
                self.widen(src, dst, len);
                return Ok(());
            }
            for start in (0..len).step_by(CHUNK_LEN) {
                let chunk_len = CHUNK_LEN.min(len - start);
                self.widen(src.add(start * self.src.size()), buffer, chunk_len);
                self.run_direct(buffer, dst.add(start * self.dst.size()), chunk_len)?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The buffers meet the contract of [`CastLoop`] from `self.src` to `self.wide`.
    unsafe fn widen(&self, src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: the buffers have `len` elements. Without a loop, they are 8-bit floats and `f32`.
        unsafe {
            if let Some(widening_loop) = self.widening_loop {
                widening_loop(src, dst, len);
            } else if let Some(table) = get_float8_table(self.src) {
                (0..len).for_each(|index| dst.cast::<f32>().add(index).write(table[usize::from(*src.add(index))]));
            }
        }
    }

    /// # Safety
    ///
    /// `final_loop` casts `self.wide` to `self.dst`, and the buffers meet its contract.
    #[cold]
    unsafe fn create_range_error(&self, final_loop: CastLoop, src: *const u8, dst: *mut u8, len: usize) -> Error {
        // SAFETY: each `element` is one of the `len` source elements, and `dst` has capacity for one result.
        let value = unsafe {
            let mut elements = (0..len).map(|index| src.add(index * self.wide.size()));
            elements.find(|&element| !final_loop(element, dst, 1)).and_then(|element| format_value(self.wide, element))
        };
        // The search fails only if foreign code changed the source after the first pass.
        OutOfRangeError { value: value.unwrap_or_else(|| "a value".to_owned()), dtype: self.dst }.into()
    }
}

/// Formats an element of any dtype whose direct loops can fail.
///
/// # Safety
///
/// `element` points to a readable value of `dtype`, at any alignment.
unsafe fn format_value(dtype: DType, element: *const u8) -> Option<String> {
    fn format_complex<T: Default + PartialEq + std::fmt::Display>(Complex { re, im }: Complex<T>) -> String {
        if im == T::default() { format!("{re}") } else { format!("{re}{im:+}i") }
    }
    // SAFETY: each arm reads the type of `dtype`, without assuming alignment.
    Some(unsafe {
        match dtype {
            DType::U16 => format!("{}", element.cast::<u16>().read_unaligned()),
            DType::U32 => format!("{}", element.cast::<u32>().read_unaligned()),
            DType::I32 => format!("{}", element.cast::<i32>().read_unaligned()),
            DType::I64 => format!("{}", element.cast::<i64>().read_unaligned()),
            DType::U64 => format!("{}", element.cast::<u64>().read_unaligned()),
            DType::F32 => format!("{}", element.cast::<f32>().read_unaligned()),
            DType::F64 => format!("{}", element.cast::<f64>().read_unaligned()),
            DType::COMPLEX64 => format_complex(element.cast::<Complex<f32>>().read_unaligned()),
            DType::COMPLEX128 => format_complex(element.cast::<Complex<f64>>().read_unaligned()),
            _ => return None,
        }
    })
}
