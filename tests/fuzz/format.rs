//! Any format string of the buffer protocol, with any item size.
#![no_main]

mod dtype {
    pub(crate) use dlbridge::DType;
}

#[path = "../../src/python/protocols/format.rs"]
mod format;

libfuzzer_sys::fuzz_target!(|input: (usize, &[u8])| {
    for size in [input.0, input.0 % 17] {
        if let Ok(dtype) = format::parse_format(input.1, size) {
            // The import relies on both of the first two.
            assert!(size.is_power_of_two());
            assert_eq!((usize::from(dtype.bits()), dtype.lanes()), (size * 8, 1));
            let foreign = if cfg!(target_endian = "little") { &b">!"[..] } else { b"<" };
            assert!(input.1.len() <= 3 && (size == 1 || !foreign.contains(&input.1[0])));
        }
    }
});
