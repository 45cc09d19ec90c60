//! The kernel for blocks whose columns are contiguous in the source.
//!
//! It covers a block with *tiles*. A tile is loaded as one vector from each of a few columns,
//! transposed in registers, and stored as rows.
//!
//! Rows that are a multiple of 4 KiB apart, as in power-of-two shapes, map to the same L1 cache set. A
//! tile with too many of them evicts its own lines and takes several times as long. Such a tile gets
//! fewer rows, or non-temporal stores if its rows are whole cache lines. A copy that exceeds the cache
//! also gets non-temporal stores.
//!
//! `#[inline(always)]` here compiles a function with the target features of its caller.

#![expect(clippy::needless_range_loop, reason = "iterator adapters in every instance slow compilation")]

use super::vector::{Vector, Vector128};
#[cfg(target_arch = "x86_64")]
use super::vector::{Vector256, Vector256Vl, Vector512};
use crate::copy::axes::iter_chunk_starts;
use crate::copy::block::Block;
use crate::copy::prefetch::{CACHE_LINE_BYTES, Prefetcher};
#[cfg(target_arch = "x86_64")]
use crate::copy::simd::{Avx2, Avx512};
use crate::copy::simd::{Baseline, InstructionSet, get_max_vector_bytes};

/// The associativity of the L1 cache of most processors.
const CACHE_WAYS: usize = 8;

/// The shape of a tile, in units.
#[derive(Clone, Copy)]
struct Tile {
    row_count: usize,
    column_count: usize,
}

/// How tiles cover a block. Computing it outside the generic loops keeps them small.
#[derive(Clone, Copy)]
struct Tiling<'a> {
    /// The rows that tiles cover. Up to two remaining rows are copied unit by unit.
    tiled_rows: usize,
    /// The columns that are copied for all rows before the next columns.
    strip_len: usize,
    /// Whether the block is one tile wide and its rows are consecutive in the destination.
    is_single_run: bool,
    prefetcher: Prefetcher<'a>,
}

/// An instance of [`copy_tiles`].
type TileLoop = unsafe fn(&Block<'_>, &Tiling<'_>);

/// The largest tile that fits a block, for units of `width` bytes and vectors of up to `max_vector_bytes`.
fn select_tile(row_count: usize, column_count: usize, width: usize, max_vector_bytes: usize) -> Option<Tile> {
    let vector_bytes = 1 << max_vector_bytes.min(row_count * width).ilog2();
    let lane_count = vector_bytes / width;
    // With wide units, a half-filled 64-byte vector still gives rows of a whole cache line.
    let is_half_filled = max_vector_bytes == 64 && width >= 4 && vector_bytes == 32;
    let max_columns = if is_half_filled { 2 * lane_count } else { lane_count.clamp(4, 16) };
    let column_count = 1 << column_count.min(max_columns).ilog2();
    (vector_bytes >= 16 && column_count >= 4).then_some(Tile { row_count: lane_count, column_count })
}

/// The approximate cycles for 64 bytes of a block, or `None` if the block is smaller than any tile.
pub(in crate::copy) fn estimate_transpose_cost(row_count: usize, column_count: usize, width: usize) -> Option<f32> {
    let tile = select_tile(row_count, column_count, width, get_max_vector_bytes())?;
    let (stores, shuffles) = (tile.row_count as f32, (tile.column_count * tile.column_count.ilog2() as usize) as f32);
    let tile_count = (row_count.div_ceil(tile.row_count) * column_count.div_ceil(tile.column_count)) as f32;
    Some(tile_count * (2. + 1.2 * stores + 0.4 * shuffles) * 64. / (row_count * column_count * width) as f32)
}

/// The number of the first `count` offsets that map to the cache set of the first.
#[inline(never)]
fn count_set_conflicts(offsets: &[isize], count: usize) -> usize {
    offsets.iter().take(count).filter(|&offset| (offset - offsets[0]) % 4096 == 0).count()
}

