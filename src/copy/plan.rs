//! Planning a strided copy: the shape of its blocks, and the kernel that copies them.

use super::axes::{Axes, Axis, Group, compute_src_order, sort_and_merge};
use super::block::Reuse;
use super::cast::Cast;
use super::kernels::{Kernel, Shuffle, estimate_transpose_cost};
use super::simd::{InstructionSet, Standard};
use crate::layout::Layout;

/// From this size, a copy benefits from threads and from releasing the GIL.
pub(crate) const LARGE_COPY_BYTES: usize = 1 << 20;
/// From this size, the source and the destination fit in the last-level cache only while nothing else
/// uses it. A non-sequential kernel takes twice as long on a miss, and prefetching costs little on a hit.
const PREFETCH_MIN_BYTES: usize = 10 << 20;
/// From this size, they fill that cache, so non-temporal stores are faster.
const STREAM_MIN_BYTES: usize = 16 << 20;
/// From this size, they exceed that cache.
const UNCACHED_MIN_BYTES: usize = 20 << 20;
/// The target size of a block. The smaller one applies if the block shares the L2 cache with the
/// prefetched next block, or with the staging buffer of a cast.
const BLOCK_BYTES: usize = 96 << 10;
const SMALL_BLOCK_BYTES: usize = 40 << 10;
/// A copy of up to this many blocks is not divided.
const MAX_UNDIVIDED_BLOCKS: usize = 4;
/// A contiguous run of up to this size is copied as one unit.
const MAX_UNIT_BYTES: usize = 64;
/// From this length, an axis is copied by its own loop instead of an offset table.
const MIN_LOOP_LEN: usize = 16;
/// A group with this many positions takes no further axis.
const FULL_GROUP_LEN: usize = 128;
/// The number of table entries that a longer axis is reduced to.
const MAX_AXIS_ENTRIES: usize = 1024;
/// From this run size, the hardware prefetcher is sufficient.
const HARDWARE_PREFETCH_BYTES: usize = 16 << 10;

/// The parameters of one copy. [`Plan::new`] explains them with an example.
pub(super) struct Plan<'a> {
    /// The source and destination of the element that has the lowest destination address.
    pub(super) src: *const u8,
    pub(super) dst: *mut u8,
    /// The size of a source element in bytes.
    pub(super) element_size: usize,
    /// The size of a unit in bytes, in the source and in the destination. They differ only in a cast.
    pub(super) width: usize,
    pub(super) dst_width: usize,
    pub(super) cast: Option<&'a Cast>,
    /// The size of the buffer that the kernel fills for the cast, or 0 if there is none.
    pub(super) staging_bytes: usize,
    pub(super) axes: Axes,
    pub(super) kernel: Kernel,
    /// The axes of a block, grouped for the kernel. Each axis is in one group.
    pub(super) columns: Group,
    pub(super) rows: Group,
    pub(super) layers: Group,
}

// SAFETY: a plan is immutable while it runs, the source is only read, and different blocks write
// different bytes of the destination.
unsafe impl Sync for Plan<'_> {}

impl<'a> Plan<'a> {
    /// Plans the copy of a non-empty `src` to `dst`. `dst_strides` are in elements, and `None` is row-major.
    ///
    /// The example is `f32` of shape `[8, 1000, 20, 30]`, permuted by `[0, 2, 3, 1]`.
    ///
    /// 1. The axes are sorted by destination stride. Axes that are adjacent in both layouts are merged,
    ///    here those of length 20 and 30. Strides are in bytes:
    ///
    ///    | Axis | Length | Source stride | Destination stride |
    ///    |---|---|---|---|
    ///    | a | 1000 | 2400 | 4 |
    ///    | b | 600 | 4 | 4000 |
    ///    | c | 8 | 2,400,000 | 2,400,000 |
    ///
    /// 2. A first axis that is short and contiguous in both layouts, such as the channels of a pixel,
    ///    becomes one *unit*. Here a unit is one element.
    /// 3. A *block* is the work of one kernel call. It grows alternately along `a` for long writes and
    ///    along `b` for long reads, up to 128 by 128 by 1. The copy has 8 by 5 by 8 blocks, which are
    ///    processed in destination order.
    /// 4. The axes of a block form three groups. *Columns* are contiguous in the destination: `a`.
    ///    *Rows*, in a transposition, are contiguous in the source: `b`. *Layers* are the rest: `c`. A
    ///    group whose first axis is short also takes the next contiguous axis.
    /// 5. The cheapest kernel for such a block is selected, here the transposition.
    pub(super) fn new(src: &Layout, dst: *mut u8, dst_strides: Option<&[isize]>, cast: Option<&'a Cast>) -> Self {
        let element_size = src.dtype.size();
        let mut plan = Self {
            src: src.data,
            dst,
            element_size,
            width: element_size,
            dst_width: cast.map_or(element_size, Cast::dst_size),
            cast,
            staging_bytes: 0,
            axes: Axes::new(),
            kernel: Kernel::Gather,
            columns: Group::new(),
            rows: Group::new(),
            layers: Group::new(),
        };
        plan.collect_axes(src.shape(), src.strides(), dst_strides);
        plan.select_unit();
        let src_order = compute_src_order(&plan.axes);
        plan.select_block_shape(&src_order);
        plan.select_staging();
        plan.select_kernel(&src_order);
        plan.group_remaining_axes();
        plan
    }

