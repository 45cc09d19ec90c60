//! The description of one block of a copy, which is the input of every kernel.

use super::prefetch::{NextBlock, Prefetcher};

/// The byte offsets of a sequence of rows or layers. The two slices have the same length.
#[derive(Clone, Copy)]
pub(super) struct Offsets<'a> {
    pub(super) src: &'a [isize],
    pub(super) dst: &'a [isize],
}

impl Offsets<'_> {
    #[inline]
    pub(super) fn len(self) -> usize {
        self.dst.len()
    }

    /// The pointers that result from adding each pair of offsets to `src` and `dst`.
    #[inline]
    pub(super) fn apply(self, src: *const u8, dst: *mut u8) -> impl Iterator<Item = (*const u8, *mut u8)> {
        let offsets = self.src.iter().zip(self.dst);
        offsets
            .map(move |(&src_offset, &dst_offset)| (src.wrapping_offset(src_offset), dst.wrapping_offset(dst_offset)))
    }
}

/// A three-dimensional array of *units* of `width` bytes. A unit is an element or a short contiguous
/// run of elements. The unit in layer `l`, row `r` and column `c` has these addresses:
///
/// ```text
/// source        src + layers.src[l] + rows.src[r] + columns[c]
/// destination   dst + layers.dst[l] + rows.dst[r] + c * width
/// ```
///
/// A block is *valid* if every source unit is readable, every destination unit is writable, and no
/// source unit overlaps a destination unit.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub(super) src: *const u8,
    pub(super) dst: *mut u8,
    pub(super) layers: Offsets<'a>,
    pub(super) rows: Offsets<'a>,
    /// Read only by the transposition and the gather. Other kernels compute their column offsets.
    pub(super) columns: &'a [isize],
    pub(super) column_count: usize,
    pub(super) width: usize,
    pub(super) next: NextBlock<'a>,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(super) reuse: Reuse,
}

/// When the destination is next read, which decides whether stores may bypass the cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reuse {
    /// The copy is small, or a cast reads the block next.
    Soon,
    /// The destination fits in the cache, but has no immediate reader.
    Later,
    /// The rest of the copy would evict the block before any read.
    Never,
}

impl<'a> Block<'a> {
    /// The source and destination origin of each layer.
    #[inline]
    pub(super) fn iter_layers(&self) -> impl Iterator<Item = (*const u8, *mut u8)> {
        self.layers.apply(self.src, self.dst)
    }

    /// Calls `visit` with the source and destination origin of each row of each layer.
    // Inlined so that `visit` is compiled with the caller's target features.
    #[inline(always)]
    pub(super) fn for_each_row(&self, mut visit: impl FnMut(*const u8, *mut u8)) {
        let rows = self.rows;
        for (layer_src, layer_dst) in self.iter_layers() {
            for (src, dst) in rows.apply(layer_src, layer_dst) {
                visit(src, dst);
            }
        }
    }

    /// Whether every destination row starts at a multiple of `alignment`, a power of two.
    pub(super) fn has_aligned_rows(&self, alignment: usize) -> bool {
        let offsets = self.rows.dst.iter().chain(self.layers.dst);
        offsets.fold(self.dst.addr(), |bits, &offset| bits | offset as usize).is_multiple_of(alignment)
    }

    /// A prefetcher that covers the next block if it advances `steps_per_layer` times in each layer.
    #[inline]
    pub(super) fn create_prefetcher(&self, steps_per_layer: usize) -> Prefetcher<'a> {
        Prefetcher::new(self.next, self.layers.len() * steps_per_layer)
    }
}
