//! The kernel for axes that are too short for a transposition.
//!
//! A *cell* is a small sub-tensor whose contiguous runs fill a vector in both the source and the
//! destination. Each destination vector of a cell is assembled by byte shuffles from a few source
//! vectors, called *windows*. The shuffle masks are computed once and apply to every cell. For `rgb`
//! pixels that are copied to three planes:
//!
//! ```text
//! windows    r0 g0 b0 r1 | g1 b1 r2 g2 | b2 r3 g3 b3
//! vectors    r0 r1 r2 r3   g0 g1 g2 g3   b0 b1 b2 b3     each uses all three windows
//! ```

use super::vector::{ByteShuffle, HAS_BYTE_SHUFFLE, Vector128};
use crate::copy::axes::{Axis, PerAxis, Table, extend_table, iter_chunk_starts, list_indices};
use crate::copy::block::Block;
use crate::copy::simd::{InstructionSet, Standard, get_max_vector_bytes};

/// The masks of a cell take several times its size, and should fit in the L1 cache.
const MAX_CELL_BYTES: usize = 2048;
/// Computing the masks takes about as long as copying this many cells unit by unit.
const MIN_CELL_COUNT: usize = 64;
/// Wider units are faster to copy one at a time.
const MAX_UNIT_BYTES: usize = 16;
/// The approximate cost of each destination vector, and of each window that it uses.
const VECTOR_CYCLES: f32 = 2.;
const WINDOW_CYCLES: f32 = 2.;

/// The `indices` argument of [`ByteShuffle::insert_bytes`].
#[repr(align(64))]
struct Mask([u8; 64]);

/// The loads, shuffles and stores that copy one cell.
pub(in crate::copy) struct Shuffle {
    /// 16, or 64 with AVX-512.
    vector_bytes: usize,
    /// The destination offset and the window count of each vector.
    vectors: Vec<(isize, usize)>,
    /// The source offset of each window, in the order of `vectors`.
    window_offsets: Vec<isize>,
    /// The mask of each window.
    masks: Vec<Mask>,
}

/// The source or the destination of a copy. A `cell` argument is the cell's extent along each axis.
#[derive(Clone, Copy)]
struct Side<'a> {
    axes: &'a [Axis],
    /// The indices of `axes`, smallest stride on this side first.
    order: &'a [usize],
    get_stride: fn(&Axis) -> isize,
    width: usize,
}

impl Side<'_> {
    /// The size in bytes of each contiguous run of `cell`, and the number of axes that it spans.
    fn measure_run(&self, cell: &[usize]) -> (usize, usize) {
        let (mut run_bytes, mut axis_count) = (self.width, 0);
        while let Some(&index) = self.order.get(axis_count)
            && (self.get_stride)(&self.axes[index]).unsigned_abs() == run_bytes
        {
            (run_bytes, axis_count) = (run_bytes * cell[index], axis_count + 1);
        }
        (run_bytes, axis_count)
    }

    /// Lengthens the runs of `cell`, or returns `None` if a gap or a block boundary prevents it.
    fn grow_cell(&self, cell: &mut [usize]) -> Option<()> {
        let &index = self.order[..self.measure_run(cell).1].iter().find(|&&i| cell[i] < self.axes[i].len)?;
        let axis = &self.axes[index];
        let extent = if axis.is_single_block() && axis.len < 4 * cell[index] { axis.len } else { 2 * cell[index] };
        (extent <= axis.block_len.min(axis.last_block_len())).then(|| cell[index] = extent)
    }

    /// For each unit of `cell` in destination order, its offset on this side along `included_axes` only.
    fn compute_offsets(&self, cell: &[usize], included_axes: &[usize]) -> Table {
        let mut table = Table::from_elem(0, 1);
        for (index, axis) in self.axes.iter().enumerate() {
            let stride = if included_axes.contains(&index) { (self.get_stride)(axis) } else { 0 };
            extend_table(&mut table, cell[index], 0, stride);
        }
        table
    }
}

