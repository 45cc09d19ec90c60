//! Copies into Candle on a real GPU, beside a plain device copy. The simulator's times mean nothing.

use std::time::Instant;

use candle_core::{Device, Tensor};
use dlbridge::DlTensor;

/// The least time, in microseconds, that one call of `work` takes in a queue of them.
fn best<R>(device: &Device, mut work: impl FnMut() -> R) -> f64 {
    const CALLS: u32 = 20;
    let mut batch = || {
        device.synchronize().unwrap();
        drop(work()); // Refills the pool, which the driver empties at each synchronisation.
        let start = Instant::now();
        (0..CALLS).for_each(|_| drop(work()));
        device.synchronize().unwrap();
        start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS)
    };
    (0..7).map(|_| batch()).fold(f64::INFINITY, f64::min)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::new_cuda_with_stream(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    let sides: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    for side in if sides.is_empty() { vec![4096, 16384] } else { sides } {
        let slice = std::sync::Arc::new(stream.alloc_zeros::<f32>(side * side)?);
        let dense = DlTensor::try_from(slice.clone())?;
        let transposed = dense.clone().with_strides(&[side, side], &[1, side as isize], 0)?;
        let size = format!("{} KiB", side * side / 256);

        let plain = best(&device, || stream.clone_dtod(&*slice).unwrap());
        let ours = best(&device, || dense.clone().into_candle(&device).unwrap());
        println!(
            "{size} dense into Candle: {ours:.1} us; allocation and device copy: {plain:.1} us ({:.0}%)",
            100. * plain / ours
        );

        let ours = best(&device, || transposed.clone().into_candle(&device).unwrap());
        let theirs: Tensor = dense.clone().with_shape(&[side, side])?.into_candle(&device)?.t()?;
        let candle = theirs.contiguous().map(|_| format!("{:.1} us", best(&device, || theirs.contiguous().unwrap())));
        println!(
            "{size} transposed into Candle: {ours:.1} us ({:.0}%); Candle's contiguous: {}",
            100. * plain / ours,
            candle.as_deref().unwrap_or("cannot run")
        );
    }
    Ok(dlbridge::cuda::flush()?)
}
