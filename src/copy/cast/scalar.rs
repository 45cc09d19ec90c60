//! The cast of one value. A [`Source`] passes its exact value to a constructor of the [`Target`].
//!
//! Every function returns the result and whether the value fits. None branches on that, so that
//! loops over them vectorize.

use half::{bf16, f16};
use num_complex::Complex;

use super::float::{convert_with_sticky_bit, decode_bf16, decode_f16, encode_bf16, encode_f16, round_to_odd};

pub(super) trait Source {
    /// A type of the same size for which every bit pattern is valid.
    type Bits: Copy;

    fn cast<T: Target>(bits: Self::Bits) -> (T, bool);
}

pub(super) trait Target: Copy {
    fn from_i32(value: i32) -> (Self, bool);
    fn from_i64(value: i64) -> (Self, bool);
    fn from_u64(value: u64) -> (Self, bool);
    fn from_f32(value: f32) -> (Self, bool);
    fn from_f64(value: f64) -> (Self, bool);

    /// For an integer of at most 16 bits, which is exact in `f32`.
    #[inline]
    fn from_small_integer(value: i32) -> (Self, bool) {
        Self::from_i32(value)
    }

    #[inline]
    fn from_complex<S: Source<Bits: Default + PartialEq>>(value: Complex<S::Bits>) -> (Self, bool) {
        let (result, fits) = S::cast(value.re);
        (result, fits & (value.im == S::Bits::default()))
    }
}

macro_rules! impl_source {
    ($($type:ty => |$bits:ident: $bits_type:ty| $cast:expr;)*) => {$(
        impl Source for $type {
            type Bits = $bits_type;

            #[inline]
            fn cast<T: Target>($bits: $bits_type) -> (T, bool) {
                $cast
            }
        }
    )*};
}
impl_source! {
    bool => |bits: u8| T::from_small_integer((bits != 0).into());
    i8 => |bits: i8| T::from_small_integer(bits.into());
    u8 => |bits: u8| T::from_small_integer(bits.into());
    i16 => |bits: i16| T::from_small_integer(bits.into());
    u16 => |bits: u16| T::from_small_integer(bits.into());
    i32 => |bits: i32| T::from_i32(bits);
    u32 => |bits: u32| T::from_i64(bits.into());
    i64 => |bits: i64| T::from_i64(bits);
    u64 => |bits: u64| T::from_u64(bits);
    f16 => |bits: u16| T::from_f32(decode_f16(bits));
    bf16 => |bits: u16| T::from_f32(decode_bf16(bits));
    f32 => |bits: f32| T::from_f32(bits);
    f64 => |bits: f64| T::from_f64(bits);
    Complex<f32> => |bits: Complex<f32>| T::from_complex::<f32>(bits);
    Complex<f64> => |bits: Complex<f64>| T::from_complex::<f64>(bits);
}

/// Defines the listed constructors of [`Target`] with one body.
macro_rules! define_constructors {
    ($($name:ident: $type:ty),* => |$value:ident| $body:expr) => {$(
        #[inline]
        fn $name($value: $type) -> (Self, bool) {
            $body
        }
    )*};
}

macro_rules! truncate_float {
    ($value:ident: $float:ty) => {{
        let (min, max) = (Self::MIN as $float, Self::MAX as $float);
        // If the float cannot represent `MAX`, it rounds up to the first value that does not fit.
        let fits = (($value > min - 1.0) | ($value == min)) & ($value < max + 1.0);
        // SAFETY: the operand is zero, or is finite and in range after truncation.
        (unsafe { (if fits { $value } else { 0.0 }).to_int_unchecked() }, fits)
    }};
}

macro_rules! impl_integer_target {
    ($($type:ty),*) => {$(
        impl Target for $type {
            define_constructors!(from_i32: i32, from_i64: i64, from_u64: u64 => |value| {
                (value as Self, Self::try_from(value).is_ok())
            });
            define_constructors!(from_f32: f32 => |value| truncate_float!(value: f32));
            define_constructors!(from_f64: f64 => |value| truncate_float!(value: f64));
        }
    )*};
}
impl_integer_target!(i8, i16, i32, i64, u8, u16, u32, u64);

/// On AArch64, Rust 1.89 vectorizes the cast of a 64-bit integer to `f32` as two casts through `f64`,
/// which rounds twice. A sticky bit makes the first rounding harmless.
const VECTORS_ROUND_TWICE: bool = cfg!(target_arch = "aarch64");

macro_rules! impl_float_target {
    ($($type:ty),*) => {$(
        impl Target for $type {
            define_constructors!(from_i32: i32, from_f32: f32, from_f64: f64 => |value| (value as Self, true));
            define_constructors!(from_u64: u64 => |value| match size_of::<Self>() == 4 && VECTORS_ROUND_TWICE {
                true => (convert_with_sticky_bit(value) as Self, true),
                false => (value as Self, true),
            });
            define_constructors!(from_i64: i64 => |value| match size_of::<Self>() == 4 && VECTORS_ROUND_TWICE {
                true => (convert_with_sticky_bit(value.unsigned_abs()).copysign(value as f64) as Self, true),
                false => (value as Self, true),
            });
        }

        impl Target for Complex<$type> {
            define_constructors!(from_i32: i32, from_f32: f32, from_f64: f64 => |value| {
                (Complex::new(value as $type, 0.0), true)
            });
            define_constructors!(from_i64: i64 => |value| (Complex::new(<$type>::from_i64(value).0, 0.0), true));
            define_constructors!(from_u64: u64 => |value| (Complex::new(<$type>::from_u64(value).0, 0.0), true));

            #[inline]
            fn from_complex<S: Source>(value: Complex<S::Bits>) -> (Self, bool) {
                (Complex { re: S::cast(value.re).0, im: S::cast(value.im).0 }, true)
            }
        }
    )*};
}
impl_float_target!(f32, f64);

/// Wider values go through `f32` by rounding to odd, so the result is that of a single rounding.
macro_rules! impl_half_target {
    ($($type:ty: $encode:ident),*) => {$(
        impl Target for $type {
            define_constructors!(from_f32: f32 => |value| (Self::from_bits($encode(value)), true));
            define_constructors!(from_small_integer: i32 => |value| Target::from_f32(value as f32));
            define_constructors!(from_f64: f64 => |value| Target::from_f32(round_to_odd(value)));
            define_constructors!(from_i32: i32 => |value| Target::from_f64(value.into()));
            define_constructors!(from_u64: u64 => |value| Target::from_f64(convert_with_sticky_bit(value)));
            define_constructors!(from_i64: i64 => |value| match i16::try_from(value) {
                Ok(small) => Target::from_small_integer(small.into()),
                Err(_) => Target::from_f64(convert_with_sticky_bit(value.unsigned_abs()).copysign(value as f64)),
            });
        }
    )*};
}
impl_half_target!(f16: encode_f16, bf16: encode_bf16);

impl Target for bool {
    define_constructors!(from_i32: i32, from_i64: i64, from_u64: u64 => |value| (value != 0, true));
    define_constructors!(from_f32: f32, from_f64: f64 => |value| (value != 0.0, true));

    #[inline]
    fn from_complex<S: Source>(value: Complex<S::Bits>) -> (Self, bool) {
        (S::cast::<bool>(value.re).0 | S::cast::<bool>(value.im).0, true)
    }
}