    /// The number of bytes read. It saturates, because a broadcast can exceed the address space.
    pub(super) fn count_src_bytes(&self) -> usize {
        self.axes.iter().fold(self.width, |bytes, axis| bytes.saturating_mul(axis.len))
    }

    /// Whether to prefetch the source of each block while the previous block is copied.
    pub(super) fn needs_prefetch(&self) -> bool {
        match self.kernel {
            Kernel::Contiguous => {
                self.count_src_bytes() >= UNCACHED_MIN_BYTES
                    && self.axes[0].block_len * self.width < HARDWARE_PREFETCH_BYTES
            }
            // The hardware prefetcher follows a few long runs concurrently.
            Kernel::Strided { .. } | Kernel::Deinterleave | Kernel::Interleave { .. } => false,
            _ => self.count_src_bytes() >= PREFETCH_MIN_BYTES,
        }
    }

    pub(super) fn predict_reuse(&self) -> Reuse {
        match self.count_src_bytes() {
            bytes if bytes < LARGE_COPY_BYTES || self.cast.is_some() => Reuse::Soon,
            STREAM_MIN_BYTES.. => Reuse::Never,
            _ => Reuse::Later,
        }
    }

    /// Fills `axes`. An axis with a negative destination stride is reversed, which moves `src` and `dst`.
    fn collect_axes(&mut self, shape: &[usize], src_strides: &[isize], dst_strides: Option<&[isize]>) {
        let mut row_major_stride = 1;
        for (index, &len) in shape.iter().enumerate().rev().filter(|&(_, &len)| len > 1) {
            let src_stride = src_strides[index] * self.width as isize;
            let dst_stride = dst_strides.map_or(row_major_stride, |strides| strides[index]) * self.dst_width as isize;
            if dst_stride < 0 {
                self.src = self.src.wrapping_offset((len as isize - 1) * src_stride);
                self.dst = self.dst.wrapping_offset((len as isize - 1) * dst_stride);
            }
            self.axes.push(Axis::new(len, src_stride * dst_stride.signum(), dst_stride.abs()));
            row_major_stride *= len as isize;
        }
        sort_and_merge(&mut self.axes);
    }

    /// Whether the first axis is contiguous in both the source and the destination.
    fn has_contiguous_first_axis(&self) -> bool {
        (self.axes[0].src_stride, self.axes[0].dst_stride) == (self.width as isize, self.dst_width as isize)
    }

    fn select_unit(&mut self) {
        if self.axes.is_empty() {
            self.axes.push(Axis::new(1, self.width as isize, self.dst_width as isize));
        } else if self.axes.len() > 1
            && self.has_contiguous_first_axis()
            && self.axes[0].len * self.width <= MAX_UNIT_BYTES
        {
            let len = self.axes.remove(0).len;
            (self.width, self.dst_width) = (self.width * len, self.dst_width * len);
        }
    }