/// Selects [`Tiling::strip_len`] for tiles whose rows are one cache line.
///
/// The full block width gives long writes, which is usually fastest. But each column's current line
/// must then stay cached until the next pass, which fails if the columns conflict. With few rows,
/// narrow strips cost nothing, because the destination lines stay cached.
fn select_strip_len(block: &Block<'_>, tile: Tile) -> usize {
    let tile_count = match count_set_conflicts(block.columns, 4 * CACHE_WAYS) > CACHE_WAYS {
        true if count_set_conflicts(block.rows.dst, tile.row_count) < CACHE_WAYS => 1,
        true => 2,
        false if block.rows.len() <= 64 => 4,
        false => return block.column_count,
    };
    // A strip that does not divide the block would overlap its neighbour by more than one tile.
    let strip_lens = [tile_count, tile_count / 2].map(|tile_count| tile_count * tile.column_count);
    strip_lens.into_iter().find(|&len| block.column_count.is_multiple_of(len)).unwrap_or(tile.column_count)
}

fn is_single_run(block: &Block<'_>, tile: Tile) -> bool {
    let row_bytes = (tile.column_count * block.width) as isize;
    block.column_count == tile.column_count
        && block.rows.dst.windows(2).fold(true, |all, pair| all & (pair[1] - pair[0] == row_bytes))
}

fn compute_tiling<'a>(block: &Block<'a>, tile: Tile, is_streaming: bool) -> Tiling<'a> {
    let remainder = block.rows.len() & (tile.row_count - 1);
    let tiled_rows = block.rows.len() - if remainder <= (tile.row_count / 4).min(2) { remainder } else { 0 };
    // A strip that ends inside a cache line would stream that line twice.
    let uses_strips = tile.column_count * block.width == CACHE_LINE_BYTES
        && tiled_rows > tile.row_count
        && (!is_streaming || block.has_aligned_rows(CACHE_LINE_BYTES));
    Tiling {
        tiled_rows,
        strip_len: if uses_strips { select_strip_len(block, tile) } else { block.column_count },
        is_single_run: !is_streaming && is_single_run(block, tile),
        prefetcher: block
            .create_prefetcher(tiled_rows.div_ceil(tile.row_count) * block.column_count.div_ceil(tile.column_count)),
    }
}

/// Copies `block` and returns true, or returns false if it is smaller than any tile.
///
/// # Safety
///
/// `block` is valid, its units have 1, 2, 4 or 8 bytes, and each row starts one unit after the
/// previous one in the source.
pub(super) unsafe fn try_transpose(block: &Block<'_>) -> bool {
    let (width, mut vector_bytes) = (block.width, get_max_vector_bytes());
    // A tile of wider units has so few rows that halving it costs more than the conflicts do.
    while width < 4 && vector_bytes > 16 && count_set_conflicts(block.rows.dst, vector_bytes / width) > CACHE_WAYS {
        vector_bytes /= 2;
    }
    let Some(tile) = select_tile(block.rows.len(), block.column_count, width, vector_bytes) else { return false };
    #[cfg(target_arch = "x86_64")]
    if streaming::is_applicable(block, tile) {
        // SAFETY: `block` meets this function's contract and contains `tile`, and streaming applies.
        unsafe { streaming::copy_block(block, tile) };
        return true;
    }
    // SAFETY: `block` meets this function's contract, and `select_tile` returned a tile that fits in it.
    unsafe { transpose_block::<false>(block, tile) };
    true
}

/// # Safety
///
/// The contract of [`try_transpose`] holds, and `tile` is from [`select_tile`] and fits in `block`. With
/// `STREAM`, tiles cover `block` exactly, its rows are aligned to 32 bytes, and the caller runs a fence.
unsafe fn transpose_block<const STREAM: bool>(block: &Block<'_>, tile: Tile) {
    let tile_loop = match block.width {
        1 => select_vector::<1, STREAM>(tile),
        2 => select_vector::<2, STREAM>(tile),
        4 => select_vector::<4, STREAM>(tile),
        _ => select_vector::<8, STREAM>(tile),
    };
    // SAFETY: the loop has a supported instruction set, the block's width and the tile's shape.
    unsafe { tile_loop(block, &compute_tiling(block, tile, STREAM)) }
}

