//! Checkpoints in the safetensors format, as named tensors. Nothing here copies.
//!
//! Many real files put tensors at addresses that are not aligned. A view of such a tensor is an
//! error, while `into_contiguous`, `to_torch` and `candle::lend_all_or_copy` copy just those.

use std::collections::BTreeMap;
use std::path::Path;

use ::safetensors::{Dtype, SafeTensors};

use crate::dtype::DType;
use crate::error::{CheckpointError, Error};
use crate::tensor::handle::DlTensor;

/// Maps a file into memory, and gives its tensors by name.
///
/// Each is writable independently of the others. A write copies the page that it falls on, and never
/// reaches the file. The map lasts as long as any of the tensors.
///
/// # Errors
///
/// [`Error::File`], which holds the path, and either the I/O error or an error of [`from_bytes`].
///
/// # Examples
///
/// ```no_run
/// // SAFETY: nothing changes the file while the program runs.
/// let weights = unsafe { dlbridge::safetensors::open("model.safetensors") }?;
/// println!("{:?}", weights["lm_head.weight"].shape());
/// # Ok::<(), dlbridge::Error>(())
/// ```
///
/// # Safety
///
/// Nothing truncates the file, or writes to it in place, while any of the tensors lives.
pub unsafe fn open(path: impl AsRef<Path>) -> Result<BTreeMap<String, DlTensor>, Error> {
    let path = path.as_ref();
    let read_file = || {
        let convert_io_error = |error: std::io::Error| Error::Backend(error.into());
        if path.is_dir() {
            return Err(CheckpointError::IsDirectory.into());
        }
        let file = std::fs::File::open(path).map_err(convert_io_error)?;
        // SAFETY: the caller guarantees that the file does not change. Few pages are ever written, so none is reserved.
        let map = unsafe { memmap2::MmapOptions::new().no_reserve_swap().map_copy(&file) }.map_err(convert_io_error)?;
        from_bytes(DlTensor::from_owner_mut(map, |map| (&mut map[..]).into()))
    };
    read_file().map_err(|error| Error::File { path: path.into(), error: Box::new(error) })
}

/// The tensors of a checkpoint that is in memory already, as one axis of `uint8`. They are as writable as `bytes`.
///
/// 4-bit floats are counted in pairs along the last axis, as torch counts them, unless that is odd.
///
/// # Errors
///
/// [`Error::Checkpoint`] if the header is invalid, and those
/// of [`DlTensor::as_slice`].
///
/// # Examples
///
/// ```
/// let header = br#"{"bias":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}"#;
/// let file = [&(header.len() as u64).to_le_bytes()[..], header, &[7, 9]].concat();
/// assert_eq!(dlbridge::safetensors::from_bytes(file.into())?["bias"].as_slice::<u8>()?, [7, 9]);
/// # Ok::<(), dlbridge::Error>(())
/// ```
pub fn from_bytes(bytes: DlTensor) -> Result<BTreeMap<String, DlTensor>, Error> {
    if cfg!(target_endian = "big") {
        return Err(CheckpointError::BigEndianTarget.into());
    }
    let (_, header) =
        SafeTensors::read_metadata(bytes.as_slice()?).map_err(|error| CheckpointError::InvalidHeader(error.into()))?;
    let mut entries = Vec::from_iter(header.tensors());
    entries.sort_unstable_by_key(|(_, info)| info.data_offsets);

    // The header has been checked to list the rest of the file, with no gap or overlap.
    let sizes = entries.iter().map(|(_, info)| info.data_offsets.1 - info.data_offsets.0);
    let lengths = Vec::from_iter(std::iter::once(bytes.len() - header.data_len()).chain(sizes));
    let parts = bytes.split(0, &lengths)?.into_iter().skip(1);
    let create_entry = |((name, info), part): ((String, &::safetensors::tensor::TensorInfo), DlTensor)| {
        let (mut dtype, mut shape) = (convert_dtype(info.dtype)?, info.shape.clone());
        if let Some(last) = shape.last_mut().filter(|last| dtype == DType::F4_E2M1FN && last.is_multiple_of(2)) {
            (dtype, *last) = (DType::new(dtype.code(), dtype.bits(), 2), *last / 2);
        }
        match part.bytes_as(dtype, &shape) {
            Ok(tensor) => Ok((name, tensor)),
            Err(Error::Layout(cause)) => Err(CheckpointError::InvalidTensor { name, cause: Box::new(cause) }.into()),
            Err(error) => Err(error),
        }
    };
    entries.into_iter().zip(parts).map(create_entry).collect()
}

fn convert_dtype(dtype: Dtype) -> Result<DType, Error> {
    Ok(match dtype {
        Dtype::BOOL => DType::BOOL,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F4 => DType::F4_E2M1FN,
        Dtype::F6_E2M3 => DType::F6_E2M3FN,
        Dtype::F6_E3M2 => DType::F6_E3M2FN,
        Dtype::F8_E4M3 => DType::F8_E4M3FN,
        Dtype::F8_E4M3FNUZ => DType::F8_E4M3FNUZ,
        Dtype::F8_E5M2 => DType::F8_E5M2,
        Dtype::F8_E5M2FNUZ => DType::F8_E5M2FNUZ,
        Dtype::F8_E8M0 => DType::F8_E8M0FNU,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::C64 => DType::COMPLEX64,
        other => return Err(CheckpointError::UnknownDType(other.to_string()).into()),
    })
}
