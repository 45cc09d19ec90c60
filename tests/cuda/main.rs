//! The CUDA tests. `scripts/test-cuda` runs them on the simulated driver, and the bundle from
//! `scripts/gpu-kit` runs the same binary on a real one.

mod assumptions;
mod candle;
#[path = "../common/mod.rs"]
mod common;
mod device;
mod graphs;
mod neighbours;
mod order;
mod rig;
mod simulator;
mod stacks;
mod transfer;
