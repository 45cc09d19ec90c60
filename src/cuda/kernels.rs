//! The kernels behind a strided copy on a device, and the choice between them.
//!
//! Candle's own kernels lack some dtypes, negative strides and counts above 2^32. The driver
//! compiles these from PTX on first use.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::result;
use cudarc::driver::sys::{CUdeviceptr, CUfunction, CUstream};
use smallvec::SmallVec;

use crate::error::Result;
use crate::layout::{Layout, MAX_RANK};

/// The size of a block. `dlbridge_transpose` is written for this one.
const THREADS: usize = 256;
/// Both kernels loop over what a grid of this size leaves.
const MAX_BLOCKS: usize = 1 << 20;
/// The device reads memory in pieces of this many bytes, so units that lie further apart share nothing.
const SECTOR: usize = 32;
/// A tile takes about as long however empty it is. With fewer full lines than this in each, the gather is faster.
const MIN_LINES: usize = 12;

/// One device's kernels.
#[derive(Default)]
pub(super) struct Kernels(OnceLock<Functions>);

struct Functions {
    gather: CUfunction,
    transpose: CUfunction,
}

// SAFETY: the handles are never written, and the driver lets any thread launch a function.
unsafe impl Send for Functions {}
// SAFETY: the driver lets several threads launch one function at once.
unsafe impl Sync for Functions {}

impl Kernels {
    /// The kernels, for the device that is current. Their module stays loaded for good.
    ///
    /// Loading it waits for all the work on the device, so the first call blocks. It spoils no capture.
    fn functions(&self) -> Result<&Functions> {
        if let Some(functions) = self.0.get() {
            return Ok(functions);
        }
        // SAFETY: the image is PTX with a terminating zero, and its module is never unloaded.
        let functions = unsafe {
            let module = result::module::load_data(concat!(include_str!("gather.ptx"), "\0").as_ptr().cast())?;
            Functions {
                gather: result::module::get_function(module, c"dlbridge_gather".into())?,
                transpose: result::module::get_function(module, c"dlbridge_transpose".into())?,
            }
        };
        Ok(self.0.get_or_init(|| functions))
    }

    /// Queues a row-major copy of the elements of `layout` on `stream`, and orders nothing.
    ///
    /// # Safety
    ///
    /// The context of this device is current, and `stream` is a live stream of it. `bytes` is the
    /// size of the copy, which is not zero. `to` is aligned to 16 bytes and has room for it. The
    /// source and the destination are apart, and the device can reach both until the copy has run.
    pub(super) unsafe fn gather(&self, layout: &Layout, to: CUdeviceptr, bytes: usize, stream: CUstream) -> Result<()> {
        let functions = self.functions()?;
        let (width, mut axes) = in_units(layout);
        // Each axis has two units or more, so a size that fits an `isize` has fewer than `MAX_RANK` axes.
        let mut table = [0isize; 3 * MAX_RANK];
        let (function, count, blocks) = if let Some((read_along, tiles)) = tiling(&axes, width) {
            axes[1..=read_along].rotate_right(1);
            for (entry, axis) in table.chunks_exact_mut(3).zip(&axes) {
                entry.copy_from_slice(&[axis.extent as isize, axis.from, axis.to]);
            }
            let tiles = tiles * axes[2..].iter().map(|axis| axis.extent).product::<usize>();
            (functions.transpose, tiles, tiles)
        } else {
            for (entry, axis) in table.chunks_exact_mut(2).zip(&axes) {
                entry.copy_from_slice(&[axis.extent as isize, axis.from]);
            }
            (functions.gather, bytes / width, (bytes / width).div_ceil(THREADS))
        };

        let words = [layout.data.addr(), to as usize, count, axes.len(), width];
        let [a, b, c, d, e] = words.each_ref().map(|word| std::ptr::from_ref(word).cast_mut().cast::<c_void>());
        let arguments = &mut [a, b, c, d, e, table.as_mut_ptr().cast()];
        let (grid, block) = ((blocks.min(MAX_BLOCKS) as u32, 1, 1), (THREADS as u32, 1, 1));
        // SAFETY: each kernel declares five words and a table no longer than this one. It reads the
        // layout's elements and writes `bytes` bytes at `to`, in units to which both are aligned.
        Ok(unsafe { result::launch_kernel(function, grid, block, 0, stream, arguments) }?)
    }
}

/// An axis of a copy, with its strides in the source and in the destination, in bytes.
struct Axis {
    extent: usize,
    from: isize,
    to: isize,
}

/// The widest unit in which `layout` can be copied, and at least one axis of such units, the fastest first.
fn in_units(layout: &Layout) -> (usize, SmallVec<[Axis; 8]>) {
    let (mut outer, size) = (layout.merged_axes(), layout.dtype.size());
    let run = if outer.last().is_some_and(|axis| axis.1 == size as isize) {
        outer.pop().map_or(1, |axis| axis.0) * size
    } else {
        size
    };
    let offsets = outer.iter().fold(16 | run | layout.data.addr(), |bits, axis| bits | axis.1 as usize);
    let width = 1usize << offsets.trailing_zeros();

    let within_run = (run > width || outer.is_empty()).then_some((run / width, width as isize));
    let mut dense = width;
    let axes = within_run.into_iter().chain(outer.into_iter().rev()).map(|(extent, from)| {
        let to = dense as isize;
        dense *= extent;
        Axis { extent, from, to }
    });
    (width, axes.collect())
}

/// The axis along which the source is best read, and how many tiles cover it and the first, if tiles would pay.
fn tiling(axes: &[Axis], width: usize) -> Option<(usize, usize)> {
    let gap = |index: usize| axes[index].from.unsigned_abs();
    let is_long = |index: usize| axes[index].extent >= MIN_LINES;
    let closest = (1..axes.len()).filter(|&index| is_long(index) && gap(index) != 0).min_by_key(|&index| gap(index))?;
    let side = if width <= 4 { 64 } else { 32 };
    let (written, read) = (axes[0].extent, axes[closest].extent);
    let tiles = written.div_ceil(side) * read.div_ceil(side);
    (gap(closest) < gap(0).min(SECTOR) && written * read / tiles >= MIN_LINES * side).then_some((closest, tiles))
}
