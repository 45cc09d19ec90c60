//! The Rust types that tensors can be viewed as, and run-time dispatch over them.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use half::{bf16, f16};
use num_complex::Complex;

use crate::dtype::DType;

/// A Rust type that tensors can be viewed as, copied to and cast to. The trait is sealed.
///
/// # Examples
///
/// ```
/// use dlbridge::{DType, Element};
///
/// assert_eq!(f32::DTYPE, DType::F32);
/// ```
// Unsafe code relies on each implementer having no padding, and on every bit pattern being valid unless it is `bool`.
pub trait Element: sealed::Sealed + Copy + Send + Sync + UnwindSafe + RefUnwindSafe + fmt::Debug + 'static {
    /// The only dtype that can be viewed as this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident,)*) => {
        $(
            impl sealed::Sealed for $element {}

            impl Element for $element {
                const DTYPE: DType = DType::$dtype;
            }
        )*

        impl DType {
            /// The name of the [`Element`] that has this dtype, if there is one.
            #[inline]
            pub(crate) fn element_name(self) -> Option<&'static str> {
                match self {
                    $(Self::$dtype => Some(stringify!($element)),)*
                    _ => None,
                }
            }

            /// The alignment of the [`Element`] that has this dtype, or 1 if there is none.
            #[inline]
            pub(crate) fn element_alignment(self) -> usize {
                match self {
                    $(Self::$dtype => align_of::<$element>(),)*
                    _ => 1,
                }
            }
        }
    };
}

elements! {
    bool => BOOL,
    i8 => I8,
    i16 => I16,
    i32 => I32,
    i64 => I64,
    u8 => U8,
    u16 => U16,
    u32 => U32,
    u64 => U64,
    f16 => F16,
    bf16 => BF16,
    f32 => F32,
    f64 => F64,
    Complex<f32> => COMPLEX64,
    Complex<f64> => COMPLEX128,
}

impl DType {
    /// Whether this is the dtype of an [`Element`].
    #[inline]
    pub(crate) fn has_element(self) -> bool {
        self.element_name().is_some()
    }
}

/// Evaluates an expression with a type name bound to whichever listed [`Element`] has the dtype.
///
/// The result is a `Result<_, Error>`. A `?` inside the expression leaves the enclosing function.
/// `f16` and `bf16` mean [`half`]'s types.
///
/// # Errors
///
/// [`DTypeError::NotAmong`](crate::error::DTypeError::NotAmong) if no listed type has the dtype.
///
/// # Examples
///
/// ```
/// use dlbridge::{DlTensor, dispatch};
/// use num_traits::Float;
///
/// fn exp(x: &DlTensor) -> dlbridge::Result<DlTensor> {
///     dispatch!(x.dtype(), [f16, bf16, f32, f64], T => {
///         DlTensor::from(x.view::<T>()?.iter().map(|&value| Float::exp(value)).collect::<Vec<T>>())
///     })
/// }
///
/// assert_eq!(exp(&vec![0f64].into())?.as_slice::<f64>()?, [1.]);
/// let message = exp(&vec![0i32].into()).unwrap_err().to_string();
/// assert!(message.contains("float16, bfloat16, float32 or float64, found int32"));
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[macro_export]
macro_rules! dispatch {
    ($dtype:expr, [$($element:ty),+ $(,)?], $name:ident => $body:expr) => {{
        #[allow(unused_imports)]
        use $crate::half::{bf16, f16};
        let actual: $crate::DType = $dtype;
        $(if actual == <$element as $crate::Element>::DTYPE {
            #[allow(dead_code)]
            type $name = $element;
            ::core::result::Result::Ok($body)
        } else)+ {
            let expected = ::std::vec![$(<$element as $crate::Element>::DTYPE),+];
            ::core::result::Result::Err($crate::Error::from($crate::error::DTypeError::NotAmong { expected, actual }))
        }
    }};
}