    /// Memory is fastest in long runs, so the block is repeatedly doubled on the side with the shorter runs.
    fn select_block_shape(&mut self, src_order: &[usize]) {
        /// The length in units of a run along the axes in `order`, and the axis that would lengthen it.
        fn find_run_end(axes: &[Axis], order: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
            let mut run_len = 1;
            let index = order.inspect(|&i| run_len *= axes[i].block_len).find(|&i| !axes[i].is_single_block())?;
            Some((run_len, index))
        }

        let src_bytes = self.count_src_bytes();
        let uses_small_blocks = src_bytes >= PREFETCH_MIN_BYTES || self.cast.is_some() || self.axes.len() == 1;
        let target_bytes = if uses_small_blocks { SMALL_BLOCK_BYTES } else { BLOCK_BYTES };
        if src_bytes <= MAX_UNDIVIDED_BLOCKS * target_bytes {
            return;
        }
        // Reads that are already long gain nothing from growing, and a cast makes one call for each written run.
        let has_long_reads = self.has_contiguous_first_axis() && self.axes[0].len * self.width >= 2048;
        let write_bias = match (has_long_reads, self.cast) {
            (true, _) => 64,
            (false, Some(_)) => 4,
            (false, None) => 1,
        };
        let axes = &mut self.axes[..];
        axes.iter_mut().for_each(|axis| axis.block_len = 1);
        while axes.iter().map(|axis| axis.block_len).product::<usize>() * self.width < target_bytes
            && let Some((write_len, write_axis)) = find_run_end(axes, 0..axes.len())
            && let Some((read_len, read_axis)) = find_run_end(axes, src_order.iter().copied())
        {
            let axis = &mut axes[if write_len <= read_len * write_bias { write_axis } else { read_axis }];
            axis.set_block_len(2 * axis.block_len);
        }
    }

    /// A cast needs long contiguous runs. Unless the source has them, the kernel first copies each block
    /// to a staging buffer, in destination order.
    fn select_staging(&mut self) {
        let has_long_runs = self.has_contiguous_first_axis() && (self.axes[0].len >= 64 || self.axes.len() == 1);
        if self.cast.is_none() || has_long_runs {
            return;
        }
        self.staging_bytes = self.width;
        for axis in &mut self.axes {
            axis.output_stride = self.staging_bytes as isize;
            self.staging_bytes *= axis.block_len.max(axis.last_block_len());
        }
    }

    /// Selects the kernel and the columns and rows that it needs. The default is a gather with no columns.
    fn select_kernel(&mut self, src_order: &[usize]) {
        let (width, src_inner_index) = (self.width as isize, src_order[0]);
        let (dst_inner, src_inner) = (self.axes[0], self.axes[src_inner_index]);
        let is_lane_width = matches!(width, 1 | 2 | 4 | 8);
        let is_unstaged_cast = self.cast.is_some() && self.staging_bytes == 0;
        if is_unstaged_cast || (dst_inner.src_stride, dst_inner.output_stride) == (width, width) {
            return self.use_row_kernel(Kernel::Contiguous);
        }
        if dst_inner.output_stride != width {
            // The destination has gaps, so a row is a single unit.
            return;
        }
        let strided = Kernel::Strided { stride: dst_inner.src_stride };
        let can_stride =
            dst_inner.len >= MIN_LOOP_LEN && (src_inner_index == 0 || dst_inner.src_stride.abs() <= 4 * width);
        let is_channel_axis = |axis: Axis| {
            is_lane_width && (2..=4).contains(&axis.len) && axis.is_single_block() && Standard::is_supported()
        };
        let can_deinterleave = is_channel_axis(src_inner)
            && (src_inner.src_stride, dst_inner.src_stride) == (width, src_inner.len as isize * width)
            && dst_inner.len >= 4 * MIN_LOOP_LEN;
        if can_deinterleave {
            self.rows.push(src_inner_index);
            return self.use_row_kernel(Kernel::Deinterleave);
        }
        if can_stride && is_lane_width && src_inner_index == 0 {
            return self.use_row_kernel(strided);
        }

        let can_interleave = is_channel_axis(dst_inner)
            && src_inner_index == 1
            && (src_inner.src_stride, src_inner.output_stride) == (width, dst_inner.len as isize * width)
            && src_inner.len >= 4 * MIN_LOOP_LEN;
        // Interleaving vectorizes poorly only for bytes whose channel count is not a power of two.
        if can_interleave && (width > 1 || dst_inner.len.is_power_of_two()) {
            return self.use_interleave_kernel();
        }

        // A cost is the approximate number of cycles for 64 bytes. A gather takes about one cycle for
        // each unit, until the units are so wide that cache bandwidth is the limit.
        let mut cost = (if self.width.is_power_of_two() { 64. } else { 90. } / width as f32).max(6.5);
        if is_lane_width && src_inner_index != 0 && src_inner.src_stride.abs() == width {
            self.group_for_transpose(src_order);
            let (row_count, column_count) = (self.count_positions(&self.rows), self.count_positions(&self.columns));
            if let Some(transpose_cost) = estimate_transpose_cost(row_count, column_count, self.width)
                && transpose_cost < cost
            {
                (self.kernel, cost) = (Kernel::Transpose, transpose_cost);
            }
        }
        let shuffle = Shuffle::plan(cost, &mut self.axes, src_order, self.width);
        if shuffle.is_none() && matches!(self.kernel, Kernel::Transpose) {
            return;
        }
        (self.rows, self.columns) = Default::default();
        match shuffle {
            Some(shuffle) => self.kernel = Kernel::Shuffle(shuffle),
            None if can_interleave => self.use_interleave_kernel(),
            None if can_stride => self.use_row_kernel(strided),
            None => self.group_for_gather(),
        }
    }

