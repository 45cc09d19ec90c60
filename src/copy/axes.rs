//! The axes of a copy: their order, their division into blocks, and tables of their offsets.

use std::ops::Range;

use smallvec::SmallVec;

/// An axis of a copy. Strides are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) src_stride: isize,
    /// Always positive.
    pub(super) dst_stride: isize,
    /// The stride of the kernel's output: the destination, or the staging buffer of a cast.
    pub(super) output_stride: isize,
    /// The extent of a block. The last block takes the remainder, from 0.5 to 1.5 times as much.
    pub(super) block_len: usize,
    /// The extent that the kernel covers for one entry of an offset table.
    pub(super) cell_len: usize,
}

/// The axes of a copy, smallest destination stride first.
pub(super) type Axes = SmallVec<[Axis; 8]>;
/// One value for each axis.
pub(super) type PerAxis = SmallVec<[usize; 8]>;
/// The indices in [`Axes`] of axes that are iterated as one, innermost first.
pub(super) type Group = SmallVec<[usize; 8]>;
/// The byte offset of each position in a [`Group`]. The first `N` need no allocation.
pub(super) type Table<const N: usize = 8> = SmallVec<[isize; N]>;

impl Axis {
    pub(super) fn new(len: usize, src_stride: isize, dst_stride: isize) -> Self {
        Self { len, src_stride, dst_stride, output_stride: dst_stride, block_len: len, cell_len: 1 }
    }

    pub(super) fn is_single_block(&self) -> bool {
        self.block_len == self.len
    }

    /// Sets `block_len`, or uses a single block if less than half a block would remain.
    pub(super) fn set_block_len(&mut self, block_len: usize) {
        self.block_len = if self.len < block_len + block_len.div_ceil(2) { self.len } else { block_len };
    }

    pub(super) fn block_count(&self) -> usize {
        if self.is_single_block() { 1 } else { (self.len + self.block_len / 2) / self.block_len }
    }

    /// The indices along this axis that the block at `block_index` covers.
    pub(super) fn block_range(&self, block_index: usize) -> Range<usize> {
        let start = block_index * self.block_len;
        let is_last = self.len - start < self.block_len + self.block_len.div_ceil(2);
        start..if is_last { self.len } else { start + self.block_len }
    }

    /// The extent of the last block, the only one that can differ from `block_len`.
    pub(super) fn last_block_len(&self) -> usize {
        self.block_range(self.block_count() - 1).len()
    }
}

/// An insertion sort, which suits a few axes and compiles to far less code than the standard sort.
fn sort_by_key<T>(values: &mut [T], get_key: impl Fn(&T) -> usize) {
    for end in 1..values.len() {
        let mut index = end;
        while index > 0 && get_key(&values[index]) < get_key(&values[index - 1]) {
            values.swap(index, index - 1);
            index -= 1;
        }
    }
}

/// Sorts `axes` by destination stride, and merges those that are adjacent in both layouts.
pub(super) fn sort_and_merge(axes: &mut Axes) {
    sort_by_key(axes, |axis| axis.dst_stride as usize);
    axes.dedup_by(|outer, inner| {
        let compute_span = |stride: isize| stride.checked_mul(inner.len as isize);
        let is_adjacent = compute_span(inner.src_stride) == Some(outer.src_stride)
            && compute_span(inner.dst_stride) == Some(outer.dst_stride);
        if is_adjacent {
            *inner = Axis::new(inner.len * outer.len, inner.src_stride, inner.dst_stride);
        }
        is_adjacent
    });
}

/// The indices `0..count`.
pub(super) fn list_indices(count: usize) -> Group {
    let mut indices = Group::from_elem(0, count);
    indices.iter_mut().enumerate().for_each(|(index, entry)| *entry = index);
    indices
}

/// The indices of `axes`, smallest absolute source stride first and broadcast axes last.
pub(super) fn compute_src_order(axes: &[Axis]) -> Group {
    let mut order = list_indices(axes.len());
    sort_by_key(&mut order, |&index| axes[index].src_stride.unsigned_abs().wrapping_sub(1));
    order
}

/// Adds an outer axis to `table`: its entries are repeated `count` times, and repetition `i` is
/// shifted by `start + i * stride`. `count` is at least 1.
pub(super) fn extend_table<const N: usize>(table: &mut Table<N>, count: usize, start: isize, stride: isize) {
    let old_len = table.len();
    let new_len = old_len * count;
    table.reserve_exact(new_len - old_len);
    let entries = table.as_mut_ptr();
    // SAFETY: the capacity is at least `new_len`, and each of those entries is written. Only the first
    // `old_len` entries are read, and they are overwritten last.
    unsafe {
        if old_len == 1 {
            let start = start + entries.read();
            (0..count).for_each(|i| entries.add(i).write(start + i as isize * stride));
        } else {
            for i in (0..count).rev() {
                let (repetition, shift) = (entries.add(i * old_len), start + i as isize * stride);
                (0..old_len).for_each(|j| repetition.add(j).write(entries.add(j).read() + shift));
            }
        }
        table.set_len(new_len);
    }
}

/// The starts of the chunks of `chunk_len` that cover `0..len`, where `len >= chunk_len`. The last
/// chunk ends at `len`, so it can overlap the previous one.
#[inline]
pub(super) fn iter_chunk_starts(len: usize, chunk_len: usize) -> impl Iterator<Item = usize> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        next += chunk_len;
        (start < len).then_some(start.min(len - chunk_len))
    })
}
