//! Decodes the fuzzer's bytes into operations and arguments.

use std::fmt::Debug;
use std::sync::LazyLock;

use dlbridge::DType;

use crate::scalar::{DTYPES, encode_number};

/// Each nested operation consumes a byte, so this also bounds the recursion depth.
pub const MAX_INPUT_LEN: usize = 256;

static IS_TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("DLBRIDGE_FUZZ_TRACE").is_some());

/// Defines an enum whose `ALL` lists its variants. An exhausted input selects the first, which must not recurse.
macro_rules! define_operations {
    ($name:ident = [$($variant:ident),* $(,)?]) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        enum $name {
            $($variant),*
        }

        impl $name {
            const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}

/// Evaluates `$body` with `$name` as the element type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $name:ident => $body:expr) => {
        dlbridge::dispatch!($dtype, [u8, bool, bf16, f32], $name => $body).unwrap()
    };
}

/// Evaluates `$body` with `$name` as the managed struct of the ABI that `$input` selects.
macro_rules! with_abi {
    ($input:expr, $name:ident => $body:expr) => {
        if $input.choose(&["versioned", "legacy"]) == "versioned" {
            type $name = dlbridge::ffi::DLManagedTensorVersioned;
            $body
        } else {
            type $name = dlbridge::ffi::DLManagedTensor;
            $body
        }
    };
}

pub fn trace(message: impl Debug) {
    if *IS_TRACING {
        eprintln!("{message:?}");
    }
}

pub struct Input(std::vec::IntoIter<u8>);

impl Input {
    pub fn new(data: &[u8]) -> Self {
        Self(Vec::from(&data[..data.len().min(MAX_INPUT_LEN)]).into_iter())
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    /// A number below `count`, which is zero once the input is exhausted.
    pub fn choose_index(&mut self, count: usize) -> usize {
        usize::from(self.0.next().unwrap_or(0)) % count.max(1)
    }

    pub fn choose_bool(&mut self) -> bool {
        self.choose_index(2) == 1
    }

    pub fn choose<T: Copy + Debug>(&mut self, options: &[T]) -> T {
        let option = options[self.choose_index(options.len())];
        trace(option);
        option
    }

    /// Usually `actual`, and otherwise any dtype.
    pub fn choose_dtype(&mut self, actual: DType) -> DType {
        self.choose_index(64).checked_sub(60).map_or(actual, |index| DTYPES[index])
    }

    pub fn choose_shape(&mut self) -> Vec<usize> {
        let shapes: [&[usize]; 10] = [&[4], &[12], &[3, 4], &[2, 2], &[2, 3, 2], &[4, 6], &[1, 5], &[], &[0], &[2, 0]];
        self.choose(&shapes).into()
    }

    /// Usually a shape with `len` elements.
    pub fn choose_shape_of_len(&mut self, len: usize) -> Vec<usize> {
        match self.choose_index(8) {
            0 => vec![len],
            extent @ 1..5 => vec![extent, len / extent],
            5 => vec![2, len / 4, 2],
            6 => vec![1, 1, len, 1, 1, 1],
            _ => self.choose_shape(),
        }
    }

    /// The bytes of `len` valid elements. Some sequences have only 0 and 1, so that they are also valid `bool`s.
    pub fn generate_bytes(&mut self, dtype: DType, len: usize) -> Vec<u8> {
        let seed = self.choose_index(256);
        let modulus = if seed % 4 == 1 || dtype == DType::BOOL { 2 } else { 300 };
        let generate_number = |index| ((seed + index + index / 3) % modulus) as f32;
        let limit = if dtype == DType::U8 { 255. } else { f32::MAX };
        (0..len).flat_map(|index| encode_number(dtype, generate_number(index).min(limit)).unwrap()).collect()
    }
}
