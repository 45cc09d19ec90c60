//! The kernels that convert between interleaved pixels (HWC) and channel planes (CHW).
//!
//! The compiler vectorizes these loops. They are `#[inline(always)]` so that it does so with the
//! target features of the caller.

#![expect(clippy::needless_range_loop, reason = "iterator adapters in every instance slow compilation")]

use crate::copy::block::Block;
#[cfg(target_arch = "x86_64")]
use crate::copy::simd::Avx512;
use crate::copy::simd::{InstructionSet, Standard};

/// Calls `$function::<WIDTH, CHANNELS>` with the best instruction set that it is compiled for.
macro_rules! specialize_channels {
    ($width:expr, $channel_count:expr, $function:ident $arguments:tt) => {{
        #[cfg(target_arch = "x86_64")]
        if $width < 8 && Avx512::is_supported() {
            return specialize_channels!(Avx512, [1, 2, 4], $width, $channel_count, $function $arguments);
        }
        specialize_channels!(Standard, [1, 2, 4, 8], $width, $channel_count, $function $arguments)
    }};
    ($set:ty, [$($listed:literal),*], $width:expr, $channel_count:expr, $function:ident $arguments:tt) => {
        match ($width, $channel_count) {
            $(
                ($listed, 2) => <$set>::run(#[inline(always)] move || $function::<$listed, 2> $arguments),
                ($listed, 3) => <$set>::run(#[inline(always)] move || $function::<$listed, 3> $arguments),
                ($listed, 4) => <$set>::run(#[inline(always)] move || $function::<$listed, 4> $arguments),
            )*
            (width, channel_count) => unreachable!("no kernel for {channel_count} channels of {width} bytes"),
        }
    };
}

/// # Safety
///
/// `block` is valid and meets the precondition of `Kernel::Deinterleave`.
pub(super) unsafe fn deinterleave_channels(block: &Block<'_>) {
    // SAFETY: `Standard` is supported and AVX-512 is detected. The constants equal the width and row count.
    unsafe { specialize_channels!(block.width, block.rows.len(), deinterleave_pixels(block)) }
}

/// # Safety
///
/// `block` is valid and meets the precondition of `Kernel::Interleave` with these arguments.
pub(super) unsafe fn interleave_channels(block: &Block<'_>, channel_count: usize, plane_stride: isize) {
    // SAFETY: `Standard` is supported and AVX-512 is detected. The constants equal the width and `channel_count`.
    unsafe { specialize_channels!(block.width, channel_count, interleave_pixels(block, plane_stride)) }
}

/// # Safety
///
/// `block` is valid, and its source holds contiguous pixels of `CHANNELS` units of `WIDTH` bytes.
#[inline(always)]
unsafe fn deinterleave_pixels<const WIDTH: usize, const CHANNELS: usize>(block: &Block<'_>) {
    let (pixel_count, mut plane_offsets) = (block.column_count, [0; CHANNELS]);
    plane_offsets.copy_from_slice(block.rows.dst);
    for (src, dst) in block.iter_layers() {
        for pixel in 0..pixel_count {
            let mut units = [[0; WIDTH]; CHANNELS];
            // SAFETY: the units of a pixel are adjacent in the source, and each destination row has
            // `pixel_count` units.
            unsafe {
                for channel in 0..CHANNELS {
                    units[channel] = src.cast::<[u8; WIDTH]>().add(pixel * CHANNELS + channel).read();
                }
                for channel in 0..CHANNELS {
                    dst.offset(plane_offsets[channel]).cast::<[u8; WIDTH]>().add(pixel).write(units[channel]);
                }
            }
        }
    }
}

/// # Safety
///
/// `block` is valid, and each row's source is `CHANNELS` planes of `WIDTH`-byte units, `plane_stride` apart.
#[inline(always)]
unsafe fn interleave_pixels<const WIDTH: usize, const CHANNELS: usize>(block: &Block<'_>, plane_stride: isize) {
    let pixel_count = block.column_count / CHANNELS;
    block.for_each_row(
        #[inline(always)]
        |src, dst| {
            for pixel in 0..pixel_count {
                let mut units = [[0; WIDTH]; CHANNELS];
                // SAFETY: each plane has `pixel_count` units, and the destination row has `CHANNELS` times as many.
                unsafe {
                    for channel in 0..CHANNELS {
                        let plane = src.offset(channel as isize * plane_stride);
                        units[channel] = plane.cast::<[u8; WIDTH]>().add(pixel).read();
                    }
                    // This case vectorizes better as one integer for each pixel.
                    if const { WIDTH == 2 && CHANNELS == 4 } {
                        dst.cast::<u64>().add(pixel).write_unaligned(units.as_ptr().cast::<u64>().read_unaligned());
                        continue;
                    }
                    for channel in 0..CHANNELS {
                        dst.cast::<[u8; WIDTH]>().add(pixel * CHANNELS + channel).write(units[channel]);
                    }
                }
            }
        },
    );
}