    /// Selects a kernel that iterates over the first axis without an offset table.
    fn use_row_kernel(&mut self, kernel: Kernel) {
        (self.kernel, self.axes[0].cell_len) = (kernel, usize::MAX);
        self.columns.push(0);
    }

    fn use_interleave_kernel(&mut self) {
        let channels = self.axes[0];
        self.use_row_kernel(Kernel::Interleave { channel_count: channels.len, plane_stride: channels.src_stride });
        self.axes[1].cell_len = usize::MAX;
        self.columns.push(1);
    }

    /// A gather rereads each column's cache line for consecutive rows, so it needs few columns.
    fn group_for_gather(&mut self) {
        if self.axes[0].block_len > FULL_GROUP_LEN && self.width < 16 {
            self.axes[0].set_block_len(FULL_GROUP_LEN / 2);
        }
        self.columns.push(0);
        while let Some(index) = self.find_next_column()
            && self.count_positions(&self.columns) * self.axes[index].block_len <= FULL_GROUP_LEN
        {
            self.columns.push(index);
        }
    }

    /// Adds contiguous axes to the rows and the columns, to the shorter group first.
    fn group_for_transpose(&mut self, src_order: &[usize]) {
        self.columns.push(0);
        self.rows.push(src_order[0]);
        loop {
            let next_row = src_order.get(self.rows.len()).copied();
            let next_row = next_row.filter(|&i| self.can_extend(&self.rows, i, self.axes[i].src_stride));
            let has_fewer_rows = self.count_positions(&self.rows) < self.count_positions(&self.columns);
            match (next_row, self.find_next_column()) {
                (Some(index), Some(_)) if has_fewer_rows => self.rows.push(index),
                (_, Some(index)) => self.columns.push(index),
                (Some(index), None) => self.rows.push(index),
                (None, None) => return,
            }
        }
    }

    fn find_next_column(&self) -> Option<usize> {
        let index = self.columns.len();
        self.can_extend(&self.columns, index, self.axes.get(index)?.output_stride).then_some(index)
    }

    /// Whether `group` can take the axis at `index`, which has this `stride`, and remain contiguous.
    fn can_extend(&self, group: &[usize], index: usize, stride: isize) -> bool {
        let position_count = self.count_positions(group);
        position_count < FULL_GROUP_LEN
            && stride.unsigned_abs() == position_count * self.width
            && self.is_ungrouped(index)
            && group.iter().all(|&i| self.axes[i].is_single_block())
    }

    fn is_ungrouped(&self, index: usize) -> bool {
        !self.columns.iter().chain(&self.rows).any(|&grouped| grouped == index)
    }

    /// The number of entries in the offset table of `group`.
    fn count_positions(&self, group: &[usize]) -> usize {
        group.iter().map(|&i| self.axes[i].block_len.div_ceil(self.axes[i].cell_len)).product()
    }

    /// Most kernels have no precondition on their rows, so those are the next axes in destination order.
    fn group_remaining_axes(&mut self) {
        let accepts_any_rows = self.rows.is_empty();
        for index in 0..self.axes.len() {
            // An axis this long is the last of its group, so dividing it keeps the group contiguous.
            let axis = &mut self.axes[index];
            if axis.block_len > axis.cell_len.saturating_mul(2 * MAX_AXIS_ENTRIES) {
                axis.set_block_len(axis.cell_len * MAX_AXIS_ENTRIES);
            }
            if self.is_ungrouped(index) {
                let is_row = accepts_any_rows && self.count_positions(&self.rows) < FULL_GROUP_LEN;
                if is_row { &mut self.rows } else { &mut self.layers }.push(index);
            }
        }
    }
}