/// The extents of a cell of at most `max_bytes` whose runs have at least `vector_bytes` on both sides.
fn select_cell(src: &Side<'_>, dst: &Side<'_>, vector_bytes: usize, max_bytes: usize) -> Option<PerAxis> {
    let mut cell = PerAxis::from_elem(1, src.axes.len());
    let count_bytes = |cell: &[usize]| cell.iter().product::<usize>() * src.width;
    for side in [src, dst] {
        while side.measure_run(&cell).0 < vector_bytes {
            side.grow_cell(&mut cell)?;
        }
    }
    // The last vector of a run overlaps the previous one, which wastes less in a longer run.
    let has_large_overlap = |run_bytes: usize| run_bytes.next_multiple_of(vector_bytes) > run_bytes + run_bytes / 8;
    while has_large_overlap(dst.measure_run(&cell).0)
        && 3 * count_bytes(&cell) <= max_bytes
        && dst.grow_cell(&mut cell).is_some()
    {}
    (count_bytes(&cell) <= max_bytes).then_some(cell)
}

impl Shuffle {
    /// Plans a shuffle that takes fewer than `max_cost` cycles for 64 bytes, if one exists, and then
    /// sets `cell_len` in `axes`.
    pub(in crate::copy) fn plan(max_cost: f32, axes: &mut [Axis], src_order: &[usize], width: usize) -> Option<Self> {
        let total_bytes = axes.iter().map(|axis| axis.len).product::<usize>().saturating_mul(width);
        if !(HAS_BYTE_SHUFFLE && Standard::is_supported())
            || width > MAX_UNIT_BYTES
            || total_bytes < MIN_CELL_COUNT * 256
            || max_cost < VECTOR_CYCLES + 2. * WINDOW_CYCLES
        {
            return None;
        }
        let dst_order = list_indices(axes.len());
        let src = Side { axes, order: src_order, get_stride: |axis| axis.src_stride, width };
        let dst = Side { order: &dst_order, get_stride: |axis| axis.output_stride, ..src };
        let vector_sizes: &[usize] = if get_max_vector_bytes() == 64 { &[64, 16] } else { &[16] };
        let (shuffle, cell) = vector_sizes.iter().find_map(|&vector_bytes| {
            let cell = select_cell(&src, &dst, vector_bytes, MAX_CELL_BYTES.min(total_bytes / MIN_CELL_COUNT))?;
            let compute_overlap =
                |(axis, &extent): (&Axis, _)| axis.block_len.next_multiple_of(extent) as f32 / axis.block_len as f32;
            let overlap: f32 = axes.iter().zip(&cell).map(compute_overlap).product();
            let max_cycles = max_cost / overlap * (cell.iter().product::<usize>() * width) as f32 / 64.;
            Some((Self::new(&src, &dst, &cell, vector_bytes, max_cycles)?, cell))
        })?;
        axes.iter_mut().zip(&cell).for_each(|(axis, &extent)| axis.cell_len = extent);
        Some(shuffle)
    }

    /// Computes the masks, or returns `None` if a cell would take more than `max_cycles`.
    fn new(src: &Side<'_>, dst: &Side<'_>, cell: &[usize], vector_bytes: usize, max_cycles: f32) -> Option<Self> {
        let width = src.width;
        let ((src_run_bytes, run_axis_count), (dst_run_bytes, _)) = (src.measure_run(cell), dst.measure_run(cell));
        let run_count = cell.iter().product::<usize>() * width / dst_run_bytes;
        let vector_count = run_count * dst_run_bytes.div_ceil(vector_bytes);
        let max_windows = (max_cycles / vector_count as f32 - VECTOR_CYCLES) / WINDOW_CYCLES;
        if max_windows < 2. {
            return None;
        }
        // A window stays inside one source run, so no byte outside the tensor is read.
        let (run_axes, outer_axes) = src.order.split_at(run_axis_count);
        let run_start: isize = run_axes.iter().map(|&i| src.axes[i].src_stride.min(0) * (cell[i] as isize - 1)).sum();
        let (src_offsets, run_offsets) = (src.compute_offsets(cell, src.order), src.compute_offsets(cell, outer_axes));
        let dst_offsets = dst.compute_offsets(cell, dst.order);
        // A granule is the largest group of bytes that no unit or vector boundary divides.
        let granule_bytes = 1 << (width | vector_bytes).trailing_zeros();

        let mut shuffle = Self { vector_bytes, vectors: Vec::new(), window_offsets: Vec::new(), masks: Vec::new() };
        // For each granule that no window covers yet: its source offset, its run's, and its index in the vector.
        let mut pending = Vec::new();
        for first_unit in (0..dst_offsets.len()).step_by(dst_run_bytes / width) {
            for start in iter_chunk_starts(dst_run_bytes, vector_bytes) {
                let (mut unit, mut byte) = (first_unit + start / width, start % width);
                for index in (0..vector_bytes).step_by(granule_bytes) {
                    pending.push((src_offsets[unit] + byte as isize, run_offsets[unit] + run_start, index));
                    (unit, byte) =
                        if byte + granule_bytes == width { (unit + 1, 0) } else { (unit, byte + granule_bytes) };
                }
                let first_window = shuffle.masks.len();
                while let Some(&(src_offset, run_offset, _)) = pending.iter().min_by_key(|(offset, ..)| offset) {
                    let window_offset = src_offset.min(run_offset + (src_run_bytes - vector_bytes) as isize);
                    let mut mask = std::array::from_fn(|index| index as u8);
                    pending.retain(|&(src_offset, _, index)| {
                        let window_index = (src_offset - window_offset) as usize;
                        let is_covered = window_index + granule_bytes <= vector_bytes;
                        if is_covered {
                            (0..granule_bytes).for_each(|i| mask[index + i] = (vector_bytes + window_index + i) as u8);
                        }
                        !is_covered
                    });
                    shuffle.window_offsets.push(window_offset);
                    shuffle.masks.push(Mask(mask));
                }
                shuffle.vectors.push((dst_offsets[first_unit] + start as isize, shuffle.masks.len() - first_window));
                if shuffle.masks.len() as f32 > max_windows * shuffle.vectors.len() as f32 + 1. {
                    return None;
                }
            }
        }
        Some(shuffle)
    }

