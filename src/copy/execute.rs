//! Executing a plan: iterating over its blocks, and passing each to the kernel and then to the cast.

use super::axes::{Axis, PerAxis, Table, compute_src_order, extend_table};
use super::block::{Block, Offsets};
use super::cast::Cast;
use super::kernels::Kernel;
use super::plan::Plan;
use super::prefetch::{NextBlock, fill_line_offsets};
use super::threads::{Batches, run_in_parallel};
use crate::error::Result;

/// The offsets within a block. They depend only on its extents, which differ only for the last block
/// along an axis.
#[derive(Default)]
struct Tables {
    extents: PerAxis,
    columns: Table<128>,
    src_rows: Table<128>,
    output_rows: Table<128>,
    src_layers: Table,
    output_layers: Table,
    /// The offset of each contiguous run of a staged block, in the staging buffer and in the destination.
    staged_runs: Table,
    dst_runs: Table,
    /// The number of units in such a run.
    run_len: usize,
    /// The source cache lines to prefetch, if any.
    line_offsets: Table,
}

/// The byte offsets of a block's first unit, in the source and in the destination.
type Origin = (isize, isize);

/// # Safety
///
/// The host can read the source of `plan` and write its destination, and the two do not overlap. For
/// a cast, the destination is aligned.
pub(super) unsafe fn execute_plan(plan: &Plan<'_>) -> Result<()> {
    let block_count = plan.axes.iter().map(Axis::block_count).product();
    if block_count == 1 {
        let mut tables = Tables::default();
        plan.axes.iter().for_each(|axis| tables.extents.push(axis.len));
        tables.fill(plan);
        let mut staging = Vec::with_capacity(plan.staging_bytes);
        // SAFETY: the only block has the origin and extents of the tensor, and `staging` has the planned size.
        return unsafe { execute_block(plan, (0, 0), &tables, staging.as_mut_ptr(), NextBlock::NONE) };
    }
    let bytes = (plan.count_src_bytes() / plan.width).saturating_mul(plan.width + plan.dst_width);
    // Reordering takes about twice as long for each byte, so it benefits from threads at half the size.
    let work_bytes = if matches!(plan.kernel, Kernel::Contiguous) { bytes } else { bytes.saturating_mul(2) };
    // SAFETY: the caller guarantees the memory of `plan`, and `run_in_parallel` yields each block once.
    run_in_parallel(block_count, work_bytes, &|batches| unsafe { execute_batches(plan, batches) })
}

/// # Safety
///
/// The contract of [`execute_plan`] holds, and no other thread executes the blocks in `batches`.
unsafe fn execute_batches(plan: &Plan<'_>, batches: Batches<'_>) -> Result<()> {
    let mut cache = Vec::with_capacity(4);
    let mut staging = Vec::with_capacity(plan.staging_bytes);
    let mut block_indices = PerAxis::from_elem(0, plan.axes.len());
    while let Some(batch) = batches() {
        let mut quotient = batch.start;
        for (index, axis) in block_indices.iter_mut().zip(&plan.axes).filter(|(_, axis)| !axis.is_single_block()) {
            (*index, quotient) = (quotient % axis.block_count(), quotient / axis.block_count());
        }
        let (mut origin, mut tables) = locate_block(plan, &block_indices, &mut cache);
        for _ in batch {
            advance_block(&plan.axes, &mut block_indices);
            let (next_origin, next_tables) = locate_block(plan, &block_indices, &mut cache);
            let line_offsets = &cache[next_tables].line_offsets;
            let next = NextBlock { src: plan.src.wrapping_offset(next_origin.0), line_offsets };
            // SAFETY: `origin` and `tables` describe a block of this batch, and `staging` has the planned size.
            unsafe { execute_block(plan, origin, &cache[tables], staging.as_mut_ptr(), next) }?;
            (origin, tables) = (next_origin, next_tables);
        }
    }
    Ok(())
}

/// Returns the origin of the block at `block_indices`, and the index of its tables in `cache`, which
/// gains them if they are missing.
fn locate_block(plan: &Plan<'_>, block_indices: &[usize], cache: &mut Vec<Tables>) -> (Origin, usize) {
    let (mut origin, mut extents) = ((0, 0), PerAxis::new());
    for (axis, &index) in plan.axes.iter().zip(block_indices) {
        let range = axis.block_range(index);
        origin.0 += range.start as isize * axis.src_stride;
        origin.1 += range.start as isize * axis.dst_stride;
        extents.push(range.len());
    }
    let index = cache.iter().position(|tables| tables.extents == extents).unwrap_or(cache.len());
    if index == cache.len() {
        cache.push(Tables { extents, ..Tables::default() });
        cache[index].fill(plan);
    }
    (origin, index)
}

/// Advances `block_indices` to the next block, or from the last block to the first.
fn advance_block(axes: &[Axis], block_indices: &mut [usize]) {
    for (index, axis) in block_indices.iter_mut().zip(axes) {
        *index = if axis.block_range(*index).end == axis.len { 0 } else { *index + 1 };
        if *index != 0 {
            return;
        }
    }
}