fn select_vector<const WIDTH: usize, const STREAM: bool>(tile: Tile) -> TileLoop {
    #[cfg(target_arch = "x86_64")]
    match (get_max_vector_bytes(), tile.row_count * WIDTH) {
        (64, 64) => return select_columns::<Avx512, Vector512, WIDTH, STREAM>(tile),
        (64, 32) if const { WIDTH == 4 } && tile.column_count == 16 => {
            return copy_tiles::<Avx512, Vector512, WIDTH, 16, true, STREAM>;
        }
        (64, 32) if const { WIDTH == 8 } && tile.column_count == 8 => {
            return copy_tiles::<Avx512, Vector512, WIDTH, 8, true, STREAM>;
        }
        (64, 32) => return select_columns::<Avx512, Vector256Vl, WIDTH, STREAM>(tile),
        (32, 32) if const { !STREAM } => return select_columns::<Avx2, Vector256, WIDTH, false>(tile),
        _ => {}
    }
    select_columns::<Baseline, Vector128, WIDTH, false>(tile)
}

fn select_columns<I: InstructionSet, V: Vector, const WIDTH: usize, const STREAM: bool>(tile: Tile) -> TileLoop {
    // The constant conditions keep unreachable instances from being compiled.
    macro_rules! return_if_columns_are {
        ($($columns:literal),*) => {$(
            if const { ($columns == 4 || $columns * WIDTH <= size_of::<V>()) && (!STREAM || $columns * WIDTH >= 32) } {
                if tile.column_count == $columns {
                    return copy_tiles::<I, V, WIDTH, $columns, false, STREAM>;
                }
            }
        )*};
    }
    return_if_columns_are!(16, 8, 4);
    unreachable!("no tile of {} columns for units of {WIDTH} bytes", tile.column_count)
}

/// Covers `block` with tiles of `COLUMNS` columns, each of which fills a `V`, or half of one with `HALF`.
/// The last tile in each direction overlaps its neighbour.
///
/// # Safety
///
/// `I` is supported and includes the instructions of `V`. The contract of [`transpose_block`] holds for
/// this tile, `WIDTH` is `block.width`, and `tiling` is from [`compute_tiling`].
unsafe fn copy_tiles<
    I: InstructionSet,
    V: Vector,
    const WIDTH: usize,
    const COLUMNS: usize,
    const HALF: bool,
    const STREAM: bool,
>(
    block: &Block<'_>,
    tiling: &Tiling<'_>,
) {
    // SAFETY: `I` is supported, and the loops inherit this function's contract. `is_single_run` is set
    // only if the block is `COLUMNS` wide and its rows are consecutive.
    unsafe {
        // The single-run loop stores whole vectors, and has less overhead for narrow tiles.
        if const { !HALF && !STREAM && (COLUMNS * WIDTH < size_of::<V>() || COLUMNS <= 8) } && tiling.is_single_run {
            return I::run(
                #[inline(always)]
                || copy_single_run::<V, WIDTH, COLUMNS>(block, tiling),
            );
        }
        I::run(
            #[inline(always)]
            || copy_strips::<V, WIDTH, COLUMNS, HALF, STREAM>(block, tiling),
        );
    }
}

/// # Safety
///
/// The contract of [`copy_tiles`] holds, and `tiling.is_single_run` is true.
#[inline(always)]
unsafe fn copy_single_run<V: Vector, const WIDTH: usize, const COLUMNS: usize>(block: &Block<'_>, tiling: &Tiling<'_>) {
    let (mut prefetcher, mut columns) = (tiling.prefetcher, [0; COLUMNS]);
    columns.copy_from_slice(block.columns);
    let (row_count, src_offset, dst_offset) = (block.rows.len(), block.rows.src[0], block.rows.dst[0]);
    for (src, dst) in block.iter_layers() {
        let (src, dst) = (src.wrapping_offset(src_offset), dst.wrapping_offset(dst_offset));
        for row in iter_chunk_starts(row_count, size_of::<V>() / WIDTH) {
            prefetcher.advance();
            // SAFETY: the tile is inside the block, and its rows are consecutive in the destination.
            unsafe {
                let tile = transpose_tile::<V, WIDTH, COLUMNS, false>(src.wrapping_add(row * WIDTH), &columns);
                dst.add(row * COLUMNS * WIDTH).cast::<[V; COLUMNS]>().write_unaligned(tile);
            }
        }
    }
}

