//! Checkpoints, from memory and from files.

mod common;

use std::path::PathBuf;

use common::{assert_error, bytes_of};
use dlbridge::safetensors::{from_bytes, open};
use dlbridge::{DlTensor, Error};
use fastrand::Rng;

/// A checkpoint whose data starts `shift` bytes past a multiple of 8.
fn create_checkpoint(entries: &[(&str, &str, &[usize], &[u8])], shift: usize) -> Vec<u8> {
    let (mut fields, mut data) = (Vec::new(), Vec::new());
    for (name, dtype, shape, bytes) in entries {
        let offsets = [data.len(), data.len() + bytes.len()];
        fields.push(format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#));
        data.extend_from_slice(bytes);
    }
    let header = format!("{{{}}}", fields.join(","));
    let header = format!("{header:0$}", header.len().next_multiple_of(8) + shift);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn write_file(name: &str, contents: &[u8]) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.safetensors"));
    std::fs::write(&path, contents).unwrap();
    path
}

#[test]
fn every_dtype_is_read() {
    let dtypes = "BOOL bool 8, U8 uint8 8, U16 uint16 16, U32 uint32 32, U64 uint64 64, I8 int8 8, I16 int16 16, \
        I32 int32 32, I64 int64 64, F4 float4_e2m1fn_x2 4, F6_E2M3 float6_e2m3fn 6, F6_E3M2 float6_e3m2fn 6, \
        F8_E4M3 float8_e4m3fn 8, F8_E4M3FNUZ float8_e4m3fnuz 8, F8_E5M2 float8_e5m2 8, F8_E5M2FNUZ float8_e5m2fnuz 8, \
        F8_E8M0 float8_e8m0fnu 8, F16 float16 16, BF16 bfloat16 16, F32 float32 32, F64 float64 64, C64 complex64 64";
    for entry in dtypes.split(", ") {
        let [file_dtype, dtype, bits] = entry.split(' ').collect::<Vec<_>>()[..] else { unreachable!() };
        let bytes = Vec::from_iter(0..bits.parse::<u8>().unwrap());
        let entries = [("none", file_dtype, &[0, 4][..], &[][..]), ("x", file_dtype, &[2, 4], &bytes)];
        let mut tensors = from_bytes(create_checkpoint(&entries, 0).into()).unwrap();
        let x = tensors.remove("x").unwrap();
        assert_eq!((x.dtype().to_string(), x.shape()), (dtype.into(), &[2, if bits == "4" { 2 } else { 4 }][..]));
        assert!(bytes_of(&x.into_bytes().unwrap()) == bytes && tensors["none"].is_empty());
    }
}

#[test]
fn write_does_not_reach_file() {
    let contents = create_checkpoint(&[("a", "U8", &[2], &[1, 2]), ("b", "U8", &[2], &[3, 4])], 0);
    let path = write_file("written", &contents);
    let [mut a, mut b] = Vec::from_iter(unsafe { open(&path) }.unwrap().into_values()).try_into().unwrap();
    a.as_slice_mut::<u8>().unwrap().swap_with_slice(b.as_slice_mut().unwrap());
    drop(a);
    assert_eq!(b.as_slice::<u8>().unwrap(), [1, 2]);
    assert_eq!(std::fs::read(path).unwrap(), contents);
}

#[test]
fn only_misaligned_tensors_are_copied() {
    let entries = [("wide", "F32", &[1][..], &1.5f32.to_le_bytes()[..]), ("narrow", "U8", &[1], &[7])];
    let tensors = unsafe { open(write_file("misaligned", &create_checkpoint(&entries, 1))) }.unwrap();
    assert!(matches!(tensors["wide"].as_slice::<f32>(), Err(Error::Misaligned { .. })));
    assert_eq!(tensors["wide"].clone().into_contiguous().unwrap().as_slice::<f32>().unwrap(), [1.5]);
    #[cfg(feature = "candle")]
    {
        let address = tensors["narrow"].data_ptr();
        let lent = unsafe { dlbridge::candle::lend_all_or_copy(tensors, &candle_core::Device::Cpu) }.unwrap();
        assert_eq!(lent["wide"].to_vec1::<f32>().unwrap(), [1.5]);
        assert_eq!(DlTensor::try_from(&lent["narrow"]).unwrap().data_ptr(), address);
    }
}

#[test]
fn invalid_file_error_names_path() {
    let good = create_checkpoint(&[("x", "U8", &[4], &[0; 4])], 0);
    let damaged = [
        &[][..],
        b"version https://git-lfs.github.com/spec/v1\n",
        &good[..good.len() - 1],
        &[&good[..], &[0]].concat(),
        &create_checkpoint(&[("two\\nlines", "U8", &[5], &[0; 4])], 0),
        &create_checkpoint(&[("two\\nlines", "U8", &[1; 65], &[0])], 0),
        &create_checkpoint(&[("x", "U7", &[4], &[0; 4])], 0),
    ];
    for contents in damaged {
        let message = unsafe { open(write_file("damaged", contents)) }.unwrap_err().to_string();
        assert!(message.contains("damaged.safetensors: not a valid") && !message.contains('\n'), "{message}");
    }
    assert_error(unsafe { open("missing.safetensors") }, "missing.safetensors: ");
    #[cfg(unix)]
    assert_error(unsafe { open(env!("CARGO_TARGET_TMPDIR")) }, "the path is a directory");
}

#[test]
fn mutated_header_stays_in_bounds() {
    let good = create_checkpoint(&[("a", "F16", &[2, 3], &[0; 12]), ("b", "U8", &[4], &[0; 4])], 0);
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut bytes = good.clone();
        bytes[rng.usize(..good.len() - 16)] = rng.choice(*b"0123489 ,]ab\0").unwrap();
        let whole = DlTensor::from(bytes);
        let end = whole.data_ptr().addr() + whole.len();
        for tensor in from_bytes(whole).into_iter().flat_map(|tensors| tensors.into_values()) {
            assert!(tensor.data_ptr().addr() + bytes_of(&tensor).len() <= end);
            accepted += 1;
        }
    }
    assert!(accepted > 0);
}
