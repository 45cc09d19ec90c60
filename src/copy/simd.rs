//! Run-time selection of the instruction set.
//!
//! Code is compiled for an instruction set only if it is inlined into that set's `run` function. So
//! the closures passed to this module, and the large functions they call, are `#[inline(always)]`.

/// An instruction set that a loop can be compiled for.
pub(super) trait InstructionSet {
    /// Whether the processor supports the instruction set.
    fn is_supported() -> bool;

    /// Calls `body` with the instruction set enabled.
    ///
    /// # Safety
    ///
    /// [`is_supported`](Self::is_supported) is true.
    unsafe fn run<R>(body: impl FnOnce() -> R) -> R;
}

/// The features of the compilation target, such as SSE2 on x86-64 and NEON on AArch64.
pub(super) struct Baseline;

impl InstructionSet for Baseline {
    fn is_supported() -> bool {
        true
    }

    unsafe fn run<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
}

/// The instruction set of loops that are compiled once and need byte shuffles, which SSE2 lacks.
#[cfg(target_arch = "x86_64")]
pub(super) type Standard = Avx2;
#[cfg(not(target_arch = "x86_64"))]
pub(super) type Standard = Baseline;

macro_rules! define_x86_instruction_set {
    ($name:ident: $($feature:tt),*) => {
        #[cfg(target_arch = "x86_64")]
        pub(super) struct $name;

        #[cfg(target_arch = "x86_64")]
        impl InstructionSet for $name {
            #[inline]
            fn is_supported() -> bool {
                use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

                /// 0 before detection, 1 if unsupported and 2 if supported. It is not a `OnceLock`,
                /// which the child of a `fork` could inherit in the middle of its initialization.
                static STATE: AtomicU8 = AtomicU8::new(0);

                #[cold]
                fn detect_features() -> bool {
                    let is_supported = $(is_x86_feature_detected!($feature))&&*;
                    STATE.store(1 + u8::from(is_supported), Relaxed);
                    is_supported
                }
                match STATE.load(Relaxed) {
                    0 => detect_features(),
                    state => state == 2,
                }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn run<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
        }
    };
}
define_x86_instruction_set!(Avx2: "avx2", "bmi1", "bmi2", "f16c");
// VBMI restricts this to Ice Lake, Zen 4 and later processors.
define_x86_instruction_set!(
    Avx512: "avx2", "bmi1", "bmi2", "f16c", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi"
);

/// The size in bytes of the widest supported vector.
pub(super) fn get_max_vector_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    if Avx512::is_supported() {
        return 64;
    } else if Avx2::is_supported() {
        return 32;
    }
    16
}

/// Calls `body`, which is compiled for the baseline and for AVX2.
#[inline]
pub(super) fn run_up_to_avx2<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if Avx2::is_supported() {
        // SAFETY: the processor supports AVX2.
        return unsafe { Avx2::run(body) };
    }
    body()
}

/// Calls `body`, which is compiled for the baseline, for AVX2 and for AVX-512.
#[inline]
pub(super) fn run_up_to_avx512<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if Avx512::is_supported() {
        // SAFETY: the processor supports AVX-512.
        return unsafe { Avx512::run(body) };
    }
    run_up_to_avx2(body)
}
