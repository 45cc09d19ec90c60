//! Element types: their DLPack codes and their names.

use std::fmt;

use crate::ffi::DLDataType;

/// An element type: a code, a width and a lane count. Unknown codes pass through.
///
/// # Examples
///
/// ```
/// use dlbridge::{DType, Element};
///
/// assert_eq!(half::bf16::DTYPE, DType::BF16);
/// assert_eq!(DType::BF16.to_string(), "bfloat16");
/// assert_eq!("bfloat16".parse(), Ok(DType::BF16));
/// assert_eq!((DType::BF16.size(), DType::BF16.kind()), (2, dlbridge::DTypeKind::Float));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType(DLDataType);

/// The family that a [`DType`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DTypeKind {
    /// A signed integer.
    Int,
    /// An unsigned integer.
    UInt,
    /// A real float of any width, bfloat16 included.
    Float,
    /// A pair of floats.
    Complex,
    /// True or false.
    Bool,
    /// An opaque handle, or a code that this crate does not know.
    Other,
}

macro_rules! dtypes {
    ($($constant:ident = $code:literal, $bits:literal, $name:literal;)*) => {
        impl DType {
            $(
                #[doc = concat!("`", $name, "`")]
                pub const $constant: Self = Self::new($code, $bits, 1);
            )*

            const NAMED: &[(Self, &'static str)] = &[$((Self::$constant, $name)),*];
        }
    };
}

dtypes! {
    I8 = 0, 8, "int8";
    I16 = 0, 16, "int16";
    I32 = 0, 32, "int32";
    I64 = 0, 64, "int64";
    U8 = 1, 8, "uint8";
    U16 = 1, 16, "uint16";
    U32 = 1, 32, "uint32";
    U64 = 1, 64, "uint64";
    F16 = 2, 16, "float16";
    F32 = 2, 32, "float32";
    F64 = 2, 64, "float64";
    HANDLE = 3, 64, "handle64";
    BF16 = 4, 16, "bfloat16";
    COMPLEX32 = 5, 32, "complex32";
    COMPLEX64 = 5, 64, "complex64";
    COMPLEX128 = 5, 128, "complex128";
    BOOL = 6, 8, "bool";
    F8_E3M4 = 7, 8, "float8_e3m4";
    F8_E4M3 = 8, 8, "float8_e4m3";
    F8_E4M3B11FNUZ = 9, 8, "float8_e4m3b11fnuz";
    F8_E4M3FN = 10, 8, "float8_e4m3fn";
    F8_E4M3FNUZ = 11, 8, "float8_e4m3fnuz";
    F8_E5M2 = 12, 8, "float8_e5m2";
    F8_E5M2FNUZ = 13, 8, "float8_e5m2fnuz";
    F8_E8M0FNU = 14, 8, "float8_e8m0fnu";
    F6_E2M3FN = 15, 6, "float6_e2m3fn";
    F6_E3M2FN = 16, 6, "float6_e3m2fn";
    F4_E2M1FN = 17, 4, "float4_e2m1fn";
    BCOMPLEX32 = 18, 32, "bcomplex32";
}

impl DType {
    /// A dtype from DLPack's three fields.
    pub const fn new(code: u8, bits: u8, lanes: u16) -> Self {
        Self(DLDataType { code, bits, lanes })
    }

    /// DLPack's type code.
    pub const fn code(self) -> u8 {
        self.0.code
    }

    /// The bits in one lane.
    pub const fn bits(self) -> u8 {
        self.0.bits
    }

    /// The lanes in one element.
    pub const fn lanes(self) -> u16 {
        self.0.lanes
    }

    #[inline]
    pub(crate) const fn element_bits(self) -> usize {
        self.0.bits as usize * self.0.lanes as usize
    }

    /// The bytes in one element, rounded up.
    #[inline]
    pub const fn size(self) -> usize {
        self.element_bits().div_ceil(8)
    }

    /// The family of each lane.
    #[inline]
    pub const fn kind(self) -> DTypeKind {
        match self.code() {
            0 => DTypeKind::Int,
            1 => DTypeKind::UInt,
            2 | 4 | 7..=17 => DTypeKind::Float,
            5 | 18 => DTypeKind::Complex,
            6 => DTypeKind::Bool,
            _ => DTypeKind::Other,
        }
    }

    /// Every dtype that has a name, which is also NumPy's or ml_dtypes' name for it.
    pub(crate) fn named() -> impl Iterator<Item = (Self, &'static str)> {
        Self::NAMED.iter().copied()
    }
}

impl From<DLDataType> for DType {
    #[inline]
    fn from(raw: DLDataType) -> Self {
        Self(raw)
    }
}

impl From<DType> for DLDataType {
    #[inline]
    fn from(dtype: DType) -> Self {
        dtype.0
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DLDataType { code, bits, lanes } = self.0;
        let exact = Self::named().find(|(dtype, _)| *dtype == Self::new(code, bits, 1));
        // Names such as `int8` end in their width, so `int4` can be spelled too.
        let family = Self::named()
            .find(|(dtype, _)| dtype.code() == code)
            .and_then(|(dtype, name)| name.strip_suffix(&dtype.bits().to_string()));
        let mut name = match (exact, family) {
            (Some((_, name)), _) => name.to_owned(),
            (None, Some(family)) => format!("{family}{bits}"),
            (None, None) => format!("dtype(code {code}, {bits} bits)"),
        };
        if lanes != 1 {
            name += &format!("_x{lanes}");
        }
        f.pad(&name)
    }
}

/// The error of parsing a [`DType`] from a string that names none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseDTypeError {
    /// The string that was parsed.
    pub name: String,
}

impl fmt::Display for ParseDTypeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no dtype is called {:?}; names are NumPy's, such as \"float32\" and \"bfloat16\"", self.name)
    }
}

impl std::error::Error for ParseDTypeError {}

/// Parses the names that `Display` writes, such as `float32`, `int4` and `float4_e2m1fn_x2`.
impl std::str::FromStr for DType {
    type Err = ParseDTypeError;

    fn from_str(name: &str) -> Result<Self, ParseDTypeError> {
        let (lane, lanes) = name.rsplit_once("_x").unwrap_or((name, "1"));
        let digits = &lane[lane.trim_end_matches(|c: char| c.is_ascii_digit()).len()..];
        let lanes = lanes.parse().unwrap_or(1);
        let list_candidates = |(known, _): (Self, _)| {
            let widths = [Some(known.bits()), digits.parse().ok()];
            widths.into_iter().flatten().map(move |bits| Self::new(known.code(), bits, lanes))
        };
        let mut candidates = Self::named().flat_map(list_candidates);
        let dtype = candidates.find(|dtype| dtype.size() != 0 && dtype.to_string() == name);
        dtype.ok_or_else(|| ParseDTypeError { name: name.into() })
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
