//! A `Vec`'s allocation without its element type.

use std::alloc;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use crate::element::Element;

const HUGE_PAGE_SIZE: usize = 2 << 20;
/// From this many bytes, allocators map new memory each time. Small pages at its two ends would then
/// take up to a quarter of a copy's time, so the data is aligned and padded to whole huge pages.
const MMAP_THRESHOLD: usize = 32 << 20;
/// JAX shares only data with this alignment.
const DATA_ALIGNMENT: usize = 64;

/// The allocation of a `Vec`, as an [`Owner`](crate::Owner) gives it up. Create one with `From<Vec<T>>`.
///
/// # Examples
///
/// ```
/// let buffer = dlbridge::Buffer::from(vec![1f32, 2.]);
/// ```
pub struct Buffer {
    /// From the global allocator, with `capacity` and `alignment`, unless `capacity` is zero.
    start: NonNull<u8>,
    capacity: usize,
    alignment: usize,
    /// The offsets of the bytes that hold data. Those before them are uninitialized padding.
    data: Range<usize>,
}

// SAFETY: it owns plain bytes, as a `Vec<u8>` does.
unsafe impl Send for Buffer {}
// SAFETY: no method accesses the bytes through a shared reference.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling(), capacity: 0, alignment: 1, data: 0..0 };

    /// # Safety
    ///
    /// `T` has no padding bytes.
    #[inline]
    pub(crate) unsafe fn from_plain_vec<T: Copy>(values: Vec<T>) -> Self {
        let mut values = ManuallyDrop::new(values);
        let start = NonNull::new(values.as_mut_ptr().cast()).unwrap_or(NonNull::dangling());
        let (capacity, data) = (values.capacity() * size_of::<T>(), 0..values.len() * size_of::<T>());
        Self { start, capacity, alignment: align_of::<T>(), data }
    }

    /// Allocates `size` bytes of data at the start of the buffer. Returns `None` if memory is exhausted.
    ///
    /// # Safety
    ///
    /// Unless `zeroed` is true, the caller initializes the data before the buffer is converted or read.
    #[inline]
    pub(crate) unsafe fn allocate(size: usize, alignment: usize, zeroed: bool) -> Option<Self> {
        let layout = alloc::Layout::from_size_align(size, alignment).ok()?;
        let start = NonNull::new(match size {
            0 => std::ptr::without_provenance_mut(alignment),
            // SAFETY: the size is not zero.
            _ => unsafe { if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } },
        })?;
        #[cfg(target_os = "linux")]
        if size >= 2 * HUGE_PAGE_SIZE {
            request_huge_pages(start.as_ptr(), size);
        }
        Some(Self { start, capacity: size, alignment, data: 0..size })
    }

    /// As [`allocate`](Self::allocate), with padding that aligns the data to at least 64 bytes. The
    /// allocation itself keeps `alignment`, so that it can become a `Vec`.
    ///
    /// # Safety
    ///
    /// Unless `zeroed` is true, the caller initializes the data before the buffer is converted or read.
    #[inline]
    pub(crate) unsafe fn allocate_aligned(size: usize, alignment: usize, zeroed: bool) -> Option<Self> {
        let (data_alignment, padded_size) = match size {
            ..MMAP_THRESHOLD => (DATA_ALIGNMENT, size),
            _ => (HUGE_PAGE_SIZE, size.checked_next_multiple_of(HUGE_PAGE_SIZE)?),
        };
        // SAFETY: the data range is narrowed below to the `size` bytes that the caller initializes.
        let mut buffer = unsafe { Self::allocate(padded_size.checked_add(data_alignment)?, alignment, zeroed) }?;
        // There is always some padding, so that no conversion's outcome depends on the address.
        let offset = data_alignment - buffer.start_address() % data_alignment;
        buffer.data = offset..offset + size;
        Some(buffer)
    }

    /// The address of the allocation.
    #[inline]
    pub(crate) fn start_address(&self) -> usize {
        self.start.addr().get()
    }

    #[inline]
    pub(crate) fn data_ptr(&self) -> *mut u8 {
        self.start.as_ptr().wrapping_add(self.data.start)
    }

    #[inline]
    pub(crate) fn data_size(&self) -> usize {
        self.data.end - self.data.start
    }

    #[inline]
    pub(crate) fn is_padded(&self) -> bool {
        self.data.start != 0
    }

    /// Whether a `Vec<T>` can free this allocation.
    #[inline]
    pub(crate) fn is_allocated_for<T>(&self) -> bool {
        self.alignment == align_of::<T>() && self.capacity.is_multiple_of(size_of::<T>())
    }

    /// A vector that ends with the data, and starts with any padding as zeros.
    ///
    /// # Safety
    ///
    /// [`is_allocated_for`](Self::is_allocated_for) holds, and the data and zeros are valid values of `T`.
    #[inline]
    pub(crate) unsafe fn into_vec<T>(self) -> Vec<T> {
        let buffer = ManuallyDrop::new(self);
        let (len, capacity) = (buffer.data.end / size_of::<T>(), buffer.capacity / size_of::<T>());
        // SAFETY: the allocation has the layout of `capacity` values of `T`. The first `len` are
        // initialized once the padding, which is inside the allocation, has been written.
        unsafe {
            if buffer.is_padded() {
                buffer.start.write_bytes(0, buffer.data.start);
            }
            Vec::from_raw_parts(buffer.start.as_ptr().cast(), len, capacity)
        }
    }
}

/// Faulting in small pages takes several times as long as a copy into them.
#[cfg(target_os = "linux")]
fn request_huge_pages(start: *mut u8, size: usize) {
    let offset = start.addr().wrapping_neg() % HUGE_PAGE_SIZE;
    let len = (size - offset) / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE;
    // SAFETY: the range is inside the allocation, and this advice changes no contents.
    unsafe { libc::madvise(start.add(offset).cast(), len, libc::MADV_HUGEPAGE) };
}

impl<T: Element> From<Vec<T>> for Buffer {
    #[inline]
    fn from(values: Vec<T>) -> Self {
        // SAFETY: no `Element` has padding.
        unsafe { Self::from_plain_vec(values) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if self.capacity != 0 {
            // SAFETY: `start` was allocated with this size and alignment, and is owned by `self`.
            unsafe {
                alloc::dealloc(
                    self.start.as_ptr(),
                    alloc::Layout::from_size_align_unchecked(self.capacity, self.alignment),
                );
            }
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("size", &self.data_size()).finish_non_exhaustive()
    }
}
