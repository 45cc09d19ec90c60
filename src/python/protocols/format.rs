//! The buffer protocol's format strings.

use std::ffi::CStr;

use crate::dtype::DType;

const FORMATS: [(DType, &CStr); 14] = [
    (DType::F32, c"f"),
    (DType::F64, c"d"),
    (DType::U8, c"B"),
    (DType::I64, c"q"),
    (DType::I32, c"i"),
    (DType::BOOL, c"?"),
    (DType::F16, c"e"),
    (DType::I8, c"b"),
    (DType::I16, c"h"),
    (DType::U16, c"H"),
    (DType::U32, c"I"),
    (DType::U64, c"Q"),
    (DType::COMPLEX64, c"Zf"),
    (DType::COMPLEX128, c"Zd"),
];

#[derive(Debug, PartialEq)]
pub(super) enum FormatError {
    ByteOrder,
    Kind,
}

/// The dtype of items of `size` bytes in `format`. Its width is always `size`.
#[inline]
pub(super) fn parse_format(format: &[u8], size: usize) -> Result<DType, FormatError> {
    let (native, kind) = match format {
        [b'@' | b'=' | b'^', kind @ ..] => (true, kind),
        [b'<', kind @ ..] => (cfg!(target_endian = "little"), kind),
        [b'>' | b'!', kind @ ..] => (cfg!(target_endian = "big"), kind),
        kind => (true, kind),
    };
    let kind: &[u8] = match (kind, size) {
        // The width of these depends on the platform and on the prefix.
        (b"l" | b"n", 4) => b"i",
        (b"l" | b"n", _) => b"q",
        (b"L" | b"N", 4) => b"I",
        (b"L" | b"N", _) => b"Q",
        (b"c", _) => b"B",
        (b"F", _) => b"Zf",
        (b"D", _) => b"Zd",
        (kind, _) => kind,
    };
    let same = |known: &CStr| known.to_bytes().iter().eq(kind);
    match FORMATS.iter().find(|(dtype, known)| usize::from(dtype.bits() / 8) == size && same(known)) {
        Some(&(dtype, _)) if native || size == 1 => Ok(dtype),
        Some(_) => Err(FormatError::ByteOrder),
        None => Err(FormatError::Kind),
    }
}