/// # Safety
///
/// The contract of [`copy_tiles`] holds.
#[inline(always)]
unsafe fn copy_strips<V: Vector, const WIDTH: usize, const COLUMNS: usize, const HALF: bool, const STREAM: bool>(
    block: &Block<'_>,
    tiling: &Tiling<'_>,
) {
    let (Block { rows, columns, column_count, .. }, Tiling { tiled_rows, strip_len, .. }) = (*block, *tiling);
    let tile_rows = (size_of::<V>() / WIDTH) >> HALF as u8;
    let mut prefetcher = tiling.prefetcher;
    for (layer_src, layer_dst) in block.iter_layers() {
        for strip_start in iter_chunk_starts(column_count, strip_len) {
            for row in iter_chunk_starts(tiled_rows, tile_rows) {
                // SAFETY: `iter_chunk_starts` keeps each tile inside the block, and so inside its offset tables.
                // The columns are contiguous in the source, and `tile` is a local, disjoint from the destination.
                unsafe {
                    let src = layer_src.wrapping_offset(*rows.src.get_unchecked(row));
                    let dst_offsets = rows.dst.get_unchecked(row..row + tile_rows);
                    for column in iter_chunk_starts(strip_len, COLUMNS) {
                        let column = strip_start + column;
                        let dst = layer_dst.wrapping_add(column * WIDTH);
                        if const { COLUMNS == 4 } {
                            prefetcher.advance_cold()
                        } else {
                            prefetcher.advance()
                        }
                        let columns = columns.get_unchecked(column..column + COLUMNS);
                        let tile = transpose_tile::<V, WIDTH, COLUMNS, HALF>(src, columns);
                        for index in 0..tile_rows {
                            let tile_row = tile.as_ptr().cast::<u8>().add(index * COLUMNS * WIDTH);
                            store_row::<STREAM>(tile_row, dst.wrapping_offset(dst_offsets[index]), COLUMNS * WIDTH);
                        }
                    }
                }
            }
            if const { !STREAM } && tiled_rows < rows.len() {
                let strip = strip_start..strip_start + strip_len;
                // SAFETY: the pointers are the origin of a layer of the valid block, whose width is `WIDTH`.
                unsafe { copy_remaining_rows::<WIDTH>(block, (layer_src, layer_dst), tiled_rows, strip) };
            }
        }
    }
}

/// Copies the `strip` of columns unit by unit, for the rows of one layer from `first_row`.
///
/// # Safety
///
/// `block` is valid, `WIDTH` is `block.width`, and `layer` is from [`Block::iter_layers`].
#[inline(never)]
unsafe fn copy_remaining_rows<const WIDTH: usize>(
    block: &Block<'_>,
    layer: (*const u8, *mut u8),
    first_row: usize,
    strip: std::ops::Range<usize>,
) {
    for row in first_row..block.rows.len() {
        let src = layer.0.wrapping_offset(block.rows.src[row]);
        let dst = layer.1.wrapping_offset(block.rows.dst[row]).wrapping_add(strip.start * WIDTH);
        for (column, &offset) in block.columns[strip.clone()].iter().enumerate() {
            // SAFETY: these are the addresses that `Block` defines for the unit in this row and column.
            unsafe { dst.add(column * WIDTH).copy_from_nonoverlapping(src.wrapping_offset(offset), WIDTH) };
        }
    }
}

/// # Safety
///
/// `len` bytes are readable at `src` and writable at `dst`, without overlap. With `STREAM`, AVX is
/// supported, `len` and `dst` are multiples of 32, and a fence precedes the next access to `dst`.
#[inline(always)]
unsafe fn store_row<const STREAM: bool>(src: *const u8, dst: *mut u8, len: usize) {
    // SAFETY: both branches move exactly `len` bytes, and the caller guarantees the conditions of streaming.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if const { STREAM } {
            use std::arch::x86_64::{__m256i, _mm256_stream_si256};
            for index in 0..len / 32 {
                _mm256_stream_si256(
                    dst.cast::<__m256i>().add(index),
                    src.cast::<__m256i>().add(index).read_unaligned(),
                );
            }
            return;
        }
        dst.copy_from_nonoverlapping(src, len);
    }
}

