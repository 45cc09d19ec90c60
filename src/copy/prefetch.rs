//! Software prefetching of the next block's source while the current block is copied.
//!
//! The hardware prefetcher follows a long run but not the jump between runs, and a kernel reads many
//! runs concurrently. Memory serves whole runs in order fastest, so they are requested in that order,
//! a few cache lines at each step of the kernel.

use super::axes::{Axis, Table, extend_table};

/// The cache line size of most processors.
pub(super) const CACHE_LINE_BYTES: usize = 64;
/// Prefetching more lines than this would evict the first of them.
const MAX_LINES: usize = 8192;

/// Fills the empty `table` with an offset in each cache line of a block's source, or leaves it empty
/// if there are too many. `axes` yields each axis with its extent, smallest source stride first.
pub(super) fn fill_line_offsets<'a>(table: &mut Table, axes: impl Iterator<Item = (&'a Axis, usize)>, width: usize) {
    let mut axes = axes.filter(|(axis, _)| axis.src_stride != 0).peekable();
    let (mut run_start, mut run_bytes) = (0, width);
    while let Some((axis, extent)) =
        axes.next_if(|(axis, _)| axis.src_stride.unsigned_abs() <= run_bytes.max(CACHE_LINE_BYTES))
    {
        run_start += axis.src_stride.min(0) * (extent as isize - 1);
        run_bytes += axis.src_stride.unsigned_abs() * (extent - 1);
    }
    // A run can start anywhere in a line, so the last offset is that of its last byte.
    let last_byte = run_bytes - 1;
    let line_count = MAX_LINES.min(last_byte.div_ceil(CACHE_LINE_BYTES) + 1);
    table.push(run_start);
    extend_table(table, line_count, 0, CACHE_LINE_BYTES as isize);
    table[line_count - 1] = table[line_count - 1].min(run_start + last_byte as isize);
    for (axis, extent) in axes {
        if table.len() * extent > MAX_LINES {
            return table.clear();
        }
        extend_table(table, extent, 0, axis.src_stride);
    }
}

/// The cache lines to prefetch, as offsets from the source origin of the next block.
#[derive(Clone, Copy)]
pub(super) struct NextBlock<'a> {
    pub(super) src: *const u8,
    pub(super) line_offsets: &'a [isize],
}

impl NextBlock<'_> {
    /// Disables prefetching.
    pub(super) const NONE: Self = Self { src: std::ptr::null(), line_offsets: &[] };
}

/// Spreads the prefetches for a block over the steps of a kernel.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher<'a> {
    remaining: NextBlock<'a>,
    lines_per_step: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline]
    pub(super) fn new(next: NextBlock<'a>, step_count: usize) -> Self {
        let line_count = next.line_offsets.len();
        Self { remaining: next, lines_per_step: if line_count == 0 { 0 } else { line_count.div_ceil(step_count) } }
    }

    /// Prefetches the lines of one step.
    #[inline]
    pub(super) fn advance(&mut self) {
        if self.lines_per_step != 0 {
            self.advance_out_of_line();
        }
    }

    /// [`advance`](Self::advance) for a loop with many live scalar registers. It keeps the spills for the
    /// call off the path that does not prefetch.
    #[inline]
    pub(super) fn advance_cold(&mut self) {
        #[cold]
        fn mark_cold() {}

        if self.lines_per_step != 0 {
            mark_cold();
            self.advance_out_of_line();
        }
    }

    // The compiler unrolls the loop, so inlining it would enlarge every instance of every kernel.
    #[inline(never)]
    fn advance_out_of_line(&mut self) {
        self.advance_inline();
    }

    /// [`advance`](Self::advance) without a call, for a loop whose steps are only a few instructions.
    #[inline]
    pub(super) fn advance_inline(&mut self) {
        let NextBlock { src, line_offsets } = self.remaining;
        if line_offsets.is_empty() {
            return;
        }
        let (current, rest) = line_offsets.split_at(self.lines_per_step.min(line_offsets.len()));
        for &offset in current {
            prefetch_line(src.wrapping_offset(offset));
        }
        self.remaining.line_offsets = rest;
    }
}

/// Prefetches the line at any `address`. Does nothing outside x86-64, the only architecture measured.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it neither faults nor changes memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}