    /// # Safety
    ///
    /// Each row of `block` is the origin of a cell with a readable source and a writable destination.
    pub(super) unsafe fn copy_block(&self, block: &Block<'_>) {
        // SAFETY: each vector type has `vector_bytes` bytes. `plan` checked that `Standard` is supported,
        // and selects 64 bytes only with AVX-512.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.vector_bytes == 64 {
                return crate::copy::simd::Avx512::run(
                    #[inline(always)]
                    || self.copy_cells::<super::vector::Vector512>(block),
                );
            }
            Standard::run(
                #[inline(always)]
                || self.copy_cells::<Vector128>(block),
            );
        }
    }

    /// # Safety
    ///
    /// The contract of [`copy_block`](Self::copy_block) holds, and the shuffle of `V` is supported.
    // Inlined so that it is compiled with the caller's target features.
    #[inline(always)]
    unsafe fn copy_cells<V: ByteShuffle>(&self, block: &Block<'_>) {
        /// The number of cells that share each load of a mask. Each is from its own range of rows.
        const BATCH_LEN: usize = 4;

        assert_eq!(size_of::<V>(), self.vector_bytes);
        let (rows, batch_count) = (block.rows, block.rows.len().div_ceil(BATCH_LEN));
        let mut prefetcher = block.create_prefetcher(batch_count * self.vectors.len());
        for (layer_src, layer_dst) in block.iter_layers() {
            for batch in 0..batch_count {
                let cells: [_; BATCH_LEN] = std::array::from_fn(|index| {
                    let row = (batch + index * batch_count).min(rows.len() - 1);
                    (layer_src.wrapping_offset(rows.src[row]), layer_dst.wrapping_offset(rows.dst[row]))
                });
                let mut windows = self.window_offsets.iter().zip(&self.masks);
                for &(dst_offset, window_count) in &self.vectors {
                    prefetcher.advance_inline();
                    // SAFETY: any bytes are a valid `V`, and a mask is aligned and at least as large. `new`
                    // keeps each window inside a source run and each vector inside a destination run.
                    unsafe {
                        let mut vectors = std::mem::zeroed::<[V; BATCH_LEN]>();
                        for (&window_offset, mask) in windows.by_ref().take(window_count) {
                            let mask = mask.0.as_ptr().cast::<V>().read();
                            for (vector, (src, _)) in vectors.iter_mut().zip(&cells) {
                                let window = src.offset(window_offset).cast::<V>().read_unaligned();
                                *vector = vector.insert_bytes(window, mask);
                            }
                        }
                        for (&vector, (_, dst)) in vectors.iter().zip(&cells) {
                            dst.offset(dst_offset).cast::<V>().write_unaligned(vector);
                        }
                    }
                }
            }
        }
    }
}
