//! The list of kernels, and the call of the selected one.

use super::channels::{deinterleave_channels, interleave_channels};
use super::rows::{copy_contiguous_rows, copy_strided_rows, gather_rows};
use super::shuffle::Shuffle;
use super::transpose::try_transpose;
use crate::copy::block::Block;

/// An algorithm that copies a block. Each variant states its precondition.
pub(in crate::copy) enum Kernel {
    /// Each row is contiguous in the source.
    Contiguous,
    /// The columns are `stride` bytes apart in the source.
    Strided { stride: isize },
    /// Each row is a channel, and the source holds contiguous pixels. `Standard` is supported, a unit
    /// has 1, 2, 4 or 8 bytes, and there are 2 to 4 channels.
    Deinterleave,
    /// The columns are pixels, and the source has a contiguous plane for each channel, `plane_stride`
    /// bytes apart. The limits of `Deinterleave` apply.
    Interleave { channel_count: usize, plane_stride: isize },
    /// Each row starts one unit after the previous one in the source. A unit has 1, 2, 4 or 8 bytes.
    Transpose,
    /// Each row is the origin of one cell of the shuffle.
    Shuffle(Shuffle),
    /// No precondition.
    Gather,
}

impl Kernel {
    /// # Safety
    ///
    /// `block` is [valid](Block) and meets the precondition of this variant.
    pub(in crate::copy) unsafe fn copy_block(&self, block: &Block<'_>) {
        // SAFETY: each function requires only a valid block and the precondition of its variant.
        unsafe {
            match *self {
                Self::Contiguous => copy_contiguous_rows(block),
                Self::Strided { stride } => copy_strided_rows(block, stride),
                Self::Deinterleave => deinterleave_channels(block),
                Self::Interleave { channel_count, plane_stride } => {
                    interleave_channels(block, channel_count, plane_stride);
                }
                Self::Shuffle(ref shuffle) => shuffle.copy_block(block),
                // The last block along an axis can be smaller than a tile.
                Self::Transpose if try_transpose(block) => {}
                Self::Transpose | Self::Gather => gather_rows(block),
            }
        }
    }
}