/// # Safety
///
/// The contract of [`execute_plan`] holds. `origin` and `tables` describe a block that no other thread
/// executes, and `staging` has capacity for `plan.staging_bytes`.
unsafe fn execute_block(
    plan: &Plan<'_>,
    origin: Origin,
    tables: &Tables,
    staging: *mut u8,
    next: NextBlock<'_>,
) -> Result<()> {
    let block = Block {
        src: plan.src.wrapping_offset(origin.0),
        dst: plan.dst.wrapping_offset(origin.1),
        layers: Offsets { src: &tables.src_layers, dst: &tables.output_layers },
        rows: Offsets { src: &tables.src_rows, dst: &tables.output_rows },
        columns: &tables.columns,
        column_count: plan.columns.iter().map(|&index| tables.extents[index]).product(),
        width: plan.width,
        next,
        reuse: plan.predict_reuse(),
    };
    // SAFETY: the plan grouped the axes to meet its kernel's precondition, and the tables address only
    // this block's units. A cast is unstaged only if the source rows are contiguous. Otherwise the kernel
    // initializes every run of `staging` before the cast reads it.
    unsafe {
        match plan.cast {
            None => plan.kernel.copy_block(&block),
            Some(cast) if plan.staging_bytes == 0 => cast_rows(cast, &block, plan.element_size)?,
            Some(cast) => {
                plan.kernel.copy_block(&Block { dst: staging, ..block });
                let rows = Offsets { src: &tables.staged_runs, dst: &tables.dst_runs };
                let layers = Offsets { src: &[0], dst: &[0] };
                let staged = Block { src: staging, layers, rows, column_count: tables.run_len, ..block };
                cast_rows(cast, &staged, plan.element_size)?;
            }
        }
    }
    Ok(())
}

/// # Safety
///
/// Each source row of `block` is readable and contiguous, with elements of `element_size` bytes. Each
/// destination row is aligned and has capacity for the result of `cast`.
unsafe fn cast_rows(cast: &Cast, block: &Block<'_>, element_size: usize) -> Result<()> {
    let len = block.column_count * (block.width / element_size);
    for (layer_src, layer_dst) in block.iter_layers() {
        for (src, dst) in block.rows.apply(layer_src, layer_dst) {
            // SAFETY: a row has `len` contiguous elements, and an aligned destination for as many.
            unsafe { cast.run(src, dst, len) }?;
        }
    }
    Ok(())
}

impl Tables {
    /// Computes the tables from `extents`. They are empty before the call.
    fn fill(&mut self, plan: &Plan<'_>) {
        let extents = &self.extents[..];
        fill_group_table(&mut self.columns, plan, &plan.columns, extents, false);
        fill_group_table(&mut self.src_rows, plan, &plan.rows, extents, false);
        fill_group_table(&mut self.output_rows, plan, &plan.rows, extents, true);
        fill_group_table(&mut self.src_layers, plan, &plan.layers, extents, false);
        fill_group_table(&mut self.output_layers, plan, &plan.layers, extents, true);
        if plan.needs_prefetch() {
            let src_order = compute_src_order(&plan.axes);
            let axes = src_order.iter().map(|&index| (&plan.axes[index], extents[index]));
            fill_line_offsets(&mut self.line_offsets, axes, plan.width);
        }
        if plan.staging_bytes == 0 {
            return;
        }
        self.staged_runs.push(0);
        self.dst_runs.push(0);
        self.run_len = 1;
        for (axis, &extent) in plan.axes.iter().zip(extents) {
            let run_bytes = ((self.run_len * plan.width) as isize, (self.run_len * plan.dst_width) as isize);
            if (axis.output_stride, axis.dst_stride) == run_bytes {
                self.run_len *= extent;
            } else {
                extend_table(&mut self.staged_runs, extent, 0, axis.output_stride);
                extend_table(&mut self.dst_runs, extent, 0, axis.dst_stride);
            }
        }
    }
}

/// Fills the empty `table` with the offset of each position in `group`, in the source or in the kernel's output.
fn fill_group_table<const N: usize>(
    table: &mut Table<N>,
    plan: &Plan<'_>,
    group: &[usize],
    extents: &[usize],
    is_output: bool,
) {
    table.push(0);
    for &index in group {
        let (axis, extent) = (&plan.axes[index], extents[index]);
        if extent <= axis.cell_len {
            continue;
        }
        let stride = if is_output { axis.output_stride } else { axis.src_stride };
        if axis.cell_len > 1 {
            let (inner_len, cell_count) = (table.len(), extent.div_ceil(axis.cell_len));
            extend_table(table, cell_count, 0, axis.cell_len as isize * stride);
            // The last cell overlaps the previous one, so that it ends with the block.
            let overlap = (cell_count * axis.cell_len - extent) as isize * stride;
            table[(cell_count - 1) * inner_len..].iter_mut().for_each(|offset| *offset -= overlap);
        } else if axis.src_stride < 0 && matches!(plan.kernel, Kernel::Transpose) && plan.rows.contains(&index) {
            // A transposition loads consecutive rows as one vector, so their source addresses must ascend.
            extend_table(table, extent, (extent as isize - 1) * stride, -stride);
        } else {
            extend_table(table, extent, 0, stride);
        }
    }
}
