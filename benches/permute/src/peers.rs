//! The peers, each with every core and the kind of destination that dlbridge gives itself.

use std::mem::MaybeUninit;

use hptt::MemoryOrder::RowMajor;
use strided_view::{StridedView, StridedViewMut};
use threadteam::{Exec, Pool};

use crate::cases::{Case, row_major};

type Transpose<T> = fn(&[usize], T, &[T], &[usize], T, &mut [T], usize, hptt::MemoryOrder) -> hptt::Result<()>;

/// The type that stands for an element width. Both peers have their best kernels for floats.
pub trait Value: dlbridge::Element + PartialEq + From<u8> {
    const HPTT: Option<Transpose<Self>> = None;
    fn from_random(bits: u32) -> Self;
}

macro_rules! values {
    ($($type:ty $(: $hptt:path)?),*) => {$(
        impl Value for $type {
            $(const HPTT: Option<Transpose<Self>> = Some($hptt);)?
            fn from_random(bits: u32) -> Self {
                bits as Self
            }
        }
    )*};
}
values!(u8, u16, f32: hptt::transpose_f32, f64: hptt::transpose_f64);

/// A fresh, uncleared buffer, aligned and on huge pages as those of dlbridge are.
pub struct Destination<T> {
    buffer: Vec<MaybeUninit<T>>,
    start: usize,
    len: usize,
}

impl<T> Destination<T> {
    fn new(len: usize) -> Self {
        const HUGE_PAGE: usize = 2 << 20;
        let bytes = len * size_of::<T>();
        let (align, room) = if bytes < 32 << 20 { (64, bytes) } else { (HUGE_PAGE, bytes.next_multiple_of(HUGE_PAGE)) };
        let mut buffer = Box::new_uninit_slice((room + align) / size_of::<T>()).into_vec();
        #[cfg(target_os = "linux")]
        {
            let (data, bytes) = (buffer.as_mut_ptr().cast::<u8>(), size_of_val(&buffer[..]));
            if bytes >= 2 * HUGE_PAGE {
                let head = data.align_offset(HUGE_PAGE);
                let whole = (bytes - head) / HUGE_PAGE * HUGE_PAGE;
                // SAFETY: the range is inside the buffer, and the advice changes no contents.
                unsafe { libc::madvise(data.add(head).cast(), whole, libc::MADV_HUGEPAGE) };
            }
        }
        Self { start: buffer.as_ptr().align_offset(align), buffer, len }
    }

    fn room(&mut self) -> &mut [MaybeUninit<T>] {
        &mut self.buffer[self.start..][..self.len]
    }

    pub fn values(&self) -> &[T] {
        // SAFETY: a destination leaves this file only once a peer has written all `len` elements.
        unsafe { std::slice::from_raw_parts(self.buffer[self.start..].as_ptr().cast(), self.len) }
    }
}

pub struct Peers {
    pub threads: usize,
    pool: Pool,
}

impl Peers {
    pub fn new() -> Self {
        assert!(
            !cfg!(target_arch = "x86_64")
                || option_env!("CXXFLAGS").is_some_and(|flags| flags.contains("HPTT_ARCH_AVX")),
            "hptt has no vector kernels; run cargo in benches/permute, or set CXXFLAGS=-DHPTT_ARCH_AVX"
        );
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Self { threads, pool: Pool::builder().threads(threads).build().unwrap() }
    }

    /// `None` for the types that hptt lacks.
    pub fn hptt<T: Value>(&self, case: &Case, source: &[T]) -> Option<Destination<T>> {
        let transpose = T::HPTT?;
        let mut to = Destination::<T>::new(source.len());
        // SAFETY: the room is for this many floats. hptt's signature wants them initialised, but it
        // only hands their address to C++, which does not read them when `beta` is zero.
        let room = unsafe { std::slice::from_raw_parts_mut(to.room().as_mut_ptr().cast(), source.len()) };
        transpose(&case.order, 1.into(), source, &case.shape, 0.into(), room, self.threads, RowMajor).unwrap();
        Some(to)
    }

    pub fn strided_perm<T: Value>(&self, case: &Case, source: &[T]) -> Destination<T> {
        let (shape, strides) = case.permuted();
        let mut to = Destination::new(source.len());
        let from = StridedView::new(source, &shape, &strides, 0).unwrap();
        let mut room = StridedViewMut::new(to.room(), &shape, &row_major(&shape), 0).unwrap();
        strided_perm::copy_into_uninit(&mut room, &from, Exec::new(&self.pool, self.threads).unwrap()).unwrap();
        drop(room);
        to
    }
}
