//! Random sequences of operations on a pool of live values, compared with a shadow model.
//!
//! The model predicts whether each operation succeeds, and with which error. After each step, every
//! value must address the elements and read the bytes that the model holds, Candle's locks must be
//! held exactly where the model has a guard, and every source with no holder must have been released once.
//!
//! A value with a lifetime, such as a slice, cannot be stored in the pool. Its operation runs further
//! steps on the rest of the pool while it is alive.
//!
//! Set `DLBRIDGE_FUZZ_TRACE=1` to print the operations of an input.
#![no_main]

#[path = "../../common/mod.rs"]
mod common;
#[macro_use]
mod input;
mod model;
mod pool;
mod scalar;
mod values;

libfuzzer_sys::fuzz_target!(|data: &[u8]| pool::Pool::new(data).run());

// With any custom mutator, libFuzzer uses the full input length from the start. Its default would take
// minutes to reach sequences of more than a few steps.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, _seed: u32| {
    let max_size = max_size.min(input::MAX_INPUT_LEN);
    libfuzzer_sys::fuzzer_mutate(data, size.min(max_size), max_size)
});