/// Loads a tile and returns its rows of `COLUMNS` units, concatenated. With `HALF`, the second half of
/// the rows is zero, and the compiler removes the shuffles for it.
///
/// # Safety
///
/// The instructions of `V` are supported. One `V`, or half of one with `HALF`, is readable at each of
/// the first `COLUMNS` offsets in `columns` from `src`.
#[inline(always)]
unsafe fn transpose_tile<V: Vector, const WIDTH: usize, const COLUMNS: usize, const HALF: bool>(
    src: *const u8,
    columns: &[isize],
) -> [V; COLUMNS] {
    // SAFETY: any bytes are a valid `V`, and the caller guarantees the loads and the instruction set.
    unsafe {
        let mut tile = std::mem::zeroed::<[V; COLUMNS]>();
        for column in 0..COLUMNS {
            let vector = (&raw mut tile[column]).cast::<u8>();
            vector.copy_from_nonoverlapping(src.wrapping_offset(columns[column]), size_of::<V>() >> HALF as u8);
        }
        // A perfect shuffle, repeated log2(COLUMNS) times, transposes the tile.
        for _ in 0..const { COLUMNS.ilog2() } {
            let input = tile;
            for pair in 0..COLUMNS / 2 {
                (tile[2 * pair], tile[2 * pair + 1]) = V::interleave::<WIDTH>(input[pair], input[pair + COLUMNS / 2]);
            }
        }
        tile
    }
}

/// Transposition with non-temporal stores, which is tuned for, and used only with, AVX-512.
#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::ops::Range;

    use super::{Avx512, Block, CACHE_LINE_BYTES, CACHE_WAYS, InstructionSet, Tile};
    use super::{count_set_conflicts, is_single_run, transpose_block};
    use crate::copy::block::{Offsets, Reuse};
    use crate::copy::prefetch::NextBlock;

    pub(super) fn is_applicable(block: &Block<'_>, tile: Tile) -> bool {
        let row_bytes = tile.column_count * block.width;
        let fills_lines = row_bytes == CACHE_LINE_BYTES;
        if row_bytes < 32 || tile.row_count * block.width < 32 || !Avx512::is_supported() {
            return false;
        }
        match block.reuse {
            Reuse::Never => (fills_lines || is_single_run(block, tile)) && block.has_aligned_rows(32),
            Reuse::Later => {
                fills_lines
                    && count_set_conflicts(block.rows.dst, tile.row_count) >= CACHE_WAYS
                    && block.has_aligned_rows(CACHE_LINE_BYTES)
            }
            Reuse::Soon => false,
        }
    }

    /// The given `rows` and `columns` of `block`, without prefetching.
    fn slice_block<'a>(block: &Block<'a>, rows: Range<usize>, columns: Range<usize>) -> Block<'a> {
        Block {
            dst: block.dst.wrapping_add(columns.start * block.width),
            rows: Offsets { src: &block.rows.src[rows.clone()], dst: &block.rows.dst[rows] },
            column_count: columns.len(),
            columns: &block.columns[columns],
            next: NextBlock::NONE,
            ..*block
        }
    }

    /// # Safety
    ///
    /// The contract of `try_transpose` holds, `tile` fits in `block`, and [`is_applicable`] is true.
    pub(super) unsafe fn copy_block(block: &Block<'_>, tile: Tile) {
        let (row_count, column_count) = (block.rows.len(), block.column_count);
        let body_rows = row_count - row_count % tile.row_count;
        let body_columns = column_count - column_count % tile.column_count;
        let body = Block { next: block.next, ..slice_block(block, 0..body_rows, 0..body_columns) };
        // SAFETY: each slice of the block holds a tile. Tiles cover each streamed slice exactly,
        // `is_applicable` checked the alignment of its rows, and a fence follows it.
        unsafe {
            transpose_block::<true>(&body, tile);
            std::arch::x86_64::_mm_sfence();
            if body_rows < row_count {
                let last_rows = slice_block(block, row_count - tile.row_count..row_count, 0..body_columns);
                transpose_block::<true>(&last_rows, tile);
                std::arch::x86_64::_mm_sfence();
            }
            if body_columns < column_count {
                let last_columns = slice_block(block, 0..row_count, column_count - tile.column_count..column_count);
                transpose_block::<false>(&last_columns, tile);
            }
        }
    }
}
